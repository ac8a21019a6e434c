//! Tells a signal that was sent to our whole process group from one that was sent to us alone.
//!
//! The command is in our group, so it has had the first kind already. The kernel does not say which
//! kind a signal is. So an idle process waits in the group with its signals blocked: if it holds the
//! same signal from the same sender, then that went to everyone.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::{c_int, pid_t};

/// A witness that takes longer has been stopped, and is not asked again.
const LONGEST_ANSWER: Duration = Duration::from_secs(2);

/// The process and the way to it. There is none on other systems than Linux, or if it cannot start.
pub(super) struct Witness(Option<(pid_t, UnixStream)>);

impl Witness {
    /// The calling thread must have blocked the signals that it will ask about.
    pub(super) fn start() -> Self {
        Self(start())
    }

    pub(super) fn has_seen(&mut self, signal: c_int, sender: pid_t) -> bool {
        let ask = |(_, socket): &mut (pid_t, UnixStream)| {
            let mut seen_from = [0; 4];
            socket.set_read_timeout(Some(LONGEST_ANSWER)).ok()?;
            socket.write_all(&signal.to_ne_bytes()).ok()?;
            socket.read_exact(&mut seen_from).ok()?;
            Some(pid_t::from_ne_bytes(seen_from) == sender)
        };
        self.0.as_mut().and_then(ask).unwrap_or_else(|| {
            *self = Self(None);
            // These come with no sender only from a terminal, which signals a whole group.
            sender == 0 && matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH)
        })
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some((process, _)) = self.0 {
            // SAFETY: plain calls on a child that has not been reaped.
            unsafe {
                libc::kill(process, libc::SIGKILL);
                libc::waitpid(process, std::ptr::null_mut(), 0);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn start() -> Option<(pid_t, UnixStream)> {
    None
}

#[cfg(target_os = "linux")]
fn start() -> Option<(pid_t, UnixStream)> {
    use std::os::fd::AsRawFd;
    use std::{mem, ptr};

    const NAME: &std::ffi::CStr = c"signal-witness";

    // Fields 48 and 49 bound the command line. The third is the first after the name.
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = status.rsplit_once(") ")?.1.split(' ').skip(48 - 3).map(str::parse::<usize>);
    let (first, end) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
    let length = end.checked_sub(first).filter(|length| *length > NAME.count_bytes())?;
    let (ours, theirs) = UnixStream::pair().ok()?;
    // SAFETY: the child makes only system calls and never returns. The command line is memory of
    // its own, which nothing reads any more.
    unsafe {
        match libc::fork() {
            0 => {}
            process => return (process > 0).then_some((process, ours)),
        }
        // A signal to every process with our name must not pass for one to the group.
        libc::prctl(libc::PR_SET_NAME, NAME.as_ptr());
        ptr::write_bytes(first as *mut u8, 0, length);
        ptr::copy_nonoverlapping(NAME.as_ptr(), first as *mut _, NAME.count_bytes());
        // It must keep no pipe open and no folder locked.
        libc::dup2(theirs.as_raw_fd(), 0);
        (1..ours.as_raw_fd().max(1023) + 1).for_each(|file| _ = libc::close(file));

        let mut signal: c_int = 0;
        while libc::read(0, (&raw mut signal).cast(), 4) == 4 {
            let (mut wanted, mut info, mut patience) = mem::zeroed::<(_, _, libc::timespec)>();
            libc::sigaddset(&mut wanted, signal);
            // A service manager signals a job's processes one after another.
            patience.tv_nsec = 20_000_000;
            let has_it = libc::sigtimedwait(&wanted, &mut info, &patience) == signal;
            let sender: pid_t = if has_it { info.si_pid() } else { -1 };
            libc::write(0, (&raw const sender).cast(), 4);
        }
        libc::_exit(0)
    }
}
