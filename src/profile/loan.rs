//! The record of a decision that came from a sticky base.

use serde::{Deserialize, Serialize};

/// What a base made dynamic in one source of a function. The source is its key, and its generation
/// is how many parts were lent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Loan {
    pub(crate) job: String,
    pub(crate) dimensions: Vec<usize>,
    /// Whether the source is a number, or has no one rank, by the base's word.
    pub(crate) value: bool,
}

impl Loan {
    pub(crate) const KIND: &str = "loan";
}
