//! No launch is given a variant whose assumptions it breaks, and variants are few.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config as Runs, RngSeed};
use shapewise::kernel::{Assumptions, Specializer};
use shapewise::{Config, Session};

const NAMES: [&str; 3] = ["m", "n", "k"];

pub fn value() -> impl Strategy<Value = i64> {
    let near = |centre: i64| (-2..=2_i64).prop_map(move |step| centre.saturating_add(step));
    let centres = [0, 16, 224, 1 << 15, 46_341, 1 << 30, 1 << 31, -(1 << 31), 1 << 32];
    let edges = centres.into_iter().chain([i64::MIN, i64::MAX]).collect::<Vec<_>>();
    prop_oneof![
        4 => proptest::sample::select(edges).prop_flat_map(near),
        4 => (0..64_i64, 0..12_u32).prop_map(|(odd, shift)| odd << shift),
        1 => (-64..64_i64, 0..56_u32).prop_map(|(odd, shift)| odd << shift),
        1 => any::<i64>(),
    ]
}

/// Launches in which an argument mostly keeps its value, as in a real job.
fn launches() -> impl Strategy<Value = Vec<[i64; 3]>> {
    let changes = vec([(); 3].map(|()| proptest::option::weighted(0.3, value())), 1..40);
    ([value(), value(), value()], changes).prop_map(|(usual, changes)| {
        let launch =
            |change: &[Option<i64>; 3]| [0, 1, 2].map(|at| change[at].unwrap_or(usual[at]));
        changes.iter().map(launch).collect()
    })
}

fn cuda_like(session: &Session) -> Specializer {
    Specializer::new(session, "kernel", "source", &NAMES).with_extents("m * n, n * k + m").unwrap()
}

fn triton_like(session: &Session) -> Specializer {
    Specializer::for_triton(session, "kernel", "source", "[]", &NAMES.map(String::from))
}

/// Reads the assumptions as a compiler would, and shares no code with the guard.
fn holds(assumptions: &Assumptions, shape: [i64; 3]) -> bool {
    let each = assumptions.arguments().iter().zip(shape).all(|(assumed, value)| {
        assumed.constant().is_none_or(|constant| constant == value)
            && i128::from(value) % i128::from(assumed.multiple_of()) == 0
            && (!assumed.fits_32_bits() || i64::from(value as i32) == value)
            && (!assumed.is_non_negative() || value >= 0)
    });
    let in_32_bits = || {
        let [m, n, k] = shape.map(|value| i32::try_from(value).ok());
        let extents = [m?.checked_mul(n?)?, n?.checked_mul(k?)?.checked_add(m?)?];
        // An index may pass its extent by as much again.
        extents.iter().try_for_each(|extent| (extent - 1).checked_add(*extent).map(drop))
    };
    each && (!assumptions.has_32_bit_indices() || in_32_bits().is_some())
}

proptest! {
    #![proptest_config(Runs {
        cases: 2000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Runs::default()
    })]

    #[test]
    fn no_launch_breaks_its_variant(
        earlier in launches(), known in 0..6_usize, later in launches(), for_triton: bool,
    ) {
        let session = Session::open(Config::new());
        let kernel = if for_triton { triton_like } else { cuda_like };
        let (first_run, next_run) = (kernel(&session), kernel(&session));
        earlier.iter().take(known).for_each(|shape| first_run.record(shape));
        let mut variants = HashSet::new();
        for shape in earlier.iter().chain(&later) {
            let variant = next_run.select(shape).unwrap();
            prop_assert!(holds(&variant, *shape), "{shape:?} was given {variant}");
            next_run.record(shape);
            variants.insert(variant);
        }
        prop_assert!(variants.len() <= 3 * NAMES.len() + 2);

        // The failed guards widened the profile, so the run after that needs only its plan.
        let last_run = kernel(&session);
        let planned = last_run.planned();
        for shape in earlier.iter().chain(&later) {
            let variant = last_run.select(shape).unwrap();
            prop_assert!(holds(&variant, *shape) && planned.contains(&variant));
        }
    }
}

