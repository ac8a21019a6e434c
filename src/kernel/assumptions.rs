//! What a variant of a kernel takes for granted, and the guard that checks it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::extents::Extents;
use crate::plan::Dimension;

/// The widest load is 16 bytes, so a greater divisor buys little and is broken more often.
pub(super) const ALIGNED: u64 = 16;

/// What a variant assumes of one integer argument. Each method gives all that follows: a constant
/// 224 is also a multiple of 16 that fits in 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Assumption {
    constant: Option<i64>,
    /// A power of two, up to `ALIGNED`.
    multiple_of: u64,
    fits_32_bits: bool,
    non_negative: bool,
}

impl Assumption {
    pub(super) const NOTHING: Self =
        Self { constant: None, multiple_of: 1, fits_32_bits: false, non_negative: false };
    pub(super) const ALIGNED: Self = Self { multiple_of: ALIGNED, ..Self::NOTHING };

    pub(super) fn exactly(value: i64) -> Self {
        Self { constant: Some(value), ..Self::between(value, value, value.unsigned_abs()) }
    }

    fn between(least: i64, greatest: i64, divisor: u64) -> Self {
        Self {
            constant: None,
            multiple_of: 1 << (divisor | ALIGNED).trailing_zeros(),
            fits_32_bits: i32::try_from(least).is_ok() && i32::try_from(greatest).is_ok(),
            non_negative: least >= 0,
        }
    }

    pub(super) fn planned(dimension: &Dimension) -> Self {
        match (dimension.static_value(), dimension.range()) {
            (Some(value), _) => Self::exactly(value),
            (None, Some(range)) => Self::between(*range.start(), *range.end(), dimension.divisor()),
            (None, None) => Self::NOTHING,
        }
    }

    /// The class that Triton gives an integer by itself: one, a multiple of 16, or any other.
    pub(super) fn class_of(value: i64) -> Self {
        let classes = [Self::exactly(1), Self::ALIGNED];
        classes.into_iter().find(|class| class.admits(value)).unwrap_or(Self::NOTHING)
    }

    pub(super) fn without_range(self) -> Self {
        match self.constant {
            Some(_) => self,
            None => Self { multiple_of: self.multiple_of, ..Self::NOTHING },
        }
    }

    /// Gives up whole each part that `value` breaks, so that this can happen only three times.
    pub(super) fn widened(self, value: i64) -> Self {
        if self.admits(value) {
            return self;
        }
        let seen = Self::exactly(value);
        let keeps_range =
            (seen.fits_32_bits || !self.fits_32_bits) && (seen.non_negative || !self.non_negative);
        Self {
            constant: None,
            multiple_of: if seen.multiple_of >= self.multiple_of { self.multiple_of } else { 1 },
            fits_32_bits: self.fits_32_bits && keeps_range,
            non_negative: self.non_negative && keeps_range,
        }
    }

    /// The guard: whether `value` is all that is assumed.
    pub fn admits(&self, value: i64) -> bool {
        self.constant.is_none_or(|constant| constant == value)
            && value.unsigned_abs() & (self.multiple_of - 1) == 0
            && (!self.fits_32_bits || i32::try_from(value).is_ok())
            && (!self.non_negative || value >= 0)
    }

    /// The argument's value, if it is a constant.
    pub fn constant(&self) -> Option<i64> {
        self.constant
    }

    /// What divides the argument: 1, 2, 4, 8 or 16.
    pub fn multiple_of(&self) -> u64 {
        self.multiple_of
    }

    /// Whether the argument fits in a signed 32-bit integer.
    pub fn fits_32_bits(&self) -> bool {
        self.fits_32_bits
    }

    /// Whether the argument is zero or more.
    pub fn is_non_negative(&self) -> bool {
        self.non_negative
    }

    fn strength(&self) -> u32 {
        let range = u32::from(self.fits_32_bits) + u32::from(self.non_negative);
        if self.constant.is_some() { 8 } else { self.multiple_of.ilog2() + range }
    }
}

impl fmt::Display for Assumption {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.constant {
            return write!(out, "{value}");
        }
        let range = match (self.fits_32_bits, self.non_negative) {
            (true, true) => "0..2^31",
            (true, false) => "-2^31..2^31",
            (false, true) => "0..",
            (false, false) => "any",
        };
        match self.multiple_of {
            1 => out.write_str(range),
            step => write!(out, "{range}/{step}"),
        }
    }
}

/// What one variant of a kernel assumes of a launch. Cheap to clone.
///
/// It prints as `batch=0..2^31 width=0..2^31/16 height=224`, where `/16` is a multiple of 16.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assumptions {
    pub(super) names: Arc<[String]>,
    pub(super) arguments: Arc<[Assumption]>,
    /// The bounds on the kernel's indices, if they are assumed to be small.
    pub(super) small: Option<Arc<Extents>>,
}

impl Assumptions {
    /// The guard: whether a launch with these values of the shape parameters may use the variant.
    pub fn admits(&self, shape: &[i64]) -> bool {
        shape.len() == self.arguments.len()
            && self.arguments.iter().zip(shape).all(|(assumed, &value)| assumed.admits(value))
            && self.small.as_ref().is_none_or(|extents| extents.are_small(shape))
    }

    /// One assumption for each shape parameter, in their order.
    pub fn arguments(&self) -> &[Assumption] {
        &self.arguments
    }

    /// The assumption about the shape parameter `name`.
    pub fn of(&self, name: &str) -> Option<Assumption> {
        Some(self.arguments[self.names.iter().position(|own| own == name)?])
    }

    /// Whether every declared extent is at most 2^30, so that indices may have 32 bits.
    pub fn has_32_bit_indices(&self) -> bool {
        self.small.is_some()
    }

    /// Whether nothing is assumed.
    pub fn is_generic(&self) -> bool {
        self.strength() == 0
    }

    /// Greater for a variant that admits only a part of what another does.
    #[doc(hidden)]
    pub fn strength(&self) -> u32 {
        self.arguments.iter().map(Assumption::strength).sum::<u32>()
            + u32::from(self.small.is_some())
    }

    pub(super) fn with_arguments(&self, arguments: impl Iterator<Item = Assumption>) -> Self {
        Self { arguments: arguments.collect(), ..self.clone() }
    }

    pub(super) fn widened(&self, shape: &[i64]) -> Self {
        let arguments = self.arguments.iter().zip(shape);
        let mut wider = self.with_arguments(arguments.map(|(own, &value)| own.widened(value)));
        wider.small.take_if(|extents| !extents.are_small(shape));
        wider
    }
}

/// Each launch hashes these, and the names are the same for all of a kernel's variants.
impl Hash for Assumptions {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.strength().hash(hasher);
    }
}

impl fmt::Display for Assumptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_generic() {
            return out.write_str("generic");
        }
        let pairs = self.names.iter().zip(self.arguments.iter());
        let mut words: Vec<_> = pairs.map(|(name, assumed)| format!("{name}={assumed}")).collect();
        words.extend(self.small.as_ref().map(|_| "(32-bit indices)".into()));
        out.write_str(&words.join(" "))
    }
}
