//! Tools for kernel authors.

pub mod autotune;
#[cfg(feature = "cuda")]
pub mod cuda;
mod detect;
mod error;
mod target;

pub use error::KernelError;
pub use target::{Backend, Target};
