//! The file of `torch.compiler.save_cache_artifacts()`, of which only the profiles are read.
//!
//! It is a CRC32 and the number 1, and then for each type of artifact its name, a count, and that
//! many keys and contents. Numbers are big-endian, and names are in Base64.

use crate::format::FormatError;
use crate::profile::Profile;

/// `pgo`.
const PROFILES: &[u8] = b"cGdv";

pub(in crate::format) fn is_bundle(bytes: &[u8]) -> bool {
    bytes.get(4..12) == Some(&1_u64.to_be_bytes())
}

pub(in crate::format) fn read(bytes: &[u8]) -> Result<Profile, FormatError> {
    let (mut rest, mut profiles) = (&bytes[12..], Vec::new());
    while !rest.is_empty() {
        let kind = field(&mut rest)?;
        for _ in 0..number(&mut rest)? {
            let (_key, content) = (field(&mut rest)?, field(&mut rest)?);
            profiles.extend((kind == PROFILES).then_some(content));
        }
    }
    if bytes[..4] != crc32fast::hash(&bytes[4..]).to_be_bytes() {
        return Err(FormatError::damaged("its checksum does not match"));
    }
    let mut joined = None::<Profile>;
    for content in profiles {
        let profile = Profile::from_pickle(content)?;
        joined.get_or_insert_default().import(&profile);
    }
    let cause = "its cache artifacts hold none; PyTorch adds one only if it has a job id";
    joined.ok_or_else(|| FormatError::Refused(cause.into()))
}

fn number(rest: &mut &[u8]) -> Result<u64, FormatError> {
    let (bytes, after) = rest.split_first_chunk().ok_or(FormatError::Truncated)?;
    *rest = after;
    Ok(u64::from_be_bytes(*bytes))
}

fn field<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], FormatError> {
    let length = usize::try_from(number(rest)?).unwrap_or(usize::MAX);
    rest.split_off(..length).ok_or(FormatError::Truncated)
}
