//! `shapewise diff`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;

use super::context::Context;
use super::output::{self, printable};
use super::{Outcome, files};
use crate::{FrameStateSizeEntry, Profile};

/// Compare two profiles; exit with 0 if they agree and 1 if they differ
///
/// Paths, line numbers, ranges of values and traffic are not compared.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shapewise diff expected.shapes --job ranker --dynamic-only")]
pub(super) struct Args {
    /// A profile file, ours or PyTorch's
    old: PathBuf,
    /// Another; by default the job
    new: Option<PathBuf>,
    /// Ignore entries that are static in both
    #[arg(long)]
    dynamic_only: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Difference<'a> {
    function: &'a str,
    source: &'a str,
    old: Option<String>,
    new: Option<String>,
}

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let (old, new) = (files::read(&args.old)?, context.profile(args.new.as_deref())?);
    // PyTorch's files know neither qualified names nor callers.
    let is_stock = |profile: &Profile| {
        profile.functions().next().is_some()
            && profile.functions().all(|(id, _)| id.caller().is_none())
    };
    let by_place = is_stock(&old) || is_stock(&new);
    let mut titles = BTreeMap::new();
    for (id, family) in old.families.iter().chain(&new.families) {
        titles.extend(family.title().map(|title| (id.to_string(), title)));
    }
    let (old, new) = (entries(&old, by_place), entries(&new, by_place));
    let mut differences = Vec::new();
    for key @ (function, source) in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let sides = [old.get(key), new.get(key)];
        let counts = !args.dynamic_only || sides.iter().flatten().any(|entry| entry.is_dynamic());
        let [old, new] = sides.map(|entry| entry.map(ToString::to_string));
        if counts && old != new {
            differences.push(Difference { function, source, old, new });
        }
    }

    if args.json {
        output::json(out, &differences)?;
    } else {
        for function in differences.chunk_by(|a, b| a.function == b.function) {
            let name = function[0].function;
            writeln!(out, "{}", printable(titles.get(name).unwrap_or(&name)))?;
            let rows = function.iter().flat_map(|Difference { source, old, new, .. }| {
                let row = |sign, entry: &Option<String>| {
                    Some([format!("{sign} {source}"), entry.clone()?])
                };
                row('-', old).into_iter().chain(row('+', new))
            });
            output::table(out, "  ", rows)?;
        }
    }
    Ok((!differences.is_empty()).into())
}

/// The entries by function and source. Namesakes are numbered in the order of their lines.
fn entries(profile: &Profile, by_place: bool) -> BTreeMap<(String, &str), FrameStateSizeEntry> {
    let mut lines = BTreeMap::<_, BTreeSet<u32>>::new();
    for (id, _) in profile.current_functions() {
        lines.entry((id.family(), id.texts())).or_default().insert(id.line());
    }
    let mut entries = BTreeMap::<_, FrameStateSizeEntry>::new();
    for (id, state) in profile.current_functions() {
        let function = match lines[&(id.family(), id.texts())].range(..id.line()).count() {
            _ if by_place => format!(
                "{} at line {} of file {}",
                id.place().function,
                id.line(),
                id.place().file_hash
            ),
            0 => id.family().to_string(),
            above => format!("{} #{}", id.family(), above + 1),
        };
        for (source, entry) in state.entries() {
            *entries.entry((function.clone(), source)).or_default() |= entry;
        }
    }
    entries
}
