//! Ties the cost rule of one graph to its counter, and to the verdicts in the profile.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::Counter;
use crate::Session;
use crate::plan::variants::{Arm, Ended, Moment, Rule, Selector, Step};
use crate::plan::{GraphPlan, hints};
use crate::profile::site::{Outcome, ShapeCount, Site, Verdict};
use crate::profile::unix_micros;

/// Says which code each call of one graph runs. New verdicts are saved at the next publish.
pub struct Dispatch {
    session: Session,
    counter: Counter,
    environment: String,
    selector: Mutex<Selector>,
}

impl Dispatch {
    /// `environment` names the hardware and the compiler. Verdicts reached in another do not count.
    pub fn new(session: &Session, counter: Counter, environment: String, mut rule: Rule) -> Self {
        let id = counter.site();
        let mut site = session.site(id);
        site.traffic.remove(&session.0.counters.lock().writer);
        let mut sketch = counter.sketch.lock();
        sketch.compile_nanos = sketch.compile_nanos.max(rule.compile_nanos);
        // This compile may have hit a cache that an earlier one filled.
        let compiles = site.traffic.values().map(|snapshot| snapshot.compile_nanos);
        rule.compile_nanos = compiles.fold(sketch.compile_nanos, u64::max);
        drop(sketch);

        let here = site.verdicts.iter().filter(|((_, there), _)| *there == environment);
        let here = here.filter(|(_, verdict)| !verdict.has_expired(&site, unix_micros()));
        let verdicts: Vec<_> = here.map(|((shape, _), seen)| (shape.clone(), *seen)).collect();
        let stored = GraphPlan::new(&id.family, &id.key, &site);
        let selector = Mutex::new(Selector::new(rule, stored.hot_shapes(), &verdicts));
        Self { session: session.clone(), counter, environment, selector }
    }

    /// The code for a call, unless [`Dispatch::step`] must be asked.
    pub fn route(&self, shape: &[i64]) -> Option<Arm> {
        self.selector.lock().route(shape)
    }

    /// Counts a call.
    pub fn record(&self, shape: &[i64], nanos: u64) {
        self.add(shape, ShapeCount { calls: 1, nanos });
    }

    /// Adds the time of a call that was counted before its time was known.
    pub fn add_time(&self, shape: &[i64], nanos: u64) {
        self.add(shape, ShapeCount { calls: 0, nanos });
    }

    fn add(&self, shape: &[i64], count: ShapeCount) {
        let own = self.counter.sketch.lock().add(shape, count);
        if let Some(own) = own {
            self.selector.lock().counted(shape, own);
        }
    }

    /// What to do with a call.
    pub fn step(&self, shape: &[i64], moment: Moment) -> Step {
        let mut selector = self.selector.lock();
        let step = selector.step(shape, moment);
        if step == (Step::Compile { is_winner: false })
            && let Some(verdict) = self.stored_verdict(shape)
            && !verdict.has_expired(&self.session.site(self.counter.site()), unix_micros())
        {
            selector.adopt(shape, verdict.outcome);
            return selector.step(shape, moment);
        }
        step
    }

    /// The variant for `shape` is in the next slot.
    pub fn compiled(&self, shape: &[i64], compile_nanos: u64) {
        self.selector.lock().compiled(shape, compile_nanos);
    }

    /// The variant for `shape` does not compile or run. Later runs try again if the cause `may_pass`, or if
    /// the variant has compiled and won before.
    pub fn failed(&self, shape: &[i64], compile_nanos: u64, may_pass: bool) {
        let has_won = self.stored_verdict(shape).is_some_and(|old| old.outcome == Outcome::Won);
        let verdict = self.selector.lock().failed(shape, compile_nanos);
        if let Some(verdict) = verdict.filter(|_| !may_pass && !has_won) {
            self.store(shape, verdict);
        }
    }

    /// The variant for `shape` has raised an error that reached the program. No later run uses it.
    #[doc(hidden)]
    pub fn broke(&self, shape: &[i64]) {
        let verdict = self.selector.lock().failed(shape, 0);
        verdict.into_iter().for_each(|verdict| self.store(shape, verdict));
    }

    /// Takes the time of a call. If that ends the trial, it returns a sentence on the verdict.
    pub fn sample(&self, shape: &[i64], arm: Arm, nanos: u64) -> Option<String> {
        let ended = self.selector.lock().sample(shape, arm, nanos)?;
        Some(self.end(shape, ended))
    }

    /// Ends the trials whose samples so far are plain enough, with a sentence on each.
    pub fn conclude(&self) -> Vec<String> {
        let verdicts = self.selector.lock().conclude();
        verdicts.into_iter().map(|(shape, ended)| self.end(&shape, ended)).collect()
    }

    /// For each dimension, what divides most of its sizes, if that is more than 1 for any. A process
    /// with peers goes by stored traffic alone.
    pub fn divisors(&self, has_peers: bool) -> Option<Vec<i64>> {
        let (mut site, own) =
            (self.session.site(self.counter.site()), self.session.0.counters.lock().writer);
        site.traffic.remove(&own);
        if let Some(snapshot) = self.counter.sketch.lock().snapshot().filter(|_| !has_peers) {
            site.traffic.insert(own, snapshot.into());
        }
        hints::divisors(&site, self.counter.site().key.dimensions.len())
    }

    /// Whether any call, now or later, may run the variant in `slot`.
    pub fn needs(&self, slot: usize) -> bool {
        self.selector.lock().needs(slot)
    }

    fn stored_verdict(&self, shape: &[i64]) -> Option<Verdict> {
        let key = (shape.to_vec(), self.environment.clone());
        self.session.with_profile(|all| all.site(self.counter.site())?.verdicts.get(&key).copied())
    }

    fn store(&self, shape: &[i64], mut verdict: Verdict) {
        if super::is_storable(self.counter.site()) {
            let replaced = self.stored_verdict(shape);
            verdict.generation =
                replaced.map_or(0, |old| old.generation.saturating_add(1)).max(unix_micros());
            let verdicts = BTreeMap::from([((shape.to_vec(), self.environment.clone()), verdict)]);
            self.session.join_site(self.counter.site(), Site { verdicts, ..Site::default() });
        }
    }

    fn end(&self, shape: &[i64], Ended { verdict, is_noisy }: Ended) -> String {
        let doubt = if is_noisy {
            "; the times were too noisy to remember that"
        } else {
            self.store(shape, verdict);
            ""
        };
        let [variant, generic] =
            [verdict.variant_nanos, verdict.generic_nanos].map(|n| n as f64 / 1e3);
        let outcome = verdict.outcome.name();
        format!(
            "the variant for {shape:?} {outcome}, at {variant:.1} µs against {generic:.1} µs{doubt}"
        )
    }
}
