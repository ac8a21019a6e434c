//! Runs a child so that whoever started us cannot tell the difference: signals reach it, and its
//! ending becomes ours.

#[cfg(not(unix))]
pub(super) use portable::{pass_on, run};
#[cfg(unix)]
pub(super) use unix::{pass_on, run};

#[cfg(not(unix))]
mod portable {
    use std::process::{Command, ExitStatus};

    pub(in super::super) fn run(command: &mut Command) -> std::io::Result<ExitStatus> {
        command.status()
    }

    pub(in super::super) fn pass_on(status: ExitStatus) -> u8 {
        std::process::exit(status.code().unwrap_or(1))
    }
}

#[cfg(unix)]
mod unix {
    use std::io::{self, Read};
    use std::os::fd::IntoRawFd;
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Command, ExitStatus};
    use std::sync::atomic::{AtomicI32, Ordering};
    use std::{mem, ptr};

    use libc::{c_int, c_void, pid_t, siginfo_t, sigset_t};

    use super::super::witness::Witness;

    /// Those that cannot be caught, that stop and resume us along with our group, or that report a
    /// fault of our own. All others are caught.
    const LEFT_ALONE: [c_int; 13] = [
        libc::SIGKILL,
        libc::SIGSTOP,
        libc::SIGTSTP,
        libc::SIGTTIN,
        libc::SIGTTOU,
        libc::SIGCONT,
        libc::SIGPIPE,
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGFPE,
        libc::SIGILL,
        libc::SIGTRAP,
        libc::SIGSYS,
    ];

    /// The socket to which the handler writes each signal and its sender.
    static ARRIVALS: AtomicI32 = AtomicI32::new(-1);

    extern "C" fn note(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`, and `write` is safe in a handler.
        unsafe {
            let arrival = [signal, (*info).si_pid()];
            let socket = ARRIVALS.load(Ordering::SeqCst);
            libc::write(socket, arrival.as_ptr().cast(), size_of_val(&arrival));
        }
    }

    pub(in super::super) fn run(command: &mut Command) -> io::Result<ExitStatus> {
        let (handlers_end, arrivals) = UnixStream::pair()?;
        handlers_end.set_nonblocking(true)?;
        // The handlers stay until this process ends, and so must both ends.
        let mut arrivals = mem::ManuallyDrop::new(arrivals);
        ARRIVALS.store(handlers_end.into_raw_fd(), Ordering::SeqCst);

        // SAFETY: the sets are initialized before use, and the closure that runs after the fork
        // makes only async-signal-safe calls.
        let (child, mut witness) = unsafe {
            let (caught, inherited) = catch_signals();
            // Blocked across both forks, so that neither child runs our handler.
            let mut mask = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, &caught, &mut mask);
            command.pre_exec(move || {
                // SIGKILL cannot be forwarded, but the child can ask to share our fate.
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                for &(signal, action) in &inherited {
                    libc::signal(signal, action);
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                Ok(())
            });
            // The witness comes second, so that it sees nothing that the command has missed.
            let started = (command.spawn(), Witness::start());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &caught, ptr::null_mut());
            started
        };
        let mut child = child?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let mut arrival = [[0; 4]; 2];
            arrivals.read_exact(arrival.as_flattened_mut())?;
            let [signal, sender] = arrival.map(i32::from_ne_bytes);
            // We are the sender of a SIGXFSZ for a file of our own.
            if signal != libc::SIGCHLD && sender != std::process::id() as pid_t {
                forward(child.id() as pid_t, signal, witness.has_seen(signal, sender));
            }
        }
    }

    /// Returns the signals that are now caught, and for each whether it was ignored, as under
    /// `nohup`. A SIGCHLD that stayed ignored would have the kernel discard the exit status.
    unsafe fn catch_signals() -> (sigset_t, Vec<(c_int, libc::sighandler_t)>) {
        #[cfg(target_os = "linux")]
        let last = libc::SIGRTMAX();
        #[cfg(not(target_os = "linux"))]
        let last = 31;
        // SAFETY: zeros are valid for these structures, and the handler is async-signal-safe.
        unsafe {
            let (mut action, mut old): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = note as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            // Handlers that nested would note signals out of order.
            libc::sigfillset(&mut action.sa_mask);
            let (mut caught, mut inherited) = (mem::zeroed(), Vec::new());
            libc::sigemptyset(&mut caught);
            for signal in (1..=last).filter(|signal| !LEFT_ALONE.contains(signal)) {
                // The C library refuses the few that it keeps for itself.
                if libc::sigaction(signal, &action, &mut old) == 0 {
                    libc::sigaddset(&mut caught, signal);
                    let is_ignored = old.sa_sigaction == libc::SIG_IGN;
                    inherited
                        .push((signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }));
                }
            }
            (caught, inherited)
        }
    }

    /// Gives the signal to those who would have had it, were the command in our place.
    fn forward(child: pid_t, signal: c_int, was_for_group: bool) {
        // SAFETY: plain calls. The child has not been reaped, so its id is still its own.
        unsafe {
            match libc::getpgid(child) {
                group if was_for_group && group == libc::getpgrp() => 0,
                group if was_for_group && group == child => libc::killpg(group, signal),
                _ => libc::kill(child, signal),
            };
        }
    }

    /// The child's exit status, or death by the child's signal.
    pub(in super::super) fn pass_on(status: ExitStatus) -> u8 {
        let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
        // SAFETY: plain calls with valid arguments.
        unsafe {
            // Our core file would overwrite the child's.
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        128 + signal as u8
    }
}
