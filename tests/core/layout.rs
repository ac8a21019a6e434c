//! The layout table of `docs/architecture.md` is true.

use std::fs;
use std::path::Path;

/// Imports point down this list, never up.
const LAYERS: [&str; 10] =
    ["cli", "kernel", "session", "store", "files", "format", "plan", "profile", "lattice", "text"];

/// What a layer must not know, beyond the layers above it.
const FORBIDDEN: [(&str, &[&str]); 6] = [
    ("kernel", &["crate::store"]),
    ("store", &["Profile", "crate::format", "crate::plan", "crate::profile"]),
    ("format", &["std::fs", "std::env"]),
    ("plan", &["std::fs", "std::env", "Session"]),
    ("profile", &["std::fs", "std::env"]),
    ("lattice", &["std::fs", "std::env", "CodeId"]),
];

fn check(path: &Path, forbidden: &[String]) -> usize {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|it| check(&it.unwrap().path(), forbidden)).sum();
    }
    let text = fs::read_to_string(path).unwrap();
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let found = forbidden.iter().find(|name| line.contains(*name));
        assert_eq!(found, None, "{}: {line}", path.display());
    }
    1
}

#[test]
fn no_layer_knows_what_it_must_not() {
    for (position, layer) in LAYERS.iter().enumerate() {
        let above = LAYERS[..position].iter().map(|name| format!("crate::{name}"));
        let own = FORBIDDEN.iter().filter(|(name, _)| name == layer).flat_map(|(_, all)| *all);
        let forbidden: Vec<_> = above.chain(own.map(ToString::to_string)).collect();
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer);
        assert!(
            check(&if path.is_dir() { path } else { path.with_extension("rs") }, &forbidden) > 0
        );
    }
}
