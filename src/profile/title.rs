//! The name by which people know a function.

use super::{Family, FamilyId, Profile};

/// The title is the key, and the version's recency the generation. Where the function is a wrapper
/// around the one that has the title, the payload is that one's `file:line`.
pub(crate) const TITLE: &str = "title";

impl Family {
    pub(crate) fn title(&self) -> Option<&str> {
        self.records.of_kind(TITLE).max_by_key(|(_, record)| record.generation).map(|(key, _)| key)
    }
}

impl Profile {
    /// Whether a user who types `query` means this family, by its name or by its title.
    pub(super) fn answers_to(&self, id: &FamilyId, query: &str) -> bool {
        let title = self.families.get(id).and_then(Family::title).unwrap_or_default();
        let name = title.split(' ').next().unwrap_or_default();
        id.answers_to(query) || (!query.is_empty() && (query == title || query == name))
    }
}
