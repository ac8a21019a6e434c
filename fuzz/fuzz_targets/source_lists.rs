//! Source lists in and out, and the Redis URL.
#![no_main]

use shapewise::{CodeId, Config, Dynamism, FrameStateSizeEntry, Profile, SourceLists, Whitelist};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = Config::new().with_redis(text);
    if let Ok(lists) = SourceLists::new().with(Dynamism::Dynamic, text) {
        _ = (lists.lookup(text, None), lists.lookup("L['x']", Some(0)));
    }

    let mut profile = Profile::new();
    for value in [2, 3] {
        profile.record(&CodeId::new("f"), text, &FrameStateSizeEntry::scalar(value));
    }
    let exported = Whitelist::new(&profile, "2.16".parse().unwrap()).to_string();
    let lists = SourceLists::new().with(Dynamism::Dynamic, &exported).unwrap();
    assert!(lists.lookup(text, None).is_some());
    assert!(lists.lookup(&format!("{text}x"), None).is_none());
});
