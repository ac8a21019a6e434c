//! One compile of one function.

use super::knowledge::Attempt;
use super::{Decision, Session};
use crate::format::FormatError;
use crate::lattice::FrameStateSizeEntry;
use crate::profile::{CodeId, Profile};

/// A compile under way, from [`Session::compile`]. Ask it about each input, then call
/// [`Compile::succeeded`].
#[derive(Debug)]
pub struct Compile {
    session: Session,
    id: CodeId,
    attempt: Attempt,
    /// This rank's side of a compiler collective.
    proposals: Profile,
}

impl Compile {
    pub(super) fn new(session: Session, id: &CodeId) -> Self {
        let attempt = session.knowledge().begin(id);
        Self { session, id: id.clone(), attempt, proposals: Profile::new() }
    }

    /// Records one input, and says how to compile it. Nothing is allocated if the process has seen
    /// the like before.
    pub fn observe(&mut self, source: &str, observed: &FrameStateSizeEntry) -> Decision {
        self.session.knowledge().observe(&mut self.attempt, source, observed)
    }

    /// The first phase of a compiler collective: notes one input of this rank, and decides nothing.
    ///
    /// Then exchange [`Compile::proposals`] with the other ranks, give all of them to
    /// [`Compile::accept`], and trace again with [`Compile::observe`]. Every rank decides the same,
    /// even one that could not load the profile.
    pub fn propose(&mut self, source: &str, observed: &FrameStateSizeEntry) {
        let known = self.session.knowledge().preview(&self.attempt, source, observed);
        self.proposals.record(&self.id, source, &known);
    }

    /// What to send to the other ranks.
    pub fn proposals(&self) -> Result<Vec<u8>, FormatError> {
        self.proposals.to_bytes()
    }

    /// The second phase: joins every rank's proposals, this rank's included. If one cannot be
    /// read, none is applied.
    pub fn accept(&mut self, ranks: &[impl AsRef<[u8]>]) -> Result<(), FormatError> {
        let mut all = Profile::new();
        for bytes in ranks {
            all.absorb(Profile::from_bytes(bytes.as_ref())?);
        }
        let mut knowledge = self.session.knowledge();
        for (source, entry) in all.functions().flat_map(|(_, state)| state.entries()) {
            knowledge.learn(&mut self.attempt, source, entry);
        }
        Ok(())
    }

    /// Call this when the compile has failed. Some code cannot be traced with a symbol, so if
    /// stored facts made something symbolic, they are set aside and the result is true: compile
    /// again. Numbers are set aside first, then everything.
    ///
    /// If the result is false, the compile's observations are taken back, so that one bad input
    /// does not make a function dynamic for good.
    #[must_use]
    pub fn should_retry(&mut self) -> bool {
        let mut knowledge = self.session.knowledge();
        let may_retry = knowledge.retreat(&mut self.attempt);
        if !may_retry {
            knowledge.abandon(&mut self.attempt);
        }
        may_retry
    }

    /// Whether stored facts have made anything symbolic.
    #[doc(hidden)]
    pub fn is_raised(&self) -> bool {
        self.attempt.raised_numbers || self.attempt.raised_tensors
    }

    /// Takes back the compile's observations.
    #[doc(hidden)]
    pub fn abandon(mut self) {
        self.session.knowledge().abandon(&mut self.attempt);
    }

    /// Saves the new facts, and remembers if the compile worked only with stored facts set aside.
    pub fn succeeded(self) {
        self.session.knowledge().succeed(&self.attempt);
        self.session.publish();
    }

    /// How many compiles of this code were more static than they would have been with one record
    /// for all callers. A frontend with a recompile limit should not count them.
    #[doc(hidden)]
    pub fn extra_compiles(&self) -> u32 {
        self.session.knowledge().extra_compiles(&self.attempt)
    }
}
