//! Records of any kind, and tombstones, on the wire. The JSON export uses the same structs, as
//! objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::format::wide::Wide;
use crate::format::{FormatError, limits};
use crate::profile::{Family, Part, Record, Records, Table};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::format) struct WireTable {
    kind: String,
    #[serde(default)]
    floor: Wide<u64>,
    rows: Vec<WireRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WireRecord {
    key: String,
    generation: Wide<u64>,
    payload: Payload,
}

/// Bytes, which JSON has in Base64.
struct Payload(Arc<[u8]>);

/// A version, one source of a version, or a site. Whole sources have a list of their own.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::format) struct WireTombstone {
    generation: Wide<u64>,
    version: Option<Wide<u64>>,
    source: Option<String>,
    site: Option<Wide<u64>>,
}

pub(in crate::format) fn encode(records: &Records) -> Vec<WireTable> {
    let row = |(key, record): (&Arc<str>, &Record)| WireRecord {
        key: key.to_string(),
        generation: Wide(record.generation),
        payload: Payload(Arc::clone(&record.payload)),
    };
    let table = |(kind, table): (&str, &Table)| WireTable {
        kind: kind.into(),
        floor: Wide(table.floor),
        rows: table.rows.iter().map(row).collect(),
    };
    records.tables().map(table).collect()
}

pub(in crate::format) fn decode(tables: Vec<WireTable>) -> Result<Records, FormatError> {
    let mut records = Records::default();
    for WireTable { kind, floor, rows } in tables {
        records.raise_floor(&kind, floor.0);
        for WireRecord { key, generation, payload } in rows {
            limits::RECORD_BYTES.check(payload.0.len())?;
            records.put(&kind, &key, Record { generation: generation.0, payload: payload.0 });
        }
    }
    Ok(records)
}

pub(in crate::format) fn forgotten_sources(
    family: &Family,
) -> impl Iterator<Item = (&Arc<str>, u64)> {
    family.tombstones.iter().filter_map(|(part, generation)| match part {
        Part::Source(source) => Some((source, *generation)),
        _ => None,
    })
}

pub(in crate::format) fn encode_tombstones(family: &Family) -> Vec<WireTombstone> {
    let wire = |(part, generation): (&Part, &u64)| {
        let (version, source, site) = match part {
            Part::Source(_) => return None,
            Part::Version(version) => (Some(Wide(*version)), None, None),
            Part::Entry(version, source) => (Some(Wide(*version)), Some(source.to_string()), None),
            Part::Site(site) => (None, None, Some(Wide(*site))),
        };
        Some(WireTombstone { generation: Wide(*generation), version, source, site })
    };
    family.tombstones.iter().filter_map(wire).collect()
}

pub(in crate::format) fn decode_tombstones(
    sources: impl IntoIterator<Item = (Arc<str>, u64)>,
    others: Vec<WireTombstone>,
) -> Result<BTreeMap<Part, u64>, FormatError> {
    let mut parts: Vec<_> = sources.into_iter().map(|(it, at)| (Part::Source(it), at)).collect();
    for WireTombstone { generation, version, source, site } in others {
        let part = match (version, source, site) {
            (Some(version), None, None) => Part::Version(version.0),
            (Some(version), Some(source), None) => Part::Entry(version.0, source.into()),
            (None, None, Some(site)) => Part::Site(site.0),
            _ => {
                return Err(FormatError::damaged("a tombstone is of neither a version nor a site"));
            }
        };
        parts.push((part, generation.0));
    }
    // Of a part that is listed twice, the higher generation comes last and stays.
    parts.sort_unstable();
    Ok(parts.into_iter().filter(|(_, generation)| *generation > 0).collect())
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() {
            out.serialize_str(&BASE64.encode(&self.0))
        } else {
            out.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return Ok(Self(<&[u8]>::deserialize(input)?.into()));
        }
        let not_base64 = |error| de::Error::custom(format!("a payload is not Base64: {error}"));
        Ok(Self(BASE64.decode(String::deserialize(input)?).map_err(not_base64)?.into()))
    }
}
