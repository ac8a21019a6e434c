//! How long a job may still wait for one store.
//!
//! A store that does not answer costs the job its timeout once, in all. One that answers slowly is
//! waited for at the start and at the end, and is written to in the background in between. And no
//! wait is held against a store that has since been prompt, however long the job lives.

use std::time::Duration;

/// A store that answers this fast is healthy, and uses none of the budget.
const PROMPT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// A load or a save, which leaves a third of the timeout for the exit.
    Running,
    Exit,
    /// An explicit flush has the whole timeout to itself.
    Flush,
}

#[derive(Default)]
pub(super) struct Budget {
    spent: Duration,
    /// Whether a wait has run out, and nothing has succeeded since.
    pub(super) is_stalled: bool,
}

impl Budget {
    pub(super) fn limit(&self, wait: Wait, timeout: Duration) -> Duration {
        match (wait, self.is_stalled) {
            (Wait::Running, true) => (timeout * 2 / 3).saturating_sub(self.spent),
            (Wait::Running, false) => (timeout * 2 / 3).saturating_sub(self.spent).max(PROMPT),
            (Wait::Exit, true) => timeout.saturating_sub(self.spent),
            (Wait::Exit | Wait::Flush, _) => timeout,
        }
    }

    pub(super) fn charge(&mut self, waited: Duration, ran_out: bool) {
        self.is_stalled |= ran_out;
        if ran_out || waited >= PROMPT {
            self.spent += waited;
        }
    }

    /// The store has done something in this time, whether or not the job waited for it.
    pub(super) fn note_success(&mut self, took: Duration) {
        self.is_stalled = false;
        if took < PROMPT {
            self.spent = Duration::ZERO;
        }
    }
}
