//! Which dynamic dimensions start static again, because they have stopped varying.
//!
//! The lattice keeps them dynamic. Beside it, each process records which of them had one value in
//! all of its calls. Processes that overlap in time are one run, and a dimension expires when it has
//! had the same value in the latest few runs. Each time that it varies after that, twice as many runs
//! are needed, so nothing oscillates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::profile::Family;

const RUNS_NEEDED: usize = 3;
/// How many records of [`Steady`] a function keeps.
pub(crate) const RECORDS_KEPT: usize = 64;

/// A record of a family. Its key is a source, and its generation is how often that has varied again
/// after it had expired.
pub(crate) const RELAPSE: &str = "relapse";

/// A source, and a dimension of it or `None` for a number.
pub(crate) type Quantity = (String, Option<usize>);

/// A record of a family: what had one value in all calls of a process. Its generation is when it was
/// last written. Its key is its place among the runs and a digest of the values, so ranks that agree
/// have one record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Steady {
    pub(crate) started_unix_micros: u64,
    /// What is not listed varied, or was not counted.
    pub(crate) values: Vec<(Quantity, i64)>,
}

impl Steady {
    pub(crate) const KIND: &str = "steady";
}

/// Joins spans of time that overlap, and returns each run's start and members, the latest first.
pub(crate) fn runs<T>(mut spans: Vec<(u64, u64, T)>) -> Vec<(u64, Vec<T>)> {
    spans.sort_by_key(|(_, end, _)| std::cmp::Reverse(*end));
    let mut runs: Vec<(u64, Vec<T>)> = Vec::new();
    for (start, end, member) in spans {
        match runs.last_mut().filter(|(later_start, _)| end >= *later_start) {
            Some((later_start, members)) => {
                *later_start = start.min(*later_start);
                members.push(member);
            }
            None => runs.push((start, vec![member])),
        }
    }
    runs
}

impl Family {
    /// What has expired, each with its one value and the count of runs that it took.
    pub(crate) fn expired(&self) -> BTreeMap<Quantity, (i64, usize)> {
        let table = self.records.tables().find(|(kind, _)| *kind == Steady::KIND);
        let Some((_, table)) = table else { return BTreeMap::new() };
        let span = |record: &crate::profile::Record| {
            let steady = record.decode::<Steady>().unwrap_or_default();
            let start =
                Some(steady.started_unix_micros).filter(|it| *it > 0).unwrap_or(record.generation);
            (start, record.generation, BTreeMap::from_iter(steady.values))
        };
        let mut runs = runs(table.rows.values().map(span).collect());
        // An evicted record may have been part of a run that began before the floor.
        runs.retain(|(start, _)| *start >= table.floor);
        let candidates =
            runs.first().and_then(|(_, members)| members.first()).into_iter().flatten();
        let expired = candidates.filter_map(|(quantity, value)| {
            let relapses = self.records.get(RELAPSE, &quantity.0).map_or(0, |it| it.generation);
            let needed = RUNS_NEEDED << relapses.min(16);
            let mut members = runs.get(..needed)?.iter().flat_map(|(_, members)| members);
            members
                .all(|it| it.get(quantity) == Some(value))
                .then(|| (quantity.clone(), (*value, needed)))
        });
        expired.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Record;

    /// Whether a batch size has expired after processes, each a start, an end and its one value.
    fn has_expired(processes: &[(u64, u64, Option<i64>)], floor: u64) -> bool {
        let mut family = Family::default();
        for (number, &(started_unix_micros, end, value)) in processes.iter().enumerate() {
            let values = Vec::from_iter(value.map(|value| (("x".into(), Some(0)), value)));
            let record = Record::encode(end, &Steady { started_unix_micros, values });
            family.records.put(Steady::KIND, &number.to_string(), record.unwrap());
        }
        family.records.raise_floor(Steady::KIND, floor);
        !family.expired().is_empty()
    }

    #[test]
    fn three_runs_apart_in_time_must_all_have_had_the_one_value() {
        let steady = [(10, 19, Some(64)), (20, 29, Some(64)), (30, 39, Some(64))];
        let with = |more| has_expired(&[&steady[..], &[more]].concat(), 0);
        assert!(has_expired(&steady, 0) && with((1, 9, Some(32))));
        assert!(!has_expired(&steady[1..], 0));
        // One that overlaps two runs makes them one.
        assert!(!with((15, 25, Some(64))));
        // A rank that had another value, and one that was not counted.
        assert!(!with((21, 28, Some(32))) && !with((21, 28, None)));
        // A run of which a part may have been evicted.
        assert!(!has_expired(&steady, 15));
    }
}
