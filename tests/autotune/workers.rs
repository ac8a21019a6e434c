//! Real worker processes. This test program is the worker too, by way of its ignored tests.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use shapewise::kernel::autotune::{
    CompileJob, Compiled, Failure, Kernel, Key, Options, Tuner, Workers, serve,
};

use crate::scripted::{in_memory, options};

fn program(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--exact", &format!("workers::{name}")]);
    command
}

/// A config is an order for the worker, which answers with its process id.
#[test]
#[ignore = "a program that other tests start"]
fn worker() {
    _ = serve(|request| {
        let request = String::from_utf8_lossy(request);
        match request.split_once(' ').unwrap_or((&request, "")) {
            ("crash", _) => std::process::exit(9),
            ("crash-once", flag) if std::fs::create_dir(flag).is_ok() => std::process::exit(9),
            ("invalid", _) => return Compiled::Failed("no such block".into()),
            ("print", _) => println!("\u{3}\u{1}\0\0\0\0\0\0\0 is what a reply looks like"),
            ("meet", folder) => {
                std::fs::write(format!("{folder}/{}", std::process::id()), "").unwrap();
                wait_until(|| std::fs::read_dir(folder).unwrap().count() == 2);
            }
            ("hang", _) => {
                let mut assembler = Command::new("sleep").arg("600").spawn().unwrap();
                eprintln!("\nhanging {} {}", std::process::id(), assembler.id());
                _ = assembler.wait();
            }
            _ => {}
        }
        Compiled::Binary(std::process::id().to_string().into())
    });
}

#[test]
#[ignore = "a program that other tests start"]
fn parent() {
    if std::env::var_os("BE_THE_PARENT").is_some() {
        Workers::new(|| program("worker")).job(b"hang".into())(Duration::MAX);
    }
}

struct Remote {
    workers: Workers,
    loaded: Vec<(String, Option<String>)>,
}

impl Kernel<String> for Remote {
    fn time(&mut self, _: &String) -> Result<Duration, Failure> {
        Ok(Duration::from_micros(1))
    }

    fn compile(&mut self, config: &String) -> Result<Option<CompileJob>, Failure> {
        Ok(Some(match config.as_str() {
            "stuck thread" => Box::new(|_| {
                loop {
                    std::thread::park();
                }
            }),
            order => self.workers.job(order.into()),
        }))
    }

    fn load(&mut self, config: &String, binary: Option<Vec<u8>>) -> Result<(), Failure> {
        self.loaded.push((config.clone(), binary.map(|id| String::from_utf8(id).unwrap())));
        Ok(())
    }
}

/// Each config's problem, and the kernel.
fn sweep(command: fn() -> Command, orders: &[&str], options: Options) -> (Vec<String>, Remote) {
    let configs = orders.iter().map(|order| order.to_string()).collect();
    let tuner = Tuner::with_options(&in_memory(), "kernel", "", configs, options).unwrap();
    let mut kernel = Remote { workers: Workers::new(command), loaded: Vec::new() };
    tuner.choose(&Key::new(), &mut kernel).unwrap();
    let trials = tuner.sweeps().remove(0).trials;
    (trials.iter().map(|(.., outcome)| outcome.problem().unwrap_or("").into()).collect(), kernel)
}

fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(30), "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn is_gone(process: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat"))
        .map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_worker_that_crashes_hangs_or_prints_costs_only_its_own_config() {
    let folder = tempfile::tempdir().unwrap();
    let once = format!("crash-once {}", folder.path().join("flag").display());
    let orders = ["hang", "stuck thread", "crash", "print", "invalid", &once, "fine"];
    let options = options().with_workers(3).with_compile_timeout(Duration::from_secs(3));
    let (problems, _) = sweep(|| program("worker"), &orders, options);
    let late = "it did not compile within 3s (SHAPEWISE_AUTOTUNE_TIMEOUT)";
    assert_eq!(
        problems,
        [late, late, "its worker died (exit status: 9)", "", "no such block", "", ""]
    );
}

#[test]
fn workers_run_at_once_are_reused_and_end_with_their_pool() {
    let folder = tempfile::tempdir().unwrap();
    let meet = format!("meet {}", folder.path().display());
    let orders = [&meet, &meet, "a", "b", "c"];
    let (problems, kernel) = sweep(|| program("worker"), &orders, options().with_workers(2));
    assert_eq!(problems, [""; 5]);
    let ids: std::collections::BTreeSet<_> =
        kernel.loaded.iter().flat_map(|(_, id)| id.clone()).collect();
    assert_eq!(ids.len(), 2);
    drop(kernel);
    wait_until(|| ids.iter().all(|id| is_gone(id)));
}

#[test]
fn configs_are_compiled_in_the_parent_if_no_worker_starts() {
    for command in [|| Command::new("no such program"), || Command::new("false")] {
        let (problems, kernel) = sweep(command, &["a", "b"], options().with_workers(1));
        assert_eq!(problems, [""; 2]);
        assert_eq!(kernel.loaded, [("a".into(), None), ("b".into(), None)]);
    }
}

#[test]
fn no_worker_outlives_a_killed_parent() {
    let mut parent = program("parent");
    let mut parent = parent
        .env("BE_THE_PARENT", "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(parent.stderr.take().unwrap()).lines().map(Result::unwrap);
    let ids = lines.find_map(|line| Some(line.strip_prefix("hanging ")?.to_owned())).unwrap();
    assert!(!ids.split(' ').any(is_gone));
    parent.kill().unwrap();
    parent.wait().unwrap();
    wait_until(|| ids.split(' ').all(is_gone));
}
