//! The errors of the kernel tools.

/// Why a kernel could not be described, compiled or launched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KernelError {
    /// A name is not that of a target, or the compiler cannot build for it.
    #[error("target `{name}`: {problem}")]
    #[non_exhaustive]
    Target {
        /// The name as given.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A filter on kernel names is not a regular expression.
    #[error("the pattern `{pattern}` is not a regular expression: {problem}")]
    #[non_exhaustive]
    Pattern {
        /// The pattern as given.
        pattern: String,
        /// What is wrong with it.
        problem: String,
    },
    /// NVRTC, a driver or a GPU is not on this machine.
    #[error("no {what}: {cause}")]
    #[non_exhaustive]
    Unavailable {
        /// What is missing.
        what: &'static str,
        /// Where it was looked for, and what to do.
        cause: String,
    },
    /// A kernel's source, shape parameters or launch arguments cannot be used.
    #[error("kernel `{kernel}`: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The kernel's name.
        kernel: String,
        /// What is wrong.
        problem: String,
    },
    /// The compiler rejected a kernel.
    #[error("kernel `{kernel}` does not compile for {target}: {cause}\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// The target's name.
        target: String,
        /// The compiler's name for the failure.
        cause: String,
        /// All that the compiler printed.
        log: String,
    },
    /// The driver refused a request.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Driver {
        /// What was being done.
        action: &'static str,
        /// What the driver said.
        cause: String,
    },
}

impl KernelError {
    pub(crate) fn invalid(kernel: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { kernel: kernel.into(), problem: problem.into() }
    }
}
