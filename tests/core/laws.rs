//! Merging is a join, and equal profiles encode to equal bytes.

use proptest::prelude::*;
use shapewise::{FrameStateSizeEntry, Profile};

use crate::generators::{diverged, entry, profile, seeded};

fn or(left: &FrameStateSizeEntry, right: &FrameStateSizeEntry) -> FrameStateSizeEntry {
    let mut joined = left.clone();
    joined |= right;
    joined
}

fn merged(left: &Profile, right: &Profile) -> Profile {
    let mut joined = left.clone();
    let changed = joined.merge(right);
    assert_eq!(changed, joined != *left, "merge must say whether it changed anything");
    joined
}

fn bytes(profile: &Profile) -> Vec<u8> {
    profile.to_bytes().unwrap()
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn entries_form_a_semilattice(a in entry(), b in entry(), c in entry()) {
        prop_assert_eq!(or(&a, &b), or(&b, &a));
        prop_assert_eq!(or(&or(&a, &b), &c), or(&a, &or(&b, &c)));
        prop_assert_eq!(&or(&a, &a), &a);
        prop_assert_eq!(or(&FrameStateSizeEntry::default(), &a), a);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn profiles_form_a_semilattice_down_to_their_bytes(a in profile(), b in profile(), c in profile()) {
        prop_assert_eq!(bytes(&merged(&a, &b)), bytes(&merged(&b, &a)));
        prop_assert_eq!(bytes(&merged(&merged(&a, &b), &c)), bytes(&merged(&a, &merged(&b, &c))));
        prop_assert_eq!(bytes(&merged(&a, &a)), bytes(&a));
        prop_assert_eq!(merged(&Profile::new(), &a), a);
    }

    #[test]
    fn hosts_that_diverged_meet_again_in_any_order([a, b, c] in diverged()) {
        prop_assert_eq!(bytes(&merged(&a, &b)), bytes(&merged(&b, &a)));
        prop_assert_eq!(bytes(&merged(&merged(&a, &b), &c)), bytes(&merged(&a, &merged(&b, &c))));
    }

    #[test]
    fn removals_made_at_once_all_take_effect(shared in profile()) {
        let removals: [fn(&mut Profile) -> usize; 3] =
            [|it| it.forget_function("m.f"), |it| it.forget_source(Some("m.g"), "L['x']"), |it| it.forget_source(None, "")];
        let (mut at_once, mut in_turn) = (Profile::new(), shared.clone());
        for remove in removals {
            let mut host = shared.clone();
            remove(&mut host);
            at_once.merge(&host);
            remove(&mut in_turn);
        }
        prop_assert!(at_once.functions().eq(in_turn.functions()));
    }

    #[test]
    fn our_formats_lose_nothing(a in profile(), b in profile()) {
        let profile = merged(&a, &b);
        prop_assert_eq!(&Profile::from_bytes(&bytes(&profile)).unwrap(), &profile);
        prop_assert_eq!(Profile::parse(profile.to_json().as_bytes()).unwrap(), profile);
    }

    #[test]
    fn a_pickle_that_we_wrote_is_read_and_written_back_the_same(profile in profile()) {
        let release = "2.16".parse().unwrap();
        let pickle = profile.to_torch_pickle(release);
        let once = Profile::parse(&pickle).unwrap().to_torch_pickle(release);
        prop_assert_eq!(Profile::parse(&once).unwrap(), Profile::parse(&pickle).unwrap());
    }

    #[test]
    fn a_stale_copy_cannot_undo_forgetting(stale in profile()) {
        let mut current = stale.clone();
        current.prune();
        current.forget_function("f");
        current.forget_source(None, "L['x']");
        prop_assert_eq!(merged(&current, &stale), current);
    }
}

#[test]
fn numbers_are_compared_by_exact_value() {
    let varies = |left: FrameStateSizeEntry, right| or(&left, &right).is_dynamic();
    let (int, float) = (FrameStateSizeEntry::scalar, FrameStateSizeEntry::scalar);
    assert!(!varies(int(2_i128), float(2.0)));
    assert!(!varies(int(1 << 64), float(18446744073709551616.0)));
    assert!(!varies(float(0.0), float(-0.0)));
    assert!(!varies(float(f64::NAN), float(-f64::NAN)));
    assert!(varies(int((1 << 53) + 1), float(9007199254740992.0)));
    assert!(varies(float(f64::INFINITY), float(f64::NAN)));
}
