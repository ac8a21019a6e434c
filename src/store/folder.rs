//! The local store: a folder for each key, a file for each segment.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Key, Segment, Store, Visitor, WaitClock, content_hash};
use crate::files::{self, Survives};
use crate::{Error, Result};

const EXTENSION: &str = ".shapes";
/// Holds the key, of which the folder's name has only a hash.
const KEY_FILE: &str = "key";

#[derive(Debug)]
pub(crate) struct FolderStore {
    root: PathBuf,
    clock: WaitClock,
    /// The key whose folder took the last write, and so is known to exist.
    written: Mutex<Option<Key>>,
}

impl FolderStore {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, clock: WaitClock::default(), written: Mutex::default() }
    }

    /// The start of the job id is for people; the hash keeps any two keys apart.
    fn folder(&self, key: &Key) -> PathBuf {
        let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
        let label: String = key.job.chars().take(40).map(plain).collect();
        self.root.join(format!("{label}-{}", content_hash(key.encoded().as_bytes())))
    }

    fn segment_path(&self, key: &Key, name: &str) -> PathBuf {
        self.folder(key).join(format!("{name}{EXTENSION}"))
    }

    fn write(&self, key: &Key, segment: &Segment, survives: Survives) -> Result<()> {
        let path = self.segment_path(key, &segment.name);
        let write = || self.clock.time(|| files::write(&path, &segment.bytes, survives));
        if self.written.lock().as_ref() == Some(key) && write().is_ok() {
            return Ok(());
        }
        self.clock.time(|| {
            let folder = self.folder(key);
            if read_key(&folder).as_ref() == Some(key) {
                return Ok(());
            }
            fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
            files::write(&folder.join(KEY_FILE), key.encoded().as_bytes(), Survives::Kill)
        })?;
        write().inspect(|()| *self.written.lock() = Some(key.clone()))
    }
}

fn read_key(folder: &Path) -> Option<Key> {
    Key::decode(str::from_utf8(&files::read_regular(&folder.join(KEY_FILE)).ok()?).ok()?)
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::io("list", folder))?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names.collect::<Result<_, _>>().map_err(Error::io("list", folder))
}

impl Store for FolderStore {
    fn list(&self, key: &Key) -> Result<Vec<String>> {
        let names = self.clock.time(|| file_names(&self.folder(key)))?;
        let visible = names.iter().filter(|name| !name.starts_with('.'));
        Ok(visible.filter_map(|name| name.strip_suffix(EXTENSION)).map(String::from).collect())
    }

    fn lists_atomically(&self) -> bool {
        false
    }

    fn fetch(&self, key: &Key, names: &[String], visit: &mut Visitor<'_>) -> Result<()> {
        for name in names {
            match self.clock.time(|| files::read_regular(&self.segment_path(key, name))) {
                Err(error) if files::is_not_found(&error) => {}
                bytes => visit(name, bytes),
            }
        }
        Ok(())
    }

    fn put(&self, key: &Key, segments: &[Segment]) -> Result<()> {
        segments.iter().try_for_each(|segment| self.write(key, segment, Survives::Kill))
    }

    fn replace(&self, key: &Key, joined: &Segment, names: &[String]) -> Result<()> {
        self.write(key, joined, Survives::PowerLoss)?;
        for path in names.iter().map(|name| self.segment_path(key, name)) {
            match self.clock.time(|| fs::remove_file(&path)).map_err(Error::io("delete", &path)) {
                Err(error) if !files::is_not_found(&error) => return Err(error),
                _ => {}
            }
        }
        self.clock.time(|| files::trim(&self.folder(key), |_| false, 0, Duration::MAX));
        Ok(())
    }

    fn if_unclaimed(&self, key: &Key, work: &mut dyn FnMut() -> Result<()>) -> Result<bool> {
        // The lock dies with its holder. Where folders cannot be locked, everyone goes ahead.
        let claim = self.clock.time(|| File::open(self.folder(key)));
        let locked = self.clock.time(|| claim.as_ref().map(File::try_lock));
        if let Ok(Err(TryLockError::WouldBlock)) = locked {
            return Ok(false);
        }
        let outcome = work();
        // A child forked meanwhile shares the lock, so closing the file would not be enough.
        _ = self.clock.time(|| claim.and_then(|claim| claim.unlock()));
        outcome.map(|()| true)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let folders = file_names(&self.root)?.into_iter().map(|name| self.root.join(name));
        Ok(folders.filter_map(|folder| read_key(&folder)).collect())
    }

    fn locate(&self, key: &Key, name: &str) -> String {
        self.segment_path(key, name).display().to_string()
    }

    fn clock(&self) -> &WaitClock {
        &self.clock
    }
}

impl fmt::Display for FolderStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "folder {}", self.root.display())
    }
}
