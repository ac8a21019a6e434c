//! PyTorch's source lists, as input and as output.

mod overrides;

pub(crate) use overrides::Overrides;
pub use overrides::{Dynamism, SourceLists};
