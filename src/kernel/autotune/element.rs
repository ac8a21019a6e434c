//! Element types: seeded values of each, and how to read them back.

use std::str::FromStr;

use half::{bf16, f16};

use super::TuneError;

/// The type of a tensor's elements. It parses from NumPy's and PyTorch's names, such as `float32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Element {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F8E4M3,
    F8E5M2,
    F16,
    Bf16,
    F32,
    F64,
}

const NAMES: [(&str, Element); 15] = [
    ("bool", Element::Bool),
    ("int8", Element::I8),
    ("int16", Element::I16),
    ("int32", Element::I32),
    ("int64", Element::I64),
    ("uint8", Element::U8),
    ("uint16", Element::U16),
    ("uint32", Element::U32),
    ("uint64", Element::U64),
    ("float8_e4m3", Element::F8E4M3),
    ("float8_e5m2", Element::F8E5M2),
    ("float16", Element::F16),
    ("bfloat16", Element::Bf16),
    ("float32", Element::F32),
    ("float64", Element::F64),
];

impl Element {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bytes of `count` elements, the same for the same `seed`. Integers span their type and
    /// are never zero, floats are standard normal, and 8-bit floats are small and positive.
    ///
    /// ```
    /// use shapewise::kernel::autotune::Element;
    ///
    /// assert_eq!(Element::F16.seeded(3, 7).len(), 6);
    /// assert!(!Element::U8.seeded(1000, 7).contains(&0));
    /// ```
    pub fn seeded(self, count: usize, seed: u64) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; count.saturating_mul(self.size())];
        for element in bytes.chunks_exact_mut(self.size()) {
            match self {
                Self::Bool => element[0] = random.bool().into(),
                Self::F8E4M3 | Self::F8E5M2 => element[0] = random.u8(20..40),
                Self::F16 => {
                    element.copy_from_slice(&f16::from_f64(normal(&mut random)).to_ne_bytes())
                }
                Self::Bf16 => {
                    let upper = (normal(&mut random) as f32).to_bits() >> 16;
                    element.copy_from_slice(&(upper as u16).to_ne_bytes());
                }
                Self::F32 => element.copy_from_slice(&(normal(&mut random) as f32).to_ne_bytes()),
                Self::F64 => element.copy_from_slice(&normal(&mut random).to_ne_bytes()),
                _ => {
                    while element.iter().all(|byte| *byte == 0) {
                        random.fill(element);
                    }
                }
            }
        }
        bytes
    }

    /// The relative error that summing in another order may cause; `None` for exact types.
    pub(super) fn tolerance(self) -> Option<f64> {
        match self {
            Self::F64 => Some(1e-9),
            Self::F32 => Some(2e-4),
            Self::F16 => Some(1e-2),
            Self::Bf16 => Some(4e-2),
            Self::F8E4M3 => Some(0.13),
            Self::F8E5M2 => Some(0.26),
            _ => None,
        }
    }

    /// The value of one element. Integers past 53 bits are rounded.
    pub(super) fn value(self, element: &[u8]) -> f64 {
        fn bytes<const N: usize>(element: &[u8]) -> [u8; N] {
            element.try_into().unwrap_or([0; N])
        }
        match self {
            Self::Bool | Self::U8 => u8::from_ne_bytes(bytes(element)).into(),
            Self::I8 => i8::from_ne_bytes(bytes(element)).into(),
            Self::I16 => i16::from_ne_bytes(bytes(element)).into(),
            Self::I32 => i32::from_ne_bytes(bytes(element)).into(),
            Self::I64 => i64::from_ne_bytes(bytes(element)) as f64,
            Self::U16 => u16::from_ne_bytes(bytes(element)).into(),
            Self::U32 => u32::from_ne_bytes(bytes(element)).into(),
            Self::U64 => u64::from_ne_bytes(bytes(element)) as f64,
            Self::F8E4M3 => e4m3(u8::from_ne_bytes(bytes(element))),
            Self::F8E5M2 => f16::from_bits(u16::from(bytes::<1>(element)[0]) << 8).to_f64(),
            Self::F16 => f16::from_ne_bytes(bytes(element)).to_f64(),
            Self::Bf16 => bf16::from_ne_bytes(bytes(element)).to_f64(),
            Self::F32 => f32::from_ne_bytes(bytes(element)).into(),
            Self::F64 => f64::from_ne_bytes(bytes(element)),
        }
    }
}

impl FromStr for Element {
    type Err = TuneError;

    fn from_str(name: &str) -> Result<Self, TuneError> {
        // The variants of 8-bit floats differ only in bias and in what is not a number.
        let plain = name.trim_end_matches("fnuz").trim_end_matches("fn");
        let found = NAMES.iter().find(|(known, _)| *known == plain).map(|(_, element)| *element);
        found.ok_or_else(|| {
            let known = NAMES.map(|(known, _)| known).join(", ");
            TuneError::setting("element type", format!("{name:?} is not one of {known}"))
        })
    }
}

/// The Box-Muller transform.
fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

fn e4m3(bits: u8) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 3 & 0xf), f64::from(bits & 7) / 8.0);
    let magnitude = match exponent {
        _ if bits & 0x7f == 0x7f => f64::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * 2_f64.powi(exponent - 7),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeded_values_repeat_and_suit_their_type() {
        for (name, element) in NAMES {
            assert_eq!(name.parse::<Element>().unwrap(), element);
            let bytes = element.seeded(4000, 5);
            assert_eq!(bytes, element.seeded(4000, 5));
            assert_ne!(bytes, element.seeded(4000, 6));
            let values: Vec<_> =
                bytes.chunks(element.size()).map(|one| element.value(one)).collect();
            let mean_square = values.iter().map(|value| value * value).sum::<f64>() / 4000.0;
            match element {
                Element::Bool => assert!((0.4..0.6).contains(&mean_square)),
                Element::F8E4M3 | Element::F8E5M2 => {
                    assert!(values.iter().all(|value| *value > 0.0 && *value < 1.0));
                }
                _ if element.tolerance().is_some() => assert!((0.9..1.1).contains(&mean_square)),
                _ => assert!(!values.contains(&0.0), "{name}"),
            }
        }
    }
}
