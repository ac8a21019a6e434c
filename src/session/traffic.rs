//! Counts the shapes that run.

use crate::profile::site::{Site, SiteId};

/// A session's live counters.
#[derive(Default)]
pub(super) struct Counters {}

impl Counters {
    /// What has been counted since the last call, as changes to the profile.
    pub(super) fn snapshots(&mut self) -> Vec<(SiteId, Site)> {
        Vec::new()
    }

    /// Counts from zero, as a new writer: the session has moved to another profile.
    pub(super) fn restart(&mut self) {}
}
