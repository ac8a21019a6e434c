//! Whether a variant is faster, judged from real calls that take turns.

use std::collections::VecDeque;

use super::Arm;
use crate::profile::site::{Outcome, Verdict};

/// A variant's first calls load its kernels, and may tune or record them.
const WARM_UP_CALLS: usize = 2;
const FEWEST_SAMPLES: usize = 8;
const USUAL_SAMPLES: usize = 32;
const MOST_SAMPLES: usize = 96;
const FEWEST_SAMPLES_AT_EXIT: usize = 3;

/// A trial whose calls never report a time ends after this many, with no verdict.
const MOST_TURNS: u32 = 4096;

/// A variant costs memory and a load in every run, so it must take at most this share of the time.
const WINNING_RATIO: f64 = 0.97;

/// Times whose upper quartile is this many times their lower say little, unless the result is plain.
const NOISY_SPREAD: u64 = 2;

/// In standard deviations of [`Trial::score`].
const PLAIN_SCORE: f64 = 3.0;
const FINAL_SCORE: f64 = 2.5;

pub(super) struct Trial {
    pub(super) variant: Arm,
    compile_nanos: u64,
    turns: u32,
    warm_up_calls: usize,
    generic_nanos: VecDeque<u64>,
    variant_nanos: VecDeque<u64>,
}

impl Trial {
    pub(super) fn new(variant: Arm, compile_nanos: u64) -> Self {
        let (turns, warm_up_calls, generic_nanos, variant_nanos) = Default::default();
        Self { variant, compile_nanos, turns, warm_up_calls, generic_nanos, variant_nanos }
    }

    /// The Thue-Morse order is fair under drift, and does not fall in step with a loop over layers.
    pub(super) fn next_arm(&mut self) -> Arm {
        self.turns += 1;
        let turn = self.turns.saturating_sub(1 + WARM_UP_CALLS as u32);
        if turn.count_ones().is_multiple_of(2) { self.variant } else { Arm::Generic }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.turns >= MOST_TURNS
    }

    pub(super) fn add(&mut self, arm: Arm, nanos: u64) {
        let samples = match arm {
            Arm::Generic => &mut self.generic_nanos,
            Arm::Variant(_) if self.warm_up_calls >= WARM_UP_CALLS => &mut self.variant_nanos,
            Arm::Variant(_) => return self.warm_up_calls += 1,
        };
        if samples.len() == MOST_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(nanos);
    }

    /// Stops early only on a plain result, since looking after every sample invites chance. A
    /// variant that leads without proof gets more samples, since a loss stands for long.
    pub(super) fn verdict(&self) -> Option<Verdict> {
        let pairs = Some(self.pairs()).filter(|pairs| *pairs >= FEWEST_SAMPLES)?;
        let (leads, score) = (self.ratio() <= WINNING_RATIO, self.score());
        if leads && score >= if pairs < MOST_SAMPLES { PLAIN_SCORE } else { FINAL_SCORE } {
            return Some(self.ending_in(Outcome::Won));
        }
        let enough = if leads { MOST_SAMPLES } else { USUAL_SAMPLES };
        (pairs >= enough || score <= -PLAIN_SCORE).then(|| self.ending_in(Outcome::Lost))
    }

    /// The verdict of a trial cut short. Without one, the next run compiles the variant again.
    pub(super) fn early_verdict(&self) -> Option<Verdict> {
        if self.pairs() < FEWEST_SAMPLES_AT_EXIT {
            return None;
        }
        if self.ratio() > WINNING_RATIO {
            return Some(self.ending_in(Outcome::Lost));
        }
        // The fewest samples can score no more than 1.96, which will do for a large gain.
        let needed = if self.ratio() <= 0.8 { 1.9 } else { FINAL_SCORE };
        (self.score() >= needed).then(|| self.ending_in(Outcome::Won))
    }

    /// Whether the verdict is too likely to be chance to hold for other processes.
    pub(super) fn is_noisy(&self) -> bool {
        let is_spread =
            |samples| quartile(samples, 3) > quartile(samples, 1).saturating_mul(NOISY_SPREAD);
        self.score().abs() < PLAIN_SCORE
            && (is_spread(&self.generic_nanos) || is_spread(&self.variant_nanos))
    }

    fn pairs(&self) -> usize {
        self.generic_nanos.len().min(self.variant_nanos.len())
    }

    fn ratio(&self) -> f64 {
        median(&self.variant_nanos).max(1) as f64 / median(&self.generic_nanos).max(1) as f64
    }

    /// The Mann-Whitney statistic in standard deviations, positive if the variant is faster. It
    /// uses ranks, so a few calls that were held up do not sway it.
    fn score(&self) -> f64 {
        let lead = |variant: &u64| -> i32 {
            self.generic_nanos.iter().map(|generic| generic.cmp(variant) as i32).sum()
        };
        let lead: i32 = self.variant_nanos.iter().map(lead).sum();
        let (generic, variant) = (self.generic_nanos.len() as f64, self.variant_nanos.len() as f64);
        f64::from(lead) / (generic * variant * (generic + variant + 1.0) / 3.0).sqrt()
    }

    fn ending_in(&self, outcome: Outcome) -> Verdict {
        Verdict {
            generation: 0,
            samples: (self.generic_nanos.len() + self.variant_nanos.len()) as u64,
            outcome,
            generic_nanos: median(&self.generic_nanos),
            variant_nanos: median(&self.variant_nanos),
            compile_nanos: self.compile_nanos,
        }
    }
}

fn median(samples: &VecDeque<u64>) -> u64 {
    quartile(samples, 2)
}

fn quartile(samples: &VecDeque<u64>, which: usize) -> u64 {
    let mut samples = Vec::from(samples.clone());
    let position = samples.len() * which / 4;
    *samples.select_nth_unstable(position).1
}
