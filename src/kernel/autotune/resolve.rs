//! Answers a call of a new shape: from a record if one covers it, and else by a sweep.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::class::{Checked, Region};
use super::planned::{MOST_HOT_SHAPES, Planned};
use super::record::{Evidence, Record, Shelf};
use super::seen::Heat;
use super::sweep::{self, Bench};
use super::{Outcome, Sweep, TuneError, progress, prune};
use crate::text::printable;

/// A device that swept this recently is still warm.
const STAYS_WARM: Duration = Duration::from_secs(10);

/// What one tuner has done in this process.
#[derive(Default)]
pub(super) struct History {
    pub(super) sweeps: Vec<Sweep>,
    pub(super) warnings: Vec<String>,
    /// The classes that it swept, each with its environment.
    swept: HashSet<(String, String)>,
    last_sweep: Option<Instant>,
    /// The configs that were far behind in every sweep.
    laggards: Vec<usize>,
    has_warned: bool,
}

impl History {
    fn proven_laggards(&self) -> Vec<usize> {
        if self.sweeps.len() < 2 { Vec::new() } else { self.laggards.clone() }
    }

    fn note_laggards(&mut self, behind: impl Iterator<Item = usize>) {
        let is_first = self.sweeps.is_empty();
        self.laggards =
            behind.filter(|config| is_first || self.laggards.contains(config)).collect();
    }
}

pub(super) struct Question<'a, C> {
    pub(super) name: &'a str,
    pub(super) bench: Bench<'a, C>,
    pub(super) shelf: Shelf<'a>,
    pub(super) plan: &'a Planned,
    pub(super) history: &'a Mutex<History>,
}

