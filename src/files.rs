//! Bounded reads and all-or-nothing writes of single files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::format::limits;
use crate::{Error, Result};

pub(crate) const TEMPORARY_PREFIX: &str = ".shapewise-";

/// Reads a file, unless it is larger than any profile may be.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let check = |length| limits::FILE_BYTES.check(length).map_err(Error::format(path.display()));
    let file = File::open(path).map_err(Error::io("read", path))?;
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    check(usize::try_from(length).unwrap_or(usize::MAX))?;
    let mut bytes = Vec::with_capacity(length as usize + 1);
    // A pipe has no length to check beforehand.
    let mut bounded = file.take(limits::FILE_BYTES.most as u64 + 1);
    bounded.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    check(bytes.len())?;
    Ok(bytes)
}

/// Reads a file that was found and not named by the user, and so must not be a pipe that blocks.
pub(crate) fn read_regular(path: &Path) -> Result<Vec<u8>> {
    if path.metadata().map_err(Error::io("read", path))?.is_file() {
        read(path)
    } else {
        Err(Error::io("read", path)(io::Error::other("it is not a regular file")))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Survives {
    /// The death of the process.
    Kill,
    /// A loss of power too, at the price of waiting for the disk.
    PowerLoss,
}

/// Writes a file so that a reader sees all of it or none.
pub(crate) fn write(path: &Path, bytes: &[u8], survives: Survives) -> Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    let write = || {
        // `create_new` leaves the permissions to the umask, so that users can share a folder.
        let mut builder = tempfile::Builder::new();
        let mut file =
            builder.prefix(TEMPORARY_PREFIX).make_in(folder, |path| File::create_new(path))?;
        file.as_file_mut().write_all(bytes)?;
        if survives == Survives::PowerLoss {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if survives == Survives::PowerLoss {
            // Not every system can sync a folder.
            _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        Ok(())
    };
    write().map_err(Error::io("write", path))
}

pub(crate) fn is_not_found(error: &Error) -> bool {
    // On NFS, a file that another host deleted is a stale handle.
    use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
    matches!(error, Error::Io { cause, .. } if matches!(cause.kind(), NotFound | StaleNetworkFileHandle))
}
