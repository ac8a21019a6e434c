//! Processes that compile, for compilers that are not thread-safe or may crash.
//!
//! Requests and replies travel over a socket that the worker gets as its standard input, so
//! nothing that it prints can be taken for a reply. A message is a kind, a length and bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::ahead::timed_out;
use super::{CompileJob, Compiled};
use crate::text::printable;

const PARENT_VARIABLE: &str = "_SHAPEWISE_WORKER_OF";
const READY: u8 = 1;
const REQUEST: u8 = 2;
const BINARY: u8 = 3;
const FAILED: u8 = 4;
const DECLINED: u8 = 5;
const WATCH_EVERY: Duration = Duration::from_millis(100);
/// A lock that is held for longer was inherited through a fork, from a thread that is gone.
const LONGEST_HOLD: Duration = Duration::from_millis(100);
/// A worker with no request for this long ends, and gives its memory back.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// Persistent worker processes, each running a program that calls [`serve`]. Clones share them.
///
/// A worker starts when a job finds none idle. One that runs out of time is killed, and its config
/// fails. If one dies, its config gets one more try in a new worker. If none can start, the job is
/// [`Compiled::Declined`]. No worker outlives this process, however it ends.
#[derive(Clone)]
pub struct Workers(Arc<Pool>);

struct Pool {
    command: Box<dyn Fn() -> Command + Send + Sync>,
    idle: Mutex<Vec<Worker>>,
}

struct Worker {
    process: Child,
    socket: UnixStream,
    /// A forked copy of the parent must leave the worker alone.
    parent: u32,
    is_reaped: bool,
}

impl Workers {
    /// `command` makes the command line of a worker. Its output goes to our standard error.
    pub fn new(command: impl Fn() -> Command + Send + Sync + 'static) -> Self {
        Self(Arc::new(Pool { command: Box::new(command), idle: Mutex::default() }))
    }

    /// A job that has a worker answer `request`.
    pub fn job(&self, request: Vec<u8>) -> CompileJob {
        let pool = Arc::clone(&self.0);
        Box::new(move |timeout| pool.run(&request, timeout))
    }
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Workers").finish_non_exhaustive()
    }
}

impl Pool {
    fn run(&self, request: &[u8], timeout: Duration) -> Compiled {
        let deadline = Instant::now().checked_add(timeout);
        let mut death = None;
        for is_retry in [false, true] {
            let idle = if is_retry { None } else { self.take_idle() };
            let mut worker = match idle.map_or_else(|| self.start(deadline), Ok) {
                Ok(worker) => worker,
                Err(error) => {
                    tracing::warn!("cannot start a compile worker: {}", printable(error));
                    break;
                }
            };
            match worker.ask(request, deadline) {
                Ok(compiled) => {
                    if let Some(mut idle) = self.idle.try_lock_for(LONGEST_HOLD) {
                        idle.push(worker);
                    }
                    return compiled;
                }
                Err(error) if is_timeout(&error) => return timed_out(timeout),
                Err(_) => death = Some(worker.end()),
            }
        }
        // What killed a worker could kill the job, so that config is not compiled in the parent.
        death.map_or(Compiled::Declined, |how| Compiled::Failed(format!("its worker died ({how})")))
    }

    fn take_idle(&self) -> Option<Worker> {
        let mut idle = self.idle.try_lock_for(LONGEST_HOLD)?;
        idle.retain(|worker| worker.parent == std::process::id());
        idle.pop()
    }

    fn start(&self, deadline: Option<Instant>) -> io::Result<Worker> {
        let (socket, theirs) = UnixStream::pair()?;
        let parent = std::process::id();
        // A group of its own, so that killing it also ends the assemblers that it has started.
        let process = (self.command)()
            .env(PARENT_VARIABLE, parent.to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .stderr(Stdio::inherit())
            .process_group(0)
            .spawn()?;
        let worker = Worker { process, socket, parent, is_reaped: false };
        match receive(&mut Bounded(&worker.socket, deadline))? {
            (READY, _) => Ok(worker),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

impl Worker {
    fn ask(&mut self, request: &[u8], deadline: Option<Instant>) -> io::Result<Compiled> {
        let mut socket = Bounded(&self.socket, deadline);
        send(&mut socket, REQUEST, request)?;
        match receive(&mut socket)? {
            (BINARY, binary) => Ok(Compiled::Binary(binary)),
            (FAILED, cause) => Ok(Compiled::Failed(String::from_utf8_lossy(&cause).into())),
            (DECLINED, _) => Ok(Compiled::Declined),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Kills the worker if it still runs, and says how it ended.
    fn end(&mut self) -> String {
        if !std::mem::replace(&mut self.is_reaped, true) {
            kill_group(self.process.id());
        }
        self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.parent == std::process::id() {
            self.end();
        }
    }
}

/// The main loop of a worker that [`Workers`] started: answers each request with `compile`, and
/// returns when there will be no more. Call it early: from then on the worker ends with its parent,
/// even in the middle of a compile.
pub fn serve(mut compile: impl FnMut(&[u8]) -> Compiled) -> io::Result<()> {
    let parent = std::env::var(PARENT_VARIABLE).ok().and_then(|id| id.parse::<u32>().ok());
    let parent = parent.ok_or_else(|| io::Error::other("this process is not a compile worker"))?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let nothing = File::open("/dev/null")?;
    // SAFETY: both descriptors are open. From here on a compiler's own children cannot read requests.
    unsafe { libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO) };

    // The socket cannot tell us: a forked copy of the parent may hold its other end open.
    std::thread::Builder::new().name("shapewise-watch".into()).spawn(move || {
        while parent_id() == parent {
            std::thread::sleep(WATCH_EVERY);
        }
        kill_group(std::process::id());
        std::process::exit(1);
    })?;

    socket.set_read_timeout(Some(IDLE_LIMIT))?;
    send(&mut socket, READY, &[])?;
    while let Ok((REQUEST, request)) = receive(&mut socket) {
        match compile(&request) {
            Compiled::Binary(binary) => send(&mut socket, BINARY, &binary),
            Compiled::Failed(cause) => send(&mut socket, FAILED, cause.as_bytes()),
            Compiled::Declined => send(&mut socket, DECLINED, &[]),
        }?;
    }
    Ok(())
}

fn kill_group(leader: u32) {
    // SAFETY: a plain system call. The leader has not been reaped, so its id is still its own.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

fn send(socket: &mut impl Write, kind: u8, body: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[kind][..], &(body.len() as u64).to_le_bytes(), body].concat())
}

fn receive(socket: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 9];
    socket.read_exact(&mut head)?;
    let [kind, length @ ..] = head;
    let (length, mut body) = (u64::from_le_bytes(length), Vec::new());
    if socket.take(length).read_to_end(&mut body)? as u64 == length {
        Ok((kind, body))
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock)
}

/// A socket whose reads and writes all end by one deadline.
struct Bounded<'a>(&'a UnixStream, Option<Instant>);

impl Bounded<'_> {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        match self.1.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => Err(io::ErrorKind::TimedOut.into()),
            left => Ok(left),
        }
    }
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(self.time_left()?)?;
        self.0.read(buffer)
    }
}

impl Write for Bounded<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(self.time_left()?)?;
        self.0.write(buffer)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
