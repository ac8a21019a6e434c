//! How long a store has kept its caller waiting, apart from the time spent on what it returned.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The time of finished operations, and the start of the one under way.
#[derive(Debug, Default)]
pub(crate) struct WaitClock(Mutex<(Duration, Option<Instant>)>);

impl WaitClock {
    pub(crate) fn time<T>(&self, operation: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        self.0.lock().1 = Some(start);
        let outcome = operation();
        let mut state = self.0.lock();
        *state = (state.0 + start.elapsed(), None);
        outcome
    }

    /// The operation under way is included.
    pub(crate) fn total(&self) -> Duration {
        let (finished, under_way) = *self.0.lock();
        finished + under_way.map_or(Duration::ZERO, |start| start.elapsed())
    }
}
