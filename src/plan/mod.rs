//! Decisions, as pure functions of a profile.

pub(crate) mod lists;
