//! Notes which dynamic dimensions had one value in all of this process's calls, and keeps those that
//! have [expired](crate::plan::expiry) static.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Counter;
use crate::lattice::{DimList, FrameStateSizeEntry, Scalar, Size};
use crate::plan::expiry::{Quantity, RECORDS_KEPT, RELAPSE, Steady};
use crate::plan::graphs::{Symbol, Symbols};
use crate::profile::{Family, Profile, Record, digest, unix_micros};
use crate::session::journal::Lesson;
use crate::session::knowledge::{Entry, Function, Knowledge};

/// Where a graph's calls are counted, and the dimensions there that fix each symbol's value.
#[derive(Debug)]
pub(in crate::session) struct Coverage {
    pub(in crate::session) counter: Counter,
    pub(in crate::session) follows: BTreeMap<Quantity, Vec<usize>>,
}

/// One function in this process.
#[derive(Default)]
pub(in crate::session) struct Steadiness {
    /// What starts static, with its value and how often its source has varied again before.
    expired: BTreeMap<Quantity, (i64, u64)>,
    is_off: bool,
    /// When the first graph was compiled, and this process's place among the runs.
    since: Option<(u64, u64)>,
    /// Some calls ran uncompiled, or in a graph whose symbols are not known.
    is_blind: bool,
    graphs: Vec<Coverage>,
    uncounted: BTreeSet<Quantity>,
    /// The calls and graphs that the last record covered.
    written_at: Option<(u64, usize)>,
    compiles: usize,
}

fn value_of(entry: &FrameStateSizeEntry, dimension: Option<usize>) -> Option<i64> {
    match (dimension.map(|dim| entry.sizes.atoms().get(dim)), &entry.scalar) {
        (Some(Some(Size::Value(size))), _) => Some(*size),
        (None, Scalar::Value(number)) => number.as_i64(),
        _ => None,
    }
}

impl Steadiness {
    /// Takes what has expired from the profile. Once the process has a graph, that stays as it is.
    pub(in crate::session) fn gather(&mut self, family: Option<&Family>) {
        if self.since.is_none() && !self.is_off {
            let relapses =
                |source: &str| family?.records.get(RELAPSE, source).map(|it| it.generation);
            let entry = |(quantity, (value, _)): (Quantity, _)| {
                let relapses = relapses(&quantity.0).unwrap_or(0);
                (quantity, (value, relapses))
            };
            self.expired = family.into_iter().flat_map(Family::expired).map(entry).collect();
        }
    }

    pub(in crate::session) fn turn_off(&mut self) {
        (self.is_off, self.expired) = (true, BTreeMap::new());
    }

    /// Notes a compile whose calls are no evidence.
    pub(in crate::session) fn blind(&mut self) {
        self.is_blind = true;
    }

    pub(in crate::session) fn has_expired(&self, source: &str, dimension: Option<usize>) -> bool {
        self.expired.contains_key(&(source.into(), dimension))
    }

    /// `known`, but static where that has expired and this process has seen only the one value.
    pub(in crate::session) fn lower(&self, source: &str, own: &Entry, mut known: Entry) -> Entry {
        let of_source = self.expired.iter().filter(|((name, _), _)| name == source);
        for ((_, dimension), (value, _)) in of_source {
            if value_of(own, *dimension) == Some(*value) {
                let entry = Arc::make_mut(&mut known);
                match (dimension, &mut entry.sizes) {
                    (None, _) => entry.scalar = own.scalar.clone(),
                    (Some(dim), DimList::List(sizes)) if *dim < sizes.len() => {
                        sizes[*dim] = Size::Value(*value)
                    }
                    _ => {}
                }
            }
        }
        known
    }

    /// Takes a new graph with its symbols, or with `None` the news that calls run unseen.
    pub(in crate::session) fn add(
        &mut self,
        symbols: Option<&Symbols>,
        coverage: Option<Coverage>,
        family: Option<&Family>,
    ) {
        self.since.get_or_insert_with(|| {
            let keys = family.into_iter().flat_map(|it| it.records.of_kind(Steady::KIND));
            let places = keys.filter_map(|(key, _)| key.split_once('-')?.0.parse::<u64>().ok());
            (unix_micros(), places.max().map_or(0, |last| last.saturating_add(1)))
        });
        self.compiles += 1;
        self.is_blind |= symbols.is_none();
        for (source, symbols) in symbols.into_iter().flatten() {
            let free = symbols.iter().filter(|(_, symbol)| *symbol == Symbol::Free);
            let quantities = free.map(|(dimension, _)| (source.to_string(), *dimension));
            let is_followed =
                |it: &Quantity| coverage.as_ref().is_some_and(|c| c.follows.contains_key(it));
            self.uncounted.extend(quantities.filter(|it| !is_followed(it)));
        }
        self.graphs.extend(coverage);
    }

