//! All that is stored under one function's name and caller.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::site::{Site, SiteKey};
use super::{CodeId, CodeState, Records, join_maps};
use crate::lattice::{Join, join_max};

#[derive(Clone, Debug, Default)]
pub(crate) struct Family {
    /// In a join, the higher generation replaces the lower whole.
    pub(crate) generation: u64,
    /// The same for single parts. A part that is not listed is in generation 0.
    pub(crate) tombstones: BTreeMap<Part, u64>,
    pub(crate) versions: BTreeMap<CodeId, CodeState>,
    pub(crate) sites: BTreeMap<SiteKey, Site>,
    pub(crate) records: Records,
}

/// A part of a family that can be removed alone. Versions and sites are named by their digests.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    /// One source, in every version.
    Source(Arc<str>),
    Version(u64),
    /// One source of one version.
    Entry(u64, Arc<str>),
    Site(u64),
}

impl Family {
    /// An empty family whose facts, once added, join this one's as equals.
    pub(crate) fn blank(&self) -> Self {
        Self { generation: self.generation, tombstones: self.tombstones.clone(), ..Self::default() }
    }

    pub(crate) fn has_facts(&self) -> bool {
        !(self.versions.is_empty() && self.sites.is_empty() && self.records.count() == 0)
    }

    /// Joins one version, which is taken to be in this family's generations.
    pub(crate) fn join_version(&mut self, id: &CodeId, state: &CodeState) -> bool {
        // Of the paths at which one version was seen, the least is kept, whatever the order.
        let stored = self.versions.get_key_value(id);
        let renamed = stored.is_some_and(|(stored, _)| id.file() < stored.file());
        if renamed && let Some(state) = self.versions.remove(id) {
            self.versions.insert(id.clone(), state);
        }
        match self.versions.get_mut(id) {
            Some(mine) => mine.join(state) | renamed,
            None => self.versions.insert(id.clone(), state.clone()).is_none(),
        }
    }

    pub(super) fn generation_of(&self, part: &Part) -> u64 {
        self.tombstones.get(part).copied().unwrap_or(0)
    }

    /// Takes `parts` out of this copy. Only a tombstone keeps another copy from bringing them back.
    pub(super) fn drop_parts(&mut self, parts: &BTreeSet<Part>) {
        if parts.is_empty() {
            return;
        }
        self.versions.retain(|id, state| {
            let version = id.digest();
            for part in parts {
                match part {
                    Part::Source(source) => _ = state.entries.remove(source),
                    Part::Entry(of, source) if *of == version => _ = state.entries.remove(source),
                    _ => {}
                }
            }
            !parts.contains(&Part::Version(version))
        });
        self.sites.retain(|key, _| !parts.contains(&Part::Site(key.digest())));
        self.records.retain(|key| !parts.contains(&Part::Source(Arc::clone(key))));
    }

    /// The parts that this copy has removed since `other` last heard of them.
    fn removed_since(&self, other: &Self) -> BTreeSet<Part> {
        let newer = self.tombstones.iter().filter(|(part, at)| **at > other.generation_of(part));
        newer.map(|(part, _)| part.clone()).collect()
    }
}

/// A fact survives if its side has the highest generation of the family and of each part that holds
/// the fact. Those are independent, so removals that know nothing of one another all take effect.
impl Join for Family {
    fn join(&mut self, other: &Self) -> bool {
        let stale_there = self.removed_since(other);
        self.drop_parts(&other.removed_since(self));
        let mut changed = join_maps(&mut self.tombstones, &other.tombstones, join_max);
        match other.generation.cmp(&self.generation) {
            Ordering::Less => return changed,
            Ordering::Equal => {}
            Ordering::Greater => {
                *self = Self { generation: other.generation, ..self.blank() };
                changed = true;
            }
        }
        let mut other = Cow::Borrowed(other);
        if !stale_there.is_empty() {
            other.to_mut().drop_parts(&stale_there);
        }
        for (id, state) in &other.versions {
            changed |= self.join_version(id, state);
        }
        changed
            | join_maps(&mut self.sites, &other.sites, Join::join)
            | self.records.join(&other.records)
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.generation == other.generation
            && self.tombstones == other.tombstones
            && self.versions == other.versions
            && self.versions.keys().map(CodeId::file).eq(other.versions.keys().map(CodeId::file))
            && self.sites == other.sites
            && self.records == other.records
    }
}

impl Eq for Family {}
