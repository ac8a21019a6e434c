//! Functions as text output names them.

use std::collections::BTreeMap;

use crate::profile::{CodeId, FamilyId, Profile, TITLE};

/// The title of each family that has one, and where a wrapper's wrapped function stands.
pub(super) struct Names<'a>(BTreeMap<&'a FamilyId, (String, String)>);

impl<'a> Names<'a> {
    pub(super) fn of(profile: &'a Profile) -> Self {
        let mut names = BTreeMap::new();
        let mut namesakes = BTreeMap::<&str, usize>::new();
        for (id, family) in &profile.families {
            let Some(title) = family.title() else { continue };
            let place = family.records.get(TITLE, title).and_then(|record| record.decode());
            // Two models of one class are told apart by number.
            let title = match *namesakes.entry(title).and_modify(|count| *count += 1).or_insert(1) {
                1 => title.into(),
                count => format!("{title} #{count}"),
            };
            names.insert(id, (title, place.unwrap_or_default()));
        }
        Self(names)
    }

    pub(super) fn family(&self, id: &FamilyId) -> String {
        self.0.get(id).map_or_else(|| id.to_string(), |(title, _)| title.clone())
    }

    /// `file:line`, if it is known.
    pub(super) fn place(&self, id: &CodeId) -> Option<String> {
        let wrapped = self.0.get(id.family()).map(|(_, place)| place).filter(|it| !it.is_empty());
        wrapped
            .cloned()
            .or_else(|| (!id.file().is_empty()).then(|| format!("{}:{}", id.file(), id.line())))
    }

    pub(super) fn version(&self, id: &CodeId) -> String {
        let title = self.family(id.family());
        self.place(id).map_or_else(|| title.clone(), |place| format!("{title} at {place}"))
    }
}
