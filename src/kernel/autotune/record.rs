//! Winners as they are stored: one [`Tuning`] for each class, under the target and compiler version.
//!
//! A record names its own region, so it goes on serving its shapes however the plan changes later.

use std::collections::BTreeMap;

use super::class::{Checked, Region};
use super::{Key, Timing};
use crate::Session;
use crate::profile::site::{Site, SiteId, Trust, Tuning};

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) class: String,
    pub(super) config: usize,
    pub(super) evidence: Evidence,
    stored: Tuning,
}

#[derive(Clone, Debug)]
pub(super) struct Evidence {
    pub(super) region: Region,
    pub(super) timed_at: Vec<i64>,
    pub(super) checked: Checked,
    /// Other configs that were right, to compare with where there is no reference.
    pub(super) witnesses: Vec<usize>,
}

impl From<Trust> for Evidence {
    fn from(Trust { region, timed_at, checked, divisors, witnesses }: Trust) -> Self {
        let checked = Checked { within: Region(checked), divisors };
        Self { region: Region(region), timed_at, checked, witnesses }
    }
}

impl From<Evidence> for Trust {
    fn from(Evidence { region, timed_at, checked, witnesses }: Evidence) -> Self {
        let Checked { within, divisors } = checked;
        Self { region: region.0, timed_at, checked: within.0, divisors, witnesses }
    }
}

/// The records for calls that differ from one another only in their sizes.
pub(super) struct Shelf<'a> {
    pub(super) session: &'a Session,
    pub(super) site: &'a SiteId,
    pub(super) key: &'a Key,
    pub(super) environment: String,
    pub(super) labels: &'a [String],
}

impl Shelf<'_> {
    /// The records that can be read. A damaged one is left out, so its class is swept again.
    pub(super) fn records(&self) -> Vec<Record> {
        self.session.with_profile(|profile| {
            let tunings = profile.site(self.site).into_iter().flat_map(|site| &site.tunings);
            let ours = tunings.filter(|((_, environment), _)| *environment == self.environment);
            ours.filter_map(|((class, _), tuning)| self.read(class, tuning)).collect()
        })
    }

    /// The records whose class holds this call's shape, the narrowest first.
    pub(super) fn covering(&self) -> Vec<Record> {
        let mut records = self.records();
        records.retain(|record| record.evidence.region.contains(&self.key.shape));
        let volume = |record: &Record| record.evidence.region.volume();
        records.sort_by(|left, right| volume(left).total_cmp(&volume(right)));
        records
    }

    /// Names a class. A later `attempt` serves the shapes that the earlier winners get wrong.
    pub(super) fn class_name(&self, region: &Region, attempt: usize) -> String {
        let name = region.describe(&self.key.dimensions) + &self.key.variant;
        let suffix = if attempt == 0 { String::new() } else { format!(" #{}", attempt + 1) };
        format!("{}{suffix}", name.trim_start())
    }

    /// Stores a winner in place of whatever this process knows under `class`.
    pub(super) fn put(&self, class: &str, config: usize, evidence: &Evidence, timing: Timing) {
        let slot = (class.to_owned(), self.environment.clone());
        let replaced = self
            .session
            .with_profile(|profile| Some(profile.site(self.site)?.tunings.get(&slot)?.generation));
        let nanos = |time: std::time::Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let tuning = Tuning {
            generation: replaced.map_or(0, |generation| generation.saturating_add(1)),
            samples: timing.calls as u64,
            config: self.labels[config].clone(),
            trust: Some(evidence.clone().into()),
            quantile_nanos: [timing.low, timing.median, timing.high].map(nanos),
        };
        self.save(class, tuning);
    }

    /// Notes that the record's winner was right at this call's shape too. The check counts as a
    /// sample, so the wider record wins the join, and still loses to a later sweep.
    pub(super) fn widen(&self, record: &Record) {
        let mut evidence = record.evidence.clone();
        evidence.checked.add(&self.key.shape);
        let (samples, trust) = (record.stored.samples.saturating_add(1), Some(evidence.into()));
        self.save(&record.class, Tuning { samples, trust, ..record.stored.clone() });
    }

    fn read(&self, class: &str, tuning: &Tuning) -> Option<Record> {
        let config = self.labels.iter().position(|known| *known == tuning.config)?;
        let evidence = Evidence::from(tuning.trust.clone()?);
        let rest = class.strip_prefix(&self.class_name(&evidence.region, 0))?;
        let is_sound = (rest.is_empty() || rest.starts_with(" #"))
            && evidence.region.contains(&evidence.timed_at)
            && evidence.timed_at.len() == self.key.shape.len()
            && evidence.checked.has_rank(self.key.shape.len())
            && evidence
                .witnesses
                .iter()
                .all(|other| *other < self.labels.len() && *other != config);
        is_sound.then(|| Record { class: class.into(), config, evidence, stored: tuning.clone() })
    }

    fn save(&self, class: &str, tuning: Tuning) {
        let tunings = BTreeMap::from([((class.to_owned(), self.environment.clone()), tuning)]);
        self.session.join_site(self.site, Site { tunings, ..Site::default() });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{CpuKernel, Options, Tuner};
    use super::*;
    use crate::Config;

    #[test]
    fn a_damaged_record_is_swept_again_and_replaced() {
        let session = Session::open(Config::new());
        let sweeps_of_a_new_tuner = || {
            let options = Options::new().with_warm_up(Duration::ZERO);
            let tuner = Tuner::with_options(&session, "kernel", "", vec![1, 2], options).unwrap();
            let mut kernel = CpuKernel::new(&(), 0, |_, ()| ());
            tuner.choose(&Key::new().with_size("n", 100), &mut kernel).unwrap();
            tuner.sweeps().len()
        };
        let damages: [fn(&mut Tuning); 4] = [
            |tuning| tuning.config.insert(0, '3'),
            |tuning| tuning.trust = None,
            |tuning| tuning.trust.as_mut().unwrap().witnesses.push(7),
            |tuning| tuning.trust.as_mut().unwrap().divisors.clear(),
        ];
        assert_eq!(sweeps_of_a_new_tuner(), 1);
        for damage in damages {
            let mut profile = session.profile();
            let sites = profile.families.values_mut().flat_map(|family| family.sites.values_mut());
            for tuning in sites.flat_map(|site| site.tunings.values_mut()) {
                damage(tuning);
                tuning.generation += 1;
            }
            assert!(session.merge(profile));
            assert_eq!([sweeps_of_a_new_tuner(), sweeps_of_a_new_tuner()], [1, 0]);
        }
    }
}
