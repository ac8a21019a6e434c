//! The entry table: each distinct entry once, as a run of integers. One that is not negative stands
//! for itself; the negative ones below are codes.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::cursor::{Cursor, missing};
use crate::format::{FormatError, limits};
use crate::lattice::{DimList, FrameStateSizeEntry, Number, Scalar, Size, Span, Stride};

const UNSET: i64 = -1;
const DYNAMIC: i64 = -2;
/// Followed by the least and the greatest value.
const DYNAMIC_WITHIN: i64 = -3;
/// Followed by the value.
const NEGATIVE: i64 = -4;
/// Followed by the bits of an `f64`.
const FLOAT: i64 = -5;
/// Followed by a count, and that many bytes of little-endian two's complement.
const BIG_INTEGER: i64 = -6;
/// `InferStride(d)` is this less `d`.
const INFER_STRIDE: i64 = -8;

#[derive(Default)]
pub(super) struct TableWriter<'a> {
    pub(super) tokens: Vec<i64>,
    positions: HashMap<&'a FrameStateSizeEntry, u32>,
}

impl<'a> TableWriter<'a> {
    /// The position of `entry`, which is added if it is new.
    pub(super) fn position(&mut self, entry: &'a FrameStateSizeEntry) -> Result<u32, FormatError> {
        let next = self.positions.len() as u32;
        let position = *self.positions.entry(entry).or_insert(next);
        if position == next {
            limits::check_entry(entry)?;
            self.scalar(&entry.scalar);
            self.list(&entry.sizes, Self::size);
            self.list(&entry.strides, Self::stride);
        }
        Ok(position)
    }

    fn scalar(&mut self, scalar: &Scalar) {
        match scalar {
            Scalar::Unset => self.tokens.push(UNSET),
            Scalar::Value(value) => self.number(value),
            Scalar::Dynamic(None) => self.tokens.push(DYNAMIC),
            Scalar::Dynamic(Some(span)) => {
                self.tokens.push(DYNAMIC_WITHIN);
                self.number(&span.least);
                self.number(&span.greatest);
            }
        }
    }

    fn number(&mut self, number: &Number) {
        if let Some(value) = number.as_i64() {
            self.integer(value);
        } else if let Some(value) = number.as_f64() {
            self.tokens.extend([FLOAT, value.to_bits() as i64]);
        } else if let Some(bytes) = number.to_le_bytes() {
            self.tokens.extend([BIG_INTEGER, bytes.len() as i64]);
            self.tokens.extend(bytes.into_iter().map(i64::from));
        }
    }

    fn integer(&mut self, value: i64) {
        if value < 0 {
            self.tokens.push(NEGATIVE);
        }
        self.tokens.push(value);
    }

    fn dynamic(&mut self, span: Option<Span<i64>>) {
        match span {
            None => self.tokens.push(DYNAMIC),
            Some(span) => self.tokens.extend([DYNAMIC_WITHIN, span.least, span.greatest]),
        }
    }

    fn list<T: Copy>(&mut self, list: &DimList<T>, write: fn(&mut Self, T)) {
        match list {
            DimList::Unset => self.tokens.push(UNSET),
            DimList::Dynamic(ranks) => self.dynamic(*ranks),
            DimList::List(atoms) => {
                self.tokens.push(atoms.len() as i64);
                atoms.iter().for_each(|atom| write(self, *atom));
            }
        }
    }

    fn size(&mut self, size: Size) {
        match size {
            Size::Unset => self.tokens.push(UNSET),
            Size::Value(value) => self.integer(value),
            Size::Dynamic(span) => self.dynamic(span),
        }
    }

    fn stride(&mut self, stride: Stride) {
        match stride {
            Stride::Unset => self.tokens.push(UNSET),
            Stride::Value(value) => self.integer(value),
            Stride::InferStride(dim) => self.tokens.push(INFER_STRIDE - i64::from(dim)),
            Stride::Dynamic => self.tokens.push(DYNAMIC),
        }
    }
}

pub(super) fn decode(
    cursor: &mut Cursor<'_>,
) -> Result<Vec<Arc<FrameStateSizeEntry>>, FormatError> {
    let mut entries = Vec::new();
    let mut reader = Reader { left: cursor.array()?, cursor: *cursor };
    reader.try_for_each(|entry| entries.push(Arc::new(entry)))?;
    *cursor = reader.cursor;
    Ok(entries)
}

