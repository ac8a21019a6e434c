//! Where profiles are kept. A key holds a set of immutable segments, each named by a hash of its
//! content; the profile is their join. Stores move those bytes and know nothing of what they mean.

pub(crate) mod blobs;
mod clock;
mod folder;
#[cfg(feature = "redis")]
mod redis;
mod redis_url;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use clock::WaitClock;
pub(crate) use folder::FolderStore;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
pub(crate) use redis_url::RedisUrl;
use twox_hash::XxHash3_128;

use crate::Result;

pub(crate) trait Store: fmt::Display + Send + Sync {
    /// The names of the segments under `key`.
    fn list(&self, key: &Key) -> Result<Vec<String>>;

    /// Whether a listing shows one instant, and so cannot miss both a join and its inputs.
    fn lists_atomically(&self) -> bool;

    /// Hands over each named segment that still exists, holding few in memory at a time.
    fn fetch(&self, key: &Key, names: &[String], visit: &mut Visitor<'_>) -> Result<()>;

    /// Adds segments, overwriting any of the same name.
    fn put(&self, key: &Key, segments: &[Segment]) -> Result<()>;

    /// Deletes segments, once `joined`, which replaces them, is safe from a crash.
    fn replace(&self, key: &Key, joined: &Segment, names: &[String]) -> Result<()>;

    /// Runs `work` unless another process is running its own for `key`. This only saves effort:
    /// concurrent compactions are safe.
    fn if_unclaimed(&self, key: &Key, work: &mut dyn FnMut() -> Result<()>) -> Result<bool>;

    /// Every key that has segments.
    fn keys(&self) -> Result<Vec<Key>>;

    /// Where a segment is, for messages.
    fn locate(&self, key: &Key, name: &str) -> String;

    /// Postpones the expiry of `key`, if it has one.
    fn renew(&self, _key: &Key) -> Result<()> {
        Ok(())
    }

    fn clock(&self) -> &WaitClock;
}

pub(crate) type Visitor<'a> = dyn FnMut(&str, Result<Vec<u8>>) + 'a;

/// A store across a network, which PyTorch may use too.
pub(crate) trait RemoteStore: Store {
    /// Reads plain values, such as PyTorch's.
    fn get_values(&self, names: &[String]) -> Result<Vec<Option<Vec<u8>>>>;

    fn put_value(&self, name: &str, value: &[u8]) -> Result<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RemoteSettings {
    pub(crate) url: RedisUrl,
    pub(crate) expiry: Option<Duration>,
    /// How long a job may wait for the server in all.
    pub(crate) patience: Duration,
}

impl RemoteSettings {
    /// The store, which connects when it is first used.
    pub(crate) fn open(&self) -> Result<Arc<dyn RemoteStore>> {
        #[cfg(feature = "redis")]
        return Ok(Arc::new(redis::RedisStore::new(self.clone())));
        #[cfg(not(feature = "redis"))]
        Err(self.unsupported())
    }

    /// The same for blobs, which may take `cap` bytes there.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(crate) fn open_blobs(&self, cap: u64) -> Result<Arc<dyn blobs::Blobs>> {
        #[cfg(feature = "redis")]
        return Ok(Arc::new(redis::RedisBlobs {
            redis: redis::RedisStore::new(self.clone()),
            cap,
        }));
        #[cfg(not(feature = "redis"))]
        Err(self.unsupported())
    }

    #[cfg(not(feature = "redis"))]
    fn unsupported(&self) -> crate::Error {
        let cause = "this build of Shapewise lacks the `redis` feature".into();
        crate::Error::Store { store: self.url.to_string(), cause }
    }
}

/// Names one profile.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub(crate) job: String,
    pub(crate) tag: String,
    pub(crate) group: String,
}

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/');

impl Key {
    /// `job:tag:group`, percent-encoded so that no two keys give the same text.
    fn encoded(&self) -> String {
        let parts = [&self.job, &self.tag, &self.group];
        parts.map(|part| utf8_percent_encode(part, ESCAPED).to_string()).join(":")
    }

    fn decode(text: &str) -> Option<Self> {
        let mut parts = text.split(':').map(|part| percent_decode_str(part).decode_utf8().ok());
        let mut next = || parts.next().flatten().map(String::from);
        Some(Self { job: next()?, tag: next()?, group: next()? })
            .filter(|key| key.encoded() == text)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "job {:?}", self.job)?;
        for (name, value) in [("tag", &self.tag), ("group", &self.group)] {
            if !value.is_empty() {
                write!(out, ", {name} {value:?}")?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) name: String,
    pub(crate) bytes: Arc<[u8]>,
}

impl Segment {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self { name: content_hash(&bytes), bytes: bytes.into() }
    }

    /// Its name, unless it is one of the few that are overwritten in place.
    pub(crate) fn hash(&self) -> String {
        content_hash(&self.bytes)
    }
}

/// 128 bits, in hex.
pub(crate) fn content_hash(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}
