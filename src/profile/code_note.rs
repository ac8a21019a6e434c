//! What a process puts on record about stored code.

use serde::{Deserialize, Serialize};

use super::cause::is_default;

/// What happened to stored code in one compile.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CodeEvent {
    /// It served in place of tracing and compiling.
    Loaded,
    /// The function was traced, and the backend's products were at hand.
    Carried,
    /// The function was traced, and waited for another process that was building its graph.
    Awaited,
    /// What was compiled cannot be loaded without tracing.
    Unstored,
    /// It would have served, and the checker found that tracing gives the same.
    Verified,
    /// It would have served, and the checker found that tracing gives other code.
    Differed,
    /// It would have served, and the checker had nothing to compare it with.
    Unverified,
    #[default]
    #[serde(other)]
    Missed,
}

/// What a user can do about a function that was traced.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cure {
    /// Nothing: the next start loads it.
    RunAgain,
    /// A value or a setting differs between runs or hosts.
    KeepAlike,
    CheckStores,
    /// The traced code does something that another process cannot repeat.
    MoveOut,
    UseInductor,
    UseRelease,
    /// The backward pass cannot be built, and the program may not need one.
    UseNoGrad,
    /// The graph calls Python that is not traced.
    UseOperator,
    /// Code that the compiler runs can read what no key covers.
    ReadOnce,
    /// Its code calls an operator that only compiling registers.
    ImportEarly,
    /// A pass keeps the backend from caching the graph.
    NamePass,
    /// The program reaches into the compiler.
    UseHooks,
    /// The reason names a feature of PyTorch's or Python's.
    TurnOff,
    /// The record has no such field.
    #[default]
    Unrecorded,
    #[serde(other)]
    Unknown,
}

/// How often one thing happened to one function's stored code, for one reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CodeNote {
    pub(crate) function: usize,
    pub(crate) event: CodeEvent,
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cure: Cure,
    pub(crate) count: u64,
}
