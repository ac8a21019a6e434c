//! `shapewise compile`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::context::{self, Context};
use super::{Failure, Outcome, output};
use crate::files::{self, Survives};
use crate::kernel::cuda::{Compiler, Cubin, Kernel, Program, kernel_names};
use crate::kernel::{Assumptions, KernelError, Specializer, Target};
use crate::{Config, Error, Session};

/// Compile a job's variants of the CUDA kernels in a file ahead of time; needs no GPU
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shapewise compile transpose.cu --job ranker --target sm_80,sm_90"
)]
pub(super) struct Args {
    /// The CUDA C++ file, with the same text as the job compiles
    #[arg(value_name = "KERNEL.cu")]
    source: PathBuf,
    /// Such as sm_90a, or several with commas [default: this machine's GPU]
    #[arg(long, value_delimiter = ',')]
    target: Vec<Target>,
    /// Only this kernel, such as `scale<float>` [default: those that the job launched]
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Define a macro, as the job does
    #[arg(short = 'D', long, value_name = "NAME[=VALUE]")]
    define: Vec<String>,
    /// Pass an option to NVRTC, as the job does
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    option: Vec<String>,
    /// Compile the generic kernel too
    #[arg(long)]
    generic: bool,
    /// A profile file to read in place of the job's
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Also write each cubin into this folder
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Built {
    kernel: String,
    target: String,
    assumptions: String,
    symbol: String,
    instructions: Option<usize>,
    cached: bool,
    file: Option<String>,
}

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let source = String::from_utf8(files::read(&args.source)?).map_err(|_| {
        Failure::Message(format!("cannot read {}: it is not UTF-8 text", args.source.display()))
    })?;
    let compiler = compiler(context)?;
    let targets = targets(&args, &compiler)?;
    let session = session(&args, context)?;
    let mut built = Vec::new();
    for kernel in kernels(&args, &source, &session, &compiler)? {
        let mut variants = kernel.specializer().planned();
        if args.generic || variants.is_empty() {
            variants.push(kernel.specializer().generic());
            variants.dedup();
        }
        for target in &targets {
            for variant in &variants {
                let row = build(&kernel, variant, target, &compiler, &built, &args)?;
                built.push(row);
            }
        }
    }
    if args.json {
        output::json(out, &serde_json::json!({ "nvrtc": compiler.version(), "variants": built }))?;
    } else {
        print(out, &built)?;
    }
    Ok(0)
}

fn compiler(context: &Context) -> Result<Compiler, Failure> {
    let compiler = Compiler::find_beside(context.wheel.as_ref().map(|wheel| &*wheel.python))?;
    Ok(match context.settings()?.config.dir {
        Some(store) => compiler.with_store(&store),
        None => compiler,
    })
}

/// All are checked first, so that a bad one is not found after minutes of compiling.
fn targets(args: &Args, compiler: &Compiler) -> Result<Vec<Target>, Failure> {
    let mut targets = if args.target.is_empty() { vec![Target::detect()?] } else { Vec::new() };
    for target in &args.target {
        if !targets.contains(target) {
            targets.push(target.clone());
        }
    }
    targets.iter().try_for_each(|target| compiler.check_target(target).map(drop))?;
    Ok(targets)
}

/// A session in memory, so that the job's profile is only read. With no job it is empty.
fn session(args: &Args, context: &Context) -> Result<Session, Failure> {
    let session = Session::open(Config::new());
    if args.profile.is_some() {
        session.merge(context.profile(args.profile.as_deref())?);
    } else if context.settings()?.config.job().is_some() {
        session.merge(context::stored_profile(&context.job()?)?);
    }
    Ok(session)
}

