//! `shapewise show`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::context::{Context, select};
use super::names::Names;
use super::output::{self, counted};
use super::{Outcome, pytorch};
use crate::{Profile, TorchRelease, Whitelist};

/// Show what varies in a profile
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shapewise show --job ranker")]
pub(super) struct Args {
    /// A profile file, ours or PyTorch's; by default the job
    file: Option<PathBuf>,
    /// Show static entries and superseded functions too
    #[arg(long)]
    all: bool,
    /// Show only this function, such as `Net.forward`
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// The release of PyTorch to suggest a source list for [default: the installed one]
    #[arg(long, value_name = "VERSION")]
    torch: Option<TorchRelease>,
    /// Print JSON, with static entries too
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Function<'a> {
    name: &'a str,
    caller: Option<&'a str>,
    file: &'a str,
    line: u32,
    superseded: bool,
    entries: Vec<Entry<'a>>,
    #[serde(skip)]
    title: String,
}

#[derive(Serialize)]
struct Entry<'a> {
    source: &'a str,
    dynamic: bool,
    rendered: String,
}

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let profile = select(context.profile(args.file.as_deref())?, args.function.as_deref())?;
    let functions = functions(&profile, args.all);
    if args.json {
        output::json(out, &serde_json::json!({ "functions": functions }))?;
    } else {
        print(out, &functions, args.all)?;
        if functions.iter().flat_map(|function| &function.entries).any(|entry| entry.dynamic) {
            let release = args.torch.or_else(|| pytorch::release(context));
            suggest_list(out, &profile, release.unwrap_or(TorchRelease::OLDEST))?;
        }
    }
    Ok(0)
}

/// The functions and, within each, the entries: those that vary first.
fn functions(profile: &Profile, all: bool) -> Vec<Function<'_>> {
    let current: BTreeSet<_> = profile.current_functions().map(|(id, _)| id).collect();
    let (names, mut functions) = (Names::of(profile), Vec::new());
    for (id, state) in profile.functions().filter(|(id, _)| all || current.contains(id)) {
        let entry = |(source, entry): (_, &crate::FrameStateSizeEntry)| Entry {
            source,
            dynamic: entry.is_dynamic(),
            rendered: entry.to_string(),
        };
        let mut entries: Vec<_> = state.entries().map(entry).collect();
        entries.sort_by_key(|entry| !entry.dynamic);
        let (name, caller, file, line) = (id.name(), id.caller(), id.file(), id.line());
        let superseded = !current.contains(id);
        let title =
            format!("{}{}", names.version(id), if superseded { " (superseded)" } else { "" });
        functions.push(Function { name, caller, file, line, superseded, entries, title });
    }
    functions.sort_by_key(|function| !function.entries.first().is_some_and(|entry| entry.dynamic));
    functions
}

fn suggest_list(out: &mut dyn Write, profile: &Profile, release: TorchRelease) -> io::Result<()> {
    let list = Whitelist::new(profile, release);
    if list.sources().len() > 0 {
        writeln!(out, "\nFor PyTorch {release} without Shapewise:")?;
        writeln!(out, "  export TORCH_COMPILE_DYNAMIC_SOURCES=\"{list}\"")?;
    }
    if !list.warnings().is_empty() {
        let command = "`shapewise export --format dynamic-sources`";
        writeln!(out, "A list cannot say all of this exactly; {command} says why.")?;
    }
    Ok(())
}

fn print(out: &mut dyn Write, functions: &[Function<'_>], all: bool) -> io::Result<()> {
    let entries = || functions.iter().flat_map(|function| &function.entries);
    let (total, dynamic) = (entries().count(), entries().filter(|entry| entry.dynamic).count());
    let (among, within) = (counted(total, "entry"), counted(functions.len(), "function"));
    writeln!(out, "Dynamic: {dynamic} of {among}, in {within}.")?;
    for function in functions {
        let shown = function.entries.iter().filter(|entry| all || entry.dynamic);
        let rows: Vec<_> = shown.map(|entry| (entry.source, entry.rendered.clone())).collect();
        if all || !rows.is_empty() {
            writeln!(out, "\n{}", output::printable(&function.title))?;
            output::by_source(out, rows)?;
        }
    }
    if !all && dynamic < total {
        writeln!(out, "\nStatic: {}, which --all shows.", counted(total - dynamic, "entry"))?;
    }
    Ok(())
}
