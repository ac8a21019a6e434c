//! What must hold of whatever a parser accepts.

use shapewise::{Config, FrameStateSizeEntry, Profile, Session, Whitelist};

/// Parses `bytes`, and puts an accepted profile through everything that uses one.
pub fn parse_and_use(bytes: &[u8]) {
    let Ok(profile) = Profile::parse(bytes) else { return };
    let Ok(encoded) = profile.to_bytes() else { return };
    assert_eq!(Profile::from_bytes(&encoded).as_ref(), Ok(&profile));
    assert_eq!(Profile::parse(profile.to_json().as_bytes()).as_ref(), Ok(&profile));
    assert!(!profile.clone().merge(&profile));

    let release = "2.16".parse().unwrap();
    Profile::parse(&profile.to_torch_pickle(release)).unwrap();
    _ = (profile.to_string(), Whitelist::new(&profile, release).to_string());
    _ = shapewise::plan::Plan::new(&profile);

    let session = Session::open(Config::new());
    session.merge(profile.clone());
    for (id, state) in profile.functions() {
        for edited in
            [id.clone(), id.clone().in_file("", b"edited", 3), id.clone().with_caller("new")]
        {
            let mut compile = session.compile(&edited);
            for (source, entry) in state.entries() {
                compile.observe(source, entry);
                _ = compile
                    .observe(source, &FrameStateSizeEntry::tensor(&[2, 3], &[3, 1]))
                    .excluded_sizes();
            }
        }
    }
    let mut pruned = session.profile();
    pruned.prune();
    assert!(!pruned.merge(&profile));
}