fn kernels(
    args: &Args,
    source: &str,
    session: &Session,
    compiler: &Compiler,
) -> Result<Vec<Kernel>, Failure> {
    let program = |name: &str| {
        let defines = args.define.iter().map(|define| format!("-D{define}"));
        let program = Program::new(source, name).in_file(&args.source);
        defines.chain(args.option.iter().cloned()).fold(program, Program::with_option)
    };
    let mut launched = Specializer::stored(session, source);
    let mut others = args.kernel.clone();
    if others.is_empty() && launched.is_empty() {
        others = kernel_names(source);
    }
    launched.retain(|(name, ..)| args.kernel.is_empty() || args.kernel.contains(name));
    others.retain(|other| launched.iter().all(|(name, ..)| name != other));
    let mut kernels = Vec::new();
    for (name, _, shape) in &launched {
        kernels.push(Kernel::with_shape_parameters(session, compiler, program(name), shape)?);
    }
    for name in &others {
        kernels.push(Kernel::new(session, compiler, program(name))?);
        output::warn(format_args!(
            "no launch of `{name}` with this source is on record, so it is compiled generic"
        ));
    }
    if kernels.is_empty() {
        let file = args.source.display();
        let advice = "name a template's instance with --kernel";
        return Err(Failure::Message(format!("{file} has no plain __global__ function; {advice}")));
    }
    Ok(kernels)
}

fn build(
    kernel: &Kernel,
    variant: &Assumptions,
    target: &Target,
    compiler: &Compiler,
    earlier: &[Built],
    args: &Args,
) -> Result<Built, Failure> {
    let (cubin, unsaved) = compiler.compile_and_save(&kernel.program_for(variant), target)?;
    print_log(cubin.log());
    match (unsaved, &args.output) {
        (Some(error), None) => return Err(error.into()),
        (Some(error), Some(_)) => output::warn(error),
        (None, _) => {}
    }
    let name = kernel.specializer().name();
    let kind = if variant.is_generic() { "generic" } else { "planned" };
    let stem = format!("{}.{target}.{kind}", name.replace(|own: char| !own.is_alphanumeric(), "_"));
    let file = args.output.as_ref().map(|folder| export(&cubin, folder, &stem, earlier));
    Ok(Built {
        kernel: name.into(),
        target: target.to_string(),
        assumptions: variant.to_string(),
        symbol: cubin.symbol().into(),
        instructions: cubin.instructions(),
        cached: cubin.was_cached(),
        file: file.transpose()?,
    })
}

/// Writes the cubin under a name that no earlier one of this run has.
fn export(cubin: &Cubin, folder: &Path, stem: &str, earlier: &[Built]) -> Result<String, Error> {
    let is_taken = |path: &Path| {
        earlier.iter().any(|built| built.file.as_deref() == Some(&path.to_string_lossy()))
    };
    let mut path = folder.join(format!("{stem}.cubin"));
    if is_taken(&path) {
        path = folder.join(format!("{stem}.{}.cubin", earlier.len()));
    }
    std::fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    files::write(&path, cubin.bytes(), Survives::Kill)?;
    Ok(path.to_string_lossy().into())
}

fn print(out: &mut dyn Write, built: &[Built]) -> io::Result<()> {
    let heading = ["KERNEL", "TARGET", "INSTRUCTIONS", "CUBIN", "ASSUMES"].map(String::from);
    let rows = built.iter().map(|built| {
        let instructions = built.instructions.map_or("-".into(), |count| count.to_string());
        let origin = if built.cached { "cached" } else { "compiled" }.into();
        [
            built.kernel.clone(),
            built.target.clone(),
            instructions,
            origin,
            built.assumptions.clone(),
        ]
    });
    output::table(out, "", [heading].into_iter().chain(rows))
}

/// A log keeps its lines, which an error message does not.
fn print_log(log: &str) {
    for line in log.lines() {
        _ = writeln!(io::stderr(), "{}", output::printable(line.replace('\t', " ")));
    }
}

impl From<KernelError> for Failure {
    fn from(error: KernelError) -> Self {
        let message = error.to_string();
        let (summary, log) = message.split_once('\n').unwrap_or((&message, ""));
        print_log(log);
        Self::Message(summary.into())
    }
}
