//! Finds a kernel's parameters in its source.

use std::collections::HashMap;
use std::ffi::c_long;
use std::ops::Range;

use super::tokens::{self, Token};

/// The macro for the type of a kernel's indices.
pub(super) const INDEX: &str = "SHAPEWISE_INDEX";
const EXTENTS_COMMENT: &str = "shapewise extents:";
const QUALIFIERS: [&str; 8] =
    ["const", "volatile", "__grid_constant__", "__restrict__", "__restrict", "cuda", "std", ":"];
const INTEGER_WORDS: [&str; 6] = ["signed", "unsigned", "char", "short", "int", "long"];
/// How many aliases of aliases are followed, which also ends a cycle.
const ALIAS_DEPTH: usize = 8;

/// The parameters of one kernel.
#[derive(Debug, Default)]
pub(super) struct Signature {
    pub(super) parameters: Vec<Parameter>,
    /// More than one if `#if` chooses among them.
    pub(super) definitions: Vec<Definition>,
    /// What the kernel's `shapewise extents:` comments say.
    pub(super) extents: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Parameter {
    /// Empty if it has none.
    pub(super) name: String,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Pointer,
    Integer {
        bytes: usize,
        is_signed: bool,
    },
    /// `SHAPEWISE_INDEX`, which is passed in 64 bits whatever its width in the variant.
    Index,
    Float,
    Double,
    Bool,
    /// A type that only the compiler knows.
    Other,
}

/// Places in the source, in bytes.
#[derive(Debug)]
pub(super) struct Definition {
    /// Each parameter's type and name together, and its name alone.
    pub(super) parameters: Vec<(Range<usize>, Range<usize>)>,
    /// Just past the opening brace.
    pub(super) body: usize,
}

/// A `__global__` function with a body, by positions among the tokens.
struct Found<'a> {
    name: &'a str,
    is_template: bool,
    list: Range<usize>,
    body: usize,
}

/// The kernels of `source` that can be compiled by name alone, which a template cannot.
pub(crate) fn kernel_names(source: &str) -> Vec<String> {
    let kernels = kernels(&tokens::split(source).0).into_iter();
    let mut names: Vec<_> =
        kernels.filter(|kernel| !kernel.is_template).map(|kernel| kernel.name.into()).collect();
    names.dedup();
    names
}

impl Signature {
    pub(super) fn read(source: &str, entry: &str) -> Result<Self, String> {
        let (code, comments) = tokens::split(source);
        let qualified = entry.split('<').next().unwrap_or(entry);
        let name = qualified.rsplit(':').next().unwrap_or(qualified).trim();
        let (kernels, aliases) = (kernels(&code), aliases(&code));
        let mut signature = Self::default();
        let mut previous_end = 0;
        for kernel in &kernels {
            let end = tokens::closing(&code, kernel.body).map_or(source.len(), |at| code[at].start);
            if kernel.name == name {
                signature.add(&code[kernel.list.clone()], code[kernel.body].start + 1, &aliases)?;
                let own = comments.iter().filter(|own| (previous_end..end).contains(&own.start));
                signature.extents.extend(own.filter_map(extents_in));
            }
            previous_end = end;
        }
        if signature.definitions.is_empty() {
            let names: Vec<_> = kernels.iter().map(|kernel| kernel.name).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            return Err(format!(
                "its source has no __global__ function of that name outside macros and headers; \
                 it has {names}"
            ));
        }
        Ok(signature)
    }

    fn add(
        &mut self,
        list: &[Token<'_>],
        body: usize,
        aliases: &Aliases<'_>,
    ) -> Result<(), String> {
        if list.iter().any(|token| token.is_directive() || token.text == ".") {
            return Err("its parameters depend on the preprocessor or on a pack".into());
        }
        let is_none = matches!(list, [] | [Token { text: "void", .. }]);
        let items = tokens::items(list).filter(|_| !is_none);
        let read: Option<Vec<_>> = items.map(|item| parameter(item, aliases)).collect();
        let read = read.ok_or("it has an empty parameter")?;
        let (parameters, places): (Vec<_>, Vec<_>) = read.into_iter().unzip();
        if !self.definitions.is_empty() && parameters != self.parameters {
            return Err("it is defined more than once, with different parameters".into());
        }
        self.parameters = parameters;
        self.definitions.push(Definition { parameters: places, body });
        Ok(())
    }
}

fn extents_in(comment: &Token<'_>) -> Option<String> {
    let text = comment.text.trim_start_matches(['/', '*']).trim_end_matches("*/").trim();
    Some(text.strip_prefix(EXTENTS_COMMENT)?.trim().into())
}

fn kernels<'a>(code: &[Token<'a>]) -> Vec<Found<'a>> {
    let starts = (0..code.len()).filter(|&position| code[position].text == "__global__");
    starts.filter_map(|start| kernel_at(code, start)).collect()
}

