//! A profile and its code as one file, such as for a container's image.
//!
//! It is a row of parts, each a name of 16 bytes, a length of 8 and that many bytes. The first is named
//! by the signature and is the profile, the next are blobs as they are sealed, and zeros end the file.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blob_names;
use crate::format::limits;
use crate::store::Key;
use crate::store::blobs::{Address, Blobs, Name};
use crate::{Error, Profile, Result};

const SIGNATURE: &[u8; 16] = b"SHAPEWISE BUNDL\x01";
const NO_BLOB: Name = Name(0);

/// Writes `profile` with those of its blobs that a store has, and returns how many none had.
pub(crate) fn write(
    profile: &Profile,
    job: &Key,
    stores: &[Arc<dyn Blobs>],
    out: &mut dyn Write,
) -> io::Result<usize> {
    let mut part = |name: Name, length: u64, content: &mut dyn Read| {
        out.write_all(&name.0.to_le_bytes())?;
        out.write_all(&length.to_le_bytes())?;
        io::copy(content, out).map(drop)
    };
    let bytes = profile.to_bytes().map_err(io::Error::other)?;
    part(Name(u128::from_le_bytes(*SIGNATURE)), bytes.len() as u64, &mut &bytes[..])?;
    let mut missing = 0;
    'blobs: for name in blob_names(profile) {
        for store in stores {
            let mut spool = tempfile::spooled_tempfile(16 << 20);
            if store.read(&Address::new(job, name), &mut spool).map_err(io::Error::other)? {
                let length = spool.stream_position()?;
                spool.rewind()?;
                part(name, length, &mut spool)?;
                continue 'blobs;
            }
        }
        missing += 1;
    }
    part(NO_BLOB, 0, &mut io::empty()).map(|()| missing)
}

/// A bundle that has been found whole.
pub(crate) struct Bundle {
    path: PathBuf,
    file: File,
    /// Each part's name, offset and length.
    parts: Vec<(Name, u64, u64)>,
}

impl Bundle {
    /// `None` if it is another kind of file.
    pub(crate) fn open(path: &Path) -> Result<Option<Self>> {
        let mut start = [0; SIGNATURE.len()];
        let file = path.is_file().then(|| File::open(path).ok()).flatten();
        let Some(mut file) = file else { return Ok(None) };
        if file.read_exact(&mut start).is_err() || start != *SIGNATURE {
            return Ok(None);
        }
        let parts = list_parts(&mut file).map_err(Error::io("read the bundle", path))?;
        Ok(Some(Self { path: path.into(), file, parts }))
    }

    pub(crate) fn profile(&self) -> Result<Profile> {
        let (_, offset, length) = self.parts[0];
        let origin = || Error::format(self.path.display());
        limits::FILE_BYTES.check(usize::try_from(length).unwrap_or(usize::MAX)).map_err(origin())?;
        let mut bytes = Vec::new();
        self.part(offset, length)?
            .read_to_end(&mut bytes)
            .map_err(Error::io("read", &self.path))?;
        Profile::parse(&bytes).map_err(origin())
    }

    /// Copies the blobs, still sealed, and returns how many they are.
    pub(crate) fn copy_blobs(&self, job: &Key, stores: &[Arc<dyn Blobs>]) -> Result<usize> {
        for &(name, offset, length) in &self.parts[1..] {
            for store in stores {
                store.write(&Address::new(job, name), length, &mut self.part(offset, length)?)?;
            }
        }
        Ok(self.parts.len() - 1)
    }

    fn part(&self, offset: u64, length: u64) -> Result<impl Read> {
        (&self.file).seek(io::SeekFrom::Start(offset)).map_err(Error::io("read", &self.path))?;
        Ok((&self.file).take(length))
    }
}

fn list_parts(file: &mut File) -> io::Result<Vec<(Name, u64, u64)>> {
    let (size, mut offset, mut parts) = (file.metadata()?.len(), 0u64, Vec::new());
    loop {
        let (mut name, mut length) = ([0; 16], [0; 8]);
        let start = offset.checked_add(24).filter(|start| *start <= size);
        let start = start.ok_or_else(|| io::Error::other("it is cut short"))?;
        file.seek(io::SeekFrom::Start(offset))?;
        file.read_exact(&mut name).and_then(|()| file.read_exact(&mut length))?;
        let (name, length) = (Name(u128::from_le_bytes(name)), u64::from_le_bytes(length));
        if name == NO_BLOB {
            return if start == size { Ok(parts) } else { Err(io::Error::other("it is damaged")) };
        }
        limits::FUNCTIONS
            .check(parts.len())
            .map_err(|_| io::Error::other("it has too many parts"))?;
        parts.push((name, start, length));
        offset = start.saturating_add(length);
    }
}
