//! The report's HTML. It has no script and loads nothing, and its policy forbids both.

use std::fmt::{self, Display, Formatter};

use super::chart::Chart;
use crate::cli::plan::view::{
    Dimension, Function, Graph, HotShape, Section, Tuning, Verdict, View,
};
use crate::cli::plan::wording::{NO_TRAFFIC, SHAPES_SHOWN, grouped, time};
use crate::cli::why::labels;
use crate::plan::Why;
use crate::text::{Html, counted, seconds};

pub(super) struct Page<'a> {
    pub(super) title: &'a str,
    pub(super) view: &'a View,
}

impl Display for Page<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (title, style) = (Html(self.title), include_str!("style.css"));
        writeln!(
            out,
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Shapewise: {title}</title>
<style>
{style}</style>
<h1>Shapes of {title}</h1>"#
        )?;
        compiles(out, &self.view.runs)?;
        let sections = self.view.sections();
        if !self.view.has_traffic() {
            writeln!(
                out,
                "<p>{NO_TRAFFIC} <code>shapewise run --specialize</code> records it.</p>"
            )?;
        }
        overview(out, &sections)?;
        for (number, section) in sections.iter().enumerate() {
            writeln!(out, "<section id=\"f{number}\">\n<h2>{}</h2>", Html(&section.title))?;
            section.functions.iter().try_for_each(|it| function(out, it))?;
            section.graphs.iter().try_for_each(|it| graph(out, it))?;
            writeln!(out, "</section>")?;
        }
        writeln!(out, "</html>")
    }
}

fn compiles(out: &mut Formatter<'_>, runs: &[Why]) -> fmt::Result {
    let Some(newest) = runs.last() else { return Ok(()) };
    writeln!(out, "<h3>Compile time by run</h3>")?;
    open_table(out, "runs", &["Run", "Graphs", "Time", "", "Outcome"])?;
    let longest = runs.iter().map(|run| run.figures().seconds).fold(f64::MIN_POSITIVE, f64::max);
    for (run, label) in runs.iter().zip(labels(runs)) {
        let (time, graphs) = (run.figures().seconds, run.compiles());
        let (class, outcome) = match (run.fell_back().is_empty(), run.finished) {
            (false, _) => ("alarm", "fell back"),
            (true, false) => ("alarm", "did not finish"),
            (true, true) => ("", "finished"),
        };
        write!(out, "<tr><td>{label}<td>{graphs}<td>{}", seconds(time))?;
        let bar = format!("<progress value=\"{:.3}\"></progress>", time / longest);
        writeln!(out, "<td>{bar}<td class=\"{class}\">{outcome}")?;
    }
    writeln!(out, "</table></div>\n<h3>Compile time by cause, in the newest run</h3>")?;
    writeln!(out, "<div class=\"scroll\">{}</div>\n<h3>Functions</h3>", newest.to_html())
}

fn overview(out: &mut Formatter<'_>, sections: &[Section<'_>]) -> fmt::Result {
    if sections.is_empty() {
        return writeln!(out, "<p>The profile holds no functions.</p>");
    }
    let columns = ["Function", "Dynamic dimensions", "Calls", "Time", "Best gain"];
    open_table(out, "overview", &columns)?;
    for (number, section) in sections.iter().enumerate() {
        let of_functions = section.functions.iter().flat_map(|function| &function.dimensions);
        let of_graphs = section.graphs.iter().flat_map(|graph| &graph.dimensions);
        let mut dynamic: Vec<_> =
            of_functions.chain(of_graphs).filter(|it| it.dynamic).map(|it| &it.name).collect();
        dynamic.sort_unstable();
        dynamic.dedup();
        let verdicts = || section.graphs.iter().flat_map(|graph| &graph.verdicts);
        let best = verdicts().filter(|it| it.has_won).filter_map(|it| it.speedup).reduce(f64::max);
        let gain = match best {
            Some(speedup) => format!("{speedup:.2}x"),
            None => if verdicts().next().is_some() { "none" } else { "-" }.into(),
        };
        let calls = if section.calls() == 0 { "-".into() } else { grouped(section.calls()) };
        let (class, title) = (if best.is_some() { "won" } else { "" }, Html(&section.title));
        write!(out, "<tr class=\"{class}\"><td><a href=\"#f{number}\">{title}</a>")?;
        cells(out, &[dynamic.len().to_string(), calls, time(section.nanos()), gain])?;
    }
    writeln!(out, "</table></div>")
}

