//! All versions of one function under one caller: the unit that can be forgotten.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::site::{Site, SiteKey};
use super::{CodeId, CodeState, join_maps};
use crate::lattice::Join;

#[derive(Clone, Debug, Default)]
pub(crate) struct Family {
    /// In a join, the higher generation replaces the lower whole.
    pub(crate) generation: u64,
    /// The same, for single sources. A source that is not listed is in generation 0.
    pub(crate) source_generations: BTreeMap<Arc<str>, u64>,
    pub(crate) versions: BTreeMap<CodeId, CodeState>,
    pub(crate) sites: BTreeMap<SiteKey, Site>,
}

impl Family {
    /// An empty family whose facts, once added, join this one's as equals.
    pub(crate) fn blank(&self) -> Self {
        Self {
            generation: self.generation,
            source_generations: self.source_generations.clone(),
            ..Self::default()
        }
    }

    /// Joins one version, whose sources are taken to be in this family's generations.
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

    fn source_generation(&self, source: &str) -> u64 {
        self.source_generations.get(source).copied().unwrap_or(0)
    }

    /// Takes on the sources that `other` has forgotten more recently.
    fn join_source_generations(&mut self, other: &Self) -> bool {
        let mut changed = false;
        for (source, &generation) in &other.source_generations {
            if generation > self.source_generation(source) {
                self.source_generations.insert(Arc::clone(source), generation);
                for state in self.versions.values_mut() {
                    state.entries.remove(source);
                }
                changed = true;
            }
        }
        changed
    }
}

/// An entry survives if its family's generation and its source's are both the highest. The two are
/// independent, so that a stale host's `prune` does not bring back a forgotten source.
impl Join for Family {
    fn join(&mut self, other: &Self) -> bool {
        let mut changed = self.join_source_generations(other);
        match other.generation.cmp(&self.generation) {
            Ordering::Less => return changed,
            Ordering::Equal => {}
            Ordering::Greater => {
                *self = Self { generation: other.generation, ..self.blank() };
                changed = true;
            }
        }
        for (id, state) in &other.versions {
            let mut state = Cow::Borrowed(state);
            if self.source_generations != other.source_generations {
                state.to_mut().entries.retain(|source, _| {
                    other.source_generation(source) == self.source_generation(source)
                });
            }
            changed |= self.join_version(id, &state);
        }
        changed | join_maps(&mut self.sites, &other.sites, Join::join)
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.generation == other.generation
            && self.source_generations == other.source_generations
            && self.versions == other.versions
            && self.versions.keys().map(CodeId::file).eq(other.versions.keys().map(CodeId::file))
            && self.sites == other.sites
    }
}

impl Eq for Family {}
