//! One process's counts at one site, in bounded memory.
//!
//! The table of shapes is a Space-Saving sketch that evicts in batches. A shape with more than one
//! in [`SHAPES_KEPT`] of the calls is always in it, and no count is short by more than that share.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::histogram::Histogram;
use crate::format::limits;
use crate::profile::site::{SHAPES_KEPT, ShapeCount, Snapshot};

const METRICS_KEPT: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Sketch {
    total: ShapeCount,
    shapes: HashMap<SmallVec<[i64; 4]>, Tracked>,
    /// The most calls that a shape outside the table can have had.
    floor: u64,
    /// For each dimension, the calls that have left the table.
    evicted: Vec<Histogram>,
    metrics: BTreeMap<String, f64>,
    saved_calls: u64,
    pub(super) compile_nanos: u64,
}

#[derive(Clone, Copy, Debug)]
struct Tracked {
    count: ShapeCount,
    /// The floor when the shape entered the table.
    missed: u64,
}

impl Tracked {
    fn most_calls(&self) -> u64 {
        self.count.calls + self.missed
    }
}

impl Sketch {
    pub(super) fn new(rank: usize) -> Self {
        Self { evicted: vec![Histogram::default(); rank], ..Self::default() }
    }

    pub(super) fn calls(&self) -> u64 {
        self.total.calls
    }

    pub(super) fn clear(&mut self) {
        *self = Self { compile_nanos: self.compile_nanos, ..Self::new(self.evicted.len()) };
    }

    /// Counts a call, and returns the count of its shape, unless that has the wrong length.
    pub(super) fn record(&mut self, shape: &[i64], nanos: u64) -> Option<ShapeCount> {
        self.add(shape, ShapeCount { calls: 1, nanos })
    }

    pub(super) fn add(&mut self, shape: &[i64], call: ShapeCount) -> Option<ShapeCount> {
        if shape.len() != self.evicted.len() {
            return None;
        }
        self.total.add(call);
        if let Some(tracked) = self.shapes.get_mut(shape) {
            tracked.count.add(call);
            return Some(tracked.count);
        }
        if call.calls == 0 {
            return None;
        }
        if self.shapes.len() >= 2 * SHAPES_KEPT {
            self.evict_rarer_half();
        }
        self.shapes
            .insert(SmallVec::from_slice(shape), Tracked { count: call, missed: self.floor });
        Some(call)
    }

    pub(super) fn add_metric(&mut self, name: &str, amount: f64) {
        if !amount.is_finite() {
            return;
        }
        if let Some(sum) = self.metrics.get_mut(name) {
            *sum = (*sum + amount).clamp(f64::MIN, f64::MAX);
        } else if self.metrics.len() < METRICS_KEPT && limits::NAME_BYTES.check(name.len()).is_ok()
        {
            self.metrics.insert(name.into(), amount);
        }
    }

    /// A snapshot, if there were calls since the last one taken this way.
    pub(super) fn unsaved_snapshot(&mut self) -> Option<Snapshot> {
        let saved = std::mem::replace(&mut self.saved_calls, self.total.calls);
        if saved == self.total.calls { None } else { self.snapshot() }
    }

    /// `None` before the first call.
    pub(super) fn snapshot(&self) -> Option<Snapshot> {
        if self.total.calls == 0 {
            return None;
        }
        let mut histograms = self.evicted.clone();
        let mut shapes: Vec<_> = self.shapes.iter().collect();
        for (shape, tracked) in &shapes {
            add_shape(&mut histograms, shape, tracked.count.calls);
        }
        shapes.sort_unstable_by_key(|&(shape, tracked)| {
            (Reverse((tracked.most_calls(), tracked.count.calls)), shape)
        });
        shapes.truncate(SHAPES_KEPT);
        Some(Snapshot {
            calls: self.total.calls,
            saved_unix_micros: 0,
            nanos: self.total.nanos,
            compile_nanos: self.compile_nanos,
            spreads: histograms.into_iter().map(Histogram::into_spread).collect(),
            shapes: shapes.into_iter().map(|(shape, seen)| (shape.to_vec(), seen.count)).collect(),
            metrics: self.metrics.iter().map(|(name, sum)| (name.clone(), sum.to_bits())).collect(),
        })
    }

    fn evict_rarer_half(&mut self) {
        let mut counts: Vec<u64> = self.shapes.values().map(Tracked::most_calls).collect();
        self.floor = *counts.select_nth_unstable(SHAPES_KEPT - 1).1;
        self.shapes.retain(|shape, tracked| {
            let stays = tracked.most_calls() > self.floor;
            if !stays {
                add_shape(&mut self.evicted, shape, tracked.count.calls);
            }
            stays
        });
    }
}

fn add_shape(histograms: &mut [Histogram], shape: &[i64], calls: u64) {
    for (histogram, value) in histograms.iter_mut().zip(shape) {
        histogram.add(*value, calls);
    }
}
