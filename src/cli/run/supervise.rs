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
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Command, ExitStatus};
    use std::sync::atomic::{AtomicI32, Ordering};
    use std::{io, mem, ptr};

    use libc::{c_int, c_void, siginfo_t};

    const FORWARDED: [c_int; 8] = [
        libc::SIGHUP,
        libc::SIGINT,
        libc::SIGQUIT,
        libc::SIGTERM,
        libc::SIGUSR1,
        libc::SIGUSR2,
        libc::SIGALRM,
        libc::SIGWINCH,
    ];

    static CHILD: AtomicI32 = AtomicI32::new(0);

    extern "C" fn forward(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
        let child = CHILD.load(Ordering::SeqCst);
        // SAFETY: the kernel passes a valid `info`, and these calls are safe in a handler.
        unsafe {
            // A terminal signals the whole group, so the child has had its Ctrl-C already. A hang-up
            // goes to the session's leader alone.
            let is_from_terminal = (*info).si_pid() == 0
                && matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH)
                && libc::tcgetpgrp(libc::STDERR_FILENO).max(libc::tcgetpgrp(libc::STDIN_FILENO))
                    > 0;
            if child > 0 && !is_from_terminal {
                libc::kill(child, signal);
            }
        }
    }

    pub(in super::super) fn run(command: &mut Command) -> io::Result<ExitStatus> {
        // SAFETY: the sets and actions are initialized before use, and the closure that runs after
        // the fork makes only async-signal-safe calls.
        let mut child = unsafe {
            // Signals wait until there is a child to forward them to.
            let (mut held, mut original) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut held);
            FORWARDED.into_iter().for_each(|signal| _ = libc::sigaddset(&mut held, signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut original);
            command.pre_exec(move || {
                // SIGKILL cannot be forwarded, but the child can ask to share our fate.
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::pthread_sigmask(libc::SIG_SETMASK, &original, ptr::null_mut());
                Ok(())
            });
            let child = command.spawn();
            if let Ok(child) = &child {
                CHILD.store(child.id() as i32, Ordering::SeqCst);
                // Installed after the spawn, so that the child inherits what `nohup` ignores.
                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = forward as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                for signal in FORWARDED {
                    libc::sigaction(signal, &action, ptr::null_mut());
                }
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &original, ptr::null_mut());
            child?
        };
        let status = child.wait();
        CHILD.store(0, Ordering::SeqCst);
        status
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
