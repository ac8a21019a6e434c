//! Which stored records reach a function, after edits and behind shared wrappers.

use shapewise::{CodeId, Config, FrameStateSizeEntry, Profile, Session};

use crate::compile;

/// A new process that starts from `profile`.
fn restarted(profile: Profile) -> Session {
    let session = Session::open(Config::new());
    session.merge(profile);
    session
}

/// The profile of a run in which each function saw these batch sizes.
fn after(runs: &[(&CodeId, &[i64])]) -> Profile {
    let session = Session::open(Config::new());
    for (id, batches) in runs {
        batches.iter().for_each(|batch| _ = compile(&session, id, &[*batch, 16]));
    }
    session.profile()
}

fn function(name: &str, text: &str, line: u32, body: u64) -> CodeId {
    CodeId::new(name).in_file("model.py", text.as_bytes(), line).with_body(body)
}

#[test]
fn the_same_code_takes_the_whole_entry_and_an_edit_only_what_varied() {
    let old = function("m.f", "old", 1, 1);
    let profile = after(&[(&old, &[4, 8])]);
    assert_eq!(compile(&restarted(profile.clone()), &old, &[4, 32]), "?x?");
    assert_eq!(
        compile(&restarted(profile.clone()), &function("m.f", "new", 5, 2), &[4, 32]),
        "?x32"
    );
    assert_eq!(compile(&restarted(profile), &function("m.g", "new", 1, 1), &[4, 16]), "4x16");
}

#[test]
fn an_edit_to_the_program_counts_but_another_program_shares_everything() {
    let run_by = |script, hash| function("library.f", "same", 1, 1).with_script(script, hash);
    let profile = after(&[(&run_by("train.py", 1), &[32])]);
    assert_eq!(compile(&restarted(profile.clone()), &run_by("train.py", 2), &[64, 16]), "64x16");
    assert_eq!(compile(&restarted(profile), &run_by("serve.py", 3), &[64, 16]), "?x16");
}

#[test]
fn an_edit_does_not_make_a_number_of_a_tensor_dynamic() {
    let session = restarted(after(&[(&function("m.f", "old", 1, 1), &[4, 8])]));
    let mut edited = session.compile(&function("m.f", "new", 1, 1));
    assert!(!edited.observe("x", &FrameStateSizeEntry::scalar(3)).entry().is_dynamic());
}

#[test]
fn namesakes_are_told_apart_by_their_bodies() {
    let lambda = |text, line, body| function("m.<lambda>", text, line, body);
    let profile = after(&[(&lambda("old", 1, 10), &[4, 8]), (&lambda("old", 2, 20), &[4])]);
    let session = restarted(profile);
    assert_eq!(compile(&session, &lambda("new", 1, 20), &[4, 16]), "4x16");
    assert_eq!(compile(&session, &lambda("new", 2, 30), &[4, 16]), "4x16");
    assert_eq!(compile(&session, &lambda("new", 3, 10), &[4, 16]), "?x16");
}

#[test]
fn a_continuation_whose_statement_changed_is_placed_by_its_neighbours() {
    let resume = |text, line, body| function("m.f", text, line, body).continuation();
    let old = [resume("old", 2, 1), resume("old", 4, 2), resume("old", 6, 3)];
    let session = restarted(after(&[(&old[0], &[4]), (&old[1], &[4, 8]), (&old[2], &[4])]));
    let new = [resume("new", 5, 1), resume("new", 9, 7), resume("new", 12, 8)];
    assert_eq!(new.map(|id| compile(&session, &id, &[4, 16])), ["4x16", "?x16", "4x16"]);
}

#[test]
fn callers_share_what_varied_with_new_callers_only() {
    let caller = |name| function("library.wrapper", "text", 1, 1).with_caller(name);
    let session = restarted(after(&[(&caller("Fixed"), &[2]), (&caller("Varying"), &[4, 8])]));
    assert_eq!(compile(&session, &caller("Fixed"), &[2, 16]), "2x16");
    assert_eq!(compile(&session, &caller("New"), &[3, 99]), "?x99");
}

