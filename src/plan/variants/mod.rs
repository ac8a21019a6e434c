//! The cost rule: which shapes of a graph get a static variant, and which code each call runs.
//!
//! A shape is tried once the time spent in it has reached what a compile costs. So compiles that
//! turn out to be useless can at most double the time that the shape has taken.

#[cfg(test)]
mod tests;
mod trial;

use std::cmp::Reverse;

use foldhash::HashMap;
use trial::Trial;

use super::{HotShape, expiry};
use crate::profile::site::{Outcome, ShapeCount, Site, Verdict};

/// How many variants of one graph a process may compile.
const MOST_VARIANTS: usize = 4;

/// A graph that has lost at this many shapes is not tried at further ones.
const MOST_LOSSES: usize = 4;

/// A compile that hits a cache says little about one that does not, so the cost is at least this.
const LEAST_COMPILE_NANOS: u64 = 1_000_000_000;
const LEAST_COMPILE_NANOS_PER_OPERATION: u64 = 20_000_000;

/// A loss is tried again when it is this old, or after this many runs in which the graph has run for
/// this many times the cost of the variant's compile.
const LOSS_LIFETIME_MICROS: u64 = 30 * 86_400_000_000;
const LOSS_LIFETIME_RUNS: usize = 8;
const LOSS_LIFETIME_COMPILES: u64 = 10;

impl Verdict {
    /// Whether it is a loss that the machine, the compiler or the traffic may have outlived.
    pub(crate) fn has_expired(&self, site: &Site, now_unix_micros: u64) -> bool {
        let later =
            || site.traffic.iter().filter(|(who, _)| who.started_unix_micros > self.generation);
        let spans =
            later().map(|(who, seen)| (who.started_unix_micros, seen.saved_unix_micros, ()));
        let nanos = later().map(|(_, seen)| seen.nanos).fold(0, u64::saturating_add);
        let cost =
            self.compile_nanos.max(LEAST_COMPILE_NANOS).saturating_mul(LOSS_LIFETIME_COMPILES);
        // The generation of a verdict from format 1 is a small count, and no time.
        let has_time = self.generation > LOSS_LIFETIME_MICROS;
        self.outcome != Outcome::Won
            && ((has_time
                && now_unix_micros.saturating_sub(self.generation) > LOSS_LIFETIME_MICROS)
                || (expiry::runs(spans.collect()).len() >= LOSS_LIFETIME_RUNS && nanos >= cost))
    }
}

/// Which code a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// The graph that serves every shape.
    Generic,
    /// The static variant in this slot. Slots are numbered in the order of their compiles.
    Variant(usize),
}

/// What to do with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Run this code.
    Run(Arm),
    /// Run this code, and report its time as a sample.
    Time(Arm),
    /// Compile a variant, report on that, and ask again.
    Compile {
        /// It won in an earlier run, so other calls at this shape wait for it.
        is_winner: bool,
    },
}

/// What holds at the moment of a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// The shape must run the same code as it did last, since that call may yet be recomputed.
    pub is_pinned: bool,
    /// The process has peers, which a compile on counts of its own would stall.
    pub has_peers: bool,
}

/// What is fixed for the life of a graph.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rule {
    /// Try a shape after this many calls, whatever a compile costs.
    pub hot_after: Option<u64>,
    /// Only stored winners are used, so no shape changes its code once it has run.
    pub forbids_trials: bool,
    /// How long the generic graph took to compile.
    pub compile_nanos: u64,
    /// How many operations the graph has.
    pub operations: u64,
}

/// The end of a trial.
pub(crate) struct Ended {
    pub(crate) verdict: Verdict,
    /// The verdict may be chance, so it holds for this process alone.
    pub(crate) is_noisy: bool,
}

pub(crate) struct Selector {
    rule: Rule,
    cost_nanos: u64,
    stored: HashMap<Vec<i64>, ShapeCount>,
    /// The shapes that have, or are about to have, a variant.
    candidates: Vec<Candidate>,
    /// Shapes that are not to be tried, whatever their count.
    passed_over: Vec<Vec<i64>>,
    losses: usize,
    compiles: usize,
    slots: usize,
    has_peers: bool,
}

struct Candidate {
    shape: Vec<i64>,
    current: Arm,
    stage: Stage,
}

enum Stage {
    Due(Reason),
    OnTrial(Trial),
    /// The arm to move to, as soon as the shape is not pinned.
    Settled(Arm),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    Winner,
    StoredTraffic,
    OwnTraffic,
}

