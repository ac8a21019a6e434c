//! The body of a `.shapes` file. Each struct is a MessagePack array of its fields, in order.

use std::sync::Arc;
use std::thread;

use serde::{Deserialize, Serialize};

use super::cursor::{Cursor, missing};
use super::records::{self, WireTable, WireTombstone};
use super::sites::{self, WireSite};
use super::{entries, strings};
use crate::format::FormatError;
use crate::lattice::FrameStateSizeEntry;
use crate::profile::{CodeFields, CodeId, CodeState, Distrust, Family, FamilyId, Place, Profile};

/// A position in the string table.
type Text = u32;

/// In a longer body, the names and the rest are decoded side by side.
const BYTES_WORTH_A_THREAD: usize = 1 << 20;

/// Its two tables are read straight from the bytes, by [`decode`].
#[derive(Serialize)]
struct WireBody<'a> {
    generation: u64,
    strings: Vec<strings::WireString<'a>>,
    entries: Vec<i64>,
    families: Vec<WireFamily>,
    records: Vec<WireTable>,
}

#[derive(Serialize, Deserialize)]
struct WireFamily {
    name: Text,
    caller: Option<Text>,
    generation: u64,
    source_generations: Vec<(Text, u64)>,
    versions: Vec<WireVersion>,
    sites: Vec<WireSite>,
    #[serde(default)]
    tombstones: Vec<WireTombstone>,
    #[serde(default)]
    records: Vec<WireTable>,
}

#[derive(Serialize, Deserialize)]
struct WireVersion {
    file: Text,
    file_hash: Text,
    line: u32,
    function: Text,
    body: u64,
    closure_hash: Option<i64>,
    script: Text,
    recency: u64,
    distrust: u8,
    /// Pairs: how far the source lies past the one before in the string table, and the position of
    /// its entry.
    facts: Vec<u32>,
}

const DISTRUST: [Distrust; 3] = [Distrust::Nothing, Distrust::Numbers, Distrust::Everything];

pub(super) fn encode(profile: &Profile) -> Result<Vec<u8>, FormatError> {
    let strings = strings::TableWriter::new(profile.families.iter().flat_map(strings_of))?;
    let mut entries = entries::TableWriter::default();
    let mut families = Vec::with_capacity(profile.families.len());
    for (id, family) in &profile.families {
        let forgotten = records::forgotten_sources(family);
        let versions = family.versions.iter();
        families.push(WireFamily {
            name: strings.position(&id.name),
            caller: id.caller.as_deref().map(|caller| strings.position(caller)),
            generation: family.generation,
            source_generations: forgotten.map(|(name, at)| (strings.position(name), at)).collect(),
            versions: versions
                .map(|(id, state)| encode_version(id, state, &strings, &mut entries))
                .collect::<Result<_, _>>()?,
            sites: sites::encode(&family.sites),
            tombstones: records::encode_tombstones(family),
            records: records::encode(&family.records),
        });
    }
    let (strings, entries) = (strings.wire, entries.tokens);
    let records = records::encode(&profile.records);
    let body = WireBody { generation: profile.generation, strings, entries, families, records };
    rmp_serde::to_vec(&body).map_err(FormatError::damaged)
}

fn strings_of<'a>((id, family): (&'a FamilyId, &'a Family)) -> impl Iterator<Item = &'a str> {
    let versions = family.versions.iter().flat_map(|(id, state)| {
        [&id.0.file, &id.0.script, &id.place().file_hash, &id.place().function]
            .into_iter()
            .chain(state.entries.keys())
    });
    let forgotten = records::forgotten_sources(family).map(|(source, _)| source);
    let names = [&id.name].into_iter().chain(&id.caller).chain(forgotten);
    names.chain(versions).map(Arc::as_ref)
}

fn encode_version<'a>(
    id: &CodeId,
    state: &'a CodeState,
    strings: &strings::TableWriter<'_>,
    entries: &mut entries::TableWriter<'a>,
) -> Result<WireVersion, FormatError> {
    let mut facts = Vec::with_capacity(2 * state.entries.len());
    let mut previous = 0;
    for (source, entry) in state.entries() {
        let position = strings.position(source);
        facts.extend([position - previous, entries.position(entry)?]);
        previous = position;
    }
    Ok(WireVersion {
        file: strings.position(id.file()),
        file_hash: strings.position(&id.place().file_hash),
        line: id.line(),
        function: strings.position(&id.place().function),
        body: id.body(),
        closure_hash: id.0.closure_hash,
        script: strings.position(&id.0.script),
        recency: state.recency,
        distrust: state.distrust as u8,
        facts,
    })
}

