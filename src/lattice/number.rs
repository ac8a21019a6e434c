//! The value of a scalar input.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use num_bigint::BigInt;
use num_traits::{FromPrimitive, ToPrimitive};

/// An integer of any size, or a float.
///
/// To the lattice `2` and `2.0` are one value, and so are `0.0` and `-0.0`; NaN equals itself.
/// `==` is stricter in one way: it tells a float from an integer, as the rendering does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Number(Repr);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Repr {
    Int(i64),
    /// Never a value that fits `Int`.
    Big(Arc<BigInt>),
    /// The bits of a float with one zero and one NaN.
    Float(u64),
}

const CANONICAL_NAN: u64 = 0x7ff8_0000_0000_0000;

impl Number {
    /// The value, if it is an integer that fits 64 bits.
    pub fn as_i64(&self) -> Option<i64> {
        match self.0 {
            Repr::Int(value) => Some(value),
            _ => None,
        }
    }

    /// The value, if it is a float.
    pub fn as_f64(&self) -> Option<f64> {
        match self.0 {
            Repr::Float(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    /// An integer of any size, from little-endian two's complement.
    #[doc(hidden)]
    pub fn from_le_bytes(bytes: &[u8]) -> Self {
        BigInt::from_signed_bytes_le(bytes).into_number()
    }

    /// The integer as little-endian two's complement, or `None` for a float.
    #[doc(hidden)]
    pub fn to_le_bytes(&self) -> Option<Vec<u8>> {
        self.integer().map(|value| value.to_signed_bytes_le())
    }

    pub(crate) fn parse_integer(decimal: &str) -> Option<Self> {
        decimal.parse::<BigInt>().ok().map(IntoNumber::into_number)
    }

    /// How many bits the magnitude takes.
    pub(crate) fn bits(&self) -> u64 {
        match &self.0 {
            Repr::Big(value) => value.bits(),
            _ => 64,
        }
    }

    fn integer(&self) -> Option<BigInt> {
        match &self.0 {
            Repr::Int(value) => Some(BigInt::from(*value)),
            Repr::Big(value) => Some(BigInt::clone(value)),
            Repr::Float(_) => None,
        }
    }

    /// The exact numeric order, with NaN above everything.
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        match (&self.0, &other.0) {
            (Repr::Int(left), Repr::Int(right)) => left.cmp(right),
            (Repr::Float(left), Repr::Float(right)) => {
                f64::from_bits(*left).total_cmp(&f64::from_bits(*right))
            }
            (Repr::Float(_), _) => other.compare(self).reverse(),
            (_, Repr::Float(bits)) => {
                let float = f64::from_bits(*bits);
                match BigInt::from_f64(float.trunc()) {
                    Some(whole) => {
                        let fraction = 0.0.partial_cmp(&float.fract());
                        let order = self.integer().cmp(&Some(whole));
                        order.then(fraction.unwrap_or(Ordering::Equal))
                    }
                    None if float < 0.0 => Ordering::Greater,
                    None => Ordering::Less,
                }
            }
            _ => self.integer().cmp(&other.integer()),
        }
    }

    /// Whether `self` takes the place of `bound` as the extreme on `side`. Between two spellings
    /// of one value the float wins, so that the result does not depend on order.
    pub(crate) fn displaces(&self, bound: &Self, side: Ordering) -> bool {
        match self.compare(bound) {
            Ordering::Equal => self.as_f64().is_some() && bound.as_f64().is_none(),
            order => order == side,
        }
    }
}

trait IntoNumber {
    fn into_number(self) -> Number;
}

// Not `From`, which would put `num_bigint` in the public API.
impl IntoNumber for BigInt {
    fn into_number(self) -> Number {
        Number(self.to_i64().map_or_else(|| Repr::Big(Arc::new(self)), Repr::Int))
    }
}

impl From<i64> for Number {
    fn from(value: i64) -> Self {
        Self(Repr::Int(value))
    }
}

impl From<i32> for Number {
    fn from(value: i32) -> Self {
        Self(Repr::Int(value.into()))
    }
}

impl From<i128> for Number {
    fn from(value: i128) -> Self {
        i64::try_from(value).map_or_else(|_| BigInt::from(value).into_number(), Self::from)
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        // Adding zero turns -0.0 into 0.0.
        Self(Repr::Float(if value.is_nan() { CANONICAL_NAN } else { (value + 0.0).to_bits() }))
    }
}

/// Writes the number as Python's `str` does.
impl fmt::Display for Number {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Int(value) => value.fmt(out),
            Repr::Big(value) => value.fmt(out),
            Repr::Float(CANONICAL_NAN) => out.write_str("nan"),
            Repr::Float(bits) => {
                let text = format!("{:?}", f64::from_bits(*bits));
                match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
                    Some((digits, Ok(power))) => write!(out, "{digits}e{power:+03}"),
                    _ => out.write_str(&text),
                }
            }
        }
    }
}
