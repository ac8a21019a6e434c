//! Traffic, verdicts and tuning results on the wire. The JSON export uses the same structs, as
//! objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::format::wide::Wide;
use crate::format::{FormatError, limits};
use crate::lattice::Join;
use crate::profile::site::{
    BINS_KEPT, Outcome, SHAPES_KEPT, ShapeCount, Site, SiteKey, Snapshot, Spread, Trust, Tuning,
    Verdict, WRITERS_KEPT, WriterId,
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::format) struct WireSite {
    fingerprint: String,
    dimensions: Vec<String>,
    traffic: Vec<WireSnapshot>,
    verdicts: Vec<WireVerdict>,
    tunings: Vec<WireTuning>,
    #[serde(default)]
    signature: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireSnapshot {
    started_unix_micros: Wide<u64>,
    nonce: Wide<u64>,
    calls: Wide<u64>,
    nanos: Wide<u64>,
    compile_nanos: Wide<u64>,
    spreads: Vec<WireSpread>,
    shapes: Vec<WireShape>,
    metrics: Vec<(String, f64)>,
    #[serde(default)]
    saved_unix_micros: Option<Wide<u64>>,
}

/// Shape, calls and nanoseconds.
type WireShape = (Vec<Wide<i64>>, Wide<u64>, Wide<u64>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireSpread {
    least: Wide<i64>,
    greatest: Wide<i64>,
    divisor: Wide<u64>,
    sum: Wide<i64>,
    /// Value and calls.
    bins: Vec<(Wide<i64>, Wide<u64>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireVerdict {
    shape: Vec<Wide<i64>>,
    environment: String,
    generation: Wide<u64>,
    samples: Wide<u64>,
    outcome: String,
    generic_nanos: Wide<u64>,
    variant_nanos: Wide<u64>,
    compile_nanos: Wide<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireTuning {
    class: String,
    environment: String,
    generation: Wide<u64>,
    samples: Wide<u64>,
    config: String,
    quantile_nanos: [Wide<u64>; 3],
    #[serde(default)]
    trust: Option<WireTrust>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireTrust {
    region: Vec<(Wide<i64>, Wide<i64>)>,
    timed_at: Vec<Wide<i64>>,
    checked: Vec<(Wide<i64>, Wide<i64>)>,
    divisors: Vec<Wide<u64>>,
    witnesses: Vec<usize>,
}

pub(in crate::format) fn encode(sites: &BTreeMap<SiteKey, Site>) -> Vec<WireSite> {
    let site = |(key, site): (&SiteKey, &Site)| WireSite {
        fingerprint: key.fingerprint.clone(),
        signature: key.signature.clone(),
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
    for WireSite { fingerprint, dimensions, traffic, verdicts, tunings, signature } in wire {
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
        sites.entry(SiteKey { fingerprint, signature, dimensions }).or_default().join(&site);
    }
    Ok(sites)
}

fn check_rank(found: usize, rank: usize) -> Result<(), FormatError> {
    if found == rank { Ok(()) } else { Err(FormatError::damaged("a shape does not fit its graph")) }
}

fn wide<T: Copy>(numbers: &[T]) -> Vec<Wide<T>> {
    numbers.iter().copied().map(Wide).collect()
}

fn plain<T>(numbers: Vec<Wide<T>>) -> Vec<T> {
    numbers.into_iter().map(|number| number.0).collect()
}

impl WireSnapshot {
    fn new((writer, snapshot): (&WriterId, &Arc<Snapshot>)) -> Self {
        let shapes = snapshot.shapes.iter();
        let metrics = snapshot.metrics.iter();
        Self {
            started_unix_micros: Wide(writer.started_unix_micros),
            nonce: Wide(writer.nonce),
            calls: Wide(snapshot.calls),
            nanos: Wide(snapshot.nanos),
            compile_nanos: Wide(snapshot.compile_nanos),
            spreads: snapshot.spreads.iter().map(WireSpread::new).collect(),
            shapes: shapes
                .map(|(it, seen)| (wide(it), Wide(seen.calls), Wide(seen.nanos)))
                .collect(),
            metrics: metrics.map(|(name, bits)| (name.clone(), f64::from_bits(*bits))).collect(),
            saved_unix_micros: Some(Wide(snapshot.saved_unix_micros)),
        }
    }

    fn decode(self, rank: usize) -> Result<(WriterId, Arc<Snapshot>), FormatError> {
        check_rank(self.spreads.len(), rank)?;
        if self.shapes.len() > SHAPES_KEPT {
            return Err(FormatError::damaged("a graph has counts of too many shapes"));
        }
        let mut snapshot = Snapshot {
            calls: self.calls.0,
            saved_unix_micros: self.saved_unix_micros.unwrap_or(self.started_unix_micros).0,
            nanos: self.nanos.0,
            compile_nanos: self.compile_nanos.0,
            spreads: self.spreads.into_iter().map(WireSpread::decode).collect::<Result<_, _>>()?,
            ..Snapshot::default()
        };
        for (shape, Wide(calls), Wide(nanos)) in self.shapes {
            check_rank(shape.len(), rank)?;
            snapshot.shapes.insert(plain(shape), ShapeCount { calls, nanos });
        }
        for (name, sum) in self.metrics {
            if !sum.is_finite() {
                return Err(FormatError::damaged("a metric is not finite"));
            }
            // JSON tools drop the sign of a zero.
            snapshot.metrics.insert(name, (sum + 0.0).to_bits());
        }
        let (Wide(started_unix_micros), Wide(nonce)) = (self.started_unix_micros, self.nonce);
        Ok((WriterId { started_unix_micros, nonce }, Arc::new(snapshot)))
    }
}

impl WireSpread {
    fn new(spread: &Spread) -> Self {
        let [least, greatest, sum] = [spread.least, spread.greatest, spread.sum].map(Wide);
        let bins = spread.bins.iter().map(|(value, calls)| (Wide(*value), Wide(*calls))).collect();
        Self { least, greatest, divisor: Wide(spread.divisor), sum, bins }
    }

    fn decode(self) -> Result<Spread, FormatError> {
        let [least, greatest, sum] = [self.least.0, self.greatest.0, self.sum.0];
        if least > greatest {
            return Err(FormatError::damaged("a least value is above its greatest"));
        }
        let mut values = self.bins.iter().map(|(value, _)| value.0);
        if values.len() > BINS_KEPT || !values.all(|value| (least..=greatest).contains(&value)) {
            return Err(FormatError::damaged("a histogram does not fit its dimension"));
        }
        let bins = self.bins.into_iter().map(|(value, calls)| (value.0, calls.0)).collect();
        Ok(Spread { least, greatest, divisor: self.divisor.0, sum, bins })
    }
}

impl WireVerdict {
    fn new(((shape, environment), verdict): (&(Vec<i64>, String), &Verdict)) -> Self {
        Self {
            shape: wide(shape),
            environment: environment.clone(),
            generation: Wide(verdict.generation),
            samples: Wide(verdict.samples),
            outcome: verdict.outcome.name().into(),
            generic_nanos: Wide(verdict.generic_nanos),
            variant_nanos: Wide(verdict.variant_nanos),
            compile_nanos: Wide(verdict.compile_nanos),
        }
    }

    fn decode(self, rank: usize) -> Result<((Vec<i64>, String), Verdict), FormatError> {
        check_rank(self.shape.len(), rank)?;
        let outcome = [Outcome::FailedToCompile, Outcome::Lost, Outcome::Won]
            .into_iter()
            .find(|outcome| outcome.name() == self.outcome)
            .ok_or_else(|| FormatError::damaged("a verdict has an unknown outcome"))?;
        let verdict = Verdict {
            generation: self.generation.0,
            samples: self.samples.0,
            outcome,
            generic_nanos: self.generic_nanos.0,
            variant_nanos: self.variant_nanos.0,
            compile_nanos: self.compile_nanos.0,
        };
        Ok(((plain(self.shape), self.environment), verdict))
    }
}

impl WireTuning {
    fn new(((class, environment), tuning): (&(String, String), &Tuning)) -> Self {
        let ranges = |all: &[(i64, i64)]| all.iter().map(|it| (Wide(it.0), Wide(it.1))).collect();
        Self {
            class: class.clone(),
            environment: environment.clone(),
            generation: Wide(tuning.generation),
            samples: Wide(tuning.samples),
            config: tuning.config.clone(),
            quantile_nanos: tuning.quantile_nanos.map(Wide),
            trust: tuning.trust.as_ref().map(|trust| WireTrust {
                region: ranges(&trust.region),
                timed_at: wide(&trust.timed_at),
                checked: ranges(&trust.checked),
                divisors: wide(&trust.divisors),
                witnesses: trust.witnesses.clone(),
            }),
        }
    }

    fn decode(self) -> ((String, String), Tuning) {
        let ranges = |all: Vec<(Wide<i64>, Wide<i64>)>| {
            all.into_iter().map(|(least, greatest)| (least.0, greatest.0)).collect()
        };
        let tuning = Tuning {
            generation: self.generation.0,
            samples: self.samples.0,
            config: self.config,
            quantile_nanos: self.quantile_nanos.map(|nanos| nanos.0),
            trust: self.trust.map(|trust| Trust {
                region: ranges(trust.region),
                timed_at: plain(trust.timed_at),
                checked: ranges(trust.checked),
                divisors: plain(trust.divisors),
                witnesses: trust.witnesses,
            }),
        };
        ((self.class, self.environment), tuning)
    }
}
