//! The remote store: a key is one Redis hash, so it lives on one node of a cluster, and each
//! segment is a field.

mod blobs;
mod link;

use std::fmt;

pub(super) use blobs::RedisBlobs;
use link::Link;
use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, cmd};

use super::{Key, RemoteSettings, RemoteStore, Segment, Store, Visitor, WaitClock};
use crate::{Error, Result};

const PROFILE_PREFIX: &str = "shapewise:profile:";
const CLAIM_PREFIX: &str = "shapewise:merging:";
/// How long a claim outlives a holder that was killed.
const CLAIM_MILLISECONDS: u64 = 10_000;
const SEGMENTS_PER_REQUEST: usize = 64;
/// Once the size of a key's segments is known, a read asks for about this much at a time.
const BYTES_PER_REQUEST: usize = 8 << 20;

pub(super) struct RedisStore {
    settings: RemoteSettings,
    link: Mutex<Link>,
    clock: WaitClock,
}

impl RedisStore {
    pub(super) fn new(settings: RemoteSettings) -> Self {
        Self { link: Mutex::new(Link::new(&settings)), settings, clock: WaitClock::default() }
    }

    fn request<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.with_link(|link| link.request(command))
    }

    /// Runs `work` unless another process holds `claim`, and says whether it ran.
    fn with_claim(&self, claim: &str, work: &mut dyn FnMut() -> Result<()>) -> Result<bool> {
        let mut take = cmd("SET");
        take.arg(claim).arg(1).arg("NX").arg("PX").arg(CLAIM_MILLISECONDS);
        if self.request::<Option<String>>(&take)?.is_none() {
            return Ok(false);
        }
        let outcome = work();
        let released = self.request::<u64>(cmd("DEL").arg(claim));
        outcome.and(released).map(|_| true)
    }

    fn with_link<T>(&self, work: impl FnOnce(&mut Link) -> RedisResult<T>) -> Result<T> {
        let mut link = self.link.lock();
        self.clock.time(|| work(&mut link)).map_err(|error| Error::Store {
            store: self.to_string(),
            cause: self.settings.url.redact(describe(&error)),
        })
    }
}

fn describe(error: &RedisError) -> String {
    let meaning = match error.code() {
        Some("OOM") => "it is out of memory",
        Some("READONLY") => "it is read-only",
        Some("WRONGTYPE") => "the job's key holds a value of the wrong type; delete that key",
        Some("NOAUTH") => "it needs a password",
        Some("NOPERM") => "this user lacks a permission",
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => "it refused the password",
        _ if error.kind() == redis::ErrorKind::Parse => "its answer is not Redis's protocol",
        _ if error.is_timeout() => return "it did not answer in time".into(),
        _ => return error.to_string(),
    };
    format!("{meaning} ({})", error.to_string().replace('\n', " "))
}

fn hash_name(key: &Key) -> String {
    format!("{PROFILE_PREFIX}{}", key.encoded())
}

impl Store for RedisStore {
    fn list(&self, key: &Key) -> Result<Vec<String>> {
        let names: Vec<Vec<u8>> = self.request(cmd("HKEYS").arg(hash_name(key)))?;
        Ok(names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect())
    }

    fn lists_atomically(&self) -> bool {
        true
    }

    fn fetch(&self, key: &Key, names: &[String], visit: &mut Visitor<'_>) -> Result<()> {
        let (mut rest, mut count, mut largest) = (names, SEGMENTS_PER_REQUEST, 1);
        while let Some(batch) = rest.split_off(..count.min(rest.len())).filter(|it| !it.is_empty())
        {
            let values: Vec<Option<Vec<u8>>> =
                self.request(cmd("HMGET").arg(hash_name(key)).arg(batch))?;
            let sizes = values.iter().flatten().map(Vec::len);
            largest = largest.max(sizes.sum::<usize>() / batch.len());
            count = (BYTES_PER_REQUEST / largest).clamp(SEGMENTS_PER_REQUEST, 4096);
            for (name, bytes) in batch.iter().zip(values) {
                if let Some(bytes) = bytes {
                    visit(name, Ok(bytes));
                }
            }
        }
        Ok(())
    }

    fn put(&self, key: &Key, segments: &[Segment]) -> Result<()> {
        for batch in segments.chunks(SEGMENTS_PER_REQUEST) {
            let mut command = cmd("HSET");
            command.arg(hash_name(key));
            for segment in batch {
                command.arg(&segment.name).arg(&*segment.bytes);
            }
            self.request::<u64>(&command)?;
        }
        self.renew(key)
    }

    fn replace(&self, key: &Key, joined: &Segment, names: &[String]) -> Result<()> {
        // Replicas and the append-only file keep the order of these commands.
        self.put(key, std::slice::from_ref(joined))?;
        for batch in names.chunks(1024) {
            self.request::<u64>(cmd("HDEL").arg(hash_name(key)).arg(batch))?;
        }
        Ok(())
    }

    fn if_unclaimed(&self, key: &Key, work: &mut dyn FnMut() -> Result<()>) -> Result<bool> {
        self.with_claim(&format!("{CLAIM_PREFIX}{}", key.encoded()), work)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let names = self.with_link(|link| link.scan(&format!("{PROFILE_PREFIX}*")))?;
        let key =
            |name: &Vec<u8>| Key::decode(str::from_utf8(name).ok()?.strip_prefix(PROFILE_PREFIX)?);
        Ok(names.iter().filter_map(key).collect())
    }

    fn locate(&self, key: &Key, name: &str) -> String {
        format!("{self}, field {name:?} of {}", hash_name(key))
    }

    fn clock(&self) -> &WaitClock {
        &self.clock
    }

    fn renew(&self, key: &Key) -> Result<()> {
        let Some(expiry) = self.settings.expiry else { return Ok(()) };
        let milliseconds = expiry.as_millis().max(1) as u64;
        self.request::<u64>(cmd("PEXPIRE").arg(hash_name(key)).arg(milliseconds)).map(drop)
    }
}

impl RemoteStore for RedisStore {
    fn get_values(&self, names: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        self.request(cmd("MGET").arg(names))
    }

    fn put_value(&self, name: &str, value: &[u8]) -> Result<()> {
        self.request(cmd("SET").arg(name).arg(value))
    }
}

impl fmt::Display for RedisStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.url.fmt(out)
    }
}
