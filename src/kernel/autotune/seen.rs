//! The calls that this process has answered before, which need only a look-up.

use foldhash::HashMap;

use super::Key;
use super::planned::HOT_SHARE;
use crate::traffic::Counter;

const MOST_KEYS: usize = 4096;
/// A sweep costs about as many calls, so a shape is looked at again each time it has had these.
const REVIEW_EVERY: u64 = 100;

#[derive(Default)]
pub(super) struct Seen {
    entries: HashMap<Key, Entry>,
    calls: u64,
}

struct Entry {
    config: usize,
    counter: Counter,
    calls: u64,
    /// Whether the shape could gain from a sweep of its own.
    is_shared: bool,
}

impl Entry {
    fn count(&mut self, key: &Key) -> usize {
        self.calls += 1;
        self.counter.record(&key.shape, 0);
        self.config
    }
}

/// How busy a shape is in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Heat {
    Cold,
    /// Enough to split it from a class that this process swept.
    Hot,
    /// Enough to overrule an earlier run that left it in a class. It is far above `Hot`, so that
    /// traffic like that run's never gets here.
    Dominant,
}

impl Seen {
    /// Counts the call and returns its config, unless it is new or due for review.
    pub(super) fn answer(&mut self, key: &Key) -> Result<usize, Heat> {
        let entry = self.entries.get_mut(key).ok_or(Heat::Cold)?;
        let calls = entry.calls + 1;
        if entry.is_shared && calls.is_multiple_of(REVIEW_EVERY) {
            let share = calls as f64 / (self.calls + 1) as f64;
            if calls >= 16 * REVIEW_EVERY && share >= 4.0 * HOT_SHARE {
                return Err(Heat::Dominant);
            } else if share >= HOT_SHARE {
                return Err(Heat::Hot);
            }
        }
        self.calls += 1;
        Ok(entry.count(key))
    }

    /// Counts the call and returns its config, even if it is due for review.
    pub(super) fn count(&mut self, key: &Key) -> Option<usize> {
        let entry = self.entries.get_mut(key)?;
        self.calls += 1;
        Some(entry.count(key))
    }

    /// Counts the call, and keeps its answer.
    pub(super) fn learn(&mut self, key: &Key, config: usize, is_shared: bool, counter: Counter) {
        if self.entries.len() >= MOST_KEYS {
            let usual = self.calls / (MOST_KEYS as u64 / 2);
            self.entries.retain(|_, entry| entry.calls > usual);
        }
        counter.record(&key.shape, 0);
        self.calls += 1;
        let calls = self.entries.get(key).map_or(0, |entry| entry.calls) + 1;
        self.entries.insert(key.clone(), Entry { config, counter, calls, is_shared });
    }

    /// Makes the next call with `key` look at the records again.
    pub(super) fn forget(&mut self, key: &Key) {
        self.entries.remove(key);
    }
}