/// What each of `later` is given by a run that knows of `earlier`.
fn given(kernel: fn(&Session) -> Specializer, earlier: &[[i64; 3]], later: &[[i64; 3]]) -> String {
    let kernel = kernel(&Session::open(Config::new()));
    earlier.iter().for_each(|shape| kernel.record(shape));
    later.iter().map(|shape| format!("{shape:?} {}\n", kernel.select(shape).unwrap())).collect()
}

#[test]
fn a_failed_guard_gives_up_only_what_it_must() {
    let later = [
        [12, 64, 224],
        [0, 64, 224],
        [1, 64, 224],
        [65_536, 65_536, 224],
        [1 << 31, 64, 224],
        [8, 64, -224],
        [8, 64, 224],
    ];
    insta::assert_snapshot!(given(cuda_like, &[[4, 32, 224], [8, 64, 224]], &later), @r"
    [12, 64, 224] m=0..2^31/4 n=0..2^31/16 k=224 (32-bit indices)
    [0, 64, 224] m=0..2^31/4 n=0..2^31/16 k=224 (32-bit indices)
    [1, 64, 224] m=0..2^31 n=0..2^31/16 k=224 (32-bit indices)
    [65536, 65536, 224] m=0..2^31 n=0..2^31/16 k=224
    [2147483648, 64, 224] m=any n=0..2^31/16 k=224
    [8, 64, -224] m=any n=0..2^31/16 k=any/16
    [8, 64, 224] m=0..2^31/4 n=0..2^31/16 k=224 (32-bit indices)
    ");
}

#[test]
fn indices_are_narrow_by_the_shapes_that_ran_and_not_by_their_corners() {
    let earlier = [[1 << 20, 3, 1], [3, 1 << 20, 1]];
    insta::assert_snapshot!(given(cuda_like, &earlier, &[[5, 5, 1], [1 << 20, 1 << 20, 1]]), @r"
    [5, 5, 1] m=0..2^31 n=0..2^31 k=1 (32-bit indices)
    [1048576, 1048576, 1] m=0..2^31 n=0..2^31 k=1
    ");
}

#[test]
fn triton_keeps_its_classes_until_they_keep_changing() {
    let later = [[17, 1, 32], [32, 1, 32], [1, 1, 32], [48, 1, 32], [48, 5, 32], [1, 16, 32]];
    insta::assert_snapshot!(given(triton_like, &[], &later), @r"
    [17, 1, 32] m=any n=1 k=any/16
    [32, 1, 32] m=any/16 n=1 k=any/16
    [1, 1, 32] m=any n=1 k=any/16
    [48, 1, 32] m=any/16 n=1 k=any/16
    [48, 5, 32] m=any n=any k=any/16
    [1, 16, 32] m=any n=any k=any/16
    ");
}

#[test]
fn an_odd_last_batch_does_not_slow_the_others_under_triton() {
    let earlier = [[32, 1, 7], [32, 1, 7], [64, 1, 7], [32, 1, 7], [13, 1, 7]];
    insta::assert_snapshot!(given(triton_like, &earlier, &[[48, 1, 7], [1, 1, 7]]), @r"
    [48, 1, 7] m=any/16 n=1 k=7
    [1, 1, 7] m=any n=1 k=7
    ");
}

#[test]
fn bad_extents_and_shapes_are_errors() {
    let session = Session::open(Config::new());
    let extents = |text| Specializer::new(&session, "kernel", "", &NAMES).with_extents(text);
    for (text, culprit) in [("m * q", "`q`"), ("m - 1", "`m - 1`"), ("m,", "``"), ("-4", "`-4`")] {
        assert!(extents(text).unwrap_err().to_string().contains(culprit));
    }
    assert_eq!(
        cuda_like(&session).select(&[1]).unwrap_err().to_string(),
        "kernel `kernel`: a shape has 1 values, and its parameters are (m, n, k)"
    );
}
