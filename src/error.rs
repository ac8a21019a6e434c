//! The errors of explicit calls.

use std::io;
use std::path::PathBuf;

use crate::format::FormatError;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, and on which setting, file or server. No message holds a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A variable, flag or argument has a value that cannot be used.
    #[error("{name}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The name of the setting.
        name: String,
        /// What is wrong with its value.
        problem: String,
    },
    /// A file or folder could not be used.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: &'static str,
        /// To which file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Bytes are not a profile that this release can read, or a profile cannot be encoded.
    #[error("{origin}: {cause}")]
    #[non_exhaustive]
    Format {
        /// The file, key or job.
        origin: String,
        /// What is wrong with it.
        cause: FormatError,
    },
    /// A store refused a request or did not answer.
    #[error("{store}: {cause}")]
    #[non_exhaustive]
    Store {
        /// Which store.
        store: String,
        /// What went wrong.
        cause: String,
    },
}

impl Error {
    pub(crate) fn setting(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Setting { name: name.into(), problem: problem.into() }
    }

    /// For `map_err`.
    pub(crate) fn io(
        action: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    /// For `map_err`.
    pub(crate) fn format(origin: impl ToString) -> impl FnOnce(FormatError) -> Self {
        move |cause| Self::Format { origin: origin.to_string(), cause }
    }
}
