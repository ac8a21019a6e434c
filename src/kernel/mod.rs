//! Tools for kernel authors.

pub mod autotune;
