//! Taking facts back. The lattice only climbs, so each removal raises a generation, and the old
//! facts lose every later join, wherever a copy of them turns up.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::site::{WRITERS_KEPT, WriterId};
use super::{CodeId, CodeState, Family, FamilyId, Place, Profile};
use crate::lattice::Join;

/// Forgetting a function raises its generation by this, and pruning it by one, so that no amount of
/// pruning lets a stale copy win.
const FORGET_STEP: u64 = 1 << 32;

/// What an import does with facts about something that was forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tombstones {
    /// The import is automatic, and leaves them out.
    Block,
    /// The user asked for the import, and gets them.
    Override,
}

impl Profile {
    /// Forgets everything.
    pub fn forget_all(&mut self) {
        *self = Self { generation: self.generation.saturating_add(1), ..Self::default() };
    }

    /// Forgets the functions that `name` selects, with their continuations, traffic and
    /// measurements, and returns how many records that removed.
    ///
    /// `name` is the last dotted parts of a function's name, or of something its caller names:
    /// `forward`, `Net.forward` and `Net` all select `model.Net.forward`.
    pub fn forget_function(&mut self, name: &str) -> usize {
        let selection = Selection::new(self, Some(name));
        let mut removed = 0;
        for (family_id, family) in &mut self.families {
            let before = family.versions.len() + family.sites.len();
            family.versions.retain(|id, _| !selection.holds(id));
            if selection.holds_family(family_id) {
                family.sites.clear();
            }
            removed += family.close_generation(before, FORGET_STEP);
        }
        removed
    }

    /// Forgets one source of the functions that `function` selects, or of all, and returns how
    /// many entries that removed.
    pub fn forget_source(&mut self, function: Option<&str>, source: &str) -> usize {
        let selection = Selection::new(self, function);
        let mut removed = 0;
        for family in self.families.values_mut() {
            let selected = family.versions.iter_mut().filter(|(id, _)| selection.holds(id));
            let count = selected.filter_map(|(_, state)| state.entries.remove(source)).count();
            if count > 0 {
                let generation = family.source_generations.entry(source.into()).or_default();
                *generation = generation.saturating_add(1);
            }
            removed += count;
        }
        removed
    }

    /// Removes the versions of each function that ran before its latest edit, and the graphs that
    /// no recent run has called. Returns how many records that removed.
    pub fn prune(&mut self) -> usize {
        let current: HashSet<CodeId> = self.current_functions().map(|(id, _)| id.clone()).collect();
        self.families.values_mut().map(|family| family.prune(&current)).sum()
    }

    /// The facts of `other`, which has generations of its own or none, as a change to `self`.
    pub(crate) fn rebased(&self, other: &Self, tombstones: Tombstones) -> Self {
        let blocks = tombstones == Tombstones::Block;
        let mut change = self.blank();
        if blocks && self.generation > 0 {
            return change;
        }
        let forgetful: Vec<_> =
            self.families.iter().filter(|(_, mine)| blocks && mine.has_forgotten()).collect();
        for (family_id, theirs) in &other.families {
            let blockers = || {
                let same = forgetful.iter().filter(|(mine, _)| family_id.may_stand_for(mine));
                same.map(|(_, mine)| mine)
            };
            if blockers().any(|mine| mine.generation >= FORGET_STEP)
                || (theirs.versions.is_empty() && theirs.sites.is_empty())
            {
                continue;
            }
            let family = change.family_over(self, family_id);
            family.sites.clone_from(&theirs.sites);
            family.versions.clone_from(&theirs.versions);
            for source in blockers().flat_map(|mine| mine.source_generations.keys()) {
                family.versions.values_mut().for_each(|state| _ = state.entries.remove(source));
            }
        }
        change
    }

    /// Adds the facts of an unrelated profile, such as another job's.
    ///
    /// Unlike [`Profile::merge`], this ignores generations: what `other` has forgotten removes
    /// nothing here, and what was forgotten here comes back if `other` holds it.
    pub fn import(&mut self, other: &Self) -> bool {
        let change = self.rebased(other, Tombstones::Override);
        self.merge(&change)
    }

