//! Explicit work on a stored profile, for tools. Unlike a session, it reports each failure.

use std::fmt;
use std::sync::Arc;

use super::segments::{self, Contents};
use super::{Config, journal};
use crate::profile::Profile;
use crate::store::{FolderStore, Key, Store};
use crate::{Error, Result};

/// One job's profile in its stores.
///
/// ```
/// use shapewise::{Config, Job};
///
/// # let folder = tempfile::tempdir()?;
/// let job = Job::open(&Config::new().with_job("demo")?.with_dir(folder.path()))?;
/// job.update(|profile| profile.forget_all())?;
/// assert_eq!(job.load()?.profile.functions().count(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Job {
    pub(crate) key: Key,
    pub(crate) stores: Vec<Arc<dyn Store>>,
}

/// What a job's stores held.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Loaded {
    /// The join of all that could be read.
    pub profile: Profile,
    /// How many segments that was.
    pub segments: usize,
    /// Their size in all.
    pub bytes: usize,
    /// Why each other segment was left out. Those are never deleted.
    pub skipped: Vec<Error>,
}

impl Job {
    /// Fails if `config` names no job or no store.
    pub fn open(config: &Config) -> Result<Self> {
        let problem =
            "no job is named; give --job or set this variable (`shapewise list` shows the jobs)";
        let key = config.key().ok_or_else(|| Error::setting("SHAPEWISE_JOB", problem))?;
        Ok(Self { key, stores: stores(config)? })
    }

    /// Joins all stores, and changes none.
    pub fn load(&self) -> Result<Loaded> {
        Ok(self.read()?.0)
    }

    /// The job-end merge: leaves the join of all stores in each, as one segment. It is safe beside
    /// running jobs and other merges.
    pub fn compact(&self) -> Result<Loaded> {
        self.update(|_| ())
    }

    /// Loads the profile, lets `change` add to it or forget parts of it, and compacts the result.
    pub fn update(&self, change: impl FnOnce(&mut Profile)) -> Result<Loaded> {
        let (mut loaded, held) = self.read()?;
        let mut changed = loaded.profile.clone();
        change(&mut changed);
        // Only what lies below the result may be deleted, whatever `change` did.
        loaded.profile.absorb(changed);
        loaded.profile.trim_runs();
        if !loaded.profile.is_empty() {
            let (joined, notice) = segments::encode_with_notice(&self.key, &loaded.profile)?;
            for (store, held) in self.stores.iter().zip(held) {
                segments::replace(&**store, &self.key, &joined, &held.names)?;
                if let Some(notice) = notice.clone().filter(|it| Some(it.hash()) != held.notice) {
                    store.put(&self.key, &[notice])?;
                }
            }
        }
        Ok(loaded)
    }

    /// The join of all stores, and the names of what each held.
    fn read(&self) -> Result<(Loaded, Vec<Contents>)> {
        let (mut loaded, mut held) = (Loaded::default(), Vec::new());
        for store in &self.stores {
            let mut contents = segments::read(&**store, &self.key)?;
            let profile = std::mem::take(&mut contents.profile);
            if loaded.profile.is_empty() {
                loaded.profile = profile;
            } else {
                journal::join_remote(&mut loaded.profile, &profile);
            }
            loaded.segments += contents.names.len();
            loaded.bytes += contents.bytes;
            loaded.skipped.append(&mut contents.skipped);
            held.push(contents);
        }
        Ok((loaded, held))
    }
}

/// The stores that `config` names, the folder first.
pub(crate) fn stores(config: &Config) -> Result<Vec<Arc<dyn Store>>> {
    let mut stores: Vec<Arc<dyn Store>> = Vec::new();
    if let Some(dir) = &config.dir {
        stores.push(Arc::new(FolderStore::new(dir.clone())));
    }
    if let Some(remote) = config.remote() {
        stores.push(remote.open()?);
    }
    if stores.is_empty() {
        let problem = "no store is in use; `shapewise doctor` shows what turned them off";
        return Err(Error::setting("SHAPEWISE_DIR", problem));
    }
    Ok(stores)
}

impl fmt::Debug for Job {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Job").field("key", &self.key).finish_non_exhaustive()
    }
}
