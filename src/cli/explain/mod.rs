//! `shapewise explain`.

mod outcomes;

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::context::{Context, select};
use super::names::Names;
use super::output::{self, printable};
use super::{Failure, Outcome};
use crate::lattice::DimList;
use crate::profile::{Distrust, Loan};
use crate::session::record::history::History;
use crate::{CodeId, FrameStateSizeEntry, Profile, Size};
use outcomes::Outcomes;

/// Say why each dimension is dynamic: the function, the source and the values seen
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shapewise explain --job ranker --source \"L['x']\"")]
pub(super) struct Args {
    /// A profile file, ours or PyTorch's; by default the job
    file: Option<PathBuf>,
    /// Explain only this function, such as `Net.forward`
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Explain only sources that contain this text, static ones too
    #[arg(long, value_name = "TEXT")]
    source: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    function: &'a str,
    caller: Option<&'a str>,
    file: &'a str,
    line: u32,
    source: &'a str,
    #[serde(flatten)]
    reason: Reason,
    /// What `least` and `greatest` are over.
    #[serde(skip_serializing_if = "Option::is_none")]
    range_from: Option<&'static str>,
    #[serde(flatten)]
    outcome: outcomes::Outcome,
    #[serde(skip)]
    id: &'a CodeId,
}

#[derive(Default, Serialize)]
struct Reason {
    /// `size`, `stride`, `value`, `rank` or `static`.
    kind: &'static str,
    dimension: Option<usize>,
    least: Option<serde_json::Value>,
    greatest: Option<serde_json::Value>,
    why: String,
    /// The sticky base that made it dynamic, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    base: Option<String>,
}

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let profile = select(context.profile(args.file.as_deref())?, args.function.as_deref())?;
    let history = History::of(&profile);
    let (outcomes, mut rows) = (Outcomes::new(&profile, &history), Vec::new());
    for (id, state) in profile.current_functions() {
        for (source, entry) in state.entries() {
            let is_wanted =
                args.source.as_ref().map_or(entry.is_dynamic(), |text| source.contains(text));
            let mut reasons = if is_wanted { reasons(entry, state.distrust) } else { Vec::new() };
            let loan = profile.families[id.family()].records.get(Loan::KIND, source);
            if let Some(loan) = loan.and_then(|record| record.decode::<Loan>()) {
                reasons.iter_mut().for_each(|reason| reason.credit(&loan));
            }
            rows.extend(reasons.into_iter().map(|reason| {
                let (function, caller, file, line) = (id.name(), id.caller(), id.file(), id.line());
                let outcome = match reason.kind {
                    "size" | "value" => outcomes.of(id, state, source, reason.dimension),
                    _ => outcomes::Outcome::default(),
                };
                let range_from = reason.least.is_some().then_some("compiles");
                Row { function, caller, file, line, source, reason, range_from, outcome, id }
            }));
        }
    }
    if let Some(text) = args.source.filter(|_| rows.is_empty()) {
        let hint = "`shapewise show --all` lists them";
        return Err(Failure::Message(format!("--source: no source contains {text:?}; {hint}")));
    }
    if args.json {
        output::json(out, &rows)?;
    } else {
        print(out, &profile, &rows, &outcomes)?;
    }
    Ok(0)
}

fn print(
    out: &mut dyn Write,
    profile: &Profile,
    rows: &[Row<'_>],
    outcomes: &Outcomes<'_>,
) -> io::Result<()> {
    let names = Names::of(profile);
    if rows.is_empty() {
        writeln!(out, "Nothing is dynamic.")?;
    }
    for (position, function) in rows.chunk_by(|a, b| a.id == b.id).enumerate() {
        let gap = if position == 0 { "" } else { "\n" };
        writeln!(out, "{gap}{}", printable(names.version(function[0].id)))?;
        output::by_source(out, function.iter().map(|row| (row.source, row.sentence())))?;
    }
    for (digest, sentence) in outcomes.allowances() {
        if let Some(id) = profile.families.keys().find(|id| id.digest() == digest) {
            writeln!(out, "\n{}: {sentence}.", printable(names.family(id)))?;
        }
    }
    Ok(())
}

impl Row<'_> {
    fn sentence(&self) -> String {
        let mut parts = vec![self.reason.why.clone()];
        if self.range_from.is_some() {
            let (range, rest) =
                parts[0].split_at(parts[0].find("; not applied").unwrap_or(parts[0].len()));
            parts[0] = format!("{range} in compiles{rest}");
        }
        parts.extend(
            self.outcome.calls.map(|(least, most)| format!("from {least} to {most} in calls")),
        );
        parts.extend(
            self.reason.base.iter().map(|job| format!("the sticky base {job:?} made it dynamic")),
        );
        parts.extend(self.outcome.notes.iter().cloned());
        parts.join("; ")
    }
}

impl Reason {
    fn credit(&mut self, loan: &Loan) {
        let is_lent = self.dimension.map_or(loan.value, |dim| loan.dimensions.contains(&dim));
        if is_lent && self.kind != "static" {
            self.base = Some(loan.job.clone());
        }
    }
}

fn reasons(entry: &FrameStateSizeEntry, distrust: Distrust) -> Vec<Reason> {
    let mut reasons = Vec::new();
    for (dim, size) in entry.sizes.atoms().iter().enumerate() {
        if let Size::Dynamic(span) = size {
            let ends = span.map(|span| (span.least.to_string(), span.greatest.to_string()));
            reasons.push(varied("size", Some(dim), &format!("dimension {dim}"), ends));
        } else if entry.is_stride_dynamic(dim) {
            let why =
                format!("the stride of dimension {dim} varied while every size stayed the same");
            reasons.push(Reason { kind: "stride", dimension: Some(dim), why, ..Reason::default() });
        }
    }
    if entry.is_scalar_dynamic() {
        let values =
            entry.scalar.bounds().map(|(least, most)| (least.to_string(), most.to_string()));
        let ranks = match entry.sizes {
            DimList::Dynamic(Some(span)) => {
                Some((span.least.to_string(), span.greatest.to_string()))
            }
            _ => None,
        };
        reasons.push(match (values, ranks) {
            (Some(_), Some(_)) => {
                let why = "it was a number at one time and a tensor at another".into();
                Reason { kind: "rank", why, ..Reason::default() }
            }
            (None, ranks @ Some(_)) => varied("rank", None, "the number of dimensions", ranks),
            (values, None) => varied("value", None, "the value", values),
        });
    }
    if reasons.is_empty() {
        reasons.push(Reason {
            kind: "static",
            why: format!("static: always {entry}"),
            ..Reason::default()
        });
    } else if !distrust.permits(entry) {
        for reason in &mut reasons {
            reason.why += "; not applied, because the function failed to compile with it";
        }
    }
    reasons
}

fn varied(
    kind: &'static str,
    dimension: Option<usize>,
    subject: &str,
    ends: Option<(String, String)>,
) -> Reason {
    let declared = "was marked dynamic, or is dynamic in a profile from PyTorch";
    let why = match &ends {
        Some((least, greatest)) if least != greatest => {
            format!("{subject} varied from {least} to {greatest}")
        }
        Some((only, _)) => format!("{subject} {declared}; only {only} was seen"),
        None => format!("{subject} {declared}; no values were recorded"),
    };
    // JSON has no infinities, which stay text.
    let number = |text: String| serde_json::from_str(&text).unwrap_or(text.into());
    let (least, greatest) = ends.map(|(least, greatest)| (number(least), number(greatest))).unzip();
    Reason { kind, dimension, least, greatest, why, base: None }
}
