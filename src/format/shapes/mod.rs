//! The `.shapes` file: a checked header and a MessagePack body. `docs/format.md` specifies it.

mod body;
mod census;
mod cursor;
mod entries;
pub(super) mod records;
pub(super) mod sites;
mod strings;

use super::{FORMAT, FormatError, limits, migrate};
use crate::profile::Profile;

pub(super) const MAGIC: &[u8; 8] = b"\x89SHAPES\n";
const HEADER_BYTES: usize = 24;

impl Profile {
    /// The profile as a `.shapes` file. Equal profiles give equal bytes.
    ///
    /// Fails only if the profile passes one of the format's limits.
    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        let body = body::encode(self)?;
        limits::FILE_BYTES.check(HEADER_BYTES + body.len())?;
        census::check(&body)?;
        Ok(frame(FORMAT, &body))
    }

    /// Reads a `.shapes` file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Decoder::default().decode(bytes)
    }
}

/// Reads one file after another. The ranks of a job mostly hold the same names, which it then
/// decodes once, so that the profiles share them.
#[derive(Default)]
pub(crate) struct Decoder {
    names: strings::Recent,
}

impl Decoder {
    pub(crate) fn decode(&mut self, bytes: &[u8]) -> Result<Profile, FormatError> {
        let (format, body) = unframe(bytes)?;
        census::check(body)?;
        Ok(migrate::from(format, body::decode(format, body, &mut self.names)?))
    }
}

fn frame(version: u32, body: &[u8]) -> Vec<u8> {
    let fields = [&version.to_le_bytes()[..], &(body.len() as u64).to_le_bytes()].concat();
    [MAGIC, &fields[..], &checksum(&fields, body).to_le_bytes(), body].concat()
}

/// The number of the format, and the body.
fn unframe(bytes: &[u8]) -> Result<(u32, &[u8]), FormatError> {
    limits::FILE_BYTES.check(bytes.len())?;
    if bytes.is_empty() {
        return Err(FormatError::Empty);
    }
    if !bytes.iter().zip(MAGIC).all(|(found, expected)| found == expected) {
        return Err(FormatError::Foreign { expected: "a .shapes file" });
    }
    let (header, body) = bytes.split_first_chunk::<HEADER_BYTES>().ok_or(FormatError::Truncated)?;
    let field = |range: std::ops::Range<usize>| {
        header[range].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    };
    let (version, length, stored_checksum) = (field(8..12) as u32, field(12..20), field(20..24));
    if (body.len() as u64) < length {
        return Err(FormatError::Truncated);
    }
    if body.len() as u64 > length {
        return Err(FormatError::damaged("there are bytes after its end"));
    }
    // The checksum comes before the version, so that a flipped bit is not taken for a new format.
    if u64::from(checksum(&header[8..20], body)) != stored_checksum {
        return Err(FormatError::damaged("its checksum does not match"));
    }
    match version {
        1..=FORMAT => Ok((version, body)),
        0 => Err(FormatError::damaged("its format version is 0")),
        _ => Err(FormatError::Newer { version }),
    }
}

fn checksum(fields: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(fields);
    hasher.update(body);
    hasher.finalize()
}
