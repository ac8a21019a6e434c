//! What one function has seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::join_maps;
use crate::lattice::{DimList, FrameStateSizeEntry, Join, join_max};

/// The entries of one function, by source: the expression that names an input, such as `L['x']`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeState {
    pub(crate) entries: BTreeMap<Arc<str>, Arc<FrameStateSizeEntry>>,
    /// Above that of every other version of the function that was stored when this one last ran.
    pub(crate) recency: u64,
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

impl Distrust {
    /// Whether a function under this distrust may be given `entry`.
    pub(crate) fn permits(self, entry: &FrameStateSizeEntry) -> bool {
        match self {
            Self::Nothing => true,
            Self::Numbers => matches!(entry.sizes, DimList::List(_)),
            Self::Everything => false,
        }
    }
}

impl CodeState {
    /// The entry of one source.
    pub fn get(&self, source: &str) -> Option<&FrameStateSizeEntry> {
        self.entries.get(source).map(Arc::as_ref)
    }

    /// A join without the copy that an empty state would make.
    pub(crate) fn absorb(&mut self, other: Self) {
        if *self == Self::default() {
            *self = other;
        } else {
            self.join(&other);
        }
    }

    /// Every source with its entry, in order of name.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&str, &FrameStateSizeEntry)> {
        self.entries.iter().map(|(source, entry)| (&**source, &**entry))
    }
}

impl Join for CodeState {
    fn join(&mut self, other: &Self) -> bool {
        join_maps(&mut self.entries, &other.entries, Join::join)
            | join_max(&mut self.recency, &other.recency)
            | join_max(&mut self.distrust, &other.distrust)
    }
}
