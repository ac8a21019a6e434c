//! Brings a profile that was read in an earlier format up to date.
//!
//! Format 2 only adds fields to format 1, so one reader serves both. What is left to do here is
//! where format 1 meant something else by a field.

use std::mem;

use serde::Deserialize;

use super::wide::EXACT_IN_A_DOUBLE;
use crate::lattice::Join;
use crate::profile::Profile;
use crate::profile::site::{Site, SiteKey, Trust, Tuning};

pub(super) fn from(format: u32, mut profile: Profile) -> Profile {
    if format > 1 {
        return profile;
    }
    for family in profile.families.values_mut() {
        // The low half counted prunes, each of which replaced the family whole. A host that still
        // writes format 1 cannot see what later formats hold, so its prune must not replace that.
        family.generation &= !u64::from(u32::MAX);
        for (key, site) in mem::take(&mut family.sites) {
            family.sites.entry(site_key(key)).or_default().join(&self::site(site));
        }
    }
    profile
}

/// A Triton kernel's signature followed its fingerprint, after a space.
fn site_key(key: SiteKey) -> SiteKey {
    let Some((hash, signature)) = key.fingerprint.split_once(' ') else { return key };
    SiteKey { fingerprint: hash.into(), signature: signature.into(), dimensions: key.dimensions }
}

fn site(mut site: Site) -> Site {
    site.tunings.values_mut().for_each(tuning);
    // A writer's nonce had 64 bits. Only those that a double holds are kept, so that the writer is
    // still the same one in an export that a JSON tool has rounded.
    for (mut writer, snapshot) in mem::take(&mut site.traffic) {
        if writer.nonce > EXACT_IN_A_DOUBLE {
            writer.nonce = writer.nonce as f64 as u64 >> 11;
        }
        site.traffic.insert(writer, snapshot);
    }
    site
}

/// Where a winner applies followed its name, as JSON.
fn tuning(tuning: &mut Tuning) {
    #[derive(Deserialize)]
    struct Appendix {
        region: Vec<(i64, i64)>,
        timed_at: Vec<i64>,
        checked: Checked,
        witnesses: Vec<usize>,
    }
    #[derive(Deserialize)]
    struct Checked {
        within: Vec<(i64, i64)>,
        divisors: Vec<u64>,
    }
    if let Some((name, appendix)) = tuning.config.rsplit_once(" // ")
        && let Ok(Appendix { region, timed_at, checked, witnesses }) =
            serde_json::from_str(appendix)
    {
        let Checked { within: checked, divisors } = checked;
        tuning.trust = Some(Trust { region, timed_at, checked, divisors, witnesses });
        tuning.config = name.into();
    }
}
