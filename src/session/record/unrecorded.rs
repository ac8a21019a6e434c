//! Word that a run could not record, so that `shapewise check` does not take an older one for it.
//!
//! It cannot be in the store, which is what failed. It is an empty file in the temporary folder,
//! which a full disk still has room for, and its time is when the run started.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use crate::Config;
use crate::profile::digest;

pub(crate) struct Note(PathBuf);

impl Note {
    pub(crate) fn of(config: &Config) -> Option<Self> {
        let (key, home) = (config.key()?, config.home.as_ref().or(config.dir.as_ref())?);
        let name = digest([&key.job, &key.tag, &key.group, &*home.to_string_lossy()]);
        Some(Self(std::env::temp_dir().join(format!("shapewise-unrecorded-{name:016x}"))))
    }

    pub(crate) fn leave(&self, started_unix_micros: u64) {
        if self.started().is_none_or(|earlier| earlier < started_unix_micros) {
            // A link that someone has put there is removed, and not followed.
            _ = fs::remove_file(&self.0);
            let time = UNIX_EPOCH + Duration::from_micros(started_unix_micros);
            _ = File::create_new(&self.0).and_then(|file| file.set_modified(time));
        }
    }

    /// When the latest run that could not record started.
    pub(crate) fn started(&self) -> Option<u64> {
        let time = self.0.symlink_metadata().ok()?.modified().ok()?;
        Some(time.duration_since(UNIX_EPOCH).ok()?.as_micros() as u64)
    }
}
