//! A session's folder and remote store together. Trouble with either is one warning.

use std::collections::BTreeSet;
use std::slice;

use super::remote::{Remote, Wait};
use super::{Config, stock};
use crate::profile::{Profile, Tombstones};
use crate::store::segments::{self, Contents};
use crate::store::{FolderStore, Key, RemoteSettings, Segment, Store};
use crate::{Error, Result};

/// A key with more segments than this was left by a killed job. It is compacted at once, in the
/// background, where there is more time than at exit.
const CROWDED: usize = 256;

#[derive(Default)]
pub(super) struct Storage {
    folder: Option<FolderStore>,
    /// What the folder refused, to try again at the next flush.
    unsaved: Vec<(Key, Segment)>,
    remote_settings: Option<RemoteSettings>,
    /// The remote store's thread, and the process that it runs in.
    remote: Option<(Remote, u32)>,
    warned: BTreeSet<Trouble>,
    warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    Folder,
    Remote,
    FolderSegment,
    RemoteSegment,
    Import,
    Encoding,
}

impl Storage {
    pub(super) fn configure(&mut self, config: &Config) {
        self.folder = config.dir.clone().map(FolderStore::new);
        self.unsaved.clear();
        self.remote_settings = config.remote();
    }

    /// The profile under `key`. A job that has none, not even tombstones, starts from PyTorch's.
    pub(super) fn load(&mut self, key: &Key, config: &Config) -> Profile {
        let profile = self.load_ours(key);
        if !profile.is_empty() {
            return profile;
        }
        let (rank, remote_key) = (config.stock_rank, key.clone());
        let local =
            config.torch_cache.as_ref().map(|cache| Ok(stock::read_files(cache, key, rank)));
        let mut stock = self.accept(local, Trouble::Folder, Trouble::Import).unwrap_or_default();
        let is_answering = !self.warned.contains(&Trouble::Remote);
        let remote = self.remote().filter(|_| is_answering).map(|remote| {
            remote.call(Wait::Load, move |worker| {
                stock::read_redis(&*worker.store, &remote_key, rank)
            })
        });
        // A user may be allowed our keys and not PyTorch's.
        let remote = remote.filter(Result::is_ok);
        stock.absorb(self.accept(remote, Trouble::Remote, Trouble::Import).unwrap_or_default());
        // An entry of PyTorch's may be a cache artifact of ours, with generations of its own.
        let stock = profile.rebased(&stock, Tombstones::Override);
        if !stock.is_empty() {
            self.save(key, &stock);
        }
        stock
    }

    /// Joins the folder and the remote store, and fills in whichever lacked something.
    fn load_ours(&mut self, key: &Key) -> Profile {
        let local = self.folder.as_ref().map(|folder| segments::read(folder, key));
        let local = self.accept(local, Trouble::Folder, Trouble::FolderSegment);
        let remote = self.remote().map(|remote| load_remote(remote, key));
        match (local, self.accept(remote, Trouble::Remote, Trouble::RemoteSegment)) {
            (Some(mut joined), Some(remote)) => {
                let folder_lacks = joined.merge(&remote);
                let remote_lacks = joined != remote;
                if (folder_lacks || remote_lacks)
                    && let Some(segment) = self.encode(key, &joined)
                {
                    if folder_lacks {
                        self.save_locally(key, &segment);
                    }
                    if remote_lacks {
                        self.save_remotely(key, segment);
                    }
                }
                joined
            }
            (local, remote) => local.or(remote).unwrap_or_default(),
        }
    }

    /// Writes to the folder now, and to the remote store in the background.
    pub(super) fn save(&mut self, key: &Key, change: &Profile) {
        if (self.folder.is_some() || self.remote_settings.is_some())
            && let Some(segment) = self.encode(key, change)
        {
            self.save_locally(key, &segment);
            self.save_remotely(key, segment);
        }
    }

    /// Waits until every store has all that was saved.
    pub(super) fn flush(&mut self) -> Result<()> {
        let local = self.flush_folder();
        let remote = self.remote().map(|remote| remote.call(Wait::Flush, |worker| worker.flush()));
        local.and(remote.unwrap_or(Ok(())))
    }

