//! Decodes the instructions of a pickle. An opcode that PyTorch's profiles never use is refused.

use super::PROTO;
use super::objects::{self, Value, refused};
use super::opcode::*;
use crate::format::{FormatError, limits};
use crate::lattice::Number;

pub(super) enum Instruction {
    Stop,
    /// The protocol or the length of a frame, neither of which matters.
    Framing,
    Mark,
    Push(Value),
    /// Into this slot of the memo, or else the next.
    Remember(Option<usize>),
    Recall(usize),
    Tuple(Operands),
    EmptyDict,
    SetItems(Operands),
    /// Replaces a module's name and a class's with the class.
    Class,
    Call,
    Build,
}

#[derive(Clone, Copy)]
pub(super) enum Operands {
    Top(usize),
    SinceMark,
}

/// The heights at which the stack was marked.
#[derive(Default)]
pub(super) struct Marks(Vec<usize>);

impl Marks {
    pub(super) fn push(&mut self, height: usize) -> Result<(), FormatError> {
        self.0.push(height);
        limits::NESTING.check(self.0.len())
    }

    /// Where `operands` start in a stack of this height.
    pub(super) fn start(
        &mut self,
        operands: Operands,
        height: usize,
    ) -> Result<usize, FormatError> {
        let start = match operands {
            Operands::Top(count) => height.checked_sub(count),
            Operands::SinceMark => self.0.pop().filter(|start| *start <= height),
        };
        start.ok_or_else(underflow)
    }
}

pub(super) fn underflow() -> FormatError {
    FormatError::damaged("an instruction lacks its operands")
}

pub(super) struct Decoder<'a> {
    total: usize,
    pub(super) rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { total: bytes.len(), rest: bytes }
    }

    #[inline(always)]
    pub(super) fn next(&mut self) -> Result<Instruction, FormatError> {
        use Instruction::*;
        let [opcode] = self.take_array()?;
        Ok(match opcode {
            STOP => Stop,
            PROTO => self.take(1).map(|_| Framing)?,
            FRAME => self.take(8).map(|_| Framing)?,
            MARK => Mark,
            MEMOIZE => Remember(None),
            BINPUT => Remember(Some(self.length::<1>()?)),
            LONG_BINPUT => Remember(Some(self.length::<4>()?)),
            BINGET => Recall(self.length::<1>()?),
            LONG_BINGET => Recall(self.length::<4>()?),
            NONE => Push(Value::None),
            NEWTRUE | NEWFALSE => Push(Value::Int((opcode == NEWTRUE).into())),
            BININT1 => Push(Value::Int(self.length::<1>()? as i64)),
            BININT2 => Push(Value::Int(self.length::<2>()? as i64)),
            BININT => Push(Value::Int(i32::from_le_bytes(self.take_array()?).into())),
            LONG1 => Push(self.integer::<1>()?),
            LONG4 => Push(self.integer::<4>()?),
            BINFLOAT => Push(Value::Float(f64::from_be_bytes(self.take_array()?))),
            SHORT_BINUNICODE => Push(self.text::<1>()?),
            BINUNICODE => Push(self.text::<4>()?),
            EMPTY_TUPLE => Push(Value::Tuple { start: 0, length: 0 }),
            TUPLE1..=TUPLE3 => Tuple(Operands::Top(usize::from(opcode - TUPLE1) + 1)),
            TUPLE => Tuple(Operands::SinceMark),
            EMPTY_DICT => EmptyDict,
            SETITEM => SetItems(Operands::Top(2)),
            SETITEMS => SetItems(Operands::SinceMark),
            GLOBAL => Push(Value::Class(objects::Class::named(self.line()?, self.line()?)?)),
            STACK_GLOBAL => Class,
            REDUCE | NEWOBJ => Call,
            BUILD => Build,
            _ => return Err(refused(format!("it uses the pickle opcode {opcode:#04x}"))),
        })
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        let Some(taken) = self.rest.split_off(..length) else { return Err(FormatError::Truncated) };
        Ok(taken)
    }

    #[inline(always)]
    fn take_array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH], FormatError> {
        let Some((taken, rest)) = self.rest.split_first_chunk() else {
            return Err(FormatError::Truncated);
        };
        self.rest = rest;
        Ok(*taken)
    }

    #[inline(always)]
    fn length<const WIDTH: usize>(&mut self) -> Result<usize, FormatError> {
        let bytes = self.take_array::<WIDTH>()?;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn position(&self) -> u32 {
        (self.total - self.rest.len()) as u32
    }

    fn line(&mut self) -> Result<&'a [u8], FormatError> {
        let length = self.rest.iter().position(|byte| *byte == b'\n');
        let length = length.ok_or(FormatError::Truncated)?;
        limits::NAME_BYTES.check(length)?;
        Ok(&self.take(length + 1)?[..length])
    }

    #[inline(always)]
    fn text<const WIDTH: usize>(&mut self) -> Result<Value, FormatError> {
        let length = self.length::<WIDTH>()?;
        limits::NAME_BYTES.check(length)?;
        let start = self.position();
        self.take(length).map(|_| Value::Text { start, length: length as u32 })
    }

    fn integer<const WIDTH: usize>(&mut self) -> Result<Value, FormatError> {
        let length = self.length::<WIDTH>()?;
        limits::INTEGER_BITS.check(length.saturating_sub(1).saturating_mul(8))?;
        let start = self.position();
        let small = Number::from_le_bytes(self.take(length)?).as_i64();
        Ok(small.map_or(Value::BigInt { start, length: length as u32 }, Value::Int))
    }
}
