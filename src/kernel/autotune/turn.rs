//! Lets one thread at a time run a tuner's trials, so that they do not spoil each other's timings.
//!
//! A mutex would not do: a child that is forked during a sweep would inherit it locked, and a
//! thread that waits for one cannot be interrupted.

use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Kernel, TuneError};

const POLL: Duration = Duration::from_millis(2);

/// The process and thread whose turn it is.
#[derive(Default)]
pub(super) struct Turns(Mutex<Option<(u32, ThreadId)>>);

/// Ends the turn when dropped.
pub(super) struct Turn<'a>(&'a Turns);

impl Turns {
    /// Waits for this thread's turn. `None` means that it has the turn already, as when a kernel
    /// calls itself.
    pub(super) fn take<C>(
        &self,
        kernel: &mut dyn Kernel<C>,
    ) -> Result<Option<Turn<'_>>, TuneError> {
        let us = (std::process::id(), thread::current().id());
        loop {
            match &mut *self.0.lock() {
                Some(holder) if *holder == us => return Ok(None),
                Some((process, _)) if *process == us.0 => {}
                holder => {
                    *holder = Some(us);
                    return Ok(Some(Turn(self)));
                }
            }
            kernel.block_on(&mut || thread::sleep(POLL));
            kernel.keep_waiting()?;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}
