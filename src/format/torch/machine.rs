//! The part of the pickle machine that PyTorch's profiles need. It imports and calls nothing: a
//! name is looked up in a fixed list of classes, and any other name or opcode is refused.

use super::PROTO;
use super::objects::{Class, Heap, Value, refused};
use super::opcode::*;
use crate::format::{FormatError, limits};
use crate::lattice::Number;
use crate::profile::Profile;

/// Python writes a dict's items in batches of 1,000, so real stacks stay far below this.
const MOST_STACKED: usize = 1 << 20;

pub(super) fn run(bytes: &[u8]) -> Result<(Profile, &[u8]), FormatError> {
    limits::FILE_BYTES.check(bytes.len())?;
    let mut machine = Machine {
        bytes,
        position: 0,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        heap: Heap::new(bytes),
    };
    let mut previous = PROTO;
    loop {
        match machine.take_array::<1>()?[0] {
            STOP => break,
            MEMOIZE if previous == MEMOIZE => {
                return Err(FormatError::damaged("it repeats itself"));
            }
            opcode => {
                machine.step(opcode)?;
                previous = opcode;
            }
        }
    }
    let result = machine.pop()?;
    drop(machine.memo);
    Ok((machine.heap.into_profile(result)?, &bytes[machine.position..]))
}

struct Machine<'a> {
    bytes: &'a [u8],
    position: usize,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    heap: Heap<'a>,
}

impl<'a> Machine<'a> {
    #[inline(always)]
    fn step(&mut self, opcode: u8) -> Result<(), FormatError> {
        let value = match opcode {
            MEMOIZE => return self.remember(self.memo.len()),
            BINGET => self.length::<1>().and_then(|slot| self.recall(slot))?,
            LONG_BINGET => self.length::<4>().and_then(|slot| self.recall(slot))?,
            BINPUT => return self.length::<1>().and_then(|slot| self.remember(slot)),
            LONG_BINPUT => return self.length::<4>().and_then(|slot| self.remember(slot)),
            PROTO => return self.take(1).map(drop),
            FRAME => return self.take(8).map(drop),
            MARK => {
                self.marks.push(self.stack.len());
                return limits::NESTING.check(self.marks.len());
            }
            NONE => Value::None,
            NEWTRUE | NEWFALSE => Value::Int((opcode == NEWTRUE).into()),
            BININT1 => Value::Int(self.length::<1>()? as i64),
            BININT2 => Value::Int(self.length::<2>()? as i64),
            BININT => Value::Int(i32::from_le_bytes(self.take_array()?).into()),
            LONG1 => self.length::<1>().and_then(|length| self.integer(length))?,
            LONG4 => self.length::<4>().and_then(|length| self.integer(length))?,
            BINFLOAT => Value::Float(f64::from_be_bytes(self.take_array()?)),
            SHORT_BINUNICODE => self.length::<1>().and_then(|length| self.text(length))?,
            BINUNICODE => self.length::<4>().and_then(|length| self.text(length))?,
            EMPTY_TUPLE => Value::Tuple { start: 0, length: 0 },
            TUPLE1..=TUPLE3 => {
                self.below(usize::from(opcode - TUPLE1) + 1).and_then(|at| self.tuple(at))?
            }
            TUPLE => self.mark().and_then(|at| self.tuple(at))?,
            EMPTY_DICT => self.heap.new_fields()?,
            SETITEM => return self.below(2).and_then(|at| self.set_items(at)),
            SETITEMS => return self.mark().and_then(|at| self.set_items(at)),
            GLOBAL => Value::Class(Class::named(self.line()?, self.line()?)?),
            STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                Value::Class(Class::named(self.heap.text(module)?, self.heap.text(name)?)?)
            }
            REDUCE | NEWOBJ => {
                let (arguments, class) = (self.pop()?, self.pop()?);
                self.heap.call(class, arguments)?
            }
            BUILD => {
                let fields = self.pop()?;
                return self.heap.build(self.top()?, fields);
            }
            _ => return Err(refused(format!("it uses the pickle opcode {opcode:#04x}"))),
        };
        if self.stack.len() == MOST_STACKED {
            return Err(refused("it holds too many loose values"));
        }
        self.stack.push(value);
        Ok(())
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        let Some(taken) = self.bytes[self.position..].get(..length) else {
            return Err(FormatError::Truncated);
        };
        self.position += length;
        Ok(taken)
    }

    fn take_array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH], FormatError> {
        self.take(LENGTH)?.try_into().map_err(|_| FormatError::Truncated)
    }

    fn length<const WIDTH: usize>(&mut self) -> Result<usize, FormatError> {
        let bytes = self.take_array::<WIDTH>()?;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn line(&mut self) -> Result<&'a [u8], FormatError> {
        let length = self.bytes[self.position..].iter().position(|byte| *byte == b'\n');
        let length = length.ok_or(FormatError::Truncated)?;
        Ok(&self.take(length + 1)?[..length])
    }

    fn text(&mut self, length: usize) -> Result<Value, FormatError> {
        limits::NAME_BYTES.check(length)?;
        let start = self.position as u32;
        self.take(length).map(|_| Value::Text { start, length: length as u32 })
    }

    fn integer(&mut self, length: usize) -> Result<Value, FormatError> {
        limits::INTEGER_BITS.check(length.saturating_sub(1).saturating_mul(8))?;
        let start = self.position as u32;
        let small = Number::from_le_bytes(self.take(length)?).as_i64();
        Ok(small.map_or(Value::BigInt { start, length: length as u32 }, Value::Int))
    }

    fn top(&self) -> Result<Value, FormatError> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    fn pop(&mut self) -> Result<Value, FormatError> {
        self.stack.pop().ok_or_else(underflow)
    }

    /// Where the top `count` values start.
    fn below(&self, count: usize) -> Result<usize, FormatError> {
        self.stack.len().checked_sub(count).ok_or_else(underflow)
    }

    fn mark(&mut self) -> Result<usize, FormatError> {
        self.marks.pop().filter(|start| *start <= self.stack.len()).ok_or_else(underflow)
    }

    fn tuple(&mut self, start: usize) -> Result<Value, FormatError> {
        let tuple = self.heap.new_tuple(&self.stack[start..])?;
        self.stack.truncate(start);
        Ok(tuple)
    }

    fn set_items(&mut self, start: usize) -> Result<(), FormatError> {
        let target = self.stack[..start].last().copied().ok_or_else(underflow)?;
        self.heap.set_items(target, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, slot: usize) -> Result<(), FormatError> {
        if slot != self.memo.len() {
            return Err(FormatError::damaged("its memo is out of order"));
        }
        self.memo.push(self.top()?);
        self.heap.spend(1)
    }

    fn recall(&self, slot: usize) -> Result<Value, FormatError> {
        let value = self.memo.get(slot).copied();
        value.ok_or_else(|| FormatError::damaged("it refers to a value that it lacks"))
    }
}

fn underflow() -> FormatError {
    FormatError::damaged("an instruction lacks its operands")
}
