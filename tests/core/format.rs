//! Stored files keep opening, and damage never goes unnoticed.

use std::fs;

use shapewise::{FormatError, Profile};

use crate::fixture;

fn format_1() -> (Vec<u8>, String) {
    (
        fs::read(fixture("format-1.shapes")).unwrap(),
        fs::read_to_string(fixture("format-1.json")).unwrap(),
    )
}

#[test]
fn format_1_opens_whole_and_encodes_to_the_same_bytes() {
    let (bytes, json) = format_1();
    let profile = Profile::from_bytes(&bytes).unwrap();
    assert_eq!(profile, Profile::parse(json.as_bytes()).unwrap());
    assert_eq!(profile.to_json().trim(), json.trim());
    assert_eq!(profile.to_bytes().unwrap(), bytes);
}

#[test]
fn every_flipped_bit_and_every_truncation_is_detected() {
    let (mut bytes, _) = format_1();
    for bit in 0..bytes.len() * 8 {
        bytes[bit / 8] ^= 1 << (bit % 8);
        let outcome = Profile::parse(&bytes);
        assert!(!matches!(outcome, Ok(_) | Err(FormatError::Newer { .. })), "bit {bit}");
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
    assert_eq!(Profile::parse(&[]), Err(FormatError::Empty));
    for length in 1..bytes.len() {
        assert_eq!(Profile::parse(&bytes[..length]), Err(FormatError::Truncated), "{length} bytes");
    }
}

#[test]
fn json_imports_however_an_editor_saved_it() {
    let (bytes, json) = format_1();
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    let mut reordered: serde_json::Value = serde_json::from_str(&json).unwrap();
    let functions = reordered["functions"].as_array_mut().unwrap();
    functions.reverse();
    for version in
        functions.iter_mut().flat_map(|function| function["versions"].as_array_mut().unwrap())
    {
        version["entries"].as_array_mut().unwrap().reverse();
    }
    let variants = [
        ("BOM and CRLF", format!("\u{feff}\r\n{}", json.replace('\n', "\r\n")).into_bytes()),
        ("tabs", json.replace("  ", "\t").into_bytes()),
        ("UTF-16 LE", utf16(&format!("\u{feff}{json}"), u16::to_le_bytes)),
        ("UTF-16 BE", utf16(&format!("\u{feff}{json}"), u16::to_be_bytes)),
        ("UTF-16 with no BOM", utf16(&json, u16::to_le_bytes)),
        ("capitals", json.replace("\"unset\"", "\" UNSET \"").into_bytes()),
        ("reordered and on one line", reordered.to_string().into_bytes()),
    ];
    for (name, variant) in variants {
        assert_eq!(
            Profile::parse(&variant).and_then(|p| p.to_bytes()),
            Ok(bytes.clone()),
            "{name}"
        );
    }
}

#[test]
fn bad_json_is_refused_with_the_cause() {
    let (_, json) = format_1();
    for (text, cause) in [
        (json.replacen("\"sizes\"", "\"sises\"", 1), "unknown field `sises`"),
        (json.replacen("\"S(1)\"", "\"S(x)\"", 1), "has no valid `strides` at line"),
        (json.replacen("\"version\": 1", "\"version\": 2", 1), "newer"),
        (json.replacen("\"version\": 1", "\"version\": 1.0", 1), "expected u32 at line 3"),
        (json[..json.len() / 2].into(), "truncated"),
        ("{\"name\": \"left-pad\", \"version\": \"1.0\"}".into(), "not the JSON of"),
        ("name,size\n".into(), "not a .shapes file"),
    ] {
        let error = Profile::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn real_pickles_of_each_release_open() {
    for release in ["2.8", "2.11", "2.16"] {
        let pickle = fs::read(fixture(&format!("code_state_torch-{release}.pkl"))).unwrap();
        let rendered = Profile::parse(&pickle).unwrap().to_string();
        let expected =
            fs::read_to_string(fixture(&format!("code_state_torch-{release}.txt"))).unwrap();
        let entries = |text: &str| {
            let mut lines: Vec<String> =
                text.lines().filter(|line| line.starts_with("  ")).map(Into::into).collect();
            lines.sort();
            lines
        };
        assert!(entries(&expected).len() > 10);
        assert_eq!(entries(&rendered), entries(&expected), "{release}");
        for length in 0..pickle.len() {
            assert!(Profile::parse(&pickle[..length]).is_err(), "{release} cut to {length}");
        }
    }
}
