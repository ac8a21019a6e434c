//! Which callers of one piece of code share a record.
//!
//! A wrapper that runs two models should not make the sizes of one dynamic for the other, so each
//! caller has a record. Two things bring callers together again. Where the compiled code has no guard
//! on its caller, the compiler uses one graph for all, and they share the record with no caller. And
//! keeping them apart costs compiles, of which only so many are allowed.

use std::sync::Arc;

use foldhash::HashMap;

use crate::profile::{CodeId, Place};

/// How many compiles of one piece of code may be more static than they would be if its callers
/// shared a record. After that they do share one, which bounds the cost of telling them apart.
const MOST_EXTRA_COMPILES: u32 = 8;

#[derive(Default)]
pub(super) struct Callers {
    codes: Vec<Code>,
    positions: HashMap<(Arc<str>, Place), usize>,
    /// By the id with no caller: whether its compiled code has had a guard on the caller.
    is_guarded: HashMap<CodeId, bool>,
}

/// One piece of code, whatever its caller.
#[derive(Default)]
pub(super) struct Code {
    /// Its positions among the session's functions, one for each caller.
    pub(super) functions: Vec<usize>,
    pub(super) extra_compiles: u32,
}

impl Code {
    /// Counts one more compile that keeps the callers apart, if one is left.
    pub(super) fn allow_extra_compile(&mut self) -> bool {
        let is_allowed = self.extra_compiles < MOST_EXTRA_COMPILES;
        self.extra_compiles += u32::from(is_allowed);
        is_allowed
    }
}

impl Callers {
    /// Notes that the function at `position` runs the code of `id`, and returns the code's position.
    pub(super) fn add(&mut self, id: &CodeId, position: usize) -> usize {
        let key = (Arc::clone(&id.family().name), id.place().clone());
        let code = *self.positions.entry(key).or_insert(self.codes.len());
        if code == self.codes.len() {
            self.codes.push(Code::default());
        }
        self.codes[code].functions.push(position);
        code
    }

    pub(super) fn code(&mut self, position: usize) -> &mut Code {
        &mut self.codes[position]
    }

    /// `None` until the code has been traced.
    pub(super) fn is_guarded(&self, shared: &CodeId) -> Option<bool> {
        self.is_guarded.get(shared).copied()
    }

    pub(super) fn set_guarded(&mut self, shared: &CodeId, is_guarded: bool) {
        self.is_guarded.insert(shared.clone(), is_guarded);
    }

    pub(super) fn start_afresh(&mut self) {
        self.codes.iter_mut().for_each(|code| code.extra_compiles = 0);
        self.is_guarded.clear();
    }
}
