//! Measures a pickle without building anything, so that one past the limits is refused before it
//! costs memory.

use super::instructions::{Decoder, Instruction, Marks, Operands};
use super::opcode::BUILD;
use crate::format::{FormatError, limits};

/// A smaller pickle costs little however it is made, and the machine has the same checks.
const SMALL: usize = 2 << 20;

pub(super) fn check(bytes: &[u8]) -> Result<(), FormatError> {
    if bytes.len() <= SMALL {
        return Ok(());
    }
    let (mut decoder, mut marks) = (Decoder::new(bytes), Marks::default());
    let (mut height, mut values, mut functions, mut entries) = (0, 0, 0, 0);
    loop {
        match decoder.next()? {
            Instruction::Stop => return Ok(()),
            Instruction::Framing => {}
            Instruction::Mark => marks.push(height)?,
            Instruction::Push(_) | Instruction::Recall(_) => {
                height += 1;
                limits::LOOSE_VALUES.check(height)?;
            }
            Instruction::Remember(_) => values += 1,
            Instruction::EmptyDict => (height, values) = (height + 1, values + 1),
            Instruction::Tuple(operands) => {
                let start = marks.start(operands, height)?;
                limits::DIMENSIONS.check(height - start)?;
                (height, values) = (start + 1, values + height - start);
            }
            Instruction::SetItems(operands) => {
                let start = marks.start(operands, height)?;
                let rows = (height - start) / 2;
                // The table of functions is at the bottom, and an instance's fields are built in.
                match (start, decoder.rest) {
                    (1, _) => functions += rows,
                    (_, [BUILD, ..]) => {}
                    _ => entries += rows,
                }
                limits::FUNCTIONS.check(functions)?;
                limits::ENTRIES.check(entries)?;
                height = start;
            }
            Instruction::Call => {
                (height, values) = (marks.start(Operands::Top(2), height)? + 1, values + 1);
            }
            Instruction::Class | Instruction::Build => {
                height = marks.start(Operands::Top(2), height)? + 1;
            }
        }
        limits::VALUES.check(values)?;
    }
}
