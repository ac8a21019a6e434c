use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::plan::GraphPlan;
use crate::profile::CodeId;
use crate::profile::site::{Site, SiteId, SiteKey, Snapshot, WriterId};

const SECOND: u64 = 1_000_000_000;
const ALONE: Moment = Moment { is_pinned: false, has_peers: false };
const TRY: Step = Step::Compile { is_winner: false };
const LOAD: Step = Step::Compile { is_winner: true };
const GENERIC: Step = Step::Run(Arm::Generic);

/// A graph of one dimension that takes three seconds to compile, with stored seconds by size.
fn selector(rule: Rule, stored: &[(i64, u64)], verdicts: &[(i64, Outcome)]) -> Selector {
    let shapes = stored.iter().map(|&(size, seconds)| (vec![size], spent(seconds))).collect();
    let writer = WriterId { started_unix_micros: 0, nonce: 0 };
    let traffic = BTreeMap::from([(writer, Arc::new(Snapshot { shapes, ..Snapshot::default() }))]);
    let id = SiteId::new(&CodeId::new("f"), SiteKey::new("", vec!["n".into()]));
    let plan = GraphPlan::new(&id.family, &id.key, &Site { traffic, ..Site::default() });
    let verdict = |&(size, outcome): &(i64, Outcome)| {
        let (generation, samples, generic_nanos, variant_nanos) = (0, 16, 2, 1);
        let compile_nanos = 3 * SECOND;
        let verdict =
            Verdict { generation, samples, outcome, generic_nanos, variant_nanos, compile_nanos };
        (vec![size], verdict)
    };
    let verdicts: Vec<_> = verdicts.iter().map(verdict).collect();
    Selector::new(Rule { compile_nanos: 3 * SECOND, ..rule }, plan.hot_shapes(), &verdicts)
}

fn spent(seconds: u64) -> ShapeCount {
    ShapeCount { calls: 100 * seconds, nanos: seconds * SECOND }
}

fn step_after(selector: &mut Selector, size: i64, seconds: u64, moment: Moment) -> Step {
    selector.counted(&[size], spent(seconds));
    selector.step(&[size], moment)
}

/// Runs a trial on times with up to `noise` added, and one call in ten held up. Returns whether the
/// variant won in this process, and the verdict that is kept for others.
fn trial(generic: u64, variant: u64, noise: u64, seed: u64) -> (bool, Option<Verdict>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut selector = selector(Rule::default(), &[(5, 3)], &[]);
    selector.compiled(&[5], SECOND);
    let mut verdict = None;
    while let Step::Time(arm) = selector.step(&[5], ALONE) {
        let base = if arm == Arm::Generic { generic } else { variant };
        let nanos = base + random.u64(0..=noise) + if random.u8(..10) == 0 { 50_000 } else { 0 };
        verdict = selector.sample(&[5], arm, nanos).filter(|it| !it.is_noisy).map(|it| it.verdict);
    }
    let has_won = selector.needs(0);
    assert_eq!(selector.route(&[5]), Some(if has_won { Arm::Variant(0) } else { Arm::Generic }));
    assert!(verdict.is_none_or(|verdict| (verdict.outcome == Outcome::Won) == has_won));
    (has_won, verdict)
}

#[test]
fn a_shape_is_tried_once_stored_and_own_time_reach_a_compile() {
    let mut selector = selector(Rule::default(), &[(5, 1)], &[]);
    assert_eq!(step_after(&mut selector, 5, 1, ALONE), GENERIC);
    assert_eq!(step_after(&mut selector, 6, 2, ALONE), GENERIC);
    assert_eq!(step_after(&mut selector, 5, 2, ALONE), TRY);
    assert_eq!((selector.route(&[5]), selector.route(&[6])), (None, Some(Arm::Generic)));
}

#[test]
fn a_large_graph_costs_more_than_its_cached_compile_took() {
    let mut selector = selector(Rule { operations: 500, ..Rule::default() }, &[], &[]);
    assert_eq!(step_after(&mut selector, 5, 9, ALONE), GENERIC);
    assert_eq!(step_after(&mut selector, 5, 10, ALONE), TRY);
}

#[test]
fn hot_after_counts_calls_instead() {
    let mut selector = selector(Rule { hot_after: Some(500), ..Rule::default() }, &[(5, 1)], &[]);
    assert_eq!(step_after(&mut selector, 5, 3, ALONE), GENERIC);
    assert_eq!(step_after(&mut selector, 5, 4, ALONE), TRY);
}

#[test]
fn with_peers_only_stored_traffic_counts() {
    let in_group = Moment { has_peers: true, ..ALONE };
    let mut selector = selector(Rule::default(), &[(5, 3), (6, 2)], &[]);
    assert_eq!(step_after(&mut selector, 6, 99, in_group), GENERIC);
    assert_eq!(step_after(&mut selector, 6, 99, in_group), GENERIC);
    assert_eq!(selector.step(&[5], in_group), TRY);
}

#[test]
fn stored_verdicts_hold() {
    let verdicts = [(5, Outcome::Won), (6, Outcome::Lost), (7, Outcome::FailedToCompile)];
    for forbids_trials in [false, true] {
        let mut selector = selector(Rule { forbids_trials, ..Rule::default() }, &[], &verdicts);
        assert_eq!(selector.step(&[5], ALONE), LOAD);
        selector.compiled(&[5], 0);
        assert_eq!(selector.step(&[5], ALONE), Step::Run(Arm::Variant(0)));
        assert_eq!(step_after(&mut selector, 6, 99, ALONE), GENERIC);
        assert_eq!(step_after(&mut selector, 7, 99, ALONE), GENERIC);
        assert_eq!(step_after(&mut selector, 8, 99, ALONE) == GENERIC, forbids_trials);
    }
}