fn function(out: &mut Formatter<'_>, function: &Function) -> fmt::Result {
    if let Some(place) = &function.place {
        writeln!(out, "<p class=\"place\">{}</p>", Html(place))?;
    }
    let (dynamic, fixed): (Vec<_>, Vec<_>) = function.dimensions.iter().partition(|it| it.dynamic);
    let rows = |dimensions: Vec<&Dimension>| -> Vec<_> {
        dimensions.into_iter().map(|dimension| ("", dimension.cells())).collect()
    };
    table(out, "dimensions", Dimension::COLUMNS, rows(dynamic))?;
    folded(out, "static dimension", "dimensions", Dimension::COLUMNS, rows(fixed))
}

fn graph(out: &mut Formatter<'_>, graph: &Graph) -> fmt::Result {
    writeln!(out, "<h3>{}</h3>", Html(&graph.heading()))?;
    let dimensions = graph.dimensions.iter().map(|dimension| ("", dimension.cells())).collect();
    table(out, "dimensions", Dimension::COLUMNS, dimensions)?;
    writeln!(out, "<div class=\"charts\">")?;
    for dimension in graph.dimensions.iter().filter(|it| it.dynamic && !it.histogram.is_empty()) {
        let caption = dimension.padding().unwrap_or_else(|| format!("Calls by {}", dimension.name));
        let (chart, caption) = (Chart(dimension), Html(&caption));
        writeln!(out, "<figure>{chart}<figcaption>{caption}</figcaption></figure>")?;
    }
    writeln!(out, "</div>")?;

    let mut shapes: Vec<_> = graph.hot_shapes.iter().map(|hot| ("", hot.cells())).collect();
    let rest = shapes.split_off(shapes.len().min(SHAPES_SHOWN));
    table(out, "shapes", HotShape::COLUMNS, shapes)?;
    folded(out, "more shape", "shapes", HotShape::COLUMNS, rest)?;
    let verdicts =
        graph.verdicts.iter().map(|verdict| (verdict.outcome, verdict.cells())).collect();
    table(out, "verdicts", Verdict::COLUMNS, verdicts)?;
    let tunings = graph.tunings.iter().map(|tuning| ("", tuning.cells())).collect();
    table(out, "tunings", Tuning::COLUMNS, tunings)
}

/// Each row has a class and its cells.
type Rows<const COLUMNS: usize> = Vec<(&'static str, [String; COLUMNS])>;

/// Writes nothing if there are no rows.
fn table<const COLUMNS: usize>(
    out: &mut Formatter<'_>,
    class: &str,
    columns: [&str; COLUMNS],
    rows: Rows<COLUMNS>,
) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    open_table(out, class, &columns)?;
    for (class, row) in rows {
        if class.is_empty() { write!(out, "<tr>") } else { write!(out, "<tr class=\"{class}\">") }?;
        cells(out, &row)?;
    }
    writeln!(out, "</table></div>")
}

/// A table behind a line that counts its rows.
fn folded<const COLUMNS: usize>(
    out: &mut Formatter<'_>,
    noun: &str,
    class: &str,
    columns: [&str; COLUMNS],
    rows: Rows<COLUMNS>,
) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "<details><summary>{}</summary>", counted(rows.len(), noun))?;
    table(out, class, columns, rows)?;
    writeln!(out, "</details>")
}

fn open_table(out: &mut Formatter<'_>, class: &str, columns: &[&str]) -> fmt::Result {
    write!(out, "<div class=\"scroll\"><table class=\"{class}\">\n<tr>")?;
    columns.iter().try_for_each(|column| write!(out, "<th>{column}"))?;
    writeln!(out)
}

fn cells(out: &mut Formatter<'_>, cells: &[String]) -> fmt::Result {
    cells.iter().try_for_each(|cell| write!(out, "<td>{}", Html(cell)))?;
    writeln!(out)
}
