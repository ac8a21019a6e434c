//! What is known about one input of a function, and how two such records combine.
//!
//! Every type here is a join semilattice: knowledge only climbs, from unset through one value to
//! dynamic.

mod atom;
mod change;
mod entry;
mod number;
mod render;

pub(crate) use atom::DimList;
pub use atom::{Dims, Scalar, Size, Span, Stride};
pub use change::Change;
pub use entry::FrameStateSizeEntry;
pub use number::Number;

/// A commutative, associative and idempotent merge.
pub(crate) trait Join {
    /// Raises `self` to the least value above both, and says whether `self` changed.
    fn join(&mut self, other: &Self) -> bool;
}

/// The order that [`Join`] climbs, for types that can test it without allocating.
pub(crate) trait Covers {
    /// Whether joining `other` would leave `self` as it is.
    fn covers(&self, other: &Self) -> bool;
}

/// Joins two values of a total order: the greater wins.
pub(crate) fn join_max<T: Ord + Clone>(mine: &mut T, theirs: &T) -> bool {
    let changed = *theirs > *mine;
    if changed {
        mine.clone_from(theirs);
    }
    changed
}