#[test]
fn the_costliest_few_shapes_get_the_variants() {
    let stored: Vec<_> = (3..10).map(|size| (size, size as u64)).collect();
    let mut selector = selector(Rule::default(), &stored, &[]);
    let tried: Vec<_> = (3..10).filter(|size| selector.step(&[*size], ALONE) == TRY).collect();
    assert_eq!(tried, [6, 7, 8, 9]);
}

#[test]
fn a_graph_that_keeps_losing_is_left_alone() {
    let losses = [1, 2, 3, 4].map(|size| (size, Outcome::Lost));
    assert_eq!(step_after(&mut selector(Rule::default(), &[], &losses), 5, 99, ALONE), GENERIC);
}

#[test]
fn only_a_winner_that_has_gone_cold_gives_way() {
    let winners = [1, 2, 3, 4].map(|size| (size, Outcome::Won));
    let mut selector = selector(Rule::default(), &[(1, 1), (2, 1), (3, 1)], &winners);
    assert_eq!(step_after(&mut selector, 5, 99, ALONE), TRY);
    assert_eq!(step_after(&mut selector, 6, 99, ALONE), GENERIC);
    let steps = [1, 2, 3, 4].map(|size| selector.step(&[size], ALONE));
    assert_eq!(steps, [LOAD, LOAD, LOAD, GENERIC]);
}

#[test]
fn a_pinned_shape_keeps_its_code_even_past_a_verdict() {
    let pinned = Moment { is_pinned: true, ..ALONE };
    let mut selector = selector(Rule::default(), &[(5, 3)], &[]);
    assert_eq!(selector.step(&[5], pinned), GENERIC);
    selector.compiled(&[5], SECOND);
    assert_eq!(selector.step(&[5], pinned), Step::Time(Arm::Generic));
    assert_eq!(selector.step(&[5], ALONE), Step::Time(Arm::Variant(0)));
    for _ in 0..20 {
        selector.sample(&[5], Arm::Generic, 1);
        selector.sample(&[5], Arm::Variant(0), 2);
    }
    assert_eq!(
        (selector.step(&[5], pinned), selector.needs(0)),
        (Step::Run(Arm::Variant(0)), true)
    );
    assert_eq!((selector.step(&[5], ALONE), selector.needs(0)), (GENERIC, false));
}

#[test]
fn trials_see_through_noise() {
    let wins = |generic, variant, noise| {
        (0..200).filter(|seed| trial(generic, variant, noise, *seed).0).count()
    };
    assert!(wins(1000, 800, 100) >= 198);
    assert!(wins(1000, 850, 500) >= 185);
    assert!(wins(1000, 1000, 300) <= 4);
    assert_eq!(wins(1000, 990, 0), 0);
    assert_eq!(wins(1000, 1500, 300), 0);
}

#[test]
fn a_trial_cut_short_is_judged_only_if_plain() {
    let outcome = |variant_nanos, calls| {
        let mut selector = selector(Rule::default(), &[(5, 3)], &[]);
        selector.compiled(&[5], SECOND);
        for _ in 0..calls {
            selector.sample(&[5], Arm::Generic, 100);
            selector.sample(&[5], Arm::Variant(0), variant_nanos);
        }
        selector.conclude().pop().map(|(_, ended)| ended.verdict.outcome)
    };
    assert_eq!((outcome(50, 5), outcome(100, 5)), (Some(Outcome::Won), Some(Outcome::Lost)));
    assert_eq!((outcome(90, 5), outcome(50, 4)), (None, None));
}

#[test]
fn a_verdict_under_heavy_noise_is_kept_only_if_plain() {
    let kept = |generic, variant, noise| {
        (0..200).filter(|seed| trial(generic, variant, noise, *seed).1.is_some()).count()
    };
    assert!(kept(1000, 1000, 300) >= 190);
    assert!(kept(1000, 1000, 30_000) <= 20);
    assert!(kept(100_000, 1000, 30_000) >= 198);
}

#[test]
fn a_loss_expires_with_age_or_after_many_busy_runs_and_a_win_never() {
    const DAY: u64 = 86_400_000_000;
    let measured = 1000 * DAY;
    // Each process starts `apart` after the one before, and lasts for a day.
    let has_expired = |outcome, days: u64, processes: u64, apart: u64, seconds: u64| {
        let process = |number: u64| {
            let started_unix_micros = measured + 1 + number * apart;
            let (saved_unix_micros, nanos) = (started_unix_micros + DAY, seconds * SECOND);
            let snapshot = Snapshot { saved_unix_micros, nanos, ..Snapshot::default() };
            (WriterId { started_unix_micros, nonce: number }, Arc::new(snapshot))
        };
        let site = Site { traffic: (0..processes).map(process).collect(), ..Site::default() };
        let (generation, samples, generic_nanos, variant_nanos) = (measured, 16, 2, 2);
        let compile_nanos = 3 * SECOND;
        Verdict { generation, samples, outcome, generic_nanos, variant_nanos, compile_nanos }
            .has_expired(&site, measured + days * DAY)
    };
    assert!(!has_expired(Outcome::Lost, 29, 0, 0, 0) && has_expired(Outcome::Lost, 31, 0, 0, 0));
    assert!(has_expired(Outcome::Lost, 20, 8, 2 * DAY, 4));
    assert!(!has_expired(Outcome::Lost, 20, 7, 2 * DAY, 99));
    assert!(!has_expired(Outcome::Lost, 20, 8, 2 * DAY, 3));
    assert!(!has_expired(Outcome::Lost, 20, 8, 1, 99));
    assert!(!has_expired(Outcome::Won, 99, 8, 2 * DAY, 99));
}