impl<C> Question<'_, C> {
    /// The config, and whether it was timed at some other shape.
    pub(super) fn answer(mut self, heat: Heat) -> Result<(usize, bool), TuneError> {
        let (options, shape) = (self.bench.options, &self.shelf.key.shape);
        let allowed = prune::allowed(self.bench.configs, self.bench.kernel)?;
        if let [only] = allowed[..] {
            return Ok((only, false));
        }

        let (records, covering) = (self.shelf.records(), self.shelf.covering());
        if options.force
            && let Some(stale) = covering.first().filter(|one| !self.is_own(one))
        {
            let winner = self.sweep(&allowed, &stale.evidence.region, &stale.class, &[])?;
            return Ok((winner, !stale.evidence.region.is_exact()));
        }
        let exact = records.iter().filter(|record| record.evidence.region.is_exact()).count();
        let usable: Vec<_> = covering.iter().filter(|one| allowed.contains(&one.config)).collect();
        let is_hot = match covering.first() {
            Some(record) if !self.is_own(record) => heat == Heat::Dominant,
            _ => heat >= Heat::Hot,
        };
        let is_timed_here = usable.iter().any(|record| record.evidence.timed_at == *shape);
        let deserves_own =
            is_hot && !is_timed_here && (exact < MOST_HOT_SHAPES || heat == Heat::Dominant);
        if !deserves_own && let Some(record) = self.trusted(&usable, &allowed)? {
            return Ok((record.config, record.evidence.timed_at != *shape));
        }

        let region = match covering.first() {
            _ if deserves_own || options.exact_shapes => Region::exactly(shape),
            Some(unfit) => unfit.evidence.region.clone(),
            None => self
                .plan
                .bucket(shape)
                .unwrap_or_else(|| Region::cell(shape, records.len() - exact)),
        };
        let mut names = (0..).map(|attempt| self.shelf.class_name(&region, attempt));
        let class = names.find(|name| records.iter().all(|record| record.class != *name));
        let rivals = if deserves_own { &[][..] } else { &usable };
        Ok((self.sweep(&allowed, &region, &class.unwrap_or_default(), rivals)?, false))
    }

    /// The first record whose winner is known to be right at this shape, or else proves to be.
    fn trusted<'r>(
        &mut self,
        records: &[&'r Record],
        allowed: &[usize],
    ) -> Result<Option<&'r Record>, TuneError> {
        let shape = &self.shelf.key.shape;
        if let Some(record) = records.iter().find(|one| one.evidence.checked.vouches_for(shape)) {
            return Ok(Some(record));
        }
        for record in records {
            let mut others = record.evidence.witnesses.clone();
            others.retain(|other| allowed.contains(other));
            if others.len() < record.evidence.witnesses.len() {
                others = witnesses(allowed.iter().copied(), record.config);
            }
            if self.bench.confirms(record.config, &others)? {
                self.shelf.widen(record);
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Sweeps and stores the winner as `class`. `doubted` are records that failed their check here.
    fn sweep(
        &mut self,
        allowed: &[usize],
        region: &Region,
        class: &str,
        doubted: &[&Record],
    ) -> Result<usize, TuneError> {
        let (options, shape, started) = (self.bench.options, &self.shelf.key.shape, Instant::now());
        let wanted = prune::shortlist(self.bench.configs, allowed, options, self.bench.kernel)?;
        let is_warm = self.history.lock().last_sweep.is_some_and(|at| at.elapsed() < STAYS_WARM);
        let warm_up = if is_warm { Duration::ZERO } else { options.warm_up };
        let laggards = self.history.lock().proven_laggards();
        let outcomes = self.bench.sweep(&wanted, &laggards, warm_up)?;
        self.history.lock().note_laggards(sweep::laggards(&outcomes).map(|place| wanted[place]));
        let label = |position: &usize| self.shelf.labels[*position].clone();

        let Some(best) = sweep::winner(&outcomes) else {
            let causes =
                outcomes.iter().map(|outcome| outcome.problem().unwrap_or_default().to_owned());
            let causes = wanted.iter().map(label).zip(causes).collect();
            return Err(TuneError::AllFailed { subject: self.bench.subject.clone(), causes });
        };
        let winner = wanted[best];
        let right = wanted.iter().zip(&outcomes).filter(|(_, outcome)| outcome.problem().is_none());
        let witnesses = witnesses(right.map(|(position, _)| *position), winner);
        // If a doubted winner wins again, it was a witness that was wrong.
        let earlier = doubted.iter().find(|record| record.config == winner);
        let mut evidence = earlier.map_or_else(
            || Evidence {
                region: region.clone(),
                timed_at: shape.clone(),
                checked: Checked::at(shape),
                witnesses: Vec::new(),
            },
            |record| record.evidence.clone(),
        );
        evidence.witnesses = witnesses;
        evidence.checked.add(shape);
        let class = earlier.map_or(class, |record| &record.class);
        self.shelf.put(class, winner, &evidence, outcomes[best].timing().unwrap_or_default());

        let trial = |(position, outcome): (&usize, Outcome)| (*position, label(position), outcome);
        let trials = wanted.iter().zip(outcomes).map(trial).collect();
        let (kernel, class) = (self.name.into(), class.into());
        self.report(Sweep { kernel, class, winner, trials, elapsed: started.elapsed() });
        Ok(winner)
    }

    fn report(&self, sweep: Sweep) {
        if self.bench.options.print {
            progress::say(&sweep);
        }
        let mut history = self.history.lock();
        let wrong = sweep.trials.iter().find_map(|(_, label, outcome)| match outcome {
            Outcome::Wrong(cause) => Some((label, cause)),
            _ => None,
        });
        if let Some((label, cause)) = wrong
            && !std::mem::replace(&mut history.has_warned, true)
        {
            let subject = &self.bench.subject;
            let warning = printable(format!("{subject}: config {label} cannot win, since {cause}"));
            tracing::warn!("{warning}");
            history.warnings.push(warning);
        }
        history.swept.insert((sweep.class.clone(), self.shelf.environment.clone()));
        history.last_sweep = Some(Instant::now());
        history.sweeps.push(sweep);
    }

    fn is_own(&self, record: &Record) -> bool {
        self.history.lock().swept.contains(&(record.class.clone(), self.shelf.environment.clone()))
    }
}

/// Neighbours in a list of configs tend to share their faults, so these are its two ends.
fn witnesses(right: impl DoubleEndedIterator<Item = usize>, winner: usize) -> Vec<usize> {
    let mut others = right.filter(|position| *position != winner);
    [others.next(), others.next_back()].into_iter().flatten().collect()
}
