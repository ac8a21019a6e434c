//! Tells the compiler a variant's assumptions, by an edit to the kernel's source.
//!
//! A parameter is renamed, and a local of its name and type is set to the constant, or to the
//! parameter with the bits that are known to be zero masked off. So every variant takes the same
//! arguments, no expression changes its type, and every line keeps its number.

use std::ops::Range;

use super::Program;
use super::signature::{INDEX, Kind, Parameter, Signature};
use crate::kernel::{Assumption, Assumptions};

pub(super) fn specialize(program: &Program, signature: &Signature, of: &Assumptions) -> Program {
    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    for definition in &signature.definitions {
        let mut prelude = String::new();
        for (parameter, (whole, name)) in signature.parameters.iter().zip(&definition.parameters) {
            let assumed = of.of(&parameter.name).unwrap_or(Assumption::NOTHING);
            let passed = format!("shapewise_{}", parameter.name);
            let value = value(&passed, assumed);
            let own = &parameter.name;
            if parameter.kind == Kind::Index {
                let newlines = "\n".repeat(program.source[whole.clone()].matches('\n').count());
                if own.is_empty() {
                    edits.push((whole.clone(), format!("long long{newlines}")));
                    continue;
                }
                edits.push((whole.clone(), format!("long long {passed}{newlines}")));
                prelude += &local(INDEX, own, &value);
            } else if assumed != Assumption::NOTHING {
                edits.push((name.clone(), passed.clone()));
                prelude += &local(&format!("decltype({passed})"), own, &value);
            }
            prelude.extend(size_check(parameter));
        }
        edits.push((definition.body..definition.body, prelude));
    }
    let mut specialized = program.clone();
    for (place, text) in edits.into_iter().rev() {
        specialized.source.replace_range(place, &text);
    }
    // As an option and not a line of source, it reaches the headers that options include.
    let index = if of.has_32_bit_indices() { "int" } else { "long long" };
    specialized.with_define(INDEX, index)
}

fn local(type_: &str, name: &str, value: &str) -> String {
    format!(" {type_} {name} = ({type_})({value}); (void){name};")
}

fn value(passed: &str, assumed: Assumption) -> String {
    if let Some(constant) = assumed.constant() {
        // The least value has no literal of its own.
        return match constant {
            i64::MIN => format!("{}LL - 1", i64::MIN + 1),
            _ => format!("{constant}LL"),
        };
    }
    let low_bits = -assumed.multiple_of().cast_signed();
    match (assumed.fits_32_bits(), assumed.is_non_negative()) {
        (true, true) => format!("(unsigned){passed} & {:#x}u", low_bits & i64::from(i32::MAX)),
        (true, false) => format!("(int){passed} & {low_bits}"),
        (false, true) => format!("{passed} & {:#x}LL", low_bits & i64::MAX),
        (false, false) => format!("{passed} & {low_bits}LL"),
    }
}

/// A macro can change what a type's name means, and then a launch would pass the wrong bytes.
fn size_check(Parameter { name, kind }: &Parameter) -> Option<String> {
    let bytes = match kind {
        Kind::Integer { bytes, .. } => *bytes,
        Kind::Float => 4,
        Kind::Double => 8,
        _ => return None,
    };
    let message = format!("shapewise read the type of {name} as one of {bytes} bytes");
    (!name.is_empty()).then(|| format!(" static_assert(sizeof({name}) == {bytes}, \"{message}\");"))
}
