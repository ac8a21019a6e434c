//! The sizes that a dynamic graph is tuned for, and the divisors that its sizes share.
//!
//! A hint is one whole shape: one that ran, or one that is no larger than one that ran. It enters the
//! compiler's cache keys, so it is rounded, and replaced only when it is far from the traffic.

use std::collections::BTreeMap;

use crate::profile::site::{ShapeCount, Site};

/// A record of a family. Its key is a site's digest, its generation counts the changes, and its
/// payload is the shape.
pub(crate) const HINT: &str = "hint";

/// A hint that is off by this factor is worth a compile once the graph has run as long as one takes.
const FAR: f64 = 4.0;
/// One that is off by this factor is worth a compile in any case, unless that costs stored code.
const VERY_FAR: f64 = 16.0;
const LEAST_COMPILE_NANOS: u64 = 1_000_000_000;

const DIVISORS: [i64; 4] = [64, 32, 16, 8];
/// A family is worth a variant if it has this many sizes, and this share of the calls.
const FEWEST_SIZES: usize = 4;
const LEAST_SHARE: f64 = 0.8;

fn volume(shape: &[i64]) -> f64 {
    shape.iter().map(|size| (*size).max(1) as f64).product()
}

/// The greatest factor by which two shapes differ, in a dimension or in all together.
fn distance(left: &[i64], right: &[i64]) -> f64 {
    let factor = |a: f64, b: f64| a.max(b) / a.min(b);
    let dimensions = left.iter().zip(right).map(|(a, b)| factor(volume(&[*a]), volume(&[*b])));
    dimensions.fold(factor(volume(left), volume(right)), f64::max)
}

/// Keeps each size's three highest bits.
fn rounded(shape: &[i64]) -> Vec<i64> {
    let round = |size: i64| match size.checked_ilog2() {
        Some(highest @ 3..) => size >> (highest - 2) << (highest - 2),
        _ => size,
    };
    shape.iter().map(|size| round(*size)).collect()
}

/// The shape below and above which half of the time was spent.
fn typical(site: &Site) -> Option<Vec<i64>> {
    let is_timed = site.traffic.values().any(|snapshot| snapshot.nanos > 0);
    let time = |shape: &[i64], count: &ShapeCount| match is_timed {
        true => count.nanos as f64,
        false => count.calls as f64 * volume(shape),
    };
    let mut weights = BTreeMap::<&[i64], f64>::new();
    for snapshot in site.traffic.values() {
        let listed =
            || snapshot.shapes.iter().map(|(shape, count)| (shape, count, time(shape, count)));
        // The rare shapes that the snapshot has no room for are taken to be like the listed ones.
        let unlisted = (snapshot.nanos as f64 - listed().map(|it| it.2).sum::<f64>()).max(0.0);
        let per_call = |count: &ShapeCount, time: f64| time / count.calls.max(1) as f64;
        let all_once: f64 = listed().map(|(_, count, time)| per_call(count, time)).sum();
        for (shape, count, time) in listed() {
            let share = if all_once > 0.0 { per_call(count, time) / all_once } else { 0.0 };
            *weights.entry(shape).or_default() += time + unlisted * share;
        }
    }
    let mut shapes = Vec::from_iter(weights);
    shapes.sort_by(|left, right| volume(left.0).total_cmp(&volume(right.0)));
    let mut rest = shapes.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    let middle = shapes.into_iter().find(|(_, weight)| {
        rest -= weight;
        rest < 0.0
    });
    middle.map(|(shape, _)| shape.to_vec())
}

/// The largest of `call` and the shapes that some compile must have matched or passed: one dimension
/// at its greatest, and the others at their least.
fn largest_known(call: &[i64], ranges: &[Option<(i64, i64)>]) -> Vec<i64> {
    let with_greatest = |raised: usize| {
        let size = |position: usize| match ranges[position] {
            Some((_, greatest)) if position == raised => greatest,
            Some((least, _)) => least,
            None => call[position],
        };
        (0..call.len().min(ranges.len())).map(size).collect::<Vec<_>>()
    };
    let candidates = (0..ranges.len()).map(with_greatest).chain([call.to_vec()]);
    candidates.max_by(|left, right| volume(left).total_cmp(&volume(right))).unwrap_or_default()
}

