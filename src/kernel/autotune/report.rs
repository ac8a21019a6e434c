//! What a sweep found.

use std::fmt;
use std::time::Duration;

use crate::text::printable;

/// One sweep of one class. It displays as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sweep {
    /// The kernel's name.
    pub kernel: String,
    /// The shapes that the winner serves.
    pub class: String,
    /// The position of the winning config.
    pub winner: usize,
    /// Each config that pruning left: its position, its text and what became of it.
    pub trials: Vec<(usize, String, Outcome)>,
    /// How long the sweep took, compiling included.
    pub elapsed: Duration,
}

/// What became of one config.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It was timed to the end.
    Timed(Timing),
    /// It fell behind, and was timed no further.
    Dropped(Timing),
    /// It computed a wrong answer.
    Wrong(String),
    /// It could not compile or run.
    Failed(String),
}

/// The time of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// How many calls were timed.
    pub calls: usize,
    /// The 20th percentile.
    pub low: Duration,
    /// The median.
    pub median: Duration,
    /// The 80th percentile.
    pub high: Duration,
}

impl Outcome {
    /// The timing of a config that ran and was right.
    pub fn timing(&self) -> Option<Timing> {
        match self {
            Self::Timed(timing) | Self::Dropped(timing) => Some(*timing),
            Self::Wrong(_) | Self::Failed(_) => None,
        }
    }

    /// Why a config could not win.
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Timed(_) | Self::Dropped(_) => None,
            Self::Wrong(cause) | Self::Failed(cause) => Some(cause),
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, class, winner, trials, elapsed } = self;
        let failed = trials.iter().filter(|(.., outcome)| outcome.problem().is_some()).count();
        let (kernel, class, count) = (printable(kernel), printable(class), trials.len());
        write!(
            out,
            "tuned {kernel} for [{class}] in {elapsed:.2?}: {count} configs, {failed} failed"
        )?;
        let width = trials.iter().map(|(_, label, _)| label.len()).max().unwrap_or(0);
        let mut ranked: Vec<_> = trials.iter().collect();
        ranked.sort_by_key(|(position, _, outcome)| {
            (position != winner, outcome.timing().map_or(Duration::MAX, |timing| timing.median))
        });
        for (position, label, outcome) in ranked {
            let mark = if position == winner { '*' } else { ' ' };
            write!(out, "\n  {mark} {:width$}  ", printable(label))?;
            match outcome {
                Outcome::Timed(Timing { calls, low, median, high }) => {
                    write!(out, "{median:.1?} ({low:.1?} to {high:.1?}, {calls} calls)")
                }
                Outcome::Dropped(Timing { calls, median, .. }) => {
                    write!(out, "{median:.1?} (dropped after call {calls})")
                }
                Outcome::Wrong(cause) => write!(out, "wrong: {}", printable(cause)),
                Outcome::Failed(cause) => {
                    let lines: Vec<_> = cause.trim().lines().map(printable).collect();
                    write!(out, "failed: {}", lines.join("\n      "))
                }
            }?;
        }
        Ok(())
    }
}