#[test]
fn telling_callers_apart_costs_a_bounded_number_of_compiles() {
    let session = Session::open(Config::new());
    let compiled = |batch: i64| {
        compile(&session, &CodeId::new("wrapper").with_caller(&batch.to_string()), &[batch])
    };
    assert_eq!((1..=11).map(compiled).collect::<Vec<_>>().join(" "), "1 2 3 4 5 6 7 8 9 ? ?");
    assert!(session.profile().functions().all(|(_, state)| !state.get("x").unwrap().is_dynamic()));
}

#[test]
fn an_imported_record_matches_any_caller_until_it_is_forgotten() {
    let id = function("m.Net.forward", "text", 3, 1).with_caller("m.Net");
    let pickle = after(&[(&id, &[4, 8])]).to_torch_pickle("2.16".parse().unwrap());
    let imported = Profile::parse(&pickle).unwrap();
    let session = restarted(imported.clone());
    assert_eq!(compile(&session, &id, &[4, 16]), "?x16");

    let mut profile = session.profile();
    assert_eq!(profile.forget_function("Net.forward"), 2);
    profile.merge(&imported);
    let session = restarted(profile.clone());
    session.adopt(&imported);
    assert_eq!(compile(&session, &id, &[4, 16]), "4x16");
    profile.import(&imported);
    assert_eq!(compile(&restarted(profile), &id, &[4, 16]), "?x16");
}

#[test]
fn a_sticky_profile_is_blocked_by_forget_and_not_by_prune() {
    let (old, new) = (function("m.f", "old", 1, 1), function("m.f", "new", 1, 1));
    let ours = after(&[(&new, &[4, 8])]);
    let stock = Profile::parse(&ours.to_torch_pickle("2.16".parse().unwrap())).unwrap();
    type Removal = fn(&mut Profile) -> usize;
    let removals: [(Removal, &str); 3] = [
        (Profile::prune, "?x16"),
        (|profile| profile.forget_function("f"), "4x16"),
        (|profile| profile.forget_source(None, "x"), "4x16"),
    ];
    for (remove, expected) in removals {
        for sticky in [&ours, &stock] {
            let mut profile = after(&[(&old, &[4]), (&new, &[4])]);
            assert!(remove(&mut profile) > 0);
            let session = restarted(profile);
            session.adopt(sticky);
            assert_eq!(compile(&session, &new, &[4, 16]), expected);
        }
    }
}

#[test]
fn an_imported_record_is_pruned_with_the_version_that_it_warmed() {
    let (old, new) = (function("m.f", "old", 1, 1), function("m.f", "new", 1, 1));
    let pickle = after(&[(&old, &[4, 8])]).to_torch_pickle("2.16".parse().unwrap());
    let session = restarted(Profile::parse(&pickle).unwrap());
    compile(&session, &old, &[4, 16]);
    assert_eq!(session.profile().prune(), 0);
    assert_eq!(compile(&session, &new, &[4, 16]), "?x16");
    let mut profile = session.profile();
    assert_eq!(profile.prune(), 2);
    assert_eq!(profile.functions().map(|(id, _)| id).collect::<Vec<_>>(), [&new]);
}

#[test]
fn prune_keeps_the_version_that_ran_last_even_after_a_revert() {
    let (first, second) = (function("m.f", "first", 1, 1), function("m.f", "second", 1, 1));
    let mut profile = Profile::new();
    for id in [&first, &second, &first] {
        let session = restarted(profile);
        compile(&session, id, &[4, 16]);
        profile = session.profile();
    }
    let stale = profile.clone();
    let forgets: [fn(&mut Profile) -> usize; 2] =
        [|p| p.forget_function("f"), |p| p.forget_source(None, "x")];
    for forget in forgets {
        let (mut forgotten, mut pruned_elsewhere) = (stale.clone(), stale.clone());
        assert!(forget(&mut forgotten) > 0 && pruned_elsewhere.prune() > 0);
        forgotten.merge(&pruned_elsewhere);
        assert!(forgotten.functions().all(|(_, state)| state.get("x").is_none()));
    }
    assert_eq!((profile.prune(), profile.prune()), (1, 0));
    profile.merge(&stale);
    assert_eq!(profile.functions().map(|(id, _)| id).collect::<Vec<_>>(), [&first]);
}
