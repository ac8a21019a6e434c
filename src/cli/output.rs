//! How the commands print.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::Profile;
pub(super) use crate::text::{counted, printable};

/// One line on standard error, which may be closed.
pub(super) fn note(message: impl Display) {
    _ = io::stderr().write_all(format!("shapewise: {}\n", printable(message)).as_bytes());
}

pub(super) fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// How much a profile holds.
pub(super) fn contents(profile: &Profile) -> String {
    let functions = counted(profile.functions().count(), "function");
    format!("{functions}, {}", counted(profile.entry_count(), "entry"))
}

/// Prints rows in aligned columns, each line after `indent`.
pub(super) fn table<const COLUMNS: usize>(
    out: &mut dyn Write,
    indent: &str,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(printable)));
    lines(out, indent, table)
}

pub(super) fn lines(out: &mut dyn Write, indent: &str, mut table: Table) -> io::Result<()> {
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.lines().try_for_each(|line| writeln!(out, "{indent}{}", line.trim_end()))
}

/// Prints each source with what there is to say of it, and once for all sources that share that.
pub(super) fn by_source<'a>(
    out: &mut dyn Write,
    rows: impl IntoIterator<Item = (&'a str, String)>,
) -> io::Result<()> {
    let (mut groups, mut positions) = (Vec::<(String, Vec<&str>)>::new(), HashMap::new());
    for (source, text) in rows {
        let position = *positions.entry(text.clone()).or_insert(groups.len());
        match groups.get_mut(position) {
            Some((_, sources)) => sources.push(source),
            None => groups.push((text, vec![source])),
        }
    }
    let (single, shared): (Vec<_>, Vec<_>) = groups.into_iter().partition(|it| it.1.len() == 1);
    table(out, "  ", single.into_iter().map(|(text, sources)| [sources[0].into(), text]))?;
    for (text, sources) in shared {
        writeln!(out, "  {}, in each of:", printable(text))?;
        writeln!(out, "{}", crate::text::wrapped("    ", &sources.join(", ")))?;
    }
    Ok(())
}

pub(super) fn json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", crate::text::printable_json(&serde_json::to_string_pretty(value)?))
}
