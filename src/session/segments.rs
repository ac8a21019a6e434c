//! Reading and compacting the segments of one key, beside any number of writers and compactions.
//!
//! A segment is deleted only after a segment strictly above it was written. So every fact that was
//! ever stored is, at every instant, in some segment.
//!
//! One segment has a fixed name and outlives compactions: the notice, a copy of the tombstones. It
//! is rewritten after each removal, so a running job hears of one by reading this segment alone.

use std::collections::BTreeSet;

use crate::format::Decoder;
use crate::profile::Profile;
use crate::store::{Key, Segment, Store, content_hash};
use crate::{Error, Result};

const MOST_LISTINGS: usize = 200;
const NOTICE: &str = "removals";

/// A key with more segments than this was left by killed jobs.
const CROWDED: usize = 64;

/// What a key held.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub(crate) profile: Profile,
    /// The segments that `profile` is the join of.
    pub(crate) names: Vec<String>,
    pub(crate) bytes: usize,
    /// The hash of the notice, which is not among `names`.
    pub(crate) notice: Option<String>,
    /// Why each of the others was left out. They are never deleted.
    pub(crate) skipped: Vec<Error>,
}

pub(crate) fn encode(key: &Key, profile: &Profile) -> Result<Segment> {
    profile.to_bytes().map(Segment::new).map_err(Error::format(format!("the profile of {key}")))
}

/// The profile as a segment, and its notice if it has tombstones. The notice is written second.
pub(crate) fn encode_with_notice(
    key: &Key,
    profile: &Profile,
) -> Result<(Segment, Option<Segment>)> {
    let tombstones = Some(profile.tombstones()).filter(|it| !it.is_empty());
    let notice = tombstones.map(|it| encode(key, &it)).transpose()?;
    Ok((encode(key, profile)?, notice.map(|it| Segment { name: NOTICE.into(), ..it })))
}

/// The hash of the key's notice, if it has one.
pub(super) fn notice(store: &dyn Store, key: &Key) -> Result<Option<String>> {
    let mut hash = None;
    store.fetch(key, &[NOTICE.into()], &mut |_, bytes| {
        hash = bytes.ok().map(|it| content_hash(&it))
    })?;
    Ok(hash)
}

/// Makes one segment of those in `pending`, which this release has encoded.
pub(super) fn fold(key: &Key, pending: &mut Vec<Segment>) {
    let mut joined = Profile::new();
    pending.iter().flat_map(|it| Profile::from_bytes(&it.bytes)).for_each(|it| joined.absorb(it));
    if let Ok(joined) = encode(key, &joined) {
        pending.retain(|segment| segment.name == NOTICE);
        pending.insert(0, joined);
    }
}

/// Joins every fact that was stored under `key` before the call.
pub(crate) fn read(store: &dyn Store, key: &Key) -> Result<Contents> {
    fetch(store, key).map(Fetched::into_contents)
}

/// The part of [`read`] that needs the store.
pub(super) fn fetch(store: &dyn Store, key: &Key) -> Result<Fetched> {
    let mut fetched = Fetched::default();
    let mut handled = BTreeSet::new();
    let mut previous: Option<BTreeSet<String>> = None;
    let mut missed_twice = BTreeSet::new();
    for _ in 0..MOST_LISTINGS {
        let listing: BTreeSet<String> = store.list(key)?.into_iter().collect();
        let wanted: Vec<String> = listing.difference(&handled).cloned().collect();
        store.fetch(key, &wanted, &mut |name, bytes| {
            handled.insert(name.to_owned());
            match bytes {
                Ok(bytes) => fetched.add(name, store.locate(key, name), bytes),
                Err(error) => fetched.contents.skipped.push(error),
            }
        })?;
        // A name that is listed again and again and never found is no compaction's doing.
        for name in
            wanted.iter().filter(|name| previous.as_ref().is_some_and(|p| p.contains(*name)))
        {
            if !handled.contains(name) && !missed_twice.insert(name.clone()) {
                handled.insert(name.clone());
                let cause = "it is listed but cannot be read".into();
                let error = Error::Store { store: store.locate(key, name), cause };
                fetched.contents.skipped.push(error);
            }
        }
        // A listing that races a compaction can miss both the join and its inputs. The next one
        // then lacks a name or brings the join. Names that are merely new hide nothing.
        let is_whole = store.lists_atomically() || previous.is_some_and(|p| p.is_subset(&listing));
        if is_whole && listing.is_subset(&handled) {
            return Ok(fetched);
        }
        previous = Some(listing);
    }
    let cause = format!("{key} kept changing while it was read, so some facts may be missing");
    fetched.contents.skipped.push(Error::Store { store: store.to_string(), cause });
    Ok(fetched)
}

/// A key's segments, joined but for the largest. That is most of the profile as a rule, and the
/// job's own thread decodes it a sixth faster than the store's, whose heap grows a page at a time.
#[derive(Default)]
pub(super) struct Fetched {
    contents: Contents,
    decoder: Decoder,
    largest: Option<Undecoded>,
}

struct Undecoded {
    name: String,
    origin: String,
    bytes: Vec<u8>,
}

impl Fetched {
    pub(super) fn into_contents(mut self) -> Contents {
        self.decode_largest();
        self.contents
    }

    pub(super) fn compaction_if_crowded(&mut self, key: &Key) -> Option<Compaction> {
        (self.contents.names.len() >= CROWDED).then(|| self.decode_largest())?;
        self.contents.profile.trim_runs();
        let joined = encode(key, &self.contents.profile).ok()?;
        Some(Compaction { joined, names: self.contents.names.clone() })
    }

