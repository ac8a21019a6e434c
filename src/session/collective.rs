//! What the ranks exchange in a compiler collective.
//!
//! Each rank sends what it has seen itself, the same raised by its stored facts, and how far it
//! distrusts those. Afterwards a rank decides from the join of these alone, and never from its own
//! profile. So all decide alike, and alike again if they set the stored facts aside and retry.

use std::sync::Arc;

use crate::format::FormatError;
use crate::lattice::{FrameStateSizeEntry, Join};
use crate::profile::{CodeId, CodeState, Profile};

const SEEN: &str = "seen";
const KNOWN: &str = "known";

#[derive(Debug, Default)]
pub(super) struct Proposals {
    pub(super) seen: CodeState,
    /// Its distrust is the greatest of any rank.
    pub(super) known: CodeState,
}

impl Proposals {
    pub(super) fn add(&mut self, source: &str, [seen, known]: [Arc<FrameStateSizeEntry>; 2]) {
        for (state, entry) in [(&mut self.seen, seen), (&mut self.known, known)] {
            state.entries.entry(source.into()).or_default().join(&entry);
        }
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        let mut profile = Profile::new();
        for (name, state) in [(SEEN, &self.seen), (KNOWN, &self.known)] {
            let id = CodeId::new(name);
            profile.family_mut(id.family()).join_version(&id, state);
        }
        profile.to_bytes()
    }

    pub(super) fn join_all(ranks: &[impl AsRef<[u8]>]) -> Result<Self, FormatError> {
        let mut all = Self::default();
        for bytes in ranks {
            for (id, state) in Profile::from_bytes(bytes.as_ref())?.functions() {
                if id.name() == KNOWN { &mut all.known } else { &mut all.seen }.join(state);
            }
        }
        Ok(all)
    }
}
