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
        check_lengths(sorted.iter().map(|text| text.len()))?;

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

fn check_lengths(lengths: impl Iterator<Item = usize>) -> Result<(), FormatError> {
    let mut total = 0;
    for length in lengths {
        limits::NAME_BYTES.check(length)?;
        total += length;
        limits::TEXT_BYTES.check(total)?;
    }
    Ok(())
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
    pub(super) fn decode(&mut self, cursor: &mut Cursor<'_>) -> Result<&Table, FormatError> {
        let start = cursor.0;
        match start.split_at_checked(self.length) {
            Some((bytes, rest)) if self.hash == Some(XxHash3_128::oneshot(bytes)) => {
                cursor.0 = rest
            }
            _ => {
                *self = Self::default();
                self.table = Table::decode(cursor)?;
                self.length = start.len() - cursor.0.len();
                self.hash = Some(XxHash3_128::oneshot(&start[..self.length]));
            }
        }
        Ok(&self.table)
    }
}

#[derive(Default)]
pub(super) struct Table(Vec<Arc<str>>);

impl Table {
    fn decode(cursor: &mut Cursor<'_>) -> Result<Self, FormatError> {
        let count = cursor.array()?;
        let mut ahead = *cursor;
        check_lengths((0..count).map_while(|_| WireString::read(&mut ahead)).map(|text| {
            (text.shared_prefix.saturating_add(text.shared_suffix) as usize)
                .saturating_add(text.middle.len())
        }))?;
        let mut strings: Vec<Arc<str>> = Vec::with_capacity(count.min(cursor.0.len() / 5));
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
