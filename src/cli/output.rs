//! How the commands print.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::Profile;

/// One line on standard error, which may be closed.
pub(super) fn note(message: impl Display) {
    _ = io::stderr().write_all(format!("shapewise: {}\n", printable(message)).as_bytes());
}

pub(super) fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// Names come from files and from users' dict keys, and must not drive the terminal.
pub(super) fn printable(text: impl Display) -> String {
    let mut plain = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control() { plain.extend(letter.escape_default()) } else { plain.push(letter) }
    }
    plain
}

/// `1 function`, `2 functions`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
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
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.lines().try_for_each(|line| writeln!(out, "{indent}{}", line.trim_end()))
}

pub(super) fn json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}