/// Reads a table of this many tokens, and keeps nothing.
pub(super) fn check(tokens: usize, cursor: Cursor<'_>) -> Result<(), FormatError> {
    Reader { left: tokens, cursor }.try_for_each(drop)
}

struct Reader<'a> {
    left: usize,
    cursor: Cursor<'a>,
}

impl Reader<'_> {
    fn try_for_each(
        &mut self,
        mut visit: impl FnMut(FrameStateSizeEntry),
    ) -> Result<(), FormatError> {
        let mut count = 0;
        while self.left > 0 {
            let token = self.token()?;
            count += 1;
            limits::ENTRIES.check(count)?;
            let scalar = self.scalar(token)?;
            let (sizes, strides) = (self.list(Self::size)?, self.list(Self::stride)?);
            let entry = FrameStateSizeEntry { scalar, sizes, strides };
            limits::check_entry(&entry)?;
            visit(entry);
        }
        Ok(())
    }

    #[inline]
    fn token(&mut self) -> Result<i64, FormatError> {
        self.left = self.left.checked_sub(1).ok_or_else(|| missing("the end of an entry"))?;
        self.cursor.integer().ok_or_else(|| missing("an integer"))
    }

    fn scalar(&mut self, token: i64) -> Result<Scalar, FormatError> {
        Ok(match token {
            UNSET => Scalar::Unset,
            DYNAMIC => Scalar::Dynamic(None),
            DYNAMIC_WITHIN => {
                let mut bound = || self.token().and_then(|token| self.number(token));
                let span = Span::of_numbers(bound()?, bound()?).ok_or_else(backwards)?;
                Scalar::Dynamic(Some(Arc::new(span)))
            }
            token => Scalar::Value(self.number(token)?),
        })
    }

    fn number(&mut self, token: i64) -> Result<Number, FormatError> {
        Ok(match token {
            FLOAT => f64::from_bits(self.token()? as u64).into(),
            BIG_INTEGER => {
                let count = usize::try_from(self.token()?).unwrap_or(usize::MAX);
                limits::INTEGER_BITS.check(count.saturating_sub(1).saturating_mul(8))?;
                let bytes = (0..count).map(|_| {
                    self.token().and_then(|byte| u8::try_from(byte).map_err(|_| unknown(byte)))
                });
                Number::from_le_bytes(&bytes.collect::<Result<Vec<u8>, _>>()?)
            }
            _ => self.integer(token)?.into(),
        })
    }

    fn integer(&mut self, token: i64) -> Result<i64, FormatError> {
        match token {
            0.. => Ok(token),
            NEGATIVE => self.token(),
            _ => Err(unknown(token)),
        }
    }

    fn span(&mut self) -> Result<Span<i64>, FormatError> {
        Span::new(self.token()?, self.token()?).ok_or_else(backwards)
    }

    fn list<T: Copy>(
        &mut self,
        read: impl Fn(&mut Self) -> Result<T, FormatError>,
    ) -> Result<DimList<T>, FormatError> {
        Ok(match self.token()? {
            UNSET => DimList::Unset,
            DYNAMIC => DimList::Dynamic(None),
            DYNAMIC_WITHIN => DimList::Dynamic(Some(self.span()?)),
            token => {
                let rank = usize::try_from(token).map_err(|_| unknown(token))?;
                limits::DIMENSIONS.check(rank)?;
                let mut atoms = SmallVec::with_capacity(rank);
                for _ in 0..rank {
                    atoms.push(read(self)?);
                }
                DimList::List(atoms)
            }
        })
    }

    fn size(&mut self) -> Result<Size, FormatError> {
        Ok(match self.token()? {
            UNSET => Size::Unset,
            DYNAMIC => Size::Dynamic(None),
            DYNAMIC_WITHIN => Size::Dynamic(Some(self.span()?)),
            token => Size::Value(self.integer(token)?),
        })
    }

    fn stride(&mut self) -> Result<Stride, FormatError> {
        Ok(match self.token()? {
            UNSET => Stride::Unset,
            DYNAMIC => Stride::Dynamic,
            token @ ..=INFER_STRIDE => Stride::InferStride(
                u32::try_from(INFER_STRIDE - token).map_err(|_| unknown(token))?,
            ),
            token => Stride::Value(self.integer(token)?),
        })
    }
}

fn unknown(token: i64) -> FormatError {
    FormatError::damaged(format!("an entry holds the unknown code {token}"))
}

fn backwards() -> FormatError {
    FormatError::damaged("a least value is above its greatest")
}
