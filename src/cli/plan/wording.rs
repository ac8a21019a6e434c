//! The cells and headings that the tables of `plan` and of `report` share.

use std::fmt::Display;

use super::view::{Dimension, Graph, HotShape, Tuning, Verdict};

/// How many of a graph's shapes are shown unless all are asked for.
pub(in crate::cli) const SHAPES_SHOWN: usize = 8;

pub(in crate::cli) const NO_TRAFFIC: &str =
    "No traffic is recorded, so ranges hold only the values that caused a compile.";

/// `1,234,567`.
pub(in crate::cli) fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Three significant digits, or a dash for what was not timed.
pub(in crate::cli) fn time(nanos: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let Some((scale, unit)) = units.into_iter().find(|(scale, _)| nanos as f64 >= *scale) else {
        return if nanos == 0 { "-".into() } else { format!("{nanos} ns") };
    };
    let amount = nanos as f64 / scale;
    let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
    format!("{amount:.decimals$} {unit}")
}

pub(in crate::cli) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

impl Graph {
    pub(in crate::cli) fn heading(&self) -> String {
        let mut parts = Vec::new();
        if self.calls > 0 {
            let plural = if self.calls == 1 { "" } else { "s" };
            parts.push(format!("{} call{plural}", grouped(self.calls)));
        }
        parts.extend((self.nanos > 0).then(|| time(self.nanos)));
        parts.extend(self.metrics.iter().map(|(metric, sum)| format!("{sum:.3e} {metric}")));
        let colon = if parts.is_empty() { "" } else { ": " };
        format!("Graph {}{colon}{}", self.fingerprint, parts.join(", "))
    }
}

impl Dimension {
    pub(in crate::cli) const COLUMNS: [&str; 6] =
        ["Dimension", "Plan", "Least", "Typical", "Greatest", "Divisor"];

    pub(in crate::cli) fn cells(&self) -> [String; 6] {
        let plan = if self.dynamic { "dynamic" } else { "static" };
        let [least, typical, greatest] = [self.least, self.typical, self.greatest].map(or_dash);
        [self.name.clone(), plan.into(), least, typical, greatest, or_dash(self.divisor)]
    }

    pub(in crate::cli) fn padding(&self) -> Option<String> {
        let buckets = self.buckets.as_ref()?;
        let sizes: Vec<_> = buckets.sizes.iter().map(i64::to_string).collect();
        Some(format!("Pad {} to {}: {} waste", self.name, sizes.join(", "), percent(buckets.waste)))
    }
}

impl HotShape {
    pub(in crate::cli) const COLUMNS: [&str; 4] = ["Shape", "Calls", "Share", "Per call"];

    pub(in crate::cli) fn cells(&self) -> [String; 4] {
        let each = time(self.nanos / self.calls.max(1));
        [format!("{:?}", self.shape), grouped(self.calls), percent(self.share), each]
    }
}

impl Verdict {
    pub(in crate::cli) const COLUMNS: [&str; 7] =
        ["Variant", "Verdict", "Gain", "Generic", "Static", "Compile", "Measured on"];

    pub(in crate::cli) fn cells(&self) -> [String; 7] {
        let gain = or_dash(self.speedup.map(|speedup| format!("{speedup:.2}x")));
        let [generic, variant, compile] =
            [self.generic_nanos, self.variant_nanos, self.compile_nanos].map(time);
        let (shape, place) = (format!("{:?}", self.shape), self.environment.clone());
        [shape, self.outcome.into(), gain, generic, variant, compile, place]
    }
}

impl Tuning {
    pub(in crate::cli) const COLUMNS: [&str; 4] = ["Tuned for", "Config", "Median", "Measured on"];

    pub(in crate::cli) fn cells(&self) -> [String; 4] {
        [self.class.clone(), self.config.clone(), time(self.median_nanos), self.environment.clone()]
    }
}