    /// Flushes and compacts, within what is left of the job's patience.
    pub(super) fn finish(&mut self, keys: Vec<Key>) {
        let local = self.flush_folder().and_then(|()| {
            let Some(folder) = &self.folder else { return Ok(()) };
            keys.iter().try_for_each(|key| segments::compact_unless_claimed(folder, key))
        });
        self.check(Trouble::Folder, local);
        let remote = self.remote().map(|remote| {
            remote.call(Wait::Exit, move |worker| {
                worker.flush()?;
                keys.iter()
                    .try_for_each(|key| segments::compact_unless_claimed(&*worker.store, key))
            })
        });
        self.check(Trouble::Remote, remote.transpose());
    }

    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        self.collect_failures();
        std::mem::take(&mut self.warnings)
    }

    pub(super) fn check<T>(&mut self, trouble: Trouble, outcome: Result<T>) -> Option<T> {
        self.collect_failures();
        outcome.map_err(|error| self.warn(trouble, &error)).ok()
    }

    /// The remote store's thread, started if this process has none for these settings.
    pub(super) fn remote(&mut self) -> Option<&mut Remote> {
        self.abandon_parents_thread();
        let settings = self.remote_settings.as_ref()?;
        if self.remote.as_ref().is_none_or(|(remote, _)| remote.settings != *settings) {
            let started = Remote::start(settings.clone());
            self.remote = self.check(Trouble::Remote, started).zip(Some(std::process::id()));
        }
        self.remote.as_mut().map(|(remote, _)| remote)
    }

    /// A forked child has no copy of the thread, and its locks may be held for ever.
    fn abandon_parents_thread(&mut self) {
        std::mem::forget(self.remote.take_if(|(_, process)| *process != std::process::id()));
    }

    fn collect_failures(&mut self) {
        self.abandon_parents_thread();
        for error in self.remote.as_ref().map(|(remote, _)| remote.failures()).unwrap_or_default() {
            self.warn(Trouble::Remote, &error);
        }
    }

    fn warn(&mut self, trouble: Trouble, error: &Error) {
        let consequence = match trouble {
            Trouble::Folder | Trouble::Remote => "the job goes on without this store",
            Trouble::FolderSegment | Trouble::RemoteSegment | Trouble::Import => {
                "it is skipped and left in place"
            }
            Trouble::Encoding => "these facts are not saved",
        };
        if self.warned.insert(trouble) {
            tracing::warn!("{error}; {consequence}");
            self.warnings.push(format!("{error}; {consequence}"));
        }
    }

    fn accept(
        &mut self,
        read: Option<Result<Contents>>,
        of_store: Trouble,
        of_segment: Trouble,
    ) -> Option<Profile> {
        let contents = self.check(of_store, read?)?;
        if let Some(error) = contents.skipped.first() {
            self.warn(of_segment, error);
        }
        Some(contents.profile)
    }

    fn encode(&mut self, key: &Key, profile: &Profile) -> Option<Segment> {
        self.check(Trouble::Encoding, segments::encode(key, profile))
    }

    fn save_locally(&mut self, key: &Key, segment: &Segment) {
        let outcome = self.folder.as_ref().map(|folder| folder.put(key, slice::from_ref(segment)));
        if self.check(Trouble::Folder, outcome.transpose()).is_none() {
            self.unsaved.push((key.clone(), segment.clone()));
        }
    }

    fn save_remotely(&mut self, key: &Key, segment: Segment) {
        let key = key.clone();
        if let Some(remote) = self.remote() {
            remote.submit(move |worker| {
                worker.queue(key, segment);
                Ok(())
            });
        }
    }

    fn flush_folder(&mut self) -> Result<()> {
        while let (Some(folder), Some((key, segment))) = (&self.folder, self.unsaved.last()) {
            folder.put(key, slice::from_ref(segment))?;
            self.unsaved.pop();
        }
        Ok(())
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.abandon_parents_thread();
    }
}

fn load_remote(remote: &mut Remote, key: &Key) -> Result<Contents> {
    let (to_read, to_tend) = (key.clone(), key.clone());
    let contents = remote.call(Wait::Load, move |worker| segments::read(&*worker.store, &to_read));
    // A load that ran out of time may have met a crowded key too.
    let is_crowded = contents.as_ref().map_or(true, |contents| contents.names.len() > CROWDED);
    remote.submit(move |worker| {
        if is_crowded {
            segments::compact_unless_claimed(&*worker.store, &to_tend)?;
        }
        worker.store.renew(&to_tend)
    });
    contents
}
