//! The thread that talks to one store, so that the job waits for it only as long as it chooses to.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::budget::{Budget, Wait};
use super::journal::Journal;
use super::segments::{self, Contents};
use crate::profile::Profile;
use crate::store::{Key, Segment, Store};
use crate::{Error, Result};

/// Writes that arrive within this time travel together.
const BATCH_WINDOW: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// More unwritten segments than this are joined, so that an outage costs no more memory than the facts.
const MOST_PENDING: usize = 64;

/// The session's end of the thread.
pub(super) struct Worker {
    link: Arc<Link>,
    requests: Sender<Request>,
    timeout: Duration,
    /// The variable that sets the timeout.
    setting: &'static str,
}

/// What the session and the thread share.
pub(super) struct Link {
    pub(super) store: Arc<dyn Store>,
    journal: Arc<Mutex<Journal>>,
    /// Never held during I/O.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Kept until a write succeeds, so that facts outlast an outage.
    pending: BTreeMap<Key, Vec<Segment>>,
    /// The keys in use, each with the hash of the last notice of removals that the session has.
    watched: BTreeMap<Key, Option<String>>,
    /// Removals that the session has not taken yet.
    removals: BTreeMap<Key, Profile>,
    due: Option<Instant>,
    budget: Budget,
    is_failing: bool,
    failure: Option<Error>,
}

type Request = Box<dyn FnOnce(&Link) + Send>;

impl Worker {
    pub(super) fn start(
        store: Arc<dyn Store>,
        journal: Arc<Mutex<Journal>>,
        (timeout, setting): (Duration, &'static str),
    ) -> Result<Self> {
        let link = Arc::new(Link { store, journal, state: Mutex::default() });
        let ((requests, inbox), theirs) = (mpsc::channel(), Arc::clone(&link));
        let thread = std::thread::Builder::new().name("shapewise-store".into());
        thread.spawn(move || theirs.run(&inbox)).map_err(|error| Error::Store {
            store: link.store.to_string(),
            cause: format!("cannot start its thread: {error}"),
        })?;
        Ok(Self { link, requests, timeout, setting })
    }

    /// Reads a key, and watches it for removals from then on. One that killed jobs have left
    /// crowded is compacted afterwards, when there is more time than at exit.
    pub(super) fn load(&self, key: &Key) -> Result<Contents> {
        self.watch(key, None);
        let (to_read, requests) = (key.clone(), self.requests.clone());
        let fetched = self.call(Wait::Running, move |link| {
            let mut fetched = segments::fetch(&*link.store, &to_read)?;
            let compaction = fetched.compaction_if_crowded(&to_read);
            _ = requests.send(in_background(move |link| {
                compaction.map_or(Ok(()), |it| it.unless_claimed(&*link.store, &to_read))?;
                link.store.renew(&to_read)
            }));
            Ok(fetched)
        })?;
        let contents = fetched.into_contents();
        self.watch(key, contents.notice.clone());
        Ok(contents)
    }

    pub(super) fn watch(&self, key: &Key, notice: Option<String>) {
        self.link.state.lock().watched.insert(key.clone(), notice);
    }

    pub(super) fn watch_only(&self, keys: &[Key]) {
        let mut state = self.link.state.lock();
        state.watched.retain(|key, _| keys.contains(key));
        state.removals.retain(|key, _| keys.contains(key));
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.link.state.lock().pending.is_empty()
    }

    /// Adds a segment to the next flush, in place of one of the same name.
    pub(super) fn queue(&self, key: &Key, segment: Segment) {
        let mut state = self.link.state.lock();
        let pending = state.pending.entry(key.clone()).or_default();
        pending.retain(|earlier| earlier.name != segment.name);
        pending.push(segment);
        if pending.len() > MOST_PENDING {
            segments::fold(key, pending);
        }
    }

    /// Has the thread flush in a moment.
    pub(super) fn flush_later(&self) {
        self.flush_after(BATCH_WINDOW);
    }

    pub(super) fn flush_soon(&self) {
        self.flush_after(Duration::ZERO);
    }

    fn flush_after(&self, delay: Duration) {
        let mut state = self.link.state.lock();
        if state.due.is_none() {
            state.due = Some(Instant::now() + delay);
            _ = self.requests.send(Box::new(|_| ()));
        }
    }

    /// Flushes while the job waits, unless the store has used up its budget.
    pub(super) fn flush_now(&self) -> Result<()> {
        let limit = self.limit(Wait::Running);
        self.wait(limit, Link::flush).unwrap_or_else(|| {
            self.flush_later();
            // A wait that was short to begin with proves nothing.
            if limit > self.timeout / 3 { Err(self.timed_out()) } else { Ok(()) }
        })
    }

    /// Runs `work` on the thread, and waits for it.
    pub(super) fn call<T: Send + 'static>(
        &self,
        wait: Wait,
        work: impl FnOnce(&Link) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.wait(self.limit(wait), work).unwrap_or_else(|| {
            self.flush_later();
            Err(self.timed_out())
        })
    }

