//! Decisions, as pure functions of a profile.

mod source_lists;

pub(crate) use source_lists::Overrides;
pub use source_lists::{Dynamism, SourceLists};
