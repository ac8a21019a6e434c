//! One dimension's histogram, as inline SVG.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use crate::cli::plan::view::Dimension;
use crate::cli::plan::wording::grouped;
use crate::text::Html;

const WIDTH: f64 = 400.0;
const BASELINE: f64 = 110.0;
const TALLEST: f64 = 90.0;
const MOST_BARS: u128 = 64;

/// Calls by value on a linear axis, with a line at each padding bucket.
pub(super) struct Chart<'a>(pub(super) &'a Dimension);

struct Bar {
    least: i64,
    greatest: i64,
    calls: u64,
}

impl Display for Chart<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Dimension { name, least: Some(least), greatest: Some(greatest), .. } = self.0 else {
            return Ok(());
        };
        // Each bar covers equally many of the values that can occur, or its height would mislead.
        let divisor = u128::from(self.0.divisor.unwrap_or(1));
        let steps = |value: i64| u128::from(value.abs_diff(*least)) / divisor;
        let per_bar = (steps(*greatest) + 1).div_ceil(MOST_BARS);
        let width = WIDTH / (steps(*greatest) / per_bar + 1) as f64;

        let mut bars = BTreeMap::<u128, Bar>::new();
        for &(value, calls) in &self.0.histogram {
            let empty = Bar { least: value, greatest: value, calls: 0 };
            let bar = bars.entry(steps(value) / per_bar).or_insert(empty);
            (bar.greatest, bar.calls) = (value, bar.calls.saturating_add(calls));
        }
        let most = bars.values().map(|bar| bar.calls).max().unwrap_or(1);

        let name = Html(name);
        writeln!(out, r#"<svg viewBox="-2 0 404 128" role="img" aria-label="Calls by {name}">"#)?;
        for (position, Bar { least, greatest, calls }) in bars {
            let height = (TALLEST * calls as f64 / most as f64).max(1.5);
            let (x, y) = ((position as f64 + 0.08) * width, BASELINE - height);
            let to = if least < greatest { format!(" to {greatest}") } else { String::new() };
            write!(out, r#"<rect x="{x:.1}" y="{y:.1}" width="{:.1}" "#, width * 0.84)?;
            let calls = grouped(calls);
            writeln!(out, r#"height="{height:.1}"><title>{least}{to}: {calls}</title></rect>"#)?;
        }
        for size in self.0.buckets.iter().flat_map(|buckets| &buckets.sizes) {
            let x = (steps(*size) + 1) as f64 / per_bar as f64 * width;
            writeln!(out, r#"<path class="bucket" d="M{x:.1} 16V{BASELINE}"/>"#)?;
        }
        writeln!(out, r#"<path d="M0 {BASELINE}H{WIDTH}"/>"#)?;
        writeln!(out, r#"<text y="11">tallest bar: {}</text>"#, grouped(most))?;
        writeln!(out, r#"<text y="124">{least}</text>"#)?;
        write!(out, r#"<text x="{WIDTH}" y="124" text-anchor="end">{greatest}</text></svg>"#)
    }
}
