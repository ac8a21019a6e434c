//! The autotuner, through the public API.

#[cfg(feature = "cuda")]
mod cuda;
mod scripted;
mod sweeps;
#[cfg(target_os = "linux")]
mod workers;
