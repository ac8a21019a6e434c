//! PyTorch's own profiles: the pickle, and the JSON envelope that holds it in Redis.

pub(super) mod artifacts;
mod census;
mod instructions;
mod machine;
mod objects;
mod writer;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::{FormatError, limits};
use crate::plan::lists::TorchRelease;
use crate::profile::Profile;

/// Every pickle since protocol 2 starts with this opcode.
pub(super) const PROTO: u8 = 0x80;
const MODULE: &str = "torch._dynamo.pgo";

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    data: String,
}

impl Profile {
    /// The profile as a `code_state_*.pkl` file that `release` loads.
    ///
    /// PyTorch has no place for callers, ranges or traffic, and cannot match superseded versions,
    /// so those are left out.
    pub fn to_torch_pickle(&self, release: TorchRelease) -> Vec<u8> {
        writer::write(self, release)
    }
}

/// Reads a pickle without running any of it. Returns the bytes after its end too.
pub(crate) fn read_pickle(bytes: &[u8]) -> Result<(Profile, &[u8]), FormatError> {
    limits::FILE_BYTES.check(bytes.len())?;
    census::check(bytes)?;
    machine::run(bytes)
}

/// A pickle as PyTorch stores it in Redis.
pub(crate) fn envelope(pickle: &[u8]) -> Vec<u8> {
    serde_json::to_vec(&Envelope { data: STANDARD.encode(pickle) }).unwrap_or_default()
}

impl Envelope {
    pub(super) fn open(self) -> Result<Profile, FormatError> {
        let pickle = STANDARD
            .decode(self.data)
            .map_err(|_| FormatError::damaged("its data is not base64"))?;
        Ok(read_pickle(&pickle)?.0)
    }
}

/// The opcodes that PyTorch's profiles use, by the names in Python's `pickletools`.
mod opcode {
    pub(super) const FRAME: u8 = 0x95;
    pub(super) const STOP: u8 = b'.';
    pub(super) const MARK: u8 = b'(';
    pub(super) const NONE: u8 = b'N';
    pub(super) const NEWTRUE: u8 = 0x88;
    pub(super) const NEWFALSE: u8 = 0x89;
    pub(super) const BININT: u8 = b'J';
    pub(super) const BININT1: u8 = b'K';
    pub(super) const BININT2: u8 = b'M';
    pub(super) const LONG1: u8 = 0x8a;
    pub(super) const LONG4: u8 = 0x8b;
    pub(super) const BINFLOAT: u8 = b'G';
    pub(super) const SHORT_BINUNICODE: u8 = 0x8c;
    pub(super) const BINUNICODE: u8 = b'X';
    pub(super) const EMPTY_TUPLE: u8 = b')';
    pub(super) const TUPLE: u8 = b't';
    pub(super) const TUPLE1: u8 = 0x85;
    pub(super) const TUPLE3: u8 = 0x87;
    pub(super) const EMPTY_DICT: u8 = b'}';
    pub(super) const SETITEM: u8 = b's';
    pub(super) const SETITEMS: u8 = b'u';
    pub(super) const GLOBAL: u8 = b'c';
    pub(super) const STACK_GLOBAL: u8 = 0x93;
    pub(super) const REDUCE: u8 = b'R';
    pub(super) const NEWOBJ: u8 = 0x81;
    pub(super) const BUILD: u8 = b'b';
    pub(super) const MEMOIZE: u8 = 0x94;
    pub(super) const BINPUT: u8 = b'q';
    pub(super) const LONG_BINPUT: u8 = b'r';
    pub(super) const BINGET: u8 = b'h';
    pub(super) const LONG_BINGET: u8 = b'j';
}
