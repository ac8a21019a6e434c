//! Compiles, checks and times configs on one call's arguments. It knows nothing of classes or
//! stores.

use std::time::{Duration, Instant};

use super::ahead::Ahead;
use super::error::survive;
use super::progress::Progress;
use super::race::{self, Samples};
use super::vote::Vote;
use super::{Compiled, Kernel, Options, Outcome, Output, TuneError};

/// A kernel with one call's arguments, and the configs to try on it.
pub(super) struct Bench<'a, C> {
    pub(super) subject: String,
    pub(super) configs: &'a [C],
    pub(super) options: &'a Options,
    pub(super) kernel: &'a mut dyn Kernel<C>,
}

struct Entrant {
    position: usize,
    samples: Samples,
    /// `None` while it is still in the race.
    outcome: Option<Outcome>,
}

impl<C> Bench<'_, C> {
    /// What becomes of each of `wanted`, in that order. A lone config is checked but not timed.
    /// The `laggards` of earlier sweeps are dropped if their first call is far behind too.
    pub(super) fn sweep(
        &mut self,
        wanted: &[usize],
        laggards: &[usize],
        mut warm_up: Duration,
    ) -> Result<Vec<Outcome>, TuneError> {
        let subject = self.subject.clone();
        let mut progress = Progress::start(&subject, self.options.quiet);
        let mut ahead = Ahead::start(self.configs, wanted, self.options, self.kernel)?;
        let mut vote = Vote::new(self.kernel.reference()?, self.options.tolerance);
        let enter = |&position| Entrant { position, samples: Samples::default(), outcome: None };
        let mut entrants: Vec<_> = wanted.iter().map(enter).collect();

        for done in 0.. {
            progress.update(done, wanted.len(), "configs tried");
            let idle = || progress.update(done, wanted.len(), "configs tried");
            let Some((position, compiled)) = ahead.next(self.kernel, idle)? else { break };
            let Some(place) = wanted.iter().position(|other| *other == position) else { continue };
            let entrant = &mut entrants[place];
            entrant.outcome = match self.first_run(position, compiled)? {
                Ok(output) => vote.cast(place, output).map(Outcome::Wrong),
                Err(cause) => Some(Outcome::Failed(cause)),
            };
            if entrant.outcome.is_none() && wanted.len() > 1 {
                self.warm(position, std::mem::take(&mut warm_up))?;
                self.sample(entrant)?;
            }
        }
        for (place, difference) in vote.losers() {
            entrants[place].outcome = Some(Outcome::Wrong(difference));
        }
        drop(vote);

        if wanted.len() > 1 {
            self.race(&mut entrants, laggards, &mut progress)?;
        }
        let outcome =
            |entrant: Entrant| entrant.outcome.unwrap_or(Outcome::Timed(entrant.samples.timing()));
        Ok(entrants.into_iter().map(outcome).collect())
    }

    /// Whether `winner` runs on these arguments, and agrees with the reference or else with all
    /// `witnesses`. Nothing is timed.
    pub(super) fn confirms(
        &mut self,
        winner: usize,
        witnesses: &[usize],
    ) -> Result<bool, TuneError> {
        let mut expected = self.kernel.reference()?;
        let wanted = [if expected.is_some() { &[] } else { witnesses }, &[winner]].concat();
        let mut ahead = Ahead::start(self.configs, &wanted, self.options, self.kernel)?;
        while let Some((position, compiled)) = ahead.next(self.kernel, || ())? {
            let Ok(output) = self.first_run(position, compiled)? else { return Ok(false) };
            match &expected {
                None => expected = Some(output),
                Some(expected) if output.difference(expected, self.options.tolerance).is_none() => {
                }
                Some(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Times the entrants in turns, so that a change in the machine's load falls on all alike.
    fn race(
        &mut self,
        entrants: &mut [Entrant],
        laggards: &[usize],
        progress: &mut Progress,
    ) -> Result<(), TuneError> {
        let racing = entrants.iter().filter(|entrant| entrant.outcome.is_none());
        let best = racing.map(|entrant| entrant.samples.fastest()).min().unwrap_or_default();
        for entrant in entrants.iter_mut().filter(|entrant| laggards.contains(&entrant.position)) {
            if self.options.early_drop && race::is_far_behind(entrant.samples.fastest(), best) {
                entrant.outcome.get_or_insert(Outcome::Dropped(entrant.samples.timing()));
            }
        }
        for round in 1..self.options.calls {
            let mut running: Vec<_> =
                entrants.iter_mut().filter(|one| one.outcome.is_none()).collect();
            if self.options.early_drop {
                running.sort_by_key(|entrant| entrant.samples.fastest());
                let fastest: Vec<_> =
                    running.iter().map(|entrant| entrant.samples.fastest()).collect();
                for slow in running.split_off(race::survivors(&fastest, round)) {
                    slow.outcome = Some(Outcome::Dropped(slow.samples.timing()));
                }
                if race::is_decided(running.len(), round) {
                    break;
                }
            }
            for entrant in running {
                progress.update(round, self.options.calls, "rounds timed");
                self.sample(entrant)?;
            }
        }
        Ok(())
    }

    /// The first run is never timed: it pays for whatever the kernel sets up lazily.
    fn first_run(
        &mut self,
        position: usize,
        compiled: Compiled,
    ) -> Result<Result<Output, String>, TuneError> {
        let binary = match compiled {
            Compiled::Binary(binary) => Some(binary),
            Compiled::Declined => None,
            Compiled::Failed(cause) => return Ok(Err(cause)),
        };
        let config = &self.configs[position];
        survive(self.kernel.load(config, binary).and_then(|()| self.kernel.output(config)))
    }

    fn warm(&mut self, position: usize, time: Duration) -> Result<(), TuneError> {
        let started = Instant::now();
        while started.elapsed() < time
            && survive(self.kernel.time(&self.configs[position]))?.is_ok()
        {}
        Ok(())
    }

    fn sample(&mut self, entrant: &mut Entrant) -> Result<(), TuneError> {
        match survive(self.kernel.time(&self.configs[entrant.position]))? {
            Ok(time) => entrant.samples.add(time),
            Err(cause) => entrant.outcome = Some(Outcome::Failed(cause)),
        }
        Ok(())
    }
}

/// The places of those that were far behind.
pub(super) fn laggards(outcomes: &[Outcome]) -> impl Iterator<Item = usize> {
    let lows = || outcomes.iter().map(|outcome| Some(outcome.timing()?.low));
    let best = lows().flatten().min().unwrap_or_default();
    let is_behind =
        move |low: Option<Duration>| low.is_some_and(|low| race::is_far_behind(low, best));
    lows().enumerate().filter(move |(_, low)| is_behind(*low)).map(|(place, _)| place)
}

/// The place of the best outcome. A dropped config wins only if all that beat it failed later.
pub(super) fn winner(outcomes: &[Outcome]) -> Option<usize> {
    let rank = |(place, outcome): (usize, &Outcome)| {
        let timing = outcome.timing()?;
        // The median alone, of so few calls, is swayed by a busy moment.
        Some((
            matches!(outcome, Outcome::Dropped(_)),
            timing.low.saturating_add(timing.median),
            place,
        ))
    };
    outcomes.iter().enumerate().filter_map(rank).min().map(|(.., place)| place)
}