/// Whether more time is on record in the graph than a compile of it takes.
pub(crate) fn has_repaid_a_compile(site: &Site) -> bool {
    let cost = site.traffic.values().map(|it| it.compile_nanos).fold(LEAST_COMPILE_NANOS, u64::max);
    site.traffic.values().map(|it| it.nanos).fold(0, u64::saturating_add) > cost
}

/// The hint that is to take the place of `current`, if any.
pub(crate) fn replacement(current: &[i64], site: &Site, has_stored_code: bool) -> Option<Vec<i64>> {
    let typical = typical(site).filter(|typical| typical.len() == current.len())?;
    let off_by = distance(current, &typical);
    let pays =
        (off_by >= FAR && has_repaid_a_compile(site)) || (off_by >= VERY_FAR && !has_stored_code);
    pays.then(|| rounded(&typical))
}

/// The hint of a graph that has had none. `ranges` are those of the compiles, by dimension.
pub(crate) fn first(site: &Site, call: &[i64], ranges: &[Option<(i64, i64)>]) -> Vec<i64> {
    let typical = typical(site).filter(|typical| typical.len() == call.len());
    rounded(&typical.unwrap_or_else(|| largest_known(call, ranges)))
}

/// For each dimension, what divides many different sizes in most calls, or 1. A size that equals the
/// divisor does not count, since a compiler keeps code of its own for one times anything.
pub(crate) fn divisors(site: &Site, rank: usize) -> Option<Vec<i64>> {
    let of_dimension = |dimension: usize| {
        let mut calls = BTreeMap::<i64, f64>::new();
        let spreads = site.traffic.values().filter_map(|it| it.spreads.get(dimension));
        for (size, count) in spreads.flat_map(|spread| &spread.bins) {
            *calls.entry(*size).or_default() += *count as f64;
        }
        let divides_most = |divisor: &i64| {
            let family =
                || calls.iter().filter(|(size, _)| *size % divisor == 0 && *size > divisor);
            family().count() >= FEWEST_SIZES
                && family().map(|(_, count)| count).sum::<f64>()
                    >= LEAST_SHARE * calls.values().sum::<f64>()
        };
        DIVISORS.into_iter().find(divides_most).unwrap_or(1)
    };
    Some((0..rank).map(of_dimension).collect::<Vec<_>>()).filter(|all| all.iter().any(|it| *it > 1))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::profile::site::{Snapshot, WriterId};

    /// Traffic as shapes, each with its calls and the milliseconds that they took in all.
    fn site(traffic: &[(&[i64], u64, u64)]) -> Site {
        let count = |calls, millis: u64| ShapeCount { calls, nanos: millis * 1_000_000 };
        let shapes: BTreeMap<_, _> =
            traffic.iter().map(|it| (it.0.to_vec(), count(it.1, it.2))).collect();
        let nanos = shapes.values().map(|count| count.nanos).sum();
        let snapshot = Arc::new(Snapshot { shapes, nanos, ..Snapshot::default() });
        let writer = WriterId { started_unix_micros: 0, nonce: 0 };
        Site { traffic: BTreeMap::from([(writer, snapshot)]), ..Site::default() }
    }

    #[test]
    fn a_hint_goes_by_time_and_is_rounded_down() {
        let site = site(&[(&[2, 2], 1000, 10), (&[33, 1000], 5, 500)]);
        assert_eq!(first(&site, &[2, 2], &[None, None]), [32, 896]);
    }

    #[test]
    fn a_hint_is_never_larger_than_all_that_ran() {
        let site = site(&[(&[2, 4096], 10, 100), (&[4096, 2], 10, 100)]);
        let ranges = [Some((2, 4096)); 2];
        for site in [site, Site::default()] {
            assert_eq!(volume(&first(&site, &[2, 2], &ranges)), 8192.0);
        }
    }

    #[test]
    fn a_hint_changes_only_when_it_is_far_off_and_that_pays() {
        let (brief, long) = (site(&[(&[64], 1, 10)]), site(&[(&[64], 1, 2000)]));
        let changes = |current, site, has_code| replacement(&[current], site, has_code).is_some();
        assert!(!changes(32, &long, false) && changes(16, &long, true));
        assert!(!changes(16, &brief, false) && changes(4, &brief, false));
        assert!(!changes(4, &brief, true));
    }
}
