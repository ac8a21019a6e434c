//! A plan as tables.

use std::io::{self, Write};

use super::view::{Dimension, Graph, HotShape, Tuning, Verdict, View};
use super::wording::{NO_TRAFFIC, SHAPES_SHOWN};
use crate::cli::output::{self, counted, printable};

pub(super) fn print(out: &mut dyn Write, view: &View, all: bool) -> io::Result<()> {
    let dimensions = || view.functions.iter().flat_map(|function| &function.dimensions);
    let dynamic = dimensions().filter(|dimension| dimension.dynamic).count();
    let among = counted(dimensions().count(), "dimension");
    let within = counted(view.functions.len(), "function");
    writeln!(out, "Dynamic: {dynamic} of {among}, in {within}.")?;
    if !view.has_traffic() {
        writeln!(out, "{NO_TRAFFIC}")?;
    }
    for section in view.sections().iter().filter(|section| all || !section.is_static()) {
        writeln!(out, "\n{}", printable(&section.title))?;
        for function in &section.functions {
            let shown: Vec<_> = function.dimensions.iter().filter(|it| all || it.dynamic).collect();
            if let Some(place) = function.place.as_ref().filter(|_| !shown.is_empty()) {
                writeln!(out, "  {}", printable(place))?;
            }
            table(out, "  ", Dimension::COLUMNS, shown.into_iter().map(Dimension::cells))?;
        }
        for graph in &section.graphs {
            print_graph(out, graph, all)?;
        }
    }
    Ok(())
}

fn print_graph(out: &mut dyn Write, graph: &Graph, all: bool) -> io::Result<()> {
    const INDENT: &str = "    ";
    writeln!(out, "\n  {}", printable(graph.heading()))?;
    table(out, INDENT, Dimension::COLUMNS, graph.dimensions.iter().map(Dimension::cells))?;
    for padding in graph.dimensions.iter().filter_map(Dimension::padding) {
        writeln!(out, "{INDENT}{}", printable(padding))?;
    }
    let shown = if all { usize::MAX } else { SHAPES_SHOWN };
    table(
        out,
        INDENT,
        HotShape::COLUMNS,
        graph.hot_shapes.iter().take(shown).map(HotShape::cells),
    )?;
    if graph.hot_shapes.len() > shown {
        let more = counted(graph.hot_shapes.len() - shown, "more shape");
        writeln!(out, "{INDENT}{more}, which --all shows.")?;
    }
    table(out, INDENT, Verdict::COLUMNS, graph.verdicts.iter().map(Verdict::cells))?;
    table(out, INDENT, Tuning::COLUMNS, graph.tunings.iter().map(Tuning::cells))
}

/// Prints nothing if there are no rows.
fn table<const COLUMNS: usize>(
    out: &mut dyn Write,
    indent: &str,
    columns: [&str; COLUMNS],
    rows: impl ExactSizeIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    if rows.len() == 0 {
        return Ok(());
    }
    output::table(out, indent, [columns.map(str::to_uppercase)].into_iter().chain(rows))
}
