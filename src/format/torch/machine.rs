//! The part of the pickle machine that PyTorch's profiles need. It imports and calls nothing: a
//! name is looked up in a fixed list of classes, and any other name is refused.

use super::instructions::{Decoder, Instruction, Marks, underflow};
use super::objects::{Class, Heap, Value};
use crate::format::{FormatError, limits};
use crate::profile::Profile;

pub(super) fn run(bytes: &[u8]) -> Result<(Profile, &[u8]), FormatError> {
    let mut decoder = Decoder::new(bytes);
    let (stack, marks, memo) = Default::default();
    let mut machine = Machine { stack, marks, memo, heap: Heap::new(bytes) };
    loop {
        match decoder.next()? {
            Instruction::Stop => break,
            instruction => machine.step(instruction)?,
        }
    }
    let result = machine.pop()?;
    drop(machine.memo);
    Ok((machine.heap.into_profile(result)?, decoder.rest))
}

struct Machine<'a> {
    stack: Vec<Value>,
    marks: Marks,
    memo: Vec<Value>,
    heap: Heap<'a>,
}

impl Machine<'_> {
    #[inline(always)]
    fn step(&mut self, instruction: Instruction) -> Result<(), FormatError> {
        let value = match instruction {
            Instruction::Stop | Instruction::Framing => return Ok(()),
            Instruction::Mark => return self.marks.push(self.stack.len()),
            Instruction::Push(value) => value,
            Instruction::Remember(slot) => {
                if slot.is_some_and(|slot| slot != self.memo.len()) {
                    return Err(FormatError::damaged("its memo is out of order"));
                }
                self.memo.push(self.top()?);
                return self.heap.spend(1);
            }
            Instruction::Recall(slot) => {
                let value = self.memo.get(slot).copied();
                value.ok_or_else(|| FormatError::damaged("it refers to a value that it lacks"))?
            }
            Instruction::Tuple(operands) => {
                let start = self.marks.start(operands, self.stack.len())?;
                let tuple = self.heap.new_tuple(&self.stack[start..])?;
                self.stack.truncate(start);
                tuple
            }
            Instruction::EmptyDict => self.heap.new_fields()?,
            Instruction::SetItems(operands) => {
                let start = self.marks.start(operands, self.stack.len())?;
                let target = self.stack[..start].last().copied().ok_or_else(underflow)?;
                self.heap.set_items(target, &self.stack[start..])?;
                self.stack.truncate(start);
                return Ok(());
            }
            Instruction::Class => {
                let (name, module) = (self.pop()?, self.pop()?);
                Value::Class(Class::named(self.heap.text(module)?, self.heap.text(name)?)?)
            }
            Instruction::Call => {
                let (arguments, class) = (self.pop()?, self.pop()?);
                self.heap.call(class, arguments)?
            }
            Instruction::Build => {
                let fields = self.pop()?;
                return self.heap.build(self.top()?, fields);
            }
        };
        self.stack.push(value);
        limits::LOOSE_VALUES.check(self.stack.len())
    }

    #[inline(always)]
    fn top(&self) -> Result<Value, FormatError> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    #[inline(always)]
    fn pop(&mut self) -> Result<Value, FormatError> {
        self.stack.pop().ok_or_else(underflow)
    }
}
