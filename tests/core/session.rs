//! What a frontend is told, in memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use shapewise::Dynamism::{Dynamic, Static};
use shapewise::{CodeId, Config, Dynamism, FrameStateSizeEntry, Session};

use crate::{compile, tensor};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn id() -> CodeId {
    CodeId::new("m.f")
}

/// A new process that knows what `teach` observed.
fn taught(teach: impl FnOnce(&mut shapewise::Compile)) -> Session {
    let (teacher, session) = (Session::open(Config::new()), Session::open(Config::new()));
    teach(&mut teacher.compile(&id()));
    session.merge(teacher.profile());
    session
}

#[test]
fn an_observation_that_changes_nothing_allocates_nothing() {
    let session = Session::open(Config::new());
    let mut compile = session.compile(&id());
    let sightings = |n: i64| {
        [
            ("x", tensor(&[n, 16])),
            ("video", tensor(&[n, 3, 8, 9, 9])),
            ("rate", FrameStateSizeEntry::scalar(n as f64 / 8.0)),
        ]
    };
    for (source, entry) in [2, 9].into_iter().flat_map(sightings) {
        compile.observe(source, &entry);
    }
    let (repeats, before) = (sightings(5), ALLOCATIONS.get());
    assert!(
        repeats.iter().all(|(source, entry)| compile.observe(source, entry).entry().is_dynamic())
    );
    compile.observe("x", &FrameStateSizeEntry::tensor(&[6, 16], &[16, 1]));
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn only_what_this_process_compiled_is_excluded() {
    let session = taught(|compile| _ = compile.observe("x", &tensor(&[4, 16])));
    let mut compile = session.compile(&id());
    let first = compile.observe("x", &tensor(&[8, 16]));
    assert_eq!((first.size(0), first.excluded_sizes()), (Dynamism::Dynamic, None));
    let second = compile.observe("x", &tensor(&[8, 24]));
    assert_eq!(second.excluded_sizes(), Some(vec![None, Some(16)]));
    assert_eq!(second.changes()[0].to_string(), "size 1 is no longer always 16");
    assert_eq!(compile.observe("x", &tensor(&[9, 25])).excluded_sizes(), None);
}

/// A new process in whose profile the number `n` and the tensor `x` have varied.
fn varied() -> Session {
    taught(|compile| {
        for n in [2, 3] {
            compile.observe("n", &FrameStateSizeEntry::scalar(n));
            compile.observe("x", &tensor(&[n]));
        }
    })
}

fn ask(compile: &mut shapewise::Compile) -> (Dynamism, Dynamism) {
    (
        compile.observe("n", &FrameStateSizeEntry::scalar(2)).scalar(),
        compile.observe("x", &tensor(&[2])).size(0),
    )
}

#[test]
fn a_failed_compile_sets_numbers_aside_first_and_that_is_remembered() {
    let session = varied();
    let mut hopeless = session.compile(&id());
    assert_eq!((ask(&mut hopeless), hopeless.should_retry()), ((Dynamic, Dynamic), true));
    assert_eq!((ask(&mut hopeless), hopeless.should_retry()), ((Static, Dynamic), true));
    assert_eq!((ask(&mut hopeless), hopeless.should_retry()), ((Static, Static), false));

    let mut rescued = session.compile(&id());
    assert_eq!((ask(&mut rescued), rescued.should_retry()), ((Dynamic, Dynamic), true));
    ask(&mut rescued);
    rescued.succeeded();
    let next_run = Session::open(Config::new());
    next_run.merge(session.profile());
    assert_eq!(ask(&mut next_run.compile(&id())), (Static, Dynamic));
}

#[test]
fn a_compile_that_fails_for_good_leaves_no_trace() {
    let session = Session::open(Config::new());
    compile(&session, &id(), &[4, 8, 16]);
    let before = (session.profile(), session.summary());
    for id in [id(), CodeId::new("m.g")] {
        let mut failed = session.compile(&id);
        failed.observe("x", &tensor(&[4, 17]));
        failed.observe("y", &tensor(&[1]));
        session.publish();
        assert_eq!((session.profile(), session.summary()), before);
        assert!(!failed.should_retry());
    }
    assert_eq!((session.profile(), session.summary()), before);
    assert_eq!(compile(&session, &id(), &[4, 8, 16]), "4x8x16");
}

#[test]
fn a_collective_gives_every_rank_the_same_decisions() {
    let warm = taught(|compile| _ = compile.observe("x", &tensor(&[4, 16, 7])));
    let ranks = [(warm, [4, 16, 3]), (Session::open(Config::new()), [8, 16, 3])];
    let mut compiles: Vec<_> = ranks.iter().map(|(session, _)| session.compile(&id())).collect();
    let mut exchanged = Vec::new();
    for (compile, (_, sizes)) in compiles.iter_mut().zip(&ranks) {
        compile.propose("x", &tensor(sizes));
        exchanged.push(compile.proposals().unwrap());
    }
    for (compile, (_, sizes)) in compiles.iter_mut().zip(&ranks) {
        assert!(compile.accept(&[b"garbage"]).is_err());
        compile.accept(&exchanged).unwrap();
        let decision = compile.observe("x", &tensor(sizes));
        assert_eq!(decision.entry().to_string(), "tensor size=[?, 16, ?] stride=[S(1), S(2), 1]");
    }
}

#[test]
fn a_failed_compile_takes_nothing_from_one_that_succeeds_meanwhile() {
    let session = Session::open(Config::new());
    compile(&session, &id(), &[4, 16]);
    let mut failed = session.compile(&id());
    failed.observe("x", &tensor(&[4, 99]));
    assert_eq!(compile(&session, &id(), &[8, 16]), "?x16");
    assert!(!failed.should_retry());
    assert_eq!(compile(&session, &id(), &[5, 16]), "?x16");
}

/// One compile on each rank, after their exchange about `n` and `x`.
fn after_exchange(ranks: &[Session]) -> Vec<shapewise::Compile> {
    let mut compiles: Vec<_> = ranks.iter().map(|session| session.compile(&id())).collect();
    for compile in &mut compiles {
        compile.propose("n", &FrameStateSizeEntry::scalar(2));
        compile.propose("x", &tensor(&[2]));
    }
    let exchanged: Vec<_> = compiles.iter().map(|compile| compile.proposals().unwrap()).collect();
    compiles.iter_mut().for_each(|compile| compile.accept(&exchanged).unwrap());
    compiles
}

#[test]
fn after_a_collective_all_ranks_set_stored_facts_aside_alike() {
    let ranks = [varied(), Session::open(Config::new())];
    for mut compile in after_exchange(&ranks) {
        assert_eq!((ask(&mut compile), compile.should_retry()), ((Dynamic, Dynamic), true));
        assert_eq!((ask(&mut compile), compile.should_retry()), ((Static, Dynamic), true));
        assert_eq!((ask(&mut compile), compile.should_retry()), ((Static, Static), false));
    }
}

#[test]
fn ranks_decide_alike_when_one_distrusts_stored_numbers() {
    let ranks = [varied(), varied(), Session::open(Config::new())];
    let mut rescued = ranks[0].compile(&id());
    assert_eq!((ask(&mut rescued), rescued.should_retry()), ((Dynamic, Dynamic), true));
    ask(&mut rescued);
    rescued.succeeded();
    for group in [&ranks[..], &[ranks[0].clone(), Session::open(Config::new())]] {
        for mut compile in after_exchange(group) {
            assert_eq!(ask(&mut compile), (Static, Dynamic));
        }
    }
}

#[test]
fn threads_share_a_session_and_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new().with_job("threads").unwrap().with_dir(folder.path());
    let session = Session::open(config.clone());
    std::thread::scope(|scope| {
        for thread in 1..=8 {
            let session = &session;
            scope.spawn(move || {
                (0..20)
                    .for_each(|f| _ = compile(session, &CodeId::new(&format!("f{f}")), &[thread]))
            });
        }
    });
    let stored = Session::open(config).profile();
    assert_eq!(stored, session.profile());
    assert_eq!(
        stored.functions().filter(|(_, state)| state.get("x").unwrap().is_dynamic()).count(),
        20
    );
}
