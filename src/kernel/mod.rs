//! Tools for kernel authors: code specialized to the shapes that a job really has.
//!
//! - A [`Target`] names a GPU architecture and says what it can do.
//! - A [`Specializer`] turns one kernel's traffic into [`Assumptions`] about its integer
//!   arguments, and guards them. It knows no compiler.
//! - [`LaunchHooks`] see each launch, and count it as traffic.
//! - `cuda::Kernel`, with the feature `cuda`, puts the three together with NVRTC.
//!
//! `docs/kernels.md` is the guide.

mod assumptions;
pub mod autotune;
#[cfg(feature = "cuda")]
pub mod cuda;
mod detect;
mod error;
mod extents;
mod hook;
mod specializer;
mod target;

pub use assumptions::{Assumption, Assumptions};
pub use error::KernelError;
pub use hook::{
    HookError, HookId, LaunchEvent, LaunchFilter, LaunchHook, LaunchHooks, LaunchMetadata,
    LaunchScope,
};
pub use specializer::Specializer;
pub use target::{Backend, Target};
