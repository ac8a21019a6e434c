//! Why one config, or a whole sweep, came to nothing.

use std::fmt::Write;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a [`Kernel`](super::Kernel) could not do what was asked.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure {
    /// This config cannot compile or run. The sweep goes on without it.
    Config(String),
    /// A programming error or an interrupt. The sweep stops, and its caller gets this.
    Fatal(Cause),
}

/// Why no config was chosen. Nothing is stored after any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TuneError {
    /// An argument, option or variable cannot be used.
    #[error("{name}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The name of the setting.
        name: String,
        /// What is wrong with its value.
        problem: String,
    },
    /// Every config failed or gave a wrong answer.
    #[error("every config of {subject} failed:{}", list(causes))]
    #[non_exhaustive]
    AllFailed {
        /// The kernel and the shape.
        subject: String,
        /// Each config, with what went wrong.
        causes: Vec<(String, String)>,
    },
    /// The kernel reported a [`Failure::Fatal`], or a failure that belongs to no config.
    #[error("{0}")]
    Stopped(Cause),
}

impl TuneError {
    pub(super) fn setting(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Setting { name: name.into(), problem: problem.into() }
    }
}

impl From<Failure> for TuneError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Config(cause) => Self::Stopped(cause.into()),
            Failure::Fatal(cause) => Self::Stopped(cause),
        }
    }
}

/// Separates what costs one config from what stops the sweep.
pub(super) fn survive<T>(outcome: Result<T, Failure>) -> Result<Result<T, String>, TuneError> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(Failure::Config(cause)) => Ok(Err(cause)),
        Err(Failure::Fatal(cause)) => Err(TuneError::Stopped(cause)),
    }
}

fn list(causes: &[(String, String)]) -> String {
    causes.iter().fold(String::new(), |mut text, (config, cause)| {
        _ = write!(text, "\n  {config}: {}", cause.trim().replace('\n', "\n    "));
        text
    })
}
