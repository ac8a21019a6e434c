use proptest::collection::vec;
use proptest::prelude::*;
use shapewise::plan::Plan;
use shapewise::{CodeId, Config, FrameStateSizeEntry, Profile, Session};

use crate::{counter, run, seeded};

fn calls(profile: &Profile) -> u64 {
    Plan::new(profile).graphs().iter().map(|graph| graph.calls()).sum()
}

fn joined<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> Profile {
    let mut all = Profile::new();
    profiles.into_iter().for_each(|profile| _ = all.merge(profile));
    all
}

fn compiled_with(sizes: &[[i64; 2]]) -> Profile {
    let mut profile = Profile::new();
    for size in sizes {
        let entry = FrameStateSizeEntry::tensor(size, &[size[1], 1]);
        profile.record(&CodeId::new("model.forward"), "x", &entry);
    }
    profile
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn counts_add_across_runs_and_never_double(
        runs in vec(vec([0_i64..40, i64::MIN..i64::MAX], 1..700), 1..4),
    ) {
        let profiles: Vec<_> = runs.iter().cloned().map(run).collect();
        let once = joined(&profiles);
        let twice = joined(profiles.iter().rev().chain(&profiles).chain([&once]));

        prop_assert_eq!(calls(&once), runs.iter().flatten().count() as u64);
        prop_assert_eq!(once.to_bytes()?, twice.to_bytes()?);
        prop_assert_eq!(&Profile::from_bytes(&once.to_bytes()?)?, &once);
        let plan = Plan::new(&once);
        plan.check(&once)?;
        for (dim, planned) in plan.graphs()[0].dimensions().iter().enumerate() {
            let values = || runs.iter().flatten().map(|shape| shape[dim]);
            prop_assert_eq!(planned.range(), Some(values().min().unwrap()..=values().max().unwrap()));
            prop_assert_eq!(planned.histogram().map(|(_, calls)| calls).sum::<u64>(), calls(&once));
        }
    }
}

#[test]
fn a_later_save_replaces_an_earlier_one() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let config = Config::new().with_job("job")?.with_dir(folder.path());
    for runs in 1..=2 {
        let session = Session::open(config.clone());
        let counter = counter(&session, 1);
        for _ in 0..40 {
            counter.record(&[5], 1);
            session.save_traffic();
        }
        counter.record(&[5, 5], 1);
        assert_eq!(session.graph_plan(&counter).calls(), 40 * runs);
        // As after a kill.
        std::mem::forget(session);
        let stored = shapewise::Job::open(&config)?.load()?;
        assert_eq!((calls(&stored.profile), stored.segments < 20), (40 * runs, true));
    }
    Ok(())
}

#[test]
fn only_the_newest_writers_stay() {
    let after_a_pause = |size| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        run([[size]])
    };
    let profiles: Vec<_> = (1..=20).map(after_a_pause).collect();
    let all = joined(&profiles);
    assert_eq!(all, joined(profiles.iter().rev()));
    assert_eq!(Plan::new(&all).graphs()[0].dimensions()[0].range(), Some(5..=20));
}

#[test]
fn hot_shapes_survive_a_flood_of_rare_ones_in_bounded_space() {
    // The second hot shape arrives only once the sketch is full.
    let shape = |call: i64| match call % 50 {
        0..5 => [8, 128],
        5 if call > 100_000 => [16, 64],
        _ => [8 * call, call],
    };
    let profile = run((0..200_000).map(shape));
    let plan = Plan::new(&profile);
    let graph = &plan.graphs()[0];

    let top: Vec<_> =
        graph.hot_shapes()[..2].iter().map(|hot| (hot.shape(), hot.share())).collect();
    assert_eq!(top, [(&[8, 128][..], 0.1), (&[16, 64][..], 0.01)]);
    assert_eq!((graph.hot_shapes().len(), graph.dimensions()[0].divisor()), (256, 8));
    assert!(profile.to_bytes().unwrap().len() < 16_000);
}

#[test]
fn traffic_refines_what_the_compiles_saw() {
    let traffic = run([[8, 16], [24, 16], [24, 16], [64, 16]]);
    let plan = Plan::new(&joined([&traffic, &compiled_with(&[[4, 16], [8, 16]])]));
    let [batch, width] = plan.functions()[0].dimensions() else { panic!() };

    assert_eq!((batch.range(), batch.typical(), batch.divisor()), (Some(4..=64), Some(24), 4));
    assert_eq!((batch.static_value(), width.static_value()), (None, Some(16)));
}

#[test]
fn the_checker_names_what_a_stale_plan_misses() {
    let problem = |before: Profile, later: Profile| {
        Plan::new(&before).check(&joined([&before, &later])).unwrap_err().to_string()
    };
    let compiles = compiled_with;
    let cases = [
        (problem(run([[8], [16]]), run([[24]])), "x.size()[0] was 24"),
        (problem(run([[8], [16]]), run([[12]])), "x.size()[0] was 12"),
        (problem(Profile::new(), run([[8]])), "it is not in the plan"),
        (problem(compiles(&[[4, 8]]), compiles(&[[5, 8]])), "varied, and is planned as static"),
        (problem(compiles(&[[4, 8], [5, 8]]), compiles(&[[6, 8]])), "x.size()[0] was 6"),
    ];
    for (message, expected) in cases {
        assert!(message.contains("model.forward") && message.ends_with(expected), "{message}");
    }
}
