//! A run's causes in a page or a notebook.

use std::fmt::{self, Write};

use super::listing::listed;
use super::{OFF_IN_LOCKSTEP, Why, graphs};
use crate::text::{Html, seconds};

impl Why {
    /// A fragment with no script and no style of its own.
    #[doc(hidden)]
    pub fn to_html(&self) -> String {
        let mut html = String::new();
        _ = self.write_html(&mut html);
        html
    }

    fn write_html(&self, out: &mut String) -> fmt::Result {
        for it in &self.fall_backs {
            let [function, what, advice] =
                [&it.function, &it.what, &it.advice].map(|text| Html(text));
            writeln!(out, "<p class=\"alarm\"><strong>{function}</strong> {what}. {advice}</p>")?;
        }
        writeln!(out, "<p>{}. {}</p>", self.headline(), self.caveat().unwrap_or_default())?;
        writeln!(out, "<table class=\"causes\">")?;
        writeln!(
            out,
            "<tr><th>Function<th>Cause<th>Graphs<th>Time<th>What happened, and what to change"
        )?;
        for total in listed(&self.causes).iter().chain(&listed(&self.causes_in_other_processes)) {
            let (function, place) = (Html(&total.function), Html(&total.place));
            write!(out, "<tr><td title=\"{place}\">{function}<td>{}", total.kind.name())?;
            write!(out, "<td>{}<td>{}", graphs(total.compiles), seconds(total.seconds))?;
            writeln!(out, "<td>{}<br><small>{}</small>", Html(&total.what()), Html(&total.advice))?;
        }
        writeln!(out, "</table>")?;
        for remedy in &self.remedies {
            writeln!(out, "<p>Remedy for {}: {}.</p>", Html(&remedy.function), Html(&remedy.what))?;
        }
        for row in &self.stored_code {
            writeln!(out, "<p>Stored code of {}: {}.</p>", Html(&row.function), Html(&row.what()))?;
        }
        self.remedies_off
            .iter()
            .try_for_each(|it| writeln!(out, "<p>{OFF_IN_LOCKSTEP}: {}.</p>", Html(it)))
    }
}
