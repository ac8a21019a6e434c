use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use proptest::collection::vec;
use proptest::prelude::*;
use shapewise::plan::{Buckets, Plan};

use crate::{run, seeded};

fn buckets(values: &[i64], most: usize) -> Buckets {
    let plan = Plan::new(&run(values.iter().map(|value| [*value])));
    plan.graphs()[0].dimensions()[0].buckets(NonZeroUsize::new(most).unwrap()).unwrap()
}

/// `None` if a value fits no size.
fn padding(values: &[i64], sizes: &[i64]) -> Option<i128> {
    let pad = |value: &i64| {
        let size = sizes.iter().find(|size| *size >= value)?;
        Some(i128::from(*size) - i128::from(*value))
    };
    values.iter().map(pad).sum()
}

fn least_padding_by_brute_force(values: &[i64], most: usize) -> Option<i128> {
    let distinct: BTreeSet<i64> = values.iter().copied().collect();
    let subsets = (0_u32..1 << distinct.len()).filter(|bits| bits.count_ones() as usize <= most);
    let padding_of = |bits: u32| {
        let chosen = distinct.iter().enumerate().filter(|(place, _)| bits >> place & 1 == 1);
        padding(values, &chosen.map(|(_, size)| *size).collect::<Vec<_>>())
    };
    subsets.filter_map(padding_of).min()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn equal_brute_force(
        counts in vec((prop_oneof![9 => -5_i64..200, 1 => any::<i64>()], 1_usize..12), 1..11),
        most in 1_usize..7,
    ) {
        let values: Vec<_> = counts.iter().flat_map(|&(value, calls)| vec![value; calls]).collect();
        let buckets = buckets(&values, most);
        prop_assert!(buckets.sizes().len() <= most && buckets.sizes().is_sorted());
        prop_assert_eq!(padding(&values, buckets.sizes()), least_padding_by_brute_force(&values, most));
    }
}

#[test]
fn waste_is_the_share_of_padding() {
    let buckets = buckets(&[1, 3, 3, 10], 2);
    assert_eq!(buckets.sizes(), [3, 10]);
    assert!((buckets.waste() - 2.0 / 19.0).abs() < 1e-12);
}

#[test]
fn a_tail_too_long_for_the_sketch_still_counts() {
    let values: Vec<_> = (1..=20_000).collect();
    let buckets = buckets(&values, 4);
    let [found, best] = [buckets.sizes(), &[5000, 10_000, 15_000, 20_000]]
        .map(|sizes| padding(&values, sizes).unwrap() as f64);
    assert!(found < best * 1.01, "{:?}", buckets.sizes());
    assert!((buckets.waste() - found / (found + 200_010_000.0)).abs() < 1e-9);
}
