//! `shapewise why`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use comfy_table::{Table, presets};

use super::context::Context;
use super::{Failure, Outcome, output};
use crate::plan::Why;
use crate::session::record::history::History;
use crate::session::record::unrecorded::Note;
use crate::text::{printable, seconds};

/// Say why the newest run compiled, what that cost, and what to change
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  shapewise why --job ranker\n  \
                        shapewise why --job ranker --json > baseline.json")]
pub(super) struct Args {
    /// A profile file of ours; by default the job
    file: Option<PathBuf>,
    /// Show the first run and the latest ones side by side
    #[arg(long)]
    runs: bool,
    /// Print JSON; with --runs, a list with the oldest run first
    #[arg(long)]
    json: bool,
}

pub(super) const NO_RUN: &str =
    "no run is on record; start one with `shapewise run -- python SCRIPT`";

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let history = History::of(&context.profile(args.file.as_deref())?);
    let newest = history.runs.last().ok_or_else(|| Failure::Message(NO_RUN.into()))?;
    if args.file.is_none() && has_later_run(context, &history)? {
        output::warn("a later run could not record, so this is not the newest");
    }
    let all = || history.kept().into_iter().map(|run| history.why(run)).collect::<Vec<_>>();
    match (args.runs, args.json) {
        (false, false) => write!(out, "{}", history.why(newest))?,
        (false, true) => output::json(out, &history.why(newest))?,
        (true, false) => side_by_side(out, &all())?,
        (true, true) => output::json(out, &all())?,
    }
    Ok(0)
}

/// Whether a run on this host that could not record started after all that is on record.
pub(super) fn has_later_run(context: &Context, history: &History) -> Result<bool, Failure> {
    let unrecorded = Note::of(&context.settings()?.config).and_then(|note| note.started());
    Ok(unrecorded > history.runs.last().map(|run| run.last_written()))
}

/// What each of the kept runs is called, oldest first.
pub(super) fn labels(runs: &[Why]) -> impl Iterator<Item = String> {
    runs.iter().enumerate().map(|(position, run)| match runs.len() - 1 - position {
        0 => "newest".into(),
        _ if position == 0 && run.first_run.is_none() => "first".into(),
        before => format!("{before} before"),
    })
}

fn side_by_side(out: &mut dyn Write, runs: &[Why]) -> io::Result<()> {
    let mut causes = BTreeMap::<_, Vec<u64>>::new();
    for (position, run) in runs.iter().enumerate() {
        for total in run.causes().iter().filter(|total| total.compiles > 0) {
            let key = (&total.function, total.kind, &total.source);
            causes.entry(key).or_insert_with(|| vec![0; runs.len()])[position] = total.compiles;
        }
    }
    let mut table = Table::new();
    let mut add = |cells: &mut dyn Iterator<Item = String>, title: String| {
        table.add_row(cells.chain([printable(title)]));
    };
    let yes = |is_so: bool| if is_so { "yes" } else { "-" }.to_owned();
    add(&mut labels(runs).map(|label| label.to_uppercase()), String::new());
    add(&mut runs.iter().map(|run| run.compiles().to_string()), "graphs".into());
    add(&mut runs.iter().map(|run| seconds(run.figures().seconds)), "compiling".into());
    add(&mut runs.iter().map(|run| yes(!run.fell_back().is_empty())), "fell back".into());
    add(&mut runs.iter().map(|run| yes(!run.finished)), "unfinished".into());
    for ((function, kind, source), counts) in causes {
        let cell = |count: u64| if count == 0 { "-".into() } else { count.to_string() };
        add(&mut counts.into_iter().map(cell), format!("{function}: {} {source}", kind.name()));
    }
    table.load_preset(presets::NOTHING);
    output::lines(out, "", table)
}