    fn add(&mut self, name: &str, origin: String, bytes: Vec<u8>) {
        self.contents.bytes += bytes.len();
        if name == NOTICE {
            self.contents.notice = Some(content_hash(&bytes));
        }
        let segment = Undecoded { name: name.into(), origin, bytes };
        if self.largest.as_ref().is_some_and(|it| it.bytes.len() >= segment.bytes.len()) {
            self.decode(segment);
        } else {
            self.decode_largest();
            self.largest = Some(segment);
        }
    }

    fn decode_largest(&mut self) {
        if let Some(segment) = self.largest.take() {
            self.decode(segment);
        }
    }

    fn decode(&mut self, Undecoded { name, origin, bytes }: Undecoded) {
        match self.decoder.decode(&bytes) {
            Ok(profile) => {
                self.contents.profile.absorb(profile);
                self.contents.names.extend((name != NOTICE).then_some(name));
            }
            Err(cause) => self.contents.skipped.push(Error::Format { origin, cause }),
        }
    }
}

/// The join of segments that were read, ready to take their place.
pub(super) struct Compaction {
    joined: Segment,
    names: Vec<String>,
}

impl Compaction {
    pub(super) fn unless_claimed(self, store: &dyn Store, key: &Key) -> Result<()> {
        store.if_unclaimed(key, &mut || replace(store, key, &self.joined, &self.names)).map(drop)
    }
}

/// Stores `joined` and deletes the segments `names`, all of which it must cover.
pub(crate) fn replace(
    store: &dyn Store,
    key: &Key,
    joined: &Segment,
    names: &[String],
) -> Result<()> {
    if names == [joined.name.as_str()] {
        return Ok(());
    }
    let below: Vec<String> = names.iter().filter(|name| **name != joined.name).cloned().collect();
    store.replace(key, joined, &below)
}

/// The job-end merge. Of the ranks that end together, one does it and the rest return at once.
pub(crate) fn compact_unless_claimed(store: &dyn Store, key: &Key) -> Result<()> {
    // Whoever finds the claim taken relies on its holder to look again afterwards.
    let mut unreadable = 0;
    for _ in 0..3 {
        if store.list(key)?.iter().filter(|name| *name != NOTICE).count() <= 1 + unreadable {
            break;
        }
        let claimed = store.if_unclaimed(key, &mut || {
            let mut contents = read(store, key)?;
            unreadable = contents.skipped.len();
            if contents.names.len() < 2 {
                return Ok(());
            }
            contents.profile.trim_runs();
            replace(store, key, &encode(key, &contents.profile)?, &contents.names)
        })?;
        if !claimed {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fmt;

    use parking_lot::Mutex;

    use super::*;
    use crate::store::{FolderStore, Visitor, WaitClock};
    use crate::{CodeId, FrameStateSizeEntry};

    /// A real folder whose first listings are scripted, as if they had raced a compaction.
    struct Racing(FolderStore, Mutex<Vec<Vec<String>>>);

    impl Store for Racing {
        fn list(&self, key: &Key) -> Result<Vec<String>> {
            self.1.lock().pop().map_or_else(|| self.0.list(key), Ok)
        }
        fn lists_atomically(&self) -> bool {
            false
        }
        fn fetch(&self, key: &Key, names: &[String], visit: &mut Visitor<'_>) -> Result<()> {
            self.0.fetch(key, names, visit)
        }
        fn put(&self, key: &Key, segments: &[Segment]) -> Result<()> {
            self.0.put(key, segments)
        }
        fn replace(&self, key: &Key, joined: &Segment, names: &[String]) -> Result<()> {
            self.0.replace(key, joined, names)
        }
        fn if_unclaimed(&self, key: &Key, work: &mut dyn FnMut() -> Result<()>) -> Result<bool> {
            self.0.if_unclaimed(key, work)
        }
        fn keys(&self) -> Result<Vec<Key>> {
            self.0.keys()
        }
        fn locate(&self, key: &Key, name: &str) -> String {
            self.0.locate(key, name)
        }
        fn clock(&self) -> &WaitClock {
            self.0.clock()
        }
    }

    impl fmt::Display for Racing {
        fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.fmt(out)
        }
    }

    /// Reads a folder with one segment, through `listings`, last first.
    fn read_through(listings: Vec<Vec<String>>) -> Contents {
        let folder = tempfile::tempdir().unwrap();
        let store = Racing(FolderStore::new(folder.path().into()), Mutex::new(listings));
        let key = Key { job: "job".into(), tag: String::new(), group: String::new() };
        let mut profile = Profile::new();
        profile.record(&CodeId::new("f"), "n", &FrameStateSizeEntry::scalar(1));
        store.put(&key, &[encode(&key, &profile).unwrap()]).unwrap();
        read(&store, &key).unwrap()
    }

    #[test]
    fn listings_that_miss_the_join_are_not_believed() {
        for listings in [vec![vec![]], vec![vec!["gone".into()]], vec![vec![], vec!["gone".into()]]]
        {
            let contents = read_through(listings);
            assert_eq!((contents.profile.entry_count(), contents.skipped.len()), (1, 0));
        }
    }

    #[test]
    fn a_key_that_never_settles_is_reported() {
        let contents = read_through((0..MOST_LISTINGS).map(|n| vec![n.to_string()]).collect());
        assert!(contents.skipped[0].to_string().contains("kept changing"));
    }
}
