//! The command. Results go to standard output, and all else to standard error.

#[cfg(feature = "cuda")]
mod compile;
mod context;
mod list;
mod output;
mod plan;
mod report;
mod run;
mod show;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use context::{Context, JobFlags};

/// Remembers which tensor dimensions vary, so that compiled jobs restart without recompiling.
#[derive(Parser)]
#[command(name = "shapewise", bin_name = "shapewise", version, max_term_width = 100)]
#[command(after_help = "Example:\n  shapewise run -- python train.py")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    List(list::Args),
    Show(show::Args),
    Plan(plan::Args),
    Report(report::Args),
    #[cfg(feature = "cuda")]
    Compile(compile::Args),
}

/// The Python installation whose wheel the command came in.
#[derive(Clone, Debug)]
pub struct Wheel {
    pub python: PathBuf,
    /// The folder of the `shapewise` package.
    pub package: PathBuf,
}

/// Why a command did not do its work. It exits with status 2; 1 is an answer, as from `diff`.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Library(#[from] crate::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    Message(String),
}

/// The exit status.
type Outcome = Result<u8, Failure>;

/// Runs the command with these arguments, the first being its name, and returns its exit status.
pub fn main(arguments: Vec<OsString>, wheel: Option<Wheel>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { 2 } else { 0 };
        }
    };
    let mut out = BufWriter::new(io::stdout());
    let outcome = Context::new(cli.job, wheel).and_then(|context| {
        let status = dispatch(cli.command, &context, &mut out)?;
        out.flush()?;
        Ok(status)
    });
    match outcome {
        Ok(status) => status,
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(failure) => {
            output::note(format_args!("error: {failure}"));
            2
        }
    }
}

fn dispatch(command: Command, context: &Context, out: &mut dyn Write) -> Outcome {
    match command {
        Command::Run(args) => run::main(args, context),
        Command::List(args) => list::main(args, context, out),
        Command::Show(args) => show::main(args, context, out),
        Command::Plan(args) => plan::main(args, context, out),
        Command::Report(args) => report::main(args, context, out),
        #[cfg(feature = "cuda")]
        Command::Compile(args) => compile::main(args, context, out),
    }
}