pub(super) fn decode(
    format: u32,
    bytes: &[u8],
    names: &mut strings::Recent,
) -> Result<Profile, FormatError> {
    let mut cursor = Cursor(bytes);
    let has_records = format > 1;
    if cursor.array()? != 4 + usize::from(has_records) {
        return Err(FormatError::damaged("its body has the wrong number of parts"));
    }
    let generation = rmp::decode::read_int(&mut cursor.0).map_err(|_| missing("a generation"))?;
    let unread = names.pass(&mut cursor)?;
    let read_rest = move || {
        let mut cursor = cursor;
        let entries = entries::decode(&mut cursor)?;
        let mut rest = rmp_serde::Deserializer::from_read_ref(cursor.0);
        let families = Vec::<WireFamily>::deserialize(&mut rest).map_err(FormatError::damaged)?;
        let tables = if has_records { Vec::deserialize(&mut rest) } else { Ok(Vec::new()) };
        let records = records::decode(tables.map_err(FormatError::damaged)?)?;
        Ok::<_, FormatError>((entries, families, records))
    };
    let is_long = unread.is_some() && bytes.len() > BYTES_WORTH_A_THREAD;
    let (strings, rest) = thread::scope(|scope| {
        let helper = is_long.then(|| thread::Builder::new().spawn_scoped(scope, read_rest).ok());
        let strings = names.decode(unread);
        let rest = helper.flatten().and_then(|helper| helper.join().ok());
        (strings, rest.unwrap_or_else(read_rest))
    });
    let (strings, (entries, families, records)) = (strings?, rest?);
    let (tables, count) = (Tables { strings, entries }, families.len());
    let families = families.into_iter().map(|family| tables.family(family));
    let profile = Profile { generation, families: families.collect::<Result<_, _>>()?, records };
    if profile.families.len() == count { Ok(profile) } else { Err(repeated("function")) }
}

struct Tables<'a> {
    strings: &'a strings::Table,
    entries: Vec<Arc<FrameStateSizeEntry>>,
}

impl Tables<'_> {
    fn family(&self, wire: WireFamily) -> Result<(FamilyId, Family), FormatError> {
        let id = FamilyId {
            name: self.strings.get(wire.name)?,
            caller: wire.caller.map(|caller| self.strings.get(caller)).transpose()?,
        };
        let mut sources = Vec::new();
        for (source, generation) in wire.source_generations {
            sources.push((self.strings.get(source)?, generation));
        }
        let mut family = Family {
            generation: wire.generation,
            tombstones: records::decode_tombstones(sources, wire.tombstones)?,
            sites: sites::decode(wire.sites)?,
            records: records::decode(wire.records)?,
            ..Family::default()
        };
        for version in wire.versions {
            let (id, state) = self.version(&id, &version)?;
            if family.versions.insert(id, state).is_some() {
                return Err(repeated("function"));
            }
        }
        Ok((id, family))
    }

    fn version(
        &self,
        family: &FamilyId,
        wire: &WireVersion,
    ) -> Result<(CodeId, CodeState), FormatError> {
        let id = CodeId(Arc::new(CodeFields {
            family: family.clone(),
            place: Place {
                file_hash: self.strings.get(wire.file_hash)?,
                line: wire.line,
                function: self.strings.get(wire.function)?,
            },
            body: wire.body,
            closure_hash: wire.closure_hash,
            script: self.strings.get(wire.script)?,
            file: self.strings.get(wire.file)?,
        }));
        let (facts, []) = wire.facts.as_chunks() else {
            return Err(FormatError::damaged("a source has no entry"));
        };
        let mut entries = Vec::with_capacity(facts.len());
        let mut source: Text = 0;
        for &[step, entry] in facts {
            if step == 0 && !entries.is_empty() {
                return Err(repeated("source"));
            }
            source = source.saturating_add(step);
            let entry = self.entries.get(entry as usize).cloned();
            let entry =
                entry.ok_or_else(|| FormatError::damaged("it refers to an entry that it lacks"))?;
            entries.push((self.strings.get(source)?, entry));
        }
        let distrust = DISTRUST.get(usize::from(wire.distrust)).copied();
        let distrust =
            distrust.ok_or_else(|| FormatError::damaged("a level of distrust is unknown"))?;
        Ok((
            id,
            CodeState { entries: entries.into_iter().collect(), recency: wire.recency, distrust },
        ))
    }
}

fn repeated(what: &str) -> FormatError {
    FormatError::damaged(format!("it lists a {what} twice"))
}
