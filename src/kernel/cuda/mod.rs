//! A small CUDA JIT. NVRTC and the driver are loaded at run time, and only launching needs a GPU.
//!
//! A [`Kernel`] is a [`Program`] that a [`Compiler`] builds into the [`Variant`]s that its traffic
//! calls for, and that is launched on a [`Device`].

mod cache;
mod compiler;
mod cubin;
pub(super) mod device;
mod headers;
mod jit;
mod launch;
mod locate;
mod nvrtc;
mod program;
mod rewrite;
mod signature;
mod tokens;

pub use compiler::Compiler;
pub use cubin::Cubin;
pub use device::{Buffer, Device, Element};
pub use jit::{Kernel, Variant};
pub use launch::{Arg, Launch};
pub use program::Program;
pub(crate) use signature::kernel_names;
