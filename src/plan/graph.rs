//! The plan for one compiled graph or kernel.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::Dimension;
use crate::profile::FamilyId;
use crate::profile::site::{ShapeCount, Site, SiteKey};

/// What ran at one graph or kernel, summed over the newest runs and ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct GraphPlan {
    pub(crate) family: FamilyId,
    pub(crate) key: SiteKey,
    total: ShapeCount,
    dimensions: Vec<Dimension>,
    hot_shapes: Vec<HotShape>,
    metrics: BTreeMap<String, f64>,
}

/// One of a graph's commonest shapes. Its counts are exact unless a process saw more than 256
/// shapes, and never too high.
#[derive(Clone, Debug, PartialEq)]
pub struct HotShape {
    shape: Vec<i64>,
    pub(crate) count: ShapeCount,
    share: f64,
}

impl GraphPlan {
    pub(crate) fn new(family: &FamilyId, key: &SiteKey, site: &Site) -> Self {
        let mut total = ShapeCount::default();
        let mut counts = BTreeMap::<&[i64], ShapeCount>::new();
        let mut metrics = BTreeMap::<String, f64>::new();
        for snapshot in site.traffic.values() {
            total.add(ShapeCount { calls: snapshot.calls, nanos: snapshot.nanos });
            for (shape, count) in &snapshot.shapes {
                counts.entry(shape).or_default().add(*count);
            }
            for (name, bits) in &snapshot.metrics {
                let sum = metrics.entry(name.clone()).or_default();
                *sum = (*sum + f64::from_bits(*bits)).clamp(f64::MIN, f64::MAX);
            }
        }
        let hot_shape = |(shape, count): (&[i64], ShapeCount)| {
            let share = (count.calls as f64 / total.calls.max(1) as f64).min(1.0);
            HotShape { shape: shape.to_vec(), count, share }
        };
        let mut hot_shapes: Vec<_> = counts.into_iter().map(hot_shape).collect();
        hot_shapes.sort_by_key(|hot| Reverse(hot.count.calls));
        let dimension = |(position, name): (usize, &String)| {
            let spreads = site.traffic.values().filter_map(|seen| seen.spreads.get(position));
            Dimension::counted(name, spreads)
        };
        let dimensions = key.dimensions.iter().enumerate().map(dimension).collect();
        Self { family: family.clone(), key: key.clone(), total, dimensions, hot_shapes, metrics }
    }

    /// The name of the function that it belongs to.
    pub fn function(&self) -> &str {
        &self.family.name
    }

    /// What tells it from the function's other graphs.
    pub fn fingerprint(&self) -> &str {
        &self.key.fingerprint
    }

    /// How many calls were counted.
    pub fn calls(&self) -> u64 {
        self.total.calls
    }

    /// How long they took in all.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.total.nanos)
    }

    /// The integers that make up a shape here.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions
    }

    /// The shapes on record, the commonest first.
    pub fn hot_shapes(&self) -> &[HotShape] {
        &self.hot_shapes
    }

    /// Sums over all calls, such as `flops` and `bytes`.
    pub fn metrics(&self) -> impl Iterator<Item = (&str, f64)> {
        self.metrics.iter().map(|(name, sum)| (name.as_str(), *sum))
    }
}

impl HotShape {
    /// One value for each of the graph's dimensions.
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// How many calls had this shape.
    pub fn calls(&self) -> u64 {
        self.count.calls
    }

    /// How long they took in all.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.count.nanos)
    }

    /// Its share of the graph's calls, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.share
    }
}
