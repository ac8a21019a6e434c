//! Tells the user why the job is waiting. Whole lines, since many ranks may share one log.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use crate::text::printable;

const FIRST_AFTER: Duration = Duration::from_secs(3);
const THEN_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress<'a> {
    subject: &'a str,
    started: Instant,
    due: Duration,
}

impl<'a> Progress<'a> {
    pub(super) fn start(subject: &'a str, quiet: bool) -> Self {
        Self {
            subject,
            started: Instant::now(),
            due: if quiet { Duration::MAX } else { FIRST_AFTER },
        }
    }

    pub(super) fn update(&mut self, done: usize, total: usize, what: &str) {
        let elapsed = self.started.elapsed();
        if elapsed >= self.due {
            self.due = elapsed + THEN_EVERY;
            let (subject, seconds) = (printable(self.subject), elapsed.as_secs());
            say(format_args!("tuning {subject}: {done} of {total} {what} after {seconds}s"));
        }
    }
}

/// Unlike `eprintln!`, this does not panic on a closed stream.
pub(super) fn say(line: impl Display) {
    _ = std::io::stderr().write_all(format!("shapewise: {line}\n").as_bytes());
}
