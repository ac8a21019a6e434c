//! The payloads of the kinds of record that this release knows.
//!
//! Each is a MessagePack value. A later release may add fields to a map, and this one passes over
//! them; a payload that cannot be read is kept like one of an unknown kind.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::limits;
use crate::profile::Record;

impl Record {
    /// `None` if the value is too large to store.
    pub(crate) fn encode(generation: u64, value: &impl Serialize) -> Option<Self> {
        let payload = rmp_serde::to_vec_named(value).ok()?;
        limits::RECORD_BYTES.check(payload.len()).ok()?;
        Some(Self { generation, payload: payload.into() })
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self) -> Option<T> {
        let mut input = rmp_serde::Deserializer::from_read_ref(&self.payload);
        input.set_max_depth(limits::NESTING.most);
        T::deserialize(&mut input).ok()
    }
}
