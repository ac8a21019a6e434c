//! Which configs deserve another timed call.
//!
//! Noise only ever adds time, so configs are compared by their fastest call.

use std::time::Duration;

use super::Timing;

/// The leaders are timed at least this often, so that their quantiles mean something.
const FEWEST_CALLS: usize = 5;
const FINALISTS: usize = 3;
const FAR_BEHIND: f64 = 1.5;
/// No pause of the scheduler is likely to last longer.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// One config's timed calls, fastest first.
#[derive(Clone, Debug, Default)]
pub(super) struct Samples(Vec<Duration>);

impl Samples {
    pub(super) fn add(&mut self, time: Duration) {
        self.0.insert(self.0.partition_point(|other| *other < time), time);
    }

    pub(super) fn fastest(&self) -> Duration {
        self.0.first().copied().unwrap_or(Duration::MAX)
    }

    pub(super) fn timing(&self) -> Timing {
        let quantile = |share: f64| {
            let place = share * self.0.len().saturating_sub(1) as f64;
            let at = |index: f64| self.0.get(index as usize).copied().unwrap_or_default();
            at(place.floor()) + (at(place.ceil()) - at(place.floor())).mul_f64(place.fract())
        };
        Timing {
            calls: self.0.len(),
            low: quantile(0.2),
            median: quantile(0.5),
            high: quantile(0.8),
        }
    }
}

/// How many stay in the race after `round` calls each, given their fastest calls in order.
pub(super) fn survivors(fastest: &[Duration], round: usize) -> usize {
    let Some(best) = fastest.first() else { return 0 };
    let (margin, pause) = match round {
        1 => (3.0, LONGEST_PAUSE),
        2 => (FAR_BEHIND, Duration::ZERO),
        3 | 4 => (1.25, Duration::ZERO),
        _ => (1.1, Duration::ZERO),
    };
    let limit = best.as_secs_f64() * margin + pause.as_secs_f64();
    let close = fastest.partition_point(|time| time.as_secs_f64() <= limit);
    // Among many near equals any will do, so the slower half goes too.
    if round >= 2 { close.min(fastest.len().div_ceil(2).max(FINALISTS)) } else { close }
}

/// Whether a config is far enough behind to be dropped on a second sign of it.
pub(super) fn is_far_behind(fastest: Duration, best: Duration) -> bool {
    fastest.as_secs_f64() > best.as_secs_f64() * FAR_BEHIND
}

pub(super) fn is_decided(survivors: usize, round: usize) -> bool {
    survivors == 1 && round >= FEWEST_CALLS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        let mut samples = Samples::default();
        [50, 10, 40, 20, 30].into_iter().for_each(|time| samples.add(Duration::from_secs(time)));
        let Timing { low, median, high, .. } = samples.timing();
        assert_eq!([low, median, high].map(|time| time.as_secs_f64().round()), [18.0, 30.0, 42.0]);
    }
}