    /// The part of the profile about the functions that `name` selects, as in
    /// [`Profile::forget_function`].
    pub fn only(&self, name: &str) -> Self {
        let selection = Selection::new(self, Some(name));
        let mut part = self.blank();
        for (family_id, family) in &self.families {
            if selection.holds_family(family_id) {
                part.family_mut(family_id).join(family);
                continue;
            }
            for (id, state) in family.versions.iter().filter(|(id, _)| selection.holds(id)) {
                part.family_over(self, family_id).join_version(id, state);
            }
        }
        part
    }

    /// Every function with its record, less the versions that [`Profile::prune`] would remove.
    pub(crate) fn current_functions(&self) -> impl Iterator<Item = (&CodeId, &CodeState)> {
        let latest = || self.families.values().flat_map(Family::current_versions);
        // An imported record is superseded with the records of ours that stand in its place.
        let is_ours = |(id, _): &(&CodeId, &CodeState)| id.caller().is_some();
        let mut left: HashSet<&Place> =
            self.functions().filter(is_ours).map(|(id, _)| id.place()).collect();
        latest().filter(is_ours).for_each(|(id, _)| _ = left.remove(id.place()));
        latest().filter(move |(id, _)| !left.contains(id.place()))
    }
}

impl Family {
    /// Whether a user has forgotten the function or a source of it. Pruning does not count.
    pub(super) fn has_forgotten(&self) -> bool {
        self.generation >= FORGET_STEP || !self.source_generations.is_empty()
    }

    /// The versions in the edition that each program ran last.
    fn current_versions(&self) -> impl Iterator<Item = (&CodeId, &CodeState)> {
        let mut latest: HashMap<&str, u64> = HashMap::default();
        for (id, state) in &self.versions {
            let revision = latest.entry(id.script_name()).or_default();
            *revision = state.revision.max(*revision);
        }
        let newest =
            self.versions.iter().filter(|(id, state)| state.revision == latest[id.script_name()]);
        let editions: HashSet<_> = newest.map(|(id, _)| id.edition()).collect();
        self.versions.iter().filter(move |(id, _)| editions.contains(&id.edition()))
    }

    fn prune(&mut self, current: &HashSet<CodeId>) -> usize {
        let before = self.versions.len() + self.sites.len();
        self.versions.retain(|id, _| current.contains(id));

        let writers: BTreeSet<WriterId> =
            self.sites.values().flat_map(|site| site.traffic.keys().copied()).collect();
        if let Some(oldest_kept) = writers.iter().nth_back(WRITERS_KEPT - 1) {
            self.sites
                .retain(|_, site| site.traffic.keys().last().is_none_or(|w| w >= oldest_kept));
        }
        self.close_generation(before, 1)
    }

    /// Starts a new generation if records were removed since there were `before` of them.
    fn close_generation(&mut self, before: usize, step: u64) -> usize {
        let removed = before - self.versions.len() - self.sites.len();
        if removed > 0 {
            self.generation = self.generation.saturating_add(step);
        }
        removed
    }
}

/// The functions that a user's query means, and the imported records that stand for them.
struct Selection<'a> {
    query: Option<&'a str>,
    places: HashSet<Place>,
}

impl<'a> Selection<'a> {
    fn new(profile: &Profile, query: Option<&'a str>) -> Self {
        let mut selection = Self { query, places: HashSet::default() };
        let named = profile.functions().filter(|(id, _)| selection.holds_family(id.family()));
        selection.places = named.map(|(id, _)| id.place().clone()).collect();
        selection
    }

    fn holds_family(&self, family: &FamilyId) -> bool {
        self.query.is_none_or(|query| family.answers_to(query))
    }

    fn holds(&self, id: &CodeId) -> bool {
        self.holds_family(id.family())
            || (id.caller().is_none() && self.places.contains(id.place()))
    }
}