impl Selector {
    /// `stored` is other processes' traffic, and `verdicts` are those for this hardware.
    pub(crate) fn new(rule: Rule, stored: &[HotShape], verdicts: &[(Vec<i64>, Verdict)]) -> Self {
        let compiled = verdicts.iter().filter(|(_, seen)| seen.outcome != Outcome::FailedToCompile);
        // The generic compile is only an estimate: it may have paid for the compiler's start-up.
        let measured = compiled.map(|(_, verdict)| verdict.compile_nanos).max();
        let least = rule.operations.saturating_mul(LEAST_COMPILE_NANOS_PER_OPERATION);
        let (mut winners, losers): (Vec<_>, Vec<_>) =
            verdicts.iter().partition(|(_, verdict)| verdict.outcome == Outcome::Won);
        let mut selector = Self {
            rule,
            cost_nanos: measured.unwrap_or(rule.compile_nanos).max(least).max(LEAST_COMPILE_NANOS),
            stored: stored.iter().map(|hot| (hot.shape().to_vec(), hot.count)).collect(),
            candidates: Vec::new(),
            passed_over: losers.iter().map(|(shape, _)| shape.clone()).collect(),
            losses: losers.len(),
            compiles: 0,
            slots: 0,
            has_peers: false,
        };

        winners.sort_by_key(|(shape, verdict)| {
            let gain = verdict.generic_nanos.saturating_sub(verdict.variant_nanos);
            Reverse(selector.stored_count(shape).calls.saturating_mul(gain))
        });
        for (shape, _) in winners {
            if selector.candidates.len() < MOST_VARIANTS {
                selector.add(shape, Reason::Winner);
            } else {
                selector.passed_over.push(shape.clone());
            }
        }
        let mut costliest: Vec<_> = stored.iter().collect();
        costliest.sort_by_key(|hot| Reverse(hot.count.nanos));
        for hot in costliest {
            selector.consider(hot.shape(), hot.count, Reason::StoredTraffic);
        }
        selector
    }

    /// The code for a call, unless [`Selector::step`] must be asked.
    pub(crate) fn route(&self, shape: &[i64]) -> Option<Arm> {
        match self.candidates.iter().find(|candidate| candidate.shape == shape) {
            None => Some(Arm::Generic),
            Some(Candidate { stage: Stage::Settled(arm), current, .. }) if arm == current => {
                Some(*arm)
            }
            Some(_) => None,
        }
    }

    /// Takes note of this process's count of a shape.
    pub(crate) fn counted(&mut self, shape: &[i64], mut own: ShapeCount) {
        if !self.has_peers {
            own.add(self.stored_count(shape));
            self.consider(shape, own, Reason::OwnTraffic);
        }
    }

    pub(crate) fn step(&mut self, shape: &[i64], moment: Moment) -> Step {
        self.has_peers = moment.has_peers;
        if moment.has_peers {
            self.candidates.retain(|due| !matches!(due.stage, Stage::Due(Reason::OwnTraffic)));
        }
        let Some(Candidate { current, stage, .. }) = self.candidate(shape) else {
            return Step::Run(Arm::Generic);
        };
        match stage {
            Stage::Due(_) if moment.is_pinned => Step::Run(*current),
            Stage::Due(reason) => Step::Compile { is_winner: *reason == Reason::Winner },
            Stage::OnTrial(trial) => {
                if !moment.is_pinned {
                    *current = trial.next_arm();
                }
                if trial.is_abandoned() {
                    *stage = Stage::Settled(Arm::Generic);
                }
                Step::Time(*current)
            }
            Stage::Settled(arm) => {
                if !moment.is_pinned {
                    *current = *arm;
                }
                Step::Run(*current)
            }
        }
    }

    /// Takes over a verdict that another copy of the graph has reached since this one was made.
    pub(crate) fn adopt(&mut self, shape: &[i64], outcome: Outcome) {
        let Some(Candidate { stage: stage @ Stage::Due(_), .. }) = self.candidate(shape) else {
            return;
        };
        match outcome {
            Outcome::Won => *stage = Stage::Due(Reason::Winner),
            Outcome::Lost | Outcome::FailedToCompile => {
                *stage = Stage::Settled(Arm::Generic);
                self.losses += 1;
            }
        }
    }

