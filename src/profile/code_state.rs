//! What one function has seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::join_maps;
use crate::lattice::{FrameStateSizeEntry, Join, join_max};

/// The entries of one function, by source: the expression that names an input, such as `L['x']`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeState {
    pub(crate) entries: BTreeMap<Arc<str>, Arc<FrameStateSizeEntry>>,
    /// Above that of every other version of the function that was stored when this one last ran.
    pub(crate) revision: u64,
    pub(crate) distrust: Distrust,
}

/// Which stored facts made the function fail to compile, and are no longer applied to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distrust {
    #[default]
    Nothing,
    Numbers,
    Everything,
}

impl CodeState {
    /// The entry of one source.
    pub fn get(&self, source: &str) -> Option<&FrameStateSizeEntry> {
        self.entries.get(source).map(Arc::as_ref)
    }

    /// Every source with its entry, in order of name.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&str, &FrameStateSizeEntry)> {
        self.entries.iter().map(|(source, entry)| (&**source, &**entry))
    }
}

impl Join for CodeState {
    fn join(&mut self, other: &Self) -> bool {
        join_maps(&mut self.entries, &other.entries, Join::join)
            | join_max(&mut self.revision, &other.revision)
            | join_max(&mut self.distrust, &other.distrust)
    }
}
