//! Integers that survive JSON tools which hold every number as a double, as `jq` 1.6 does.

use std::fmt;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The greatest magnitude up to which a double holds every integer.
pub(super) const EXACT_IN_A_DOUBLE: u64 = 1 << 53;

/// A plain integer, except in JSON past 53 bits, where it is a string.
#[derive(Clone, Copy, Default)]
pub(super) struct Wide<T>(pub(super) T);

impl<T: Serialize + Copy + Into<i128>> Serialize for Wide<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let value: i128 = self.0.into();
        if out.is_human_readable() && value.unsigned_abs() > EXACT_IN_A_DOUBLE.into() {
            out.collect_str(&value)
        } else {
            self.0.serialize(out)
        }
    }
}

impl<'de, T: TryFrom<i128>> Deserialize<'de> for Wide<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = input.deserialize_any(Integer)?;
        T::try_from(value)
            .map(Self)
            .map_err(|_| de::Error::custom(format!("{value} is out of range")))
    }
}

struct Integer;

impl Visitor<'_> for Integer {
    type Value = i128;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an integer")
    }

    fn visit_u64<E>(self, value: u64) -> Result<i128, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<i128, E> {
        Ok(value.into())
    }

    /// Format 1 had wide integers as numbers, which such tools write back as `1.2e+19`.
    fn visit_f64<E: de::Error>(self, value: f64) -> Result<i128, E> {
        let whole = (value.fract() == 0.0).then_some(value as i128);
        whole.ok_or_else(|| E::invalid_value(de::Unexpected::Float(value), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<i128, E> {
        text.parse().map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}
