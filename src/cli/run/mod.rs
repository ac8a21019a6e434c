//! `shapewise run`.

mod job_name;
mod supervise;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use serde::Deserialize;
use tempfile::TempDir;

use super::Outcome;
use super::context::Context;
use super::output::{self, counted};
use crate::Settings;
use crate::session::variables::DEFAULT_JOB;

/// Run a command, unchanged, with Shapewise in every Python process that it starts
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shapewise run --job ranker -- torchrun --nproc-per-node 8 train.py"
)]
pub(super) struct Args {
    /// Count the shapes that run, and give hot ones static variants where that is faster
    #[arg(long)]
    specialize: bool,
    /// Try a static variant after this many calls, in place of the cost rule [variable:
    /// SHAPEWISE_HOT_AFTER]
    #[arg(long, value_name = "CALLS", requires = "specialize")]
    hot_after: Option<u64>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What one Python process says that the profile did for it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    job: Option<String>,
    functions_seen: usize,
    functions_found: usize,
    symbols_up_front: usize,
    new_facts: usize,
}

pub(super) fn main(args: Args, context: &Context) -> Outcome {
    let settings = context.job_settings()?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let is_quiet = matches!(settings.log.as_str(), "off" | "error");
    let mut hook = None;
    if !settings.disabled {
        pass_settings(&mut command, context, &settings);
        command.envs(args.specialize.then_some(("_SHAPEWISE_SPECIALIZE", "1")));
        command.envs(args.hot_after.map(|calls| ("SHAPEWISE_HOT_AFTER", calls.to_string())));
        if settings.config.job().is_none() {
            let job = job_name::derive(&args.command);
            if !is_quiet {
                output::note(format_args!("job {job} (from the command; --job chooses another)"));
            }
            command.env(DEFAULT_JOB, job);
        }
        let installed = install_hook(&mut command, context);
        hook = installed
            .inspect_err(|error| output::warn(format_args!("running without Shapewise: {error}")))
            .ok();
    }

    let ending = supervise::run(&mut command);
    if let Some(hook) = hook.filter(|_| ending.is_ok() && !is_quiet) {
        output::note(summary(&read_reports(hook.path())));
    }
    Ok(match ending {
        Ok(status) => supervise::pass_on(status),
        Err(error) => {
            let program = args.command[0].display();
            output::note(format_args!("error: cannot run `{program}`: {error}"));
            // As a shell would.
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
    })
}

fn pass_settings(command: &mut Command, context: &Context, settings: &Settings) {
    command.envs(context.flags.iter().map(|flag| (flag.variable, &flag.value)));
    // A relative folder must not follow the children's working folders.
    let is_chosen = settings.origins.iter().any(|(_, variable)| *variable == "SHAPEWISE_DIR");
    if let Some(dir) = settings.config.dir.as_ref().filter(|_| is_chosen) {
        command.env("SHAPEWISE_DIR", dir);
    }
}

/// Puts a `sitecustomize` first on the path of every Python that `command` starts. The folder takes
/// their reports too.
fn install_hook(command: &mut Command, context: &Context) -> io::Result<TempDir> {
    let create_in = |parent: PathBuf| {
        let folder = tempfile::Builder::new().prefix("shapewise-run-").tempdir_in(parent)?;
        fs::write(folder.path().join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
        io::Result::Ok(folder)
    };
    let folder = create_in(env::temp_dir())
        .or_else(|error| create_in("/dev/shm".into()).map_err(|_| error))?;
    let existing = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
    let paths =
        [folder.path().to_owned()].into_iter().chain(existing.iter().flat_map(env::split_paths));
    command.env("PYTHONPATH", env::join_paths(paths).map_err(io::Error::other)?);
    command.env("_SHAPEWISE_REPORTS", folder.path());
    if let Some(wheel) = &context.wheel {
        command.env("_SHAPEWISE_PACKAGE", &wheel.package);
    }
    Ok(folder)
}

fn read_reports(folder: &Path) -> Vec<Report> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let reports =
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    reports.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok()).collect()
}

fn summary(reports: &[Report]) -> String {
    let sum = |field: fn(&Report) -> usize| reports.iter().map(field).sum::<usize>();
    let mut jobs: Vec<&str> = reports.iter().filter_map(|report| report.job.as_deref()).collect();
    jobs.sort_unstable();
    jobs.dedup();
    format!(
        "{}{} of {} found in the profile, {} dynamic up front, {}{}",
        if jobs.is_empty() { String::new() } else { format!("job {}: ", jobs.join(", ")) },
        sum(|report| report.functions_found),
        counted(sum(|report| report.functions_seen), "function"),
        counted(sum(|report| report.symbols_up_front), "dimension"),
        counted(sum(|report| report.new_facts), "new fact"),
        match reports.len() {
            0 => " (nothing was compiled)".into(),
            1 => String::new(),
            processes => format!(" (summed over {processes} processes)"),
        },
    )
}
