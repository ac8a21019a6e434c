//! Waiting for a transfer of unknown size, for as long as it is worth it.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// A store that moves less than this in a second is slower than compiling.
const LEAST_BYTES_PER_SECOND: f64 = 1e6;
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// How far a transfer has come, and whether anyone still wants it.
#[derive(Default)]
pub(super) struct Progress {
    bytes: AtomicU64,
    steps: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Progress {
    /// Notes that a whole request has been dealt with.
    pub(super) fn step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }

    fn add(&self, bytes: usize) -> io::Result<usize> {
        self.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        if self.is_abandoned.load(Ordering::Relaxed) {
            Err(io::ErrorKind::TimedOut.into())
        } else {
            Ok(bytes)
        }
    }

    /// The answer, unless nothing has moved for `timeout`, or one request has taken longer than
    /// `timeout` and a second for each megabyte.
    pub(super) fn wait<T>(&self, answer: &Receiver<T>, timeout: Duration) -> Option<T> {
        let read = || (self.steps.load(Ordering::Relaxed), self.bytes.load(Ordering::Relaxed));
        let (mut request, mut movement) = ((read(), Instant::now()), (read(), Instant::now()));
        loop {
            match answer.recv_timeout(LOOK_EVERY) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.ok(),
            }
            let now = (read(), Instant::now());
            if now.0 != movement.0 {
                movement = now;
            }
            if now.0.0 != request.0.0 {
                request = now;
            }
            let earned = (now.0.1 - request.0.1) as f64 / LEAST_BYTES_PER_SECOND;
            if movement.1.elapsed() > timeout
                || request.1.elapsed() > timeout + Duration::from_secs_f64(earned)
            {
                return None;
            }
        }
    }
}

/// Does `work` on a thread of its own, which is left behind if it stalls.
pub(super) fn within<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce(&Progress) -> T + Send + 'static,
) -> Option<T> {
    let (progress, (sender, answer)) = (Arc::new(Progress::default()), mpsc::channel());
    let shared = Arc::clone(&progress);
    let thread = thread::Builder::new().name("shapewise-code".into());
    thread.spawn(move || sender.send(work(&shared))).ok()?;
    let outcome = progress.wait(&answer, timeout);
    progress.is_abandoned.store(true, Ordering::Relaxed);
    outcome
}

/// A reader or writer that reports to a [`Progress`].
pub(super) struct Counted<'a, T>(pub(super) T, pub(super) &'a Progress);

impl<T: Read> Read for Counted<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.add(self.0.read(buffer)?)
    }
}

impl<T: Write> Write for Counted<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.add(self.0.write(bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
