//! A small CUDA JIT. NVRTC and the driver are loaded at run time, and only launching needs a GPU.

mod cache;
mod compiler;
mod cubin;
pub(super) mod device;
mod locate;
mod nvrtc;
mod program;

pub use compiler::Compiler;
pub use cubin::Cubin;
pub use device::{Buffer, Device, Element};
pub use program::Program;
