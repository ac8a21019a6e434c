//! Bounds on a kernel's indices, such as `m * k, k * n`. Factors that each fit in 32 bits may have
//! a product that does not, so the products are what is guarded.

/// Half of what 32 bits hold, so that an index may still step past its extent by as much again.
pub(super) const SMALL: u64 = 1 << 30;

/// Sums of products of shape parameters and numbers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Extents(Vec<Vec<Product>>);

type Product = Vec<Factor>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Factor {
    Parameter(usize),
    Number(u64),
}

impl Extents {
    pub(super) fn parse(text: &str, parameters: &[String]) -> Result<Self, String> {
        let factor = |word: &str| {
            let word = word.trim();
            let parameter = parameters.iter().position(|name| name == word).map(Factor::Parameter);
            parameter.or_else(|| word.parse().ok().map(Factor::Number)).ok_or_else(|| {
                format!(
                    "`{word}` in the extents `{text}` is neither a number nor a shape parameter; \
                     extents look like `m * k + 32, k * n`"
                )
            })
        };
        let product = |text: &str| text.split('*').map(factor).collect::<Result<_, _>>();
        let sum = |text: &str| text.split('+').map(product).collect::<Result<_, _>>();
        text.split(',').map(sum).collect::<Result<_, _>>().map(Self)
    }

    /// A zero counts as one, since the other factors may be multiplied first. A negative value is
    /// never small, since it may stand for an unsigned one past 2^63.
    pub(super) fn are_small(&self, shape: &[i64]) -> bool {
        let size = |factor: &Factor| match *factor {
            Factor::Parameter(position) => u64::try_from(shape[position]).unwrap_or(u64::MAX),
            Factor::Number(number) => number,
        };
        let product = |factors: &Product| {
            factors.iter().map(|factor| size(factor).max(1)).fold(1, u64::saturating_mul)
        };
        self.0.iter().all(|sum| sum.iter().map(product).fold(0, u64::saturating_add) <= SMALL)
    }
}