    /// Compacts, and waits for that while the timeout lasts, less `used`. Nothing is lost if the
    /// process ends first, so slowness is no error.
    pub(super) fn compact(&self, keys: Vec<Key>, used: Option<Duration>) -> Result<()> {
        let work = move |link: &Link| {
            keys.iter().try_for_each(|key| segments::compact_unless_claimed(&*link.store, key))
        };
        match used {
            Some(used) => {
                self.wait_free(self.timeout.saturating_sub(used), work).0.unwrap_or(Ok(()))
            }
            None if self.is_in_trouble() => Ok(()),
            None => Ok(_ = self.requests.send(in_background(work))),
        }
    }

    /// Whether the store may not have heard from this process, nor this process from it.
    pub(super) fn is_in_trouble(&self) -> bool {
        let state = self.link.state.lock();
        state.is_failing || state.budget.is_stalled
    }

    /// What has failed in the background since the last call.
    pub(super) fn take_failure(&self) -> Option<Error> {
        self.link.state.lock().failure.take()
    }

    pub(super) fn take_removals(&self) -> BTreeMap<Key, Profile> {
        mem::take(&mut self.link.state.lock().removals)
    }

    fn limit(&self, wait: Wait) -> Duration {
        self.link.state.lock().budget.limit(wait, self.timeout)
    }

    /// Waits, and charges that to the budget.
    fn wait<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce(&Link) -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let (outcome, waited) = self.wait_free(limit, work);
        self.link.state.lock().budget.charge(waited, outcome.is_none());
        outcome
    }

    /// Only time spent waiting for the store counts against the limit, so a large profile is not
    /// mistaken for a slow store.
    fn wait_free<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce(&Link) -> Result<T> + Send + 'static,
    ) -> (Option<Result<T>>, Duration) {
        if limit.is_zero() {
            return (None, limit);
        }
        let (clock, (reply, answer)) = (self.link.store.clock(), mpsc::sync_channel(1));
        let before = clock.total();
        _ = self.requests.send(Box::new(move |link| _ = reply.send(link.attempt(work))));
        loop {
            let received = answer.recv_timeout(limit.min(Duration::from_millis(10)));
            let waited = clock.total().saturating_sub(before);
            if !matches!(received, Err(RecvTimeoutError::Timeout)) || waited >= limit {
                return (received.ok(), waited);
            }
        }
    }

    fn timed_out(&self) -> Error {
        let (setting, timeout) = (self.setting, self.timeout);
        let cause = format!("it did not answer in time ({setting} allows {timeout:?})");
        Error::Store { store: self.link.store.to_string(), cause }
    }
}

fn in_background(work: impl FnOnce(&Link) -> Result<()> + Send + 'static) -> Request {
    Box::new(|link| {
        if let Err(error) = work(link) {
            link.state.lock().failure.get_or_insert(error);
        }
    })
}

impl Link {
    fn run(&self, inbox: &Receiver<Request>) {
        loop {
            let due = self.state.lock().due;
            let request = match due {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match request {
                Ok(request) => request(self),
                Err(RecvTimeoutError::Timeout) => in_background(|it| it.attempt(Self::flush))(self),
                Err(RecvTimeoutError::Disconnected) => return drop(due.map(|_| self.flush())),
            }
        }
    }

    /// Runs `work`, and takes note of the store's health.
    fn attempt<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let before = self.store.clock().total();
        let outcome = work(self);
        let mut state = self.state.lock();
        state.is_failing = outcome.is_err();
        if outcome.is_ok() {
            state.budget.note_success(self.store.clock().total().saturating_sub(before));
        }
        outcome
    }

    /// Writes all that is pending, and looks for removals.
    pub(super) fn flush(&self) -> Result<()> {
        let (pending, watched) = {
            let mut state = self.state.lock();
            state.due = None;
            (state.pending.clone(), state.watched.clone())
        };
        let flush = || {
            for (key, written) in pending {
                self.store.put(&key, &written)?;
                let mut state = self.state.lock();
                let left = state.pending.entry(key.clone()).or_default();
                left.retain(|it| !written.iter().any(|done| Arc::ptr_eq(&done.bytes, &it.bytes)));
                state.pending.retain(|_, left| !left.is_empty());
            }
            watched.iter().try_for_each(|(key, notice)| self.look_for_removals(key, notice))
        };
        flush().inspect_err(|_| self.state.lock().due = Some(Instant::now() + RETRY_AFTER))
    }

    /// The thread stores again what a removal has cost, since the job may be killed before the
    /// session next looks.
    fn look_for_removals(&self, key: &Key, known: &Option<String>) -> Result<()> {
        let notice = segments::notice(&*self.store, key)?;
        if notice.is_some() && notice != *known {
            let removals = segments::read(&*self.store, key)?.profile.tombstones();
            let mut state = self.state.lock();
            state.removals.entry(key.clone()).or_default().absorb(removals);
            state.watched.insert(key.clone(), notice);
        }
        let Some(removals) = self.state.lock().removals.get(key).cloned() else { return Ok(()) };
        let journal = self.journal.lock().clone();
        let kept = journal.replay(&removals);
        if kept == removals.blank() {
            return Ok(());
        }
        self.store.put(key, &[segments::encode(key, &kept)?])
    }
}
