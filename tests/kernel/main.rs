//! The kernel tools, against the real NVRTC. Those in `gpu` run only under `scripts/gpu`.

#[cfg(all(feature = "cli", feature = "cuda"))]
mod command;
#[cfg(feature = "cuda")]
mod compiler;
#[cfg(feature = "cuda")]
mod gpu;
mod guards;
mod hook;
#[cfg(feature = "cuda")]
mod jit;
#[cfg(feature = "cuda")]
mod rewriting;
mod target;
#[cfg(feature = "cuda")]
#[path = "../../examples/kernels/workloads.rs"]
mod workloads;