/// The parameters are the last list before the body, since `__launch_bounds__(…)` and macros for it
/// come before the name.
fn kernel_at<'a>(code: &[Token<'a>], start: usize) -> Option<Found<'a>> {
    let head = code[..start].iter().rev().take_while(|own| !matches!(own.text, ";" | "{" | "}"));
    let is_template = head.into_iter().any(|token| token.text == "template");
    let (mut position, mut last) = (start + 1, None);
    loop {
        match code.get(position)?.text {
            ";" | "__global__" => return None,
            "{" => {
                return last.map(|(name, list)| Found { name, is_template, list, body: position });
            }
            "(" => {
                let (name, end) = (code[position - 1], tokens::closing(code, position)?);
                let is_attribute = name.text.starts_with("__") && name.text.ends_with("__");
                if name.is_word() && !is_attribute && name.text != "noexcept" {
                    last = Some((name.text, position + 1..end));
                }
                position = end;
            }
            _ => {}
        }
        position += 1;
    }
}

type Places = (Range<usize>, Range<usize>);

fn parameter(item: &[Token<'_>], aliases: &Aliases<'_>) -> Option<(Parameter, Places)> {
    let declared = item.split(|token| token.text == "=").next()?;
    let plain = declared.split(|token| token.text == "[").next().filter(|own| !own.is_empty());
    let is_array = plain.is_some_and(|plain| plain.len() < declared.len());
    let plain = plain.unwrap_or(declared);
    let (last, before) = plain.split_last()?;
    let is_named = last.is_word()
        && !INTEGER_WORDS.contains(&last.text)
        && !QUALIFIERS.contains(&last.text)
        && before.last().is_some_and(|token| token.text != ":")
        && before.iter().any(|token| !QUALIFIERS.contains(&token.text));
    let (name, type_) = if is_named { (last.text, before) } else { ("", plain) };
    let words: Vec<_> = type_.iter().map(|token| token.text).collect();
    let kind = if is_array { Kind::Pointer } else { kind(&words, aliases, ALIAS_DEPTH) };
    Some((Parameter { name: name.into(), kind }, (plain[0].start..last.span().end, last.span())))
}

fn kind(type_: &[&str], aliases: &Aliases<'_>, depth: usize) -> Kind {
    let words: Vec<_> = type_.iter().copied().filter(|word| !QUALIFIERS.contains(word)).collect();
    match words.as_slice() {
        [] => Kind::Other,
        [.., "*"] => Kind::Pointer,
        [INDEX] => Kind::Index,
        ["float"] => Kind::Float,
        ["double"] => Kind::Double,
        ["bool"] => Kind::Bool,
        _ if words.iter().all(|word| INTEGER_WORDS.contains(word)) => {
            let count = |wanted| words.iter().filter(|word| **word == wanted).count();
            let bytes = match (count("char"), count("short"), count("long")) {
                (1, ..) => 1,
                (_, 1, _) => 2,
                (.., 0) => 4,
                (.., 1) => size_of::<c_long>(),
                _ => 8,
            };
            Kind::Integer { bytes, is_signed: count("unsigned") == 0 }
        }
        [word] => match aliases.get(word) {
            Some(Some(meaning)) if depth > 0 => kind(meaning, aliases, depth - 1),
            Some(_) => Kind::Other,
            None => standard_integer(word).unwrap_or(Kind::Other),
        },
        _ => Kind::Other,
    }
}

fn standard_integer(name: &str) -> Option<Kind> {
    let is_signed = !name.starts_with('u') && name != "size_t";
    let bytes = match name.strip_prefix('u').unwrap_or(name) {
        "int8_t" => 1,
        "int16_t" => 2,
        "int32_t" => 4,
        "int64_t" | "intptr_t" | "ptrdiff_t" | "size_t" => 8,
        _ => return None,
    };
    Some(Kind::Integer { bytes, is_signed })
}

/// What each `typedef` and `using` stands for; `None` if the source gives a name two meanings.
type Aliases<'a> = HashMap<&'a str, Option<Vec<&'a str>>>;

fn aliases<'a>(code: &[Token<'a>]) -> Aliases<'a> {
    let words: Vec<_> = code.iter().map(|token| token.text).collect();
    let mut aliases = Aliases::new();
    let mut define = |name: &'a str, meaning: Option<&[&'a str]>| {
        let meaning = meaning.map(<[_]>::to_vec);
        let known = aliases.entry(name).or_insert_with(|| meaning.clone());
        known.take_if(|known| Some(&*known) != meaning.as_ref());
    };
    for statement in words.split(|word| matches!(*word, ";" | "{" | "}")) {
        let start = statement.iter().position(|word| matches!(*word, "typedef" | "using"));
        match &statement[start.unwrap_or(0)..] {
            ["typedef", meaning @ .., name] | ["using", name, "=", meaning @ ..] => {
                define(name, Some(meaning));
            }
            _ => {}
        }
        // A template's parameter hides an alias of the same name.
        for pair in statement.windows(2).filter(|pair| matches!(pair[0], "typename" | "class")) {
            define(pair[1], None);
        }
    }
    aliases
}
