//! The string table. Sources are long and alike, so the table is sorted, and each string is stored
//! as what differs from the one before.

use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use twox_hash::XxHash3_128;

use super::cursor::{Cursor, missing};
use crate::format::{FormatError, limits};

#[derive(Serialize)]
pub(super) struct WireString<'a> {
    shared_prefix: u32,
    shared_suffix: u32,
    #[serde(with = "serde_bytes")]
    middle: &'a [u8],
}

pub(super) struct TableWriter<'a> {
    pub(super) wire: Vec<WireString<'a>>,
    positions: HashMap<&'a str, u32>,
}

impl<'a> TableWriter<'a> {
    pub(super) fn new(strings: impl Iterator<Item = &'a str>) -> Result<Self, FormatError> {
        let mut positions = HashMap::default();
        // First-seen order is nearly sorted already, which the sort exploits.
        let mut sorted: Vec<&str> =
            strings.filter(|text| positions.insert(*text, 0).is_none()).collect();
        sorted.sort();
        let mut total = 0;
        sorted.iter().try_for_each(|text| add_length(&mut total, text.len()))?;

        let mut previous: &[u8] = &[];
        let mut wire = Vec::with_capacity(sorted.len());
        for (position, text) in (0..).zip(sorted) {
            positions.insert(text, position);
            let text = text.as_bytes();
            let prefix = shared(previous.iter(), text.iter());
            let suffix = shared(previous[prefix..].iter().rev(), text[prefix..].iter().rev());
            let middle = &text[prefix..text.len() - suffix];
            wire.push(WireString {
                shared_prefix: prefix as u32,
                shared_suffix: suffix as u32,
                middle,
            });
            previous = text;
        }
        Ok(Self { wire, positions })
    }

    /// The position of a string that the table was built with.
    pub(super) fn position(&self, text: &str) -> u32 {
        self.positions[text]
    }
}

fn shared<'a>(left: impl Iterator<Item = &'a u8>, right: impl Iterator<Item = &'a u8>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).count()
}

fn add_length(total: &mut usize, length: usize) -> Result<(), FormatError> {
    limits::NAME_BYTES.check(length)?;
    *total += length;
    limits::TEXT_BYTES.check(*total)
}

impl<'a> WireString<'a> {
    #[inline]
    fn read(cursor: &mut Cursor<'a>) -> Option<Self> {
        (cursor.array().ok()? == 3).then_some(())?;
        let mut count = || u32::try_from(cursor.integer()?).ok();
        Some(Self { shared_prefix: count()?, shared_suffix: count()?, middle: cursor.binary()? })
    }
}

/// The last table that was decoded, with the length and hash of its bytes.
#[derive(Default)]
pub(super) struct Recent {
    length: usize,
    hash: Option<u128>,
    table: Table,
}

impl Recent {
    /// Passes over the table at `cursor`, and returns it unless it is the one held already.
    pub(super) fn pass<'a>(
        &self,
        cursor: &mut Cursor<'a>,
    ) -> Result<Option<Unread<'a>>, FormatError> {
        let start = cursor.0;
        if let Some((bytes, rest)) = start.split_at_checked(self.length)
            && self.hash == Some(XxHash3_128::oneshot(bytes))
        {
            cursor.0 = rest;
            return Ok(None);
        }
        let mut total = 0;
        for _ in 0..cursor.array()? {
            let text = WireString::read(cursor).ok_or_else(|| missing("a name"))?;
            let shared = text.shared_prefix.saturating_add(text.shared_suffix) as usize;
            add_length(&mut total, shared.saturating_add(text.middle.len()))?;
        }
        Ok(Some(Unread(&start[..start.len() - cursor.0.len()])))
    }

    pub(super) fn decode(&mut self, unread: Option<Unread<'_>>) -> Result<&Table, FormatError> {
        if let Some(Unread(bytes)) = unread {
            *self = Self::default();
            self.table = Table::decode(&mut Cursor(bytes))?;
            (self.length, self.hash) = (bytes.len(), Some(XxHash3_128::oneshot(bytes)));
        }
        Ok(&self.table)
    }
}

/// The bytes of a table that is within the limits.
pub(super) struct Unread<'a>(&'a [u8]);

#[derive(Default)]
pub(super) struct Table(Vec<Arc<str>>);

impl Table {
    fn decode(cursor: &mut Cursor<'_>) -> Result<Self, FormatError> {
        let count = cursor.array()?;
        let mut strings: Vec<Arc<str>> = Vec::with_capacity(count);
        let mut text = Vec::new();
        for _ in 0..count {
            let WireString { shared_prefix, shared_suffix, middle } =
                WireString::read(cursor).ok_or_else(|| missing("a name"))?;
            let previous = strings.last().map_or(&[][..], |previous| previous.as_bytes());
            let (prefix, suffix) = (shared_prefix as usize, shared_suffix as usize);
            if prefix + suffix > previous.len() {
                return Err(FormatError::damaged("a name shares more than the one before has"));
            }
            text.clear();
            text.extend_from_slice(&previous[..prefix]);
            text.extend_from_slice(middle);
            text.extend_from_slice(&previous[previous.len() - suffix..]);
            if !strings.is_empty() && text[prefix..] <= previous[prefix..] {
                return Err(FormatError::damaged("its names are out of order"));
            }
            let text =
                str::from_utf8(&text).map_err(|_| FormatError::damaged("a name is not UTF-8"))?;
            strings.push(text.into());
        }
        Ok(Self(strings))
    }

    pub(super) fn get(&self, position: u32) -> Result<Arc<str>, FormatError> {
        let text = self.0.get(position as usize).cloned();
        text.ok_or_else(|| FormatError::damaged("it refers to a name that it lacks"))
    }
}
