//! The classes that a kernel's stored traffic asks for: each hot shape, and each bucket.

use std::num::NonZeroUsize;

use super::class::Region;
use crate::plan::{Dimension, GraphPlan};

/// A shape with this share of the calls deserves a config of its own.
pub(super) const HOT_SHARE: f64 = 0.04;
pub(super) const MOST_HOT_SHAPES: usize = 8;
/// Fewer calls than this say little about the next run's.
const FEWEST_CALLS: u64 = 32;

#[derive(Debug, Default)]
pub(super) struct Planned {
    hot: Vec<Vec<i64>>,
    /// For each dimension, its buckets in ascending order.
    buckets: Option<Vec<Vec<(i64, i64)>>>,
    /// The shapes on record, the commonest first.
    shapes: Vec<Vec<i64>>,
}

impl Planned {
    pub(super) fn new(plan: &GraphPlan) -> Self {
        let shapes: Vec<_> = plan.hot_shapes().iter().map(|hot| hot.shape().to_vec()).collect();
        if plan.calls() < FEWEST_CALLS {
            return Self { shapes, ..Self::default() };
        }
        let is_hot = plan.hot_shapes().iter().take_while(|hot| hot.share() >= HOT_SHARE);
        let hot = shapes[..is_hot.take(MOST_HOT_SHAPES).count()].to_vec();

        // Classes multiply across dimensions, except those that are always equal.
        let varying =
            plan.dimensions().iter().filter(|dimension| dimension.static_value().is_none());
        let mut histograms: Vec<Vec<_>> =
            varying.map(|dimension| dimension.histogram().collect()).collect();
        histograms.sort();
        histograms.dedup();
        let each = match histograms.len() {
            0 | 1 => 6,
            2 => 3,
            _ => 2,
        };
        let buckets = plan.dimensions().iter().map(|dimension| ranges(dimension, each)).collect();
        Self { hot, buckets, shapes }
    }

    pub(super) fn is_hot(&self, shape: &[i64]) -> bool {
        self.hot.iter().any(|hot| hot == shape)
    }

    /// `None` for a shape outside the recorded range.
    pub(super) fn bucket(&self, shape: &[i64]) -> Option<Region> {
        let range = |(ranges, size): (&Vec<(i64, i64)>, &i64)| {
            ranges.iter().find(|(least, most)| (least..=most).contains(&size)).copied()
        };
        self.buckets.as_ref()?.iter().zip(shape).map(range).collect::<Option<_>>().map(Region)
    }

    /// The hot shapes, then the commonest other shape of each bucket that has one.
    pub(super) fn representatives(&self) -> Vec<&[i64]> {
        let mut seen = std::collections::HashSet::new();
        let is_first = |shape: &&Vec<i64>| {
            self.is_hot(shape)
                || seen.insert(self.bucket(shape).unwrap_or_else(|| Region::cell(shape, 0)))
        };
        self.shapes.iter().filter(is_first).map(Vec::as_slice).collect()
    }
}

fn ranges(dimension: &Dimension, most: usize) -> Option<Vec<(i64, i64)>> {
    let buckets = dimension.buckets(NonZeroUsize::new(most)?)?;
    let starts = buckets.sizes().iter().map(|size| size.saturating_add(1));
    let starts = [*dimension.range()?.start()].into_iter().chain(starts);
    Some(starts.zip(buckets.sizes().iter().copied()).collect())
}
