use std::path::Path;

use shapewise::kernel::autotune::{CpuKernel, Element, Key, Options, Outcome, Output, Tuner};
use shapewise::{Config, Session};

use crate::scripted::{Scripted, in_memory, micros, options};

fn blocks() -> Vec<i64> {
    (0..24).map(|step| (8.0 * 1.25_f64.powi(step)) as i64).collect()
}

fn tuner(session: &Session, options: Options) -> Tuner<i64> {
    Tuner::with_options(session, "kernel", "source", blocks(), options).unwrap()
}

fn stored(folder: &Path) -> Session {
    Session::open(Config::new().with_job("job").unwrap().with_dir(folder))
}

/// 200 sizes, each once and then by Zipf's law.
fn traffic(seed: u64) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut sizes = random.choose_multiple(64..8192, 200);
    random.shuffle(&mut sizes);
    let repeated = |(rank, size): (usize, &i64)| vec![*size; 1 + 1000 / (rank + 1)];
    let mut calls: Vec<_> = sizes.iter().enumerate().flat_map(repeated).collect();
    random.shuffle(&mut calls);
    calls
}

#[test]
fn classes_cost_a_tenth_of_full_sweeps_lose_little_and_stay_put() {
    for seed in 0..4 {
        let run = |session: &Session, options| {
            let (tuner, mut kernel) = (tuner(session, options), Scripted::default());
            let time: f64 =
                traffic(seed).into_iter().map(|n| micros(n, kernel.call(&tuner, n))).sum();
            (kernel.runs, time)
        };
        let folder = tempfile::tempdir().unwrap();
        let (full_runs, best) =
            run(&in_memory(), options().with_exact_shapes(true).with_early_drop(false));
        let (runs, time) = run(&stored(folder.path()), options());
        assert_eq!(full_runs, 200 * 24 * 11);
        assert!(runs * 10 < full_runs && time < 1.1 * best, "{runs} {}", time / best);
        // Later runs have a plan, which the first lacked.
        for _ in 0..2 {
            assert_eq!(run(&stored(folder.path()), options()).0, 0);
        }
    }
}

#[test]
fn a_shape_that_comes_to_dominate_gets_its_own_config_in_a_later_run() {
    let session = in_memory();
    let shared = Scripted::default().call(&tuner(&session, options()), 1000);
    let (later, mut kernel) = (tuner(&session, options()), Scripted::default());
    let chosen: Vec<_> = (0..2000).map(|_| kernel.call(&later, 520)).collect();
    assert_eq!(chosen[1000], shared);
    assert!(micros(520, chosen[1999]) < micros(520, shared));
    assert_eq!(later.sweeps().iter().map(|sweep| &sweep.class).collect::<Vec<_>>(), ["n=520"]);
}

#[test]
fn results_are_kept_apart_by_source_device_and_compiler() {
    let session = in_memory();
    let sweeps = |source, device, compiler| {
        let tuner = Tuner::with_options(&session, "kernel", source, blocks(), options()).unwrap();
        let key = Key::new().with_size("n", 9).with_device(device).with_compiler(compiler);
        tuner.choose(&key, &mut Scripted { n: 9, ..Scripted::default() }).unwrap();
        tuner.sweeps().len()
    };
    for expected in [1, 0] {
        let cases =
            [("a", "H100", "1"), ("b", "H100", "1"), ("a", "A100", "1"), ("a", "H100", "2")];
        assert_eq!(
            cases.map(|(source, device, compiler)| sweeps(source, device, compiler)),
            [expected; 4]
        );
    }
}

#[test]
fn hosts_that_swept_apart_agree_once_joined() {
    let hosts = [in_memory(), in_memory()];
    for (session, n) in hosts.iter().zip([520, 1000]) {
        Scripted::default().call(&tuner(session, options()), n);
    }
    hosts[0].merge(hosts[1].profile());
    hosts[1].merge(hosts[0].profile());
    let mut kernel = Scripted::default();
    let [first, second] = hosts.map(|session| kernel.call(&tuner(&session, options()), 700));
    assert_eq!((first, kernel.timed), (second, 0));
}

#[test]
fn slow_configs_are_dropped_early_and_wrong_ones_are_outvoted() {
    let tuner =
        Tuner::with_options(&in_memory(), "kernel", "", vec![64, 1, 80, 128], options()).unwrap();
    let mut kernel = Scripted { wrong: vec![64], ..Scripted::default() };
    assert_eq!(kernel.call(&tuner, 512), 80);
    let mut sweep = tuner.sweeps().remove(0);
    assert!(matches!(sweep.trials[1].2, Outcome::Dropped(timing) if timing.calls == 2));
    sweep.elapsed = Default::default();
    insta::assert_snapshot!(sweep, @r"
    tuned kernel for [n=257..512] in 0.00ns: 4 configs, 1 failed
      * 80   522.6µs (522.6µs to 522.6µs, 5 calls)
        128  614.4µs (dropped after call 5)
        1    4.2ms (dropped after call 2)
        64   wrong: it differs from most configs: element 0 of y is -64, not 512
    ");
    assert_eq!(tuner.take_warnings().len(), 1);
}

#[test]
fn a_reference_overrules_every_config_and_then_nothing_is_stored() {
    let session = in_memory();
    let tuner = Tuner::with_options(&session, "double", "", vec![3_u8, 4], options()).unwrap();
    let values = vec![1_u8, 2];
    let mut kernel = CpuKernel::new(&values, 2, |factor: &u8, values| values[1] *= factor)
        .with_output(|values, ()| Output::new().with("x", Element::U8, values.clone()))
        .with_reference(|values| values[1] *= 2);
    insta::assert_snapshot!(tuner.choose(&Key::new().with_size("n", 2), &mut kernel).unwrap_err(), @r"
    every config of double for [n=2] failed:
      3: it differs from the reference: element 1 of x is 6, not 4
      4: it differs from the reference: element 1 of x is 8, not 4
    ");
    session.finish();
    assert!(session.profile().is_empty());
}

#[test]
fn timed_calls_rotate_over_restored_copies() {
    let tuner = Tuner::with_options(&in_memory(), "kernel", "", vec![1, 2], options()).unwrap();
    let (values, mut seen) = (vec![0_u8; 4096], Vec::new());
    let mut kernel = CpuKernel::new(&values, 4096, |_, values| {
        seen.push((values.as_ptr(), values[0]));
        values[0] += 1;
    });
    tuner.choose(&Key::new(), &mut kernel).unwrap();
    drop(kernel);
    assert!(seen.iter().all(|(address, first)| *address != values.as_ptr() && *first == 0));
    assert!(seen[4..].windows(2).all(|pair| pair[0].0 != pair[1].0));
}
