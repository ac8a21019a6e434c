//! One source and its entry in JSON.
//!
//! Each part is `"unset"`, `"dynamic"`, `{"dynamic": [least, greatest]}` or its value. A stride may
//! be `"S(d)"`. A float, or an integer past 53 bits, is a string.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::format::limits;
use crate::lattice::{DimList, FrameStateSizeEntry, Number, Scalar, Size, Span, Stride};

const UNSET: &str = "unset";
const DYNAMIC: &str = "dynamic";

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Parts", into = "Parts")]
pub(super) struct JsonEntry(pub(super) Arc<str>, pub(super) Arc<FrameStateSizeEntry>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Parts {
    source: String,
    scalar: Value,
    sizes: Value,
    strides: Value,
}

impl From<JsonEntry> for Parts {
    fn from(JsonEntry(source, entry): JsonEntry) -> Self {
        Self {
            source: source.to_string(),
            scalar: match &entry.scalar {
                Scalar::Unset => UNSET.into(),
                Scalar::Value(value) => number(value),
                Scalar::Dynamic(span) => dynamic(span.as_deref().cloned()),
            },
            sizes: list(&entry.sizes, |size| match size {
                Size::Unset => UNSET.into(),
                Size::Value(value) => number(&value.into()),
                Size::Dynamic(span) => dynamic(span),
            }),
            strides: list(&entry.strides, |stride| match stride {
                Stride::Unset => UNSET.into(),
                Stride::Value(value) => number(&value.into()),
                Stride::InferStride(_) => stride.to_string().into(),
                Stride::Dynamic => DYNAMIC.into(),
            }),
        }
    }
}

fn number(number: &Number) -> Value {
    let exact = number.as_i64().filter(|value| value.unsigned_abs() < 1 << 53);
    exact.map_or_else(|| number.to_string().into(), Value::from)
}

fn dynamic<T: Into<Number>>(span: Option<Span<T>>) -> Value {
    let ends = span.map(|span| [span.least, span.greatest].map(|end| number(&end.into())));
    ends.map_or(DYNAMIC.into(), |ends| json!({ DYNAMIC: ends }))
}

fn list<T: Copy>(list: &DimList<T>, atom: fn(T) -> Value) -> Value {
    match list {
        DimList::Unset => UNSET.into(),
        DimList::List(atoms) => atoms.iter().copied().map(atom).collect(),
        DimList::Dynamic(ranks) => dynamic(*ranks),
    }
}

impl TryFrom<Parts> for JsonEntry {
    type Error = String;

    fn try_from(parts: Parts) -> Result<Self, String> {
        let bad = |part| format!("{:.100} has no valid `{part}`", parts.source);
        let entry = FrameStateSizeEntry {
            scalar: read_scalar(&parts.scalar).ok_or_else(|| bad("scalar"))?,
            sizes: read_list(&parts.sizes, read_size).ok_or_else(|| bad("sizes"))?,
            strides: read_list(&parts.strides, read_stride).ok_or_else(|| bad("strides"))?,
        };
        limits::check_entry(&entry).map_err(|error| error.to_string())?;
        Ok(Self(parts.source.into(), Arc::new(entry)))
    }
}

fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

fn read_number(value: &Value) -> Option<Number> {
    let Some(text) = value.as_str().map(str::trim) else {
        let unsigned = || value.as_u64().map(|value| i128::from(value).into());
        return value
            .as_i64()
            .map(Number::from)
            .or_else(unsigned)
            .or(value.as_f64().map(Number::from));
    };
    limits::check_digits(text).ok()?;
    Number::parse_integer(text).or_else(|| text.parse::<f64>().ok().map(Number::from))
}

fn read_integer(value: &Value) -> Option<i64> {
    read_number(value)?.as_i64()
}

/// The span of a dynamic part, which may have none; `None` if `value` is no such part.
fn read_dynamic<T, S>(
    value: &Value,
    end: fn(&Value) -> Option<T>,
    span: fn(T, T) -> Option<S>,
) -> Option<Option<S>> {
    if is_word(value, DYNAMIC) {
        return Some(None);
    }
    let [least, greatest] = &value.get(DYNAMIC)?.as_array()?[..] else { return None };
    span(end(least)?, end(greatest)?).map(Some)
}

fn read_scalar(value: &Value) -> Option<Scalar> {
    if is_word(value, UNSET) {
        return Some(Scalar::Unset);
    }
    let span = read_dynamic(value, read_number, Span::of_numbers);
    span.map(|span| Scalar::Dynamic(span.map(Arc::new)))
        .or_else(|| read_number(value).map(Scalar::Value))
}

fn read_list<T: Copy>(value: &Value, atom: fn(&Value) -> Option<T>) -> Option<DimList<T>> {
    match value.as_array() {
        Some(atoms) => atoms.iter().map(atom).collect::<Option<_>>().map(DimList::List),
        None if is_word(value, UNSET) => Some(DimList::Unset),
        None => read_dynamic(value, read_integer, Span::new).map(DimList::Dynamic),
    }
}

fn read_size(value: &Value) -> Option<Size> {
    if is_word(value, UNSET) {
        return Some(Size::Unset);
    }
    let span = read_dynamic(value, read_integer, Span::new);
    span.map(Size::Dynamic).or_else(|| read_integer(value).map(Size::Value))
}

fn read_stride(value: &Value) -> Option<Stride> {
    let inferred =
        || value.as_str()?.trim().strip_prefix(['S', 's'])?.strip_prefix('(')?.strip_suffix(')');
    match inferred() {
        Some(dim) => dim.parse().ok().map(Stride::InferStride),
        None if is_word(value, UNSET) => Some(Stride::Unset),
        None if is_word(value, DYNAMIC) => Some(Stride::Dynamic),
        None => read_integer(value).map(Stride::Value),
    }
}