    /// The variant for `shape` is in the next slot.
    pub(crate) fn compiled(&mut self, shape: &[i64], compile_nanos: u64) {
        let variant = Arm::Variant(self.slots);
        self.slots += 1;
        self.compiles += 1;
        if let Some(Candidate { stage, .. }) = self.candidate(shape) {
            *stage = match stage {
                Stage::Due(Reason::Winner) => Stage::Settled(variant),
                _ => Stage::OnTrial(Trial::new(variant, compile_nanos)),
            };
        }
    }

    /// The variant for `shape` does not compile, or has raised an error that the generic graph does not.
    /// A pinned shape keeps its code until the pin is gone.
    pub(crate) fn failed(&mut self, shape: &[i64], compile_nanos: u64) -> Option<Verdict> {
        let candidate = self.candidate(shape)?;
        let was_due = matches!(candidate.stage, Stage::Due(_));
        candidate.stage = Stage::Settled(Arm::Generic);
        self.compiles += usize::from(was_due);
        self.losses += 1;
        let outcome = Outcome::FailedToCompile;
        let (generation, samples, generic_nanos, variant_nanos) = (0, 0, 0, 0);
        Some(Verdict { generation, samples, outcome, generic_nanos, variant_nanos, compile_nanos })
    }

    /// Takes the time of one call, and returns the verdict if that ends the trial with one to keep.
    pub(crate) fn sample(&mut self, shape: &[i64], arm: Arm, nanos: u64) -> Option<Ended> {
        let Stage::OnTrial(trial) = &mut self.candidate(shape)?.stage else { return None };
        trial.add(arm, nanos);
        self.settle(shape, Trial::verdict)
    }

    /// Ends the trials whose samples so far are plain enough, since the process is ending.
    pub(crate) fn conclude(&mut self) -> Vec<(Vec<i64>, Ended)> {
        let shapes: Vec<_> = self.candidates.iter().map(|tried| tried.shape.clone()).collect();
        let conclude = |shape: Vec<i64>| {
            self.settle(&shape, Trial::early_verdict).map(|verdict| (shape, verdict))
        };
        shapes.into_iter().filter_map(conclude).collect()
    }

    /// Whether any call, now or later, may run the variant in `slot`.
    pub(crate) fn needs(&self, slot: usize) -> bool {
        self.candidates.iter().any(|Candidate { current, stage, .. }| {
            let ahead = match stage {
                Stage::Due(_) => Arm::Generic,
                Stage::OnTrial(trial) => trial.variant,
                Stage::Settled(arm) => *arm,
            };
            [*current, ahead].contains(&Arm::Variant(slot))
        })
    }

    fn settle(&mut self, shape: &[i64], judge: fn(&Trial) -> Option<Verdict>) -> Option<Ended> {
        let stage = &mut self.candidate(shape)?.stage;
        let Stage::OnTrial(trial) = stage else { return None };
        let verdict = judge(trial)?;
        let (has_won, is_noisy) = (verdict.outcome == Outcome::Won, trial.is_noisy());
        *stage = Stage::Settled(if has_won { trial.variant } else { Arm::Generic });
        self.losses += usize::from(!has_won);
        Some(Ended { verdict, is_noisy })
    }

    fn consider(&mut self, shape: &[i64], count: ShapeCount, reason: Reason) {
        let is_hot = match self.rule.hot_after {
            Some(calls) => count.calls >= calls,
            // One call that was held up, by a debugger for instance, is not traffic.
            None => count.nanos >= self.cost_nanos && count.calls > 1,
        };
        if !is_hot
            || self.rule.forbids_trials
            || self.losses >= MOST_LOSSES
            || self.compiles >= MOST_VARIANTS
            || self.candidate(shape).is_some()
            || self.passed_over.iter().any(|passed| passed == shape)
        {
            return;
        }
        if self.candidates.len() >= MOST_VARIANTS {
            // A winner whose shape no recent run has seen gives way.
            let is_stale = |winner: &Candidate| {
                matches!(winner.stage, Stage::Due(Reason::Winner))
                    && !self.stored.contains_key(&winner.shape)
            };
            let Some(stale) = self.candidates.iter().position(is_stale) else { return };
            self.passed_over.push(self.candidates.remove(stale).shape);
        }
        self.add(shape, reason);
    }

    fn add(&mut self, shape: &[i64], reason: Reason) {
        let stage = Stage::Due(reason);
        self.candidates.push(Candidate { shape: shape.to_vec(), current: Arm::Generic, stage });
    }

    fn candidate(&mut self, shape: &[i64]) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|candidate| candidate.shape == shape)
    }

    fn stored_count(&self, shape: &[i64]) -> ShapeCount {
        self.stored.get(shape).copied().unwrap_or_default()
    }
}
