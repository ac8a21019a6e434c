//! Input past the limits, and pickles that ask for more than a profile.

use shapewise::{CodeId, FormatError, FrameStateSizeEntry, Number, Profile};

use crate::tensor;

/// A `.shapes` file with a good header around any body.
pub fn framed(version: u32, body: &[u8]) -> Vec<u8> {
    let fields = [&version.to_le_bytes()[..], &(body.len() as u64).to_le_bytes()].concat();
    let checksum = crc32fast::hash(&[&fields, body].concat());
    [b"\x89SHAPES\n", &fields[..], &checksum.to_le_bytes(), body].concat()
}

#[track_caller]
fn check_refused(bytes: &[u8], cause: &str) {
    let error = Profile::parse(bytes).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_shapes_file_past_a_limit_is_refused() {
    assert_eq!(Profile::parse(&framed(1, b"\x94\x00\x90\x90\x90")), Ok(Profile::new()));
    check_refused(&framed(3, b"anything"), "format 3");
    check_refused(&framed(1, &[0x91; 100_000]), "levels of nesting");
    check_refused(&framed(1, b"\x94\x00\xdd\xff\xff\xff\xff"), "decoded values");
    check_refused(&framed(1, b"\x94\x00\x90\x92\xfe\xcd\xff\xff\x90"), "dimensions");
    check_refused(&framed(1, b"\x94\x00\x90\x92\xfa\xcd\xff\xff\x90"), "bits in an integer");
    check_refused(&framed(1, b"\x94\x00\x90\x90\xdd\x00\x10\x00\x00"), "functions");
    let version = b"\x9a\x00\x00\x00\x00\x00\xc0\x00\x00\x00\xdd\x00\x80\x00\x00";
    let family = [b"\x94\x00\x90\x90\x91\x96\x00\xc0\x00\x90\x91", &version[..]].concat();
    check_refused(&framed(1, &family), "entries");
    let table = [b"\x94\x00\x90\xdd\x00\x60\x00\x00", &vec![0; 0x60_0000][..]].concat();
    check_refused(&framed(1, &table), "entries");

    // Each name repeats 60,000 bytes of the one before, in seven bytes.
    let first = [b"\x93\x00\x00\xc5\xea\x60", &[b'a'; 60_000][..]].concat();
    let names = [first, b"\x93\xcd\xea\x60\x00\xc4\x00".repeat(9_999)].concat();
    check_refused(
        &framed(1, &[b"\x94\x00\xdc\x27\x10", &names[..], b"\x90\x90"].concat()),
        "bytes of names",
    );
}

#[test]
fn json_past_a_limit_is_refused() {
    check_refused("{\"a\":".repeat(100_000).as_bytes(), "levels of nesting");
    check_refused(format!("{{\"sizes\": [{}1]}}", "1,".repeat(300)).as_bytes(), "dimensions");
    check_refused(
        format!("{{\"name\": \"{}\"}}", "a".repeat(70_000)).as_bytes(),
        "bytes in a name",
    );
    let versions = r#"{"line":1},"#.repeat(200_001);
    check_refused(format!(r#"{{"functions":[{{"versions":[{versions}"#).as_bytes(), "functions");
}

#[test]
fn what_could_not_be_read_back_is_not_written() {
    let huge = FrameStateSizeEntry::scalar(Number::from_le_bytes(&[1; 2000]));
    for (source, entry) in
        [("x".repeat(70_000), tensor(&[1])), ("x".into(), tensor(&[1; 300])), ("x".into(), huge)]
    {
        let mut profile = Profile::new();
        profile.record(&CodeId::new("f"), &source, &entry);
        assert!(matches!(profile.to_bytes(), Err(FormatError::TooLarge { .. })));
    }
}

#[test]
fn a_large_profile_passes_each_census() {
    let mut profile = Profile::new();
    for function in 0..30 {
        let id = CodeId::new(&format!("f{function}")).in_file("f.py", b"", function);
        for source in 0..1001 {
            profile.record(&id, &format!("{source:060}"), &tensor(&[source, 3]));
        }
    }
    let pickle = profile.to_torch_pickle("2.16".parse().unwrap());
    assert!(pickle.len() > 2 << 20);
    for bytes in [pickle, profile.to_json().into_bytes(), profile.to_bytes().unwrap()] {
        let read = Profile::parse(&bytes).unwrap();
        assert_eq!(read.functions().map(|(_, state)| state.entries().len()).sum::<usize>(), 30_030);
    }
}

#[test]
fn a_pickle_that_names_anything_else_is_refused() {
    check_refused(b"\x80\x04cos\nsystem\n\x8c\x04true\x85R.", "names `os.system`");
    check_refused(b"\x80\x04\x8c\x08builtins\x8c\x04eval\x93.", "names `builtins.eval`");
    check_refused(
        b"\x80\x04ctorch._dynamo.pgo\nos.system\n.",
        "names `torch._dynamo.pgo.os.system`",
    );
    check_refused(
        b"\x80\x04cbuiltins\ngetattr\nctorch._dynamo.pgo\nCodeId\n\x8c\x04make\x86R.",
        "getattr",
    );
    check_refused(b"\x80\x04(ios\nsystem\n.", "opcode");
    check_refused(b"\x80\x04}.", "a table of functions");
}

#[test]
fn a_pickle_past_a_limit_is_refused() {
    let pickle = |body: &[u8]| [b"\x80\x04", body, b"."].concat();
    check_refused(&pickle(&[b'('; 1000]), "levels of nesting");
    check_refused(&pickle(&[b"N", &[0x85; 1000][..]].concat()), "nests tuples");
    check_refused(&pickle(&[b"(", &[b'N'; 1000][..], b"t"].concat()), "dimensions");
    check_refused(&pickle(&[b'N'; 2_000_000]), "values on a pickle's stack");
    check_refused(&pickle(b"X\xff\xff\xff\x7f"), "bytes in a name");
    check_refused(&pickle(b"Nr\xff\xff\xff\x7f"), "memo");

    // These are no profiles, which only a reader that counts before it builds does not notice.
    let rows = |thousands| [b"(", &b"NN".repeat(1000)[..], b"u"].concat().repeat(thousands);
    check_refused(&pickle(&[b"N", &rows(2001)[..]].concat()), "200000 functions");
    check_refused(&pickle(&[b"NN", &rows(2001)[..]].concat()), "2000000 entries");
}
