//! The plan for one size, stride or number.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use num_integer::Integer;

use super::Buckets;
use crate::lattice::Span;
use crate::profile::site::Spread;

/// One size, stride or integer: static, or dynamic with what is known of its values.
///
/// Only traffic gives a typical value, a divisor and buckets. Without it, the range is that of the
/// values that caused a compile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dimension {
    name: String,
    is_dynamic: bool,
    span: Option<Span<i64>>,
    divisor: u64,
    sum: i128,
    calls_by_value: BTreeMap<i64, u64>,
}

impl Dimension {
    /// A dimension of which only `span` is known.
    pub(super) fn new(name: String, is_dynamic: bool, span: Option<Span<i64>>) -> Self {
        let divisor = span.map_or(0, |span| span.least.unsigned_abs());
        let divisor = if is_dynamic { 0 } else { divisor };
        Self { name, is_dynamic, span, divisor, sum: 0, calls_by_value: BTreeMap::new() }
    }

    /// A dimension of a graph, from each writer's record of it.
    pub(super) fn counted<'a>(name: &str, spreads: impl Iterator<Item = &'a Spread>) -> Self {
        let mut dimension = Self::new(name.into(), true, None);
        for spread in spreads {
            let span = Span::new(spread.least, spread.greatest);
            dimension.add(span, spread.divisor, spread.sum.into(), &spread.bins);
        }
        dimension.is_dynamic = dimension.span.is_none_or(|span| span.least < span.greatest);
        dimension
    }

    /// Adds a graph's traffic to what its function saw when it was compiled.
    pub(super) fn add_traffic(&mut self, other: &Self) {
        if !self.is_dynamic || other.span.is_none() {
            return;
        }
        if let Some(Span { least, greatest }) = self.span {
            self.divisor = self.divisor.gcd(&least.unsigned_abs()).gcd(&greatest.unsigned_abs());
        }
        self.add(other.span, other.divisor, other.sum, &other.calls_by_value);
    }

    fn add(&mut self, span: Option<Span<i64>>, divisor: u64, sum: i128, bins: &BTreeMap<i64, u64>) {
        let ends = || self.span.iter().chain(&span).flat_map(|span| [span.least, span.greatest]);
        self.span = ends().min().zip(ends().max()).and_then(|(low, high)| Span::new(low, high));
        self.divisor = self.divisor.gcd(&divisor);
        self.sum += sum;
        for (value, calls) in bins.iter().filter(|(_, calls)| **calls > 0) {
            let total = self.calls_by_value.entry(*value).or_default();
            *total = total.saturating_add(*calls);
        }
    }

    /// Its name, such as `L['x'].size()[0]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its value, if it is static.
    pub fn static_value(&self) -> Option<i64> {
        self.span.filter(|_| !self.is_dynamic).map(|span| span.least)
    }

    /// The least and greatest value, if any integer was recorded.
    pub fn range(&self) -> Option<RangeInclusive<i64>> {
        self.span.map(|span| span.least..=span.greatest)
    }

    /// The median over calls.
    pub fn typical(&self) -> Option<i64> {
        let half = self.histogram().map(|(_, calls)| u128::from(calls)).sum::<u128>().div_ceil(2);
        let mut passed = 0;
        let median = self.histogram().find(|(_, calls)| {
            passed += u128::from(*calls);
            passed >= half
        });
        self.static_value().or(median.map(|(value, _)| value))
    }

    /// The greatest common divisor of the values. It is 1 if that is unknown, or all were 0.
    pub fn divisor(&self) -> u64 {
        self.divisor.max(1)
    }

    /// Values in ascending order, each with its calls. Where one process saw more than 512 values,
    /// near ones are counted under the greatest of them.
    pub fn histogram(&self) -> impl ExactSizeIterator<Item = (i64, u64)> {
        self.calls_by_value.iter().map(|(value, calls)| (*value, *calls))
    }

    /// At most `most` sizes to pad up to, which waste least on the recorded traffic. `None` without
    /// traffic.
    pub fn buckets(&self, most: NonZeroUsize) -> Option<Buckets> {
        let mut histogram: Vec<_> = self.histogram().collect();
        let (greatest_run, _) = *histogram.last()?;
        // A value that caused a compile must fit too, even if no call at it was counted.
        histogram
            .extend(self.span.map(|span| (span.greatest, 0)).filter(|end| end.0 > greatest_run));
        Some(Buckets::new(&histogram, self.sum, most))
    }
}
