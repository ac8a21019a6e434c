//! Traffic, verdicts and tuning results on the wire. The JSON export uses the same structs, as
//! objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::format::{FormatError, limits};
use crate::lattice::Join;
use crate::profile::site::{
    BINS_KEPT, Outcome, SHAPES_KEPT, ShapeCount, Site, SiteKey, Snapshot, Spread, Tuning, Verdict,
    WRITERS_KEPT, WriterId,
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::format) struct WireSite {
    fingerprint: String,
    dimensions: Vec<String>,
    traffic: Vec<WireSnapshot>,
    verdicts: Vec<WireVerdict>,
    tunings: Vec<WireTuning>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireSnapshot {
    started_unix_micros: u64,
    nonce: u64,
    calls: u64,
    nanos: u64,
    compile_nanos: u64,
    spreads: Vec<WireSpread>,
    /// Shape, calls and nanoseconds.
    shapes: Vec<(Vec<i64>, u64, u64)>,
    metrics: Vec<(String, f64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireSpread {
    least: i64,
    greatest: i64,
    divisor: u64,
    sum: i64,
    /// Value and calls.
    bins: Vec<(i64, u64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireVerdict {
    shape: Vec<i64>,
    environment: String,
    generation: u64,
    samples: u64,
    outcome: String,
    generic_nanos: u64,
    variant_nanos: u64,
    compile_nanos: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireTuning {
    class: String,
    environment: String,
    generation: u64,
    samples: u64,
    config: String,
    quantile_nanos: [u64; 3],
}

pub(in crate::format) fn encode(sites: &BTreeMap<SiteKey, Site>) -> Vec<WireSite> {
    let site = |(key, site): (&SiteKey, &Site)| WireSite {
        fingerprint: key.fingerprint.clone(),
        dimensions: key.dimensions.clone(),
        traffic: site.traffic.iter().map(WireSnapshot::new).collect(),
        verdicts: site.verdicts.iter().map(WireVerdict::new).collect(),
        tunings: site.tunings.iter().map(WireTuning::new).collect(),
    };
    sites.iter().map(site).collect()
}

pub(in crate::format) fn decode(
    wire: Vec<WireSite>,
) -> Result<BTreeMap<SiteKey, Site>, FormatError> {
    let mut sites = BTreeMap::<SiteKey, Site>::new();
    for WireSite { fingerprint, dimensions, traffic, verdicts, tunings } in wire {
        let rank = dimensions.len();
        limits::DIMENSIONS.check(rank)?;
        if traffic.len() > WRITERS_KEPT {
            return Err(FormatError::damaged("a graph has traffic of too many writers"));
        }
        let site = Site {
            traffic: traffic.into_iter().map(|wire| wire.decode(rank)).collect::<Result<_, _>>()?,
            verdicts: verdicts
                .into_iter()
                .map(|wire| wire.decode(rank))
                .collect::<Result<_, _>>()?,
            tunings: tunings.into_iter().map(WireTuning::decode).collect(),
        };
        sites.entry(SiteKey { fingerprint, dimensions }).or_default().join(&site);
    }
    Ok(sites)
}

fn check_rank(found: usize, rank: usize) -> Result<(), FormatError> {
    if found == rank { Ok(()) } else { Err(FormatError::damaged("a shape does not fit its graph")) }
}

impl WireSnapshot {
    fn new((writer, snapshot): (&WriterId, &Arc<Snapshot>)) -> Self {
        let Snapshot { calls, nanos, compile_nanos, spreads, shapes, metrics } = &**snapshot;
        Self {
            started_unix_micros: writer.started_unix_micros,
            nonce: writer.nonce,
            calls: *calls,
            nanos: *nanos,
            compile_nanos: *compile_nanos,
            spreads: spreads.iter().map(WireSpread::new).collect(),
            shapes: shapes
                .iter()
                .map(|(shape, seen)| (shape.clone(), seen.calls, seen.nanos))
                .collect(),
            metrics: metrics
                .iter()
                .map(|(name, bits)| (name.clone(), f64::from_bits(*bits)))
                .collect(),
        }
    }

    fn decode(self, rank: usize) -> Result<(WriterId, Arc<Snapshot>), FormatError> {
        check_rank(self.spreads.len(), rank)?;
        if self.shapes.len() > SHAPES_KEPT {
            return Err(FormatError::damaged("a graph has counts of too many shapes"));
        }
        let Self { calls, nanos, compile_nanos, .. } = self;
        let spreads = self.spreads.into_iter().map(WireSpread::decode).collect::<Result<_, _>>()?;
        let mut snapshot = Snapshot { calls, nanos, compile_nanos, spreads, ..Snapshot::default() };
        for (shape, calls, nanos) in self.shapes {
            check_rank(shape.len(), rank)?;
            snapshot.shapes.insert(shape, ShapeCount { calls, nanos });
        }
        for (name, sum) in self.metrics {
            if !sum.is_finite() {
                return Err(FormatError::damaged("a metric is not finite"));
            }
            snapshot.metrics.insert(name, sum.to_bits());
        }
        let writer = WriterId { started_unix_micros: self.started_unix_micros, nonce: self.nonce };
        Ok((writer, Arc::new(snapshot)))
    }
}

impl WireSpread {
    fn new(spread: &Spread) -> Self {
        let Spread { least, greatest, divisor, sum, .. } = *spread;
        Self { least, greatest, divisor, sum, bins: spread.bins.clone().into_iter().collect() }
    }

    fn decode(self) -> Result<Spread, FormatError> {
        let Self { least, greatest, divisor, sum, bins } = self;
        if least > greatest {
            return Err(FormatError::damaged("a least value is above its greatest"));
        }
        let is_inside = |(value, _): &(i64, u64)| (least..=greatest).contains(value);
        if bins.len() > BINS_KEPT || !bins.iter().all(is_inside) {
            return Err(FormatError::damaged("a histogram does not fit its dimension"));
        }
        Ok(Spread { least, greatest, divisor, sum, bins: bins.into_iter().collect() })
    }
}

impl WireVerdict {
    fn new(((shape, environment), verdict): (&(Vec<i64>, String), &Verdict)) -> Self {
        Self {
            shape: shape.clone(),
            environment: environment.clone(),
            generation: verdict.generation,
            samples: verdict.samples,
            outcome: verdict.outcome.name().into(),
            generic_nanos: verdict.generic_nanos,
            variant_nanos: verdict.variant_nanos,
            compile_nanos: verdict.compile_nanos,
        }
    }

    fn decode(self, rank: usize) -> Result<((Vec<i64>, String), Verdict), FormatError> {
        check_rank(self.shape.len(), rank)?;
        let outcome = [Outcome::FailedToCompile, Outcome::Lost, Outcome::Won]
            .into_iter()
            .find(|outcome| outcome.name() == self.outcome)
            .ok_or_else(|| FormatError::damaged("a verdict has an unknown outcome"))?;
        let Self { generation, samples, generic_nanos, variant_nanos, compile_nanos, .. } = self;
        let verdict =
            Verdict { generation, samples, outcome, generic_nanos, variant_nanos, compile_nanos };
        Ok(((self.shape, self.environment), verdict))
    }
}

impl WireTuning {
    fn new(((class, environment), tuning): (&(String, String), &Tuning)) -> Self {
        let Tuning { generation, samples, config, quantile_nanos } = tuning.clone();
        let (class, environment) = (class.clone(), environment.clone());
        Self { class, environment, generation, samples, config, quantile_nanos }
    }

    fn decode(self) -> ((String, String), Tuning) {
        let Self { class, environment, generation, samples, config, quantile_nanos } = self;
        ((class, environment), Tuning { generation, samples, config, quantile_nanos })
    }
}
