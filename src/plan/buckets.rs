//! The padding buckets that waste least.

use std::num::NonZeroUsize;
use std::ops::Range;

/// Sizes to pad a dimension up to. Each value goes to the least size that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Buckets {
    sizes: Vec<i64>,
    waste: f64,
}

impl Buckets {
    /// `histogram` is ascending and not empty, and `sum` is that of the values of all calls.
    pub(super) fn new(histogram: &[(i64, u64)], sum: i128, most: NonZeroUsize) -> Self {
        let sizes = best_sizes(histogram, most.get());
        let padded_size = |value| sizes[sizes.partition_point(|size| *size < value)] as f64;
        let padded: f64 =
            histogram.iter().map(|&(value, calls)| padded_size(value) * calls as f64).sum();
        let waste = if padded > 0.0 { (1.0 - sum as f64 / padded).clamp(0.0, 1.0) } else { 0.0 };
        Self { sizes, waste }
    }

    /// The sizes, in ascending order. The last is the greatest value seen.
    pub fn sizes(&self) -> &[i64] {
        &self.sizes
    }

    /// The share of the padded total that is padding, from 0 to 1.
    pub fn waste(&self) -> f64 {
        self.waste
    }
}

/// Dynamic programming over the number of buckets. The best start of the last bucket never moves
/// left as its end moves right, so divide and conquer fills each row in `n log n` steps.
fn best_sizes(histogram: &[(i64, u64)], most: usize) -> Vec<i64> {
    let values = histogram.len();
    if most >= values {
        return histogram.iter().map(|(value, _)| *value).collect();
    }
    let mut calls_before = vec![0_u64];
    for (_, calls) in histogram {
        calls_before.push(calls_before[calls_before.len() - 1].saturating_add(*calls));
    }
    // Heights above the least value keep every total within 128 bits.
    let cost = |bucket: Range<usize>| {
        let height = histogram[bucket.end - 1].0.abs_diff(histogram[0].0);
        u128::from(height) * u128::from(calls_before[bucket.end] - calls_before[bucket.start])
    };

    // `totals[end]` is the least padded total of the first `end` values, in the buckets so far.
    let mut totals: Vec<u128> =
        [0].into_iter().chain((1..=values).map(|end| cost(0..end))).collect();
    let mut rows = Vec::new();
    for earlier in 1..most {
        let (mut next, mut starts) = (totals.clone(), vec![0_u32; values + 1]);
        let mut pending = vec![(earlier + 1..values + 1, earlier..values)];
        while let Some((ends, candidates)) = pending.pop() {
            let end = ends.start.midpoint(ends.end);
            let tried = (candidates.start..candidates.end.min(end)).filter(|_| !ends.is_empty());
            let best = tried.map(|start| (totals[start] + cost(start..end), start)).min();
            if let Some((total, start)) = best {
                (next[end], starts[end]) = (total, start as u32);
                pending.push((ends.start..end, candidates.start..start + 1));
                pending.push((end + 1..ends.end, start..candidates.end));
            }
        }
        totals = next;
        rows.push(starts);
    }

    let mut ends = vec![values];
    for starts in rows.iter().rev() {
        ends.push(starts[ends[ends.len() - 1]] as usize);
    }
    ends.iter().rev().map(|end| histogram[end - 1].0).collect()
}