    /// Whether `quantity` has had one value in every graph in which it is a symbol. `None` if some
    /// calls were not counted.
    fn is_steady_in_calls(
        &self,
        quantity: &Quantity,
        steady: &[Option<Vec<bool>>],
    ) -> Option<bool> {
        let mut is_known = !self.is_blind && !self.uncounted.contains(quantity);
        for (graph, steady) in self.graphs.iter().zip(steady) {
            match (graph.follows.get(quantity), steady) {
                (Some(positions), Some(steady))
                    if !positions.iter().all(|at| steady.get(*at) == Some(&true)) =>
                {
                    return Some(false);
                }
                (Some(_), None) => is_known = false,
                _ => {}
            }
        }
        is_known.then_some(true)
    }
}

impl Function {
    /// This process's record, if it has changed and anything is dynamic that could expire.
    fn steady_facts(&mut self, stored: Option<&Family>) -> Option<Family> {
        let state = &self.steadiness;
        let (started_unix_micros, place) = state.since?;
        let calls = state.graphs.iter().map(|graph| graph.counter.calls()).sum();
        let progress = Some((calls, state.compiles));
        let steady: Vec<_> = state.graphs.iter().map(|graph| graph.counter.steady()).collect();
        let (mut values, mut facts, mut is_dynamic) = (Vec::new(), Family::default(), false);
        for (name, source) in &self.sources {
            let known = self.lent.apply(name, &self.evidence.apply(name, &source.own));
            let sizes = (0..known.sizes.atoms().len()).filter(|dim| known.is_size_dynamic(*dim));
            for dimension in sizes
                .map(Some)
                .chain((source.own.is_number() && known.is_scalar_dynamic()).then_some(None))
            {
                is_dynamic = true;
                let quantity = (name.to_string(), dimension);
                let in_calls = state.is_steady_in_calls(&quantity, &steady);
                let value = value_of(&source.own, dimension).filter(|_| in_calls != Some(false));
                if let Some((_, relapses)) =
                    state.expired.get(&quantity).filter(|(old, _)| value != Some(*old))
                {
                    facts.records.put(
                        RELAPSE,
                        name,
                        Record { generation: relapses + 1, payload: [].into() },
                    );
                }
                values.extend(value.filter(|_| in_calls.is_some()).map(|value| (quantity, value)));
            }
        }
        // With nothing steady before or now, there is nothing to say or to contradict.
        let earlier = || stored.into_iter().flat_map(|it| it.records.of_kind(Steady::KIND));
        if !is_dynamic || (values.is_empty() && earlier().next().is_none()) {
            return None;
        }
        let has_news = std::mem::replace(&mut self.steadiness.written_at, progress) != progress;
        values.sort();
        let key = format!("{place}-{:x}", digest([format!("{values:?}").as_str()]));
        // A static graph's calls are not counted, so its record is written again to say how long it ran.
        if !has_news && calls > 0 {
            return None;
        }
        let record = Record::encode(unix_micros(), &Steady { started_unix_micros, values })?;
        facts.records.put(Steady::KIND, &key, record);
        let mut written: Vec<_> = earlier().map(|(_, record)| record.generation).collect();
        written.sort_unstable();
        if let Some(evicted) = written.len().checked_sub(RECORDS_KEPT) {
            facts.records.raise_floor(Steady::KIND, written[evicted].saturating_add(1));
        }
        Some(facts)
    }
}

impl Knowledge {
    pub(in crate::session) fn note_steadiness(&mut self) {
        for function in &mut self.functions {
            let id = function.id.family().clone();
            if let Some(family) = function.steady_facts(self.ledger.profile().families.get(&id)) {
                let mut facts = Profile::new();
                *facts.family_mut(&id) = family;
                let total = function.id.digest() ^ digest([Steady::KIND]);
                self.ledger.learn(facts.clone(), Lesson::new(facts, Some(total)));
            }
        }
    }
}
