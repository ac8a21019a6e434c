//! The thread that talks to the remote store, so that the job waits for it only as long as it
//! chooses to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::store::{Key, RemoteSettings, RemoteStore, Segment};
use crate::{Error, Result};

/// Writes that arrive within this time travel together.
const BATCH_WINDOW: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A server that answers this fast is healthy, and uses none of the job's patience.
const PROMPT: Duration = Duration::from_millis(50);

pub(super) struct Remote {
    pub(super) settings: RemoteSettings,
    store: Arc<dyn RemoteStore>,
    requests: Sender<Request>,
    failures: Receiver<Error>,
    waited: Duration,
    /// Whether the server has not been prompt since a wait for it ran out.
    is_stalled: Arc<AtomicBool>,
}

type Request = Box<dyn FnOnce(&mut Worker) + Send>;

/// What a wait is for, which decides how much of the job's patience it may use.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// Leaves a third for the flush at exit.
    Load,
    Exit,
    /// An explicit flush has the whole timeout to itself.
    Flush,
}

impl Remote {
    pub(super) fn start(settings: RemoteSettings) -> Result<Self> {
        let store = settings.open()?;
        let (requests, inbox) = mpsc::channel();
        let (report, failures) = mpsc::channel();
        let worker =
            Worker { store: Arc::clone(&store), report, pending: BTreeMap::new(), due: None };
        let thread = std::thread::Builder::new().name("shapewise-remote".into());
        thread.spawn(move || worker.run(&inbox)).map_err(|error| Error::Store {
            store: store.to_string(),
            cause: format!("cannot start its thread: {error}"),
        })?;
        let (waited, is_stalled) = Default::default();
        Ok(Self { settings, store, requests, failures, waited, is_stalled })
    }

    /// Runs `work` in the background. Its error is reported by [`Remote::failures`].
    pub(super) fn submit(&self, work: impl FnOnce(&mut Worker) -> Result<()> + Send + 'static) {
        _ = self.requests.send(Box::new(|worker: &mut Worker| {
            let outcome = work(worker);
            worker.report(outcome);
        }));
    }

    /// Runs `work` in the background and waits for it. Only time spent waiting for the server
    /// counts against the limit, so a large profile is not mistaken for a slow server.
    pub(super) fn call<T: Send + 'static>(
        &mut self,
        wait: Wait,
        work: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let patience = self.settings.patience;
        let limit = match wait {
            Wait::Load => (patience * 2 / 3).saturating_sub(self.waited),
            Wait::Exit => patience.saturating_sub(self.waited),
            Wait::Flush => patience,
        };
        let (reply, answer) = mpsc::channel();
        let before = self.store.time_waited();
        let is_stalled = Arc::clone(&self.is_stalled);
        let limit = if is_stalled.load(Ordering::Relaxed) { limit } else { limit.max(PROMPT) };
        _ = self.requests.send(Box::new(move |worker: &mut Worker| {
            let before = worker.store.time_waited();
            let outcome = work(worker);
            if worker.store.time_waited().saturating_sub(before) < PROMPT {
                is_stalled.store(false, Ordering::Relaxed);
            }
            _ = reply.send(outcome);
        }));
        let (outcome, waited) = loop {
            let received = answer.recv_timeout(limit.min(Duration::from_millis(10)));
            let waited = self.store.time_waited().saturating_sub(before);
            match received {
                Ok(outcome) => break (outcome, waited),
                Err(RecvTimeoutError::Timeout) if waited < limit => {}
                Err(_) => {
                    self.is_stalled.store(true, Ordering::Relaxed);
                    let cause = format!(
                        "it did not answer in time (SHAPEWISE_REDIS_TIMEOUT allows {patience:?} in all)"
                    );
                    break (Err(Error::Store { store: self.store.to_string(), cause }), waited);
                }
            }
        };
        if waited >= PROMPT.min(limit) && !matches!(wait, Wait::Flush) {
            self.waited += waited;
        }
        outcome
    }

    /// What has failed in the background since the last call.
    pub(super) fn failures(&self) -> Vec<Error> {
        self.failures.try_iter().collect()
    }
}

pub(super) struct Worker {
    pub(super) store: Arc<dyn RemoteStore>,
    report: Sender<Error>,
    /// Kept until a write succeeds, so that facts outlast an outage.
    pending: BTreeMap<Key, Vec<Segment>>,
    due: Option<Instant>,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<Request>) {
        let mut is_failing = false;
        loop {
            let request = match self.due {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match request {
                Ok(request) => request(&mut self),
                Err(RecvTimeoutError::Timeout) => {
                    let outcome = self.flush();
                    // An outage is reported once, not at each retry.
                    if !std::mem::replace(&mut is_failing, outcome.is_err()) {
                        self.report(outcome);
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return drop(self.flush()),
            }
        }
    }

    pub(super) fn queue(&mut self, key: Key, segment: Segment) {
        self.pending.entry(key).or_default().push(segment);
        self.due.get_or_insert_with(|| Instant::now() + BATCH_WINDOW);
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        while let Some(batch) = self.pending.first_entry() {
            let outcome = self.store.put(batch.key(), batch.get());
            self.due = Some(Instant::now() + RETRY_AFTER);
            outcome?;
            batch.remove();
        }
        self.due = None;
        Ok(())
    }

    fn report(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            _ = self.report.send(error);
        }
    }
}
