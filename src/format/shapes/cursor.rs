//! Reads MessagePack in place, for the long runs of small values that make up most of a file.

use crate::format::FormatError;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    /// `None` if the next value is anything but an integer of 64 signed bits.
    #[inline]
    pub(super) fn integer(&mut self) -> Option<i64> {
        let (value, rest) = match self.0 {
            [small @ (..0x80 | 0xe0..), rest @ ..] => (i64::from(*small as i8), rest),
            [0xcc, byte, rest @ ..] => (i64::from(*byte), rest),
            [0xcd, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]).into(), rest),
            _ => return self.wide_integer(),
        };
        self.0 = rest;
        Some(value)
    }

    fn wide_integer(&mut self) -> Option<i64> {
        rmp::decode::read_int(&mut self.0).ok()
    }

    /// The length of the array that starts here.
    #[inline]
    pub(super) fn array(&mut self) -> Result<usize, FormatError> {
        let length = rmp::decode::read_array_len(&mut self.0).ok();
        length.map(|length| length as usize).ok_or_else(|| missing("an array"))
    }

    #[inline]
    pub(super) fn binary(&mut self) -> Option<&'a [u8]> {
        let length = rmp::decode::read_bin_len(&mut self.0).ok()?;
        self.0.split_off(..length as usize)
    }
}

#[cold]
pub(super) fn missing(what: &str) -> FormatError {
    FormatError::damaged(format!("its body lacks {what} where one belongs"))
}
