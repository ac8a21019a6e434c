//! Measures a MessagePack body without building anything, so that one past the limits is refused
//! before it costs memory.

use rmp::Marker;

use super::cursor::{Cursor, missing};
use super::entries;
use crate::format::{FormatError, limits};

/// A decoded array costs several times what a number does.
const ARRAY_WEIGHT: usize = 4;

// Positions of fields, as in `body.rs`.
const ENTRY_TABLE: usize = 2;
const FAMILIES: usize = 3;
const VERSIONS: usize = 4;
const FACTS: usize = 9;

pub(super) fn check(body: &[u8]) -> Result<(), FormatError> {
    let mut census = Census { rest: body, path: Vec::new(), values: 0, versions: 0, facts: 0 };
    census.skip_values(1)?;
    match census.rest {
        [] => Ok(()),
        _ => Err(FormatError::damaged("its body has trailing bytes")),
    }
}

struct Census<'a> {
    rest: &'a [u8],
    /// The position of each open array in the one around it.
    path: Vec<usize>,
    values: usize,
    versions: usize,
    facts: usize,
}

impl<'a> Census<'a> {
    fn skip_values(&mut self, count: usize) -> Result<(), FormatError> {
        for position in 0..count {
            if let [..0x80 | 0xe0.., rest @ ..] | [0xcc, _, rest @ ..] | [0xcd, _, _, rest @ ..] =
                self.rest
            {
                self.rest = rest;
                continue;
            }
            let payload = match Marker::from_u8(self.take(1)?[0]) {
                Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null => continue,
                Marker::U8 | Marker::I8 => 1,
                Marker::U16 | Marker::I16 => 2,
                Marker::U32 | Marker::I32 => 4,
                Marker::U64 | Marker::I64 | Marker::F64 => 8,
                Marker::FixStr(length) => length.into(),
                Marker::Str8 | Marker::Bin8 => self.length(1)?,
                Marker::Str16 | Marker::Bin16 => self.length(2)?,
                Marker::Str32 => self.length_within(limits::NAME_BYTES)?,
                // The names among these are measured with their table.
                Marker::Bin32 => self.length_within(limits::RECORD_BYTES)?,
                marker @ (Marker::FixArray(_) | Marker::Array16 | Marker::Array32) => {
                    let items = match marker {
                        Marker::FixArray(items) => items.into(),
                        Marker::Array16 => self.length(2)?,
                        _ => self.length(4)?,
                    };
                    self.path.push(position);
                    self.count_array(items)?;
                    self.skip_values(items)?;
                    self.path.pop();
                    continue;
                }
                other => return Err(FormatError::damaged(format!("its body holds a {other:?}"))),
            };
            self.take(payload)?;
        }
        Ok(())
    }

    fn count_array(&mut self, items: usize) -> Result<(), FormatError> {
        self.values = self.values.saturating_add(items).saturating_add(ARRAY_WEIGHT);
        limits::VALUES.check(self.values)?;
        match self.path[1..] {
            // A shorter table costs little, and is checked as it is decoded.
            [ENTRY_TABLE] if items > limits::ENTRIES.most => {
                entries::check(items, Cursor(self.rest))
            }
            [FAMILIES] => limits::FUNCTIONS.check(items),
            [FAMILIES, _, VERSIONS] => {
                self.versions += items;
                limits::FUNCTIONS.check(self.versions)
            }
            [FAMILIES, _, VERSIONS, _, FACTS] => {
                self.facts += items / 2;
                limits::ENTRIES.check(self.facts)
            }
            _ => limits::NESTING.check(self.path.len()),
        }
    }

    fn length_within(&mut self, limit: limits::Limit) -> Result<usize, FormatError> {
        let length = self.length(4)?;
        limit.check(length).map(|()| length)
    }

    fn length(&mut self, width: usize) -> Result<usize, FormatError> {
        Ok(self.take(width)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    #[inline]
    fn take(&mut self, count: usize) -> Result<&'a [u8], FormatError> {
        self.rest.split_off(..count).ok_or_else(|| missing("a value"))
    }
}
