//! What to do when a compile fails that stored facts may have broken.

use crate::lattice::FrameStateSizeEntry;
use crate::profile::Distrust;

/// Where a compile failed.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Tracing,
    /// A backend also fails on a full disk or device, which must not be held against the profile
    /// for good. So its failure counts only if it repeats.
    Backend,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The failure is none of the profile's doing.
    No,
    Unchanged,
    /// Some stored facts have been set aside.
    WithLess,
}

/// How far one compile relies on stored facts, over all its tries.
#[derive(Debug, Default)]
pub(super) struct Reliance {
    pub(super) distrust: Distrust,
    /// Whether stored facts, and not this process's observations, made these symbolic in this try.
    raised_numbers: bool,
    raised_tensors: bool,
    is_repeat: bool,
}

impl Reliance {
    pub(super) fn trusts(&self, observed: &FrameStateSizeEntry) -> bool {
        match self.distrust {
            Distrust::Nothing => true,
            Distrust::Numbers => !observed.is_number(),
            Distrust::Everything => false,
        }
    }

    pub(super) fn note_raised(&mut self, observed: &FrameStateSizeEntry) {
        self.raised_numbers |= observed.is_number();
        self.raised_tensors |= !observed.is_number();
    }

    /// Numbers are set aside first, since most code that cannot take a symbol wants a plain integer.
    pub(super) fn after_failure(&mut self, stage: Stage) -> Retry {
        let distrust = match (self.raised_numbers, self.raised_tensors) {
            (true, _) => Distrust::Numbers,
            (false, true) => Distrust::Everything,
            (false, false) => return Retry::No,
        };
        if stage == Stage::Backend && !std::mem::replace(&mut self.is_repeat, true) {
            return Retry::Unchanged;
        }
        *self = Self { distrust, ..Self::default() };
        Retry::WithLess
    }
}
