//! A whole profile as JSON, for people and scripts. It imports again without loss, in any order of
//! keys and lists.

mod entry;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use entry::JsonEntry;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
pub(crate) use text::decode_text;

use super::shapes::records::{self, WireTable, WireTombstone};
use super::shapes::sites::{self, WireSite};
use super::torch::Envelope;
use super::wide::Wide;
use super::{FORMAT, FormatError, limits, migrate};
use crate::lattice::Join;
use crate::profile::{CodeFields, CodeId, CodeState, Distrust, Family, FamilyId, Place, Profile};

const NAME: &str = "shapewise";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonProfile {
    format: String,
    version: u32,
    #[serde(default)]
    generation: Wide<u64>,
    functions: Vec<JsonFamily>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    records: Vec<WireTable>,
}

/// Enough of a document to tell what it is.
#[derive(Deserialize)]
struct Probe {
    format: Option<String>,
    version: Option<u32>,
    data: Option<IgnoredAny>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonFamily {
    name: String,
    caller: Option<String>,
    #[serde(default)]
    generation: Wide<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    source_generations: BTreeMap<String, Wide<u64>>,
    versions: Vec<JsonVersion>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    sites: Vec<WireSite>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tombstones: Vec<WireTombstone>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    records: Vec<WireTable>,
}

/// The hashes are strings, since many tools round integers past 53 bits.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonVersion {
    file: String,
    file_hash: String,
    line: u32,
    function: String,
    body: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    closure_hash: Option<String>,
    #[serde(default)]
    script: String,
    #[serde(default, alias = "revision")]
    recency: Wide<u64>,
    #[serde(default, with = "JsonDistrust")]
    distrust: Distrust,
    entries: Vec<JsonEntry>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Distrust", rename_all = "lowercase")]
enum JsonDistrust {
    Nothing,
    Numbers,
    Everything,
}

impl Profile {
    /// The whole profile as JSON, which [`Profile::parse`] reads back.
    pub fn to_json(&self) -> String {
        let functions = self.families.iter().map(JsonFamily::new).collect();
        let document = JsonProfile {
            format: NAME.into(),
            version: FORMAT,
            generation: Wide(self.generation),
            functions,
            records: records::encode(&self.records),
        };
        serde_json::to_string_pretty(&document).unwrap_or_default()
    }
}

fn claims_to_be_ours(text: &str) -> bool {
    #[derive(Deserialize)]
    struct Claim {
        format: String,
    }
    serde_json::from_str::<Claim>(text).is_ok_and(|claim| claim.format == NAME)
}

/// Reads our JSON, or the envelope that PyTorch keeps in Redis.
pub(super) fn read(text: &str) -> Result<Profile, FormatError> {
    text::check_limits(text)?;
    let syntax = |error: serde_json::Error| {
        if error.is_eof() {
            FormatError::Truncated
        } else {
            FormatError::damaged(format!("{error:.300}"))
        }
    };
    let foreign = FormatError::Foreign { expected: "the JSON of `shapewise export --format json`" };
    let probe = match serde_json::from_str::<Probe>(text) {
        Err(error) if error.is_data() && !claims_to_be_ours(text) => return Err(foreign),
        probe => probe.map_err(syntax)?,
    };
    match (probe.format.as_deref(), probe.version, probe.data) {
        (Some(NAME), Some(version), _) if version > FORMAT => Err(FormatError::Newer { version }),
        (Some(NAME), ..) => serde_json::from_str::<JsonProfile>(text).map_err(syntax)?.decode(),
        (None, _, Some(_)) => serde_json::from_str::<Envelope>(text).map_err(|_| foreign)?.open(),
        _ => Err(foreign),
    }
}

impl JsonProfile {
    fn decode(self) -> Result<Profile, FormatError> {
        let versions = || self.functions.iter().flat_map(|family| &family.versions);
        limits::FUNCTIONS.check(self.functions.len().max(versions().count()))?;
        limits::ENTRIES.check(versions().map(|version| version.entries.len()).sum())?;
        let records = records::decode(self.records)?;
        let mut profile = Profile { generation: self.generation.0, records, ..Profile::new() };
        for family in self.functions {
            let (id, family) = family.decode()?;
            profile.family_mut(&id).join(&family);
        }
        Ok(migrate::from(self.version, profile))
    }
}

impl JsonFamily {
    fn new((id, family): (&FamilyId, &Family)) -> Self {
        let forgotten = records::forgotten_sources(family);
        Self {
            name: id.name.to_string(),
            caller: id.caller.as_deref().map(String::from),
            generation: Wide(family.generation),
            source_generations: forgotten
                .map(|(source, at)| (source.to_string(), Wide(at)))
                .collect(),
            versions: family.versions.iter().map(JsonVersion::new).collect(),
            sites: sites::encode(&family.sites),
            tombstones: records::encode_tombstones(family),
            records: records::encode(&family.records),
        }
    }

    fn decode(self) -> Result<(FamilyId, Family), FormatError> {
        let id = FamilyId { name: self.name.into(), caller: self.caller.map(Arc::from) };
        let sources = self.source_generations.into_iter().map(|(source, at)| (source.into(), at.0));
        let mut family = Family {
            generation: self.generation.0,
            tombstones: records::decode_tombstones(sources, self.tombstones)?,
            records: records::decode(self.records)?,
            sites: sites::decode(self.sites)?,
            versions: BTreeMap::new(),
        };
        for version in self.versions {
            let (id, state) = version.decode(&id)?;
            family.join_version(&id, &state);
        }
        Ok((id, family))
    }
}

impl JsonVersion {
    fn new((id, state): (&CodeId, &CodeState)) -> Self {
        let entry = |(source, entry): (&Arc<str>, &Arc<_>)| {
            JsonEntry(Arc::clone(source), Arc::clone(entry))
        };
        Self {
            file: id.file().into(),
            file_hash: id.place().file_hash.to_string(),
            line: id.line(),
            function: id.place().function.to_string(),
            body: format!("{:016x}", id.body()),
            closure_hash: id.0.closure_hash.map(|hash| hash.to_string()),
            script: id.0.script.to_string(),
            recency: Wide(state.recency),
            distrust: state.distrust,
            entries: state.entries.iter().map(entry).collect(),
        }
    }

    fn decode(self, family: &FamilyId) -> Result<(CodeId, CodeState), FormatError> {
        let bad = |field| FormatError::damaged(format!("the {field} of {family} is not a number"));
        let closure_hash = self.closure_hash.map(|hash| hash.parse()).transpose();
        let id = CodeId(Arc::new(CodeFields {
            family: family.clone(),
            place: Place {
                file_hash: self.file_hash.into(),
                line: self.line,
                function: self.function.into(),
            },
            body: u64::from_str_radix(&self.body, 16).map_err(|_| bad("body"))?,
            closure_hash: closure_hash.map_err(|_| bad("closure_hash"))?,
            script: self.script.into(),
            file: self.file.into(),
        }));
        let mut state =
            CodeState { recency: self.recency.0, distrust: self.distrust, ..CodeState::default() };
        for JsonEntry(source, entry) in self.entries {
            state.entries.entry(source).or_insert_with(|| Arc::clone(&entry)).join(&entry);
        }
        Ok((id, state))
    }
}
