//! Holds a plan against a profile. It reads the plan as a user would, and shares no code with it.

use std::num::NonZeroUsize;

use foldhash::HashMap;

use super::{Dimension, GraphPlan, Plan};
use crate::lattice::{Dims, FrameStateSizeEntry, Scalar};
use crate::profile::Profile;
use crate::profile::site::Site;

/// Something that a profile has observed and a plan does not allow for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plan does not cover {function}: {problem}")]
pub struct Uncovered {
    function: String,
    problem: String,
}

type Checked = Result<(), String>;

pub(super) fn check(plan: &Plan, profile: &Profile) -> Result<(), Uncovered> {
    let absent = || "it is not in the plan".to_owned();
    let functions: HashMap<_, _> = plan.functions().iter().map(|plan| (plan.id(), plan)).collect();
    for (id, state) in profile.current_functions() {
        let checked = functions.get(id).ok_or_else(absent).and_then(|function| {
            let planned = function.dimensions().iter().map(|plan| (plan.name(), plan)).collect();
            state.entries().try_for_each(|(source, entry)| check_entry(&planned, source, entry))
        });
        checked.map_err(|problem| Uncovered { function: id.to_string(), problem })?;
    }
    let graphs: HashMap<_, _> =
        plan.graphs().iter().map(|graph| ((&graph.family, &graph.key), graph)).collect();
    for (family, key, site) in profile.sites() {
        let graph = graphs.get(&(family, key)).ok_or_else(absent);
        graph.and_then(|graph| check_traffic(graph, site)).map_err(|problem| Uncovered {
            function: format!("graph {} of {family}", key.fingerprint),
            problem,
        })?;
    }
    Ok(())
}

fn check_entry(
    planned: &HashMap<&str, &Dimension>,
    source: &str,
    entry: &FrameStateSizeEntry,
) -> Checked {
    let expect = |suffix: String, varied: bool, values: &[Option<i64>]| {
        let name = format!("{source}{suffix}");
        let dimension = planned.get(&*name).ok_or(format!("{name} is not in the plan"))?;
        if varied && dimension.static_value().is_some() {
            return Err(format!("{name} varied, and is planned as static"));
        }
        // With a float at either end, a number has no range.
        let integers: Option<Vec<i64>> = values.iter().copied().collect();
        integers.into_iter().flatten().try_for_each(|value| check_value(dimension, value))
    };
    if let Dims::List(sizes) = entry.sizes() {
        for (dim, size) in sizes.iter().enumerate() {
            let ends = size.span().map(|span| [Some(span.least), Some(span.greatest)]);
            if ends.is_some() || entry.is_size_dynamic(dim) {
                let ends = ends.unwrap_or_default();
                expect(format!(".size()[{dim}]"), entry.is_size_dynamic(dim), &ends)?;
            }
            if entry.is_stride_dynamic(dim) {
                expect(format!(".stride()[{dim}]"), true, &[])?;
            }
        }
    }
    if let Dims::Dynamic(Some(ranks)) = entry.sizes() {
        expect(".dim()".into(), true, &[Some(ranks.least), Some(ranks.greatest)])?;
    }
    match entry.value() {
        Scalar::Value(value) if value.as_i64().is_some() => {
            expect(String::new(), false, &[value.as_i64()])
        }
        Scalar::Dynamic(Some(span)) => {
            expect(String::new(), true, &[span.least.as_i64(), span.greatest.as_i64()])
        }
        _ => Ok(()),
    }
}

fn check_traffic(graph: &GraphPlan, site: &Site) -> Checked {
    for (position, dimension) in graph.dimensions().iter().enumerate() {
        let widest = dimension.buckets(NonZeroUsize::MIN).map(|buckets| buckets.sizes()[0]);
        for snapshot in site.traffic.values() {
            let Some(spread) = snapshot.spreads.get(position) else { continue };
            let in_shapes = snapshot.shapes.keys().filter_map(|shape| shape.get(position));
            let ends = [&spread.least, &spread.greatest];
            for value in in_shapes.chain(spread.bins.keys()).chain(ends) {
                check_value(dimension, *value)?;
            }
            let name = dimension.name();
            if spread.divisor % dimension.divisor() != 0 {
                return Err(format!("{name} was not always a multiple of {}", dimension.divisor()));
            }
            if widest.is_some_and(|widest| widest < spread.greatest) {
                return Err(format!("{name} was {}, above every bucket", spread.greatest));
            }
        }
    }
    Ok(())
}

fn check_value(dimension: &Dimension, value: i64) -> Checked {
    let fits = dimension.static_value().is_none_or(|planned| planned == value)
        && dimension.range().is_some_and(|range| range.contains(&value))
        && value.unsigned_abs().is_multiple_of(dimension.divisor());
    if fits { Ok(()) } else { Err(format!("{} was {value}", dimension.name())) }
}
