//! Sets of shapes that share a config.

use num_integer::Integer;

/// A box of shapes: the least and greatest size in each dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Region(pub(super) Vec<(i64, i64)>);

impl Region {
    pub(super) fn exactly(shape: &[i64]) -> Self {
        Self(shape.iter().map(|size| (*size, *size)).collect())
    }

    /// The class of a shape that no plan knows. Cells run from one power of two to the next, and
    /// widen as classes add up, so that many independent dimensions cannot cause many sweeps.
    pub(super) fn cell(shape: &[i64], classes_so_far: usize) -> Self {
        let octaves = match classes_so_far {
            0..8 => 1,
            8..16 => 2,
            _ => 4,
        };
        let range = |size: &i64| {
            if size.unsigned_abs() <= 1 {
                return (*size, *size);
            }
            let lowest = (size.unsigned_abs() - 1).ilog2() / octaves * octaves;
            let (least, most) = ((1_i128 << lowest) + 1, 1_i128 << (lowest + octaves));
            let (least, most) = if *size > 0 { (least, most) } else { (-most, -least) };
            let fit = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            (fit(least), fit(most))
        };
        Self(shape.iter().map(range).collect())
    }

    pub(super) fn contains(&self, shape: &[i64]) -> bool {
        self.0.len() == shape.len()
            && self.0.iter().zip(shape).all(|((least, most), size)| (least..=most).contains(&size))
    }

    pub(super) fn is_exact(&self) -> bool {
        self.0.iter().all(|(least, most)| least == most)
    }

    /// How many shapes it holds, roughly.
    pub(super) fn volume(&self) -> f64 {
        self.0.iter().map(|(least, most)| most.abs_diff(*least) as f64 + 1.0).product()
    }

    pub(super) fn describe(&self, dimensions: &[String]) -> String {
        let range = |(name, (least, most)): (&String, &(i64, i64))| match least == most {
            true => format!("{name}={least}"),
            false => format!("{name}={least}..{most}"),
        };
        dimensions.iter().zip(&self.0).map(range).collect::<Vec<_>>().join(" ")
    }
}

/// The shapes at which a winner is known to be right.
///
/// A config usually breaks on sizes that are too small, too large or not a multiple of its block.
/// So it is trusted between the sizes that were checked, on multiples of their common divisor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Checked {
    pub(super) within: Region,
    pub(super) divisors: Vec<u64>,
}

impl Checked {
    pub(super) fn at(shape: &[i64]) -> Self {
        let divisors = shape.iter().map(|size| size.unsigned_abs()).collect();
        Self { within: Region::exactly(shape), divisors }
    }

    pub(super) fn vouches_for(&self, shape: &[i64]) -> bool {
        let divides = |(divisor, size): (&u64, &i64)| divisor.gcd(&size.unsigned_abs()) == *divisor;
        self.within.contains(shape) && self.divisors.iter().zip(shape).all(divides)
    }

    pub(super) fn add(&mut self, shape: &[i64]) {
        let dimensions = self.within.0.iter_mut().zip(&mut self.divisors);
        for (((least, most), divisor), size) in dimensions.zip(shape) {
            (*least, *most) = ((*least).min(*size), (*most).max(*size));
            *divisor = divisor.gcd(&size.unsigned_abs());
        }
    }

    pub(super) fn has_rank(&self, rank: usize) -> bool {
        self.within.0.len() == rank && self.divisors.len() == rank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_holds_its_shape_and_is_the_cell_of_its_corners() {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes = (0..2000).map(|_| random.i64(..) >> random.u32(0..64));
        for size in sizes.chain([i64::MIN, i64::MAX, -1, 0, 1, 2]) {
            for classes in [0, 8, 16] {
                let cell = Region::cell(&[size], classes);
                assert!(cell.contains(&[size]), "{size} {cell:?}");
                assert_eq!(Region::cell(&[cell.0[0].0], classes), cell);
                assert_eq!(Region::cell(&[cell.0[0].1], classes), cell);
            }
        }
        assert_eq!(Region::cell(&[512, 513], 0).0, [(257, 512), (513, 1024)]);
    }

    #[test]
    fn checks_vouch_only_for_multiples_between_them() {
        let mut checked = Checked::at(&[1024]);
        checked.add(&[576]);
        assert!(checked.vouches_for(&[640]));
        assert!(!checked.vouches_for(&[1000]) && !checked.vouches_for(&[512]));
    }
}
