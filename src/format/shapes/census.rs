//! Measures a MessagePack body without building anything, so that one past the limits is refused
//! before it costs memory.

use rmp::Marker;

use crate::format::{FormatError, limits};

/// A decoded array costs several times what a number does.
const ARRAY_WEIGHT: usize = 4;

pub(super) fn check(mut body: &[u8]) -> Result<(), FormatError> {
    let mut values = 0;
    skip_values(&mut body, 1, 0, &mut values)?;
    if body.is_empty() { Ok(()) } else { Err(FormatError::damaged("its body has trailing bytes")) }
}

fn skip_values(
    rest: &mut &[u8],
    count: usize,
    depth: usize,
    values: &mut usize,
) -> Result<(), FormatError> {
    *values = values.saturating_add(count).saturating_add(ARRAY_WEIGHT);
    limits::VALUES.check(*values)?;
    limits::NESTING.check(depth)?;
    for _ in 0..count {
        let payload = match Marker::from_u8(take(rest, 1)?[0]) {
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null => 0,
            Marker::U8 | Marker::I8 => 1,
            Marker::U16 | Marker::I16 => 2,
            Marker::U32 | Marker::I32 => 4,
            Marker::U64 | Marker::I64 | Marker::F64 => 8,
            Marker::FixStr(length) => length.into(),
            Marker::Str8 | Marker::Bin8 => length(rest, 1)?,
            Marker::Str16 | Marker::Bin16 => length(rest, 2)?,
            Marker::Str32 | Marker::Bin32 => length(rest, 4)?,
            marker @ (Marker::FixArray(_) | Marker::Array16 | Marker::Array32) => {
                let items = match marker {
                    Marker::FixArray(items) => items.into(),
                    Marker::Array16 => length(rest, 2)?,
                    _ => length(rest, 4)?,
                };
                skip_values(rest, items, depth + 1, values)?;
                0
            }
            other => return Err(FormatError::damaged(format!("its body holds a {other:?}"))),
        };
        limits::NAME_BYTES.check(payload)?;
        take(rest, payload)?;
    }
    Ok(())
}

fn length(rest: &mut &[u8], width: usize) -> Result<usize, FormatError> {
    Ok(take(rest, width)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn take<'a>(rest: &mut &'a [u8], count: usize) -> Result<&'a [u8], FormatError> {
    rest.split_off(..count).ok_or_else(|| FormatError::damaged("its body ends early"))
}
