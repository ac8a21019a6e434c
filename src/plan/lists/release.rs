//! What each release of PyTorch understands.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A release of PyTorch, 2.8 or later, parsed from a version such as `2.11` or `2.16.0+cu130`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TorchRelease {
    major: u32,
    minor: u32,
}

impl TorchRelease {
    /// What this release understands, all later ones do.
    pub(crate) const OLDEST: Self = Self { major: 2, minor: 8 };

    pub(crate) fn hashes_closures(self) -> bool {
        self >= Self { major: 2, minor: 12 }
    }

    pub(crate) fn lists_dimensions(self) -> bool {
        self >= Self { major: 2, minor: 13 }
    }
}

impl FromStr for TorchRelease {
    type Err = Error;

    fn from_str(version: &str) -> Result<Self, Error> {
        let mut parts = version.trim().trim_start_matches(['v', 'V']).split(['.', '+']);
        let mut next = || parts.next()?.parse().ok();
        let problem = match next().zip(next()).map(|(major, minor)| Self { major, minor }) {
            Some(release) if release >= Self::OLDEST => return Ok(release),
            Some(release) => format!("{release} is older than {}", Self::OLDEST),
            None => format!("{version:?} is not a version such as 2.16"),
        };
        Err(Error::setting("PyTorch release", problem))
    }
}

impl fmt::Display for TorchRelease {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major, self.minor)
    }
}
