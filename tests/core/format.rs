//! Stored files keep opening, and damage never goes unnoticed.

use std::fs;

use serde_json::{Value, json};
use shapewise::{FormatError, Profile};

use crate::fixture;

fn format(number: u32) -> (Vec<u8>, String) {
    (
        fs::read(fixture(&format!("format-{number}.shapes"))).unwrap(),
        fs::read_to_string(fixture(&format!("format-{number}.json"))).unwrap(),
    )
}

/// Every value of `old` is in `new`, under the same name.
fn check_kept(old: &Value, new: &Value, path: &str) {
    match old {
        Value::Object(fields) => fields.iter().for_each(|(name, value)| match name.as_str() {
            "version" => {}
            // A family's count of prunes has no meaning any more.
            "generation" if fields.contains_key("versions") => assert_eq!(new[name], 0),
            "revision" => check_kept(value, &new["recency"], path),
            _ => check_kept(value, &new[name], &format!("{path}.{name}")),
        }),
        Value::Array(items) => {
            assert_eq!(items.len(), new.as_array().unwrap().len(), "{path}");
            items.iter().enumerate().for_each(|(at, item)| check_kept(item, &new[at], path));
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

#[test]
fn format_1_opens_whole() {
    let (bytes, json) = format(1);
    let profile = Profile::from_bytes(&bytes).unwrap();
    assert_eq!(profile, Profile::parse(json.as_bytes()).unwrap());
    check_kept(&json.parse().unwrap(), &profile.to_json().parse().unwrap(), "");
}

#[test]
fn what_format_1_kept_inside_strings_gets_fields_of_its_own() {
    let profile = Profile::parse(&fs::read(fixture("format-1-kernels.shapes")).unwrap()).unwrap();
    let json: Value = profile.to_json().parse().unwrap();
    let [tuned, triton] = [0, 1].map(|at| &json["functions"][at]["sites"][0]);
    assert_eq!(tuned["tunings"][0]["config"], "b=1");
    assert_eq!(tuned["tunings"][0]["trust"]["timed_at"], json!([8]));
    assert_eq!(triton["fingerprint"].as_str().unwrap().len(), 16);
    assert_eq!(triton["signature"], r#"[[["shape"],["str","a b"]],[]]"#);
}

#[test]
fn format_2_opens_whole_and_encodes_to_the_same_bytes() {
    let (bytes, json) = format(2);
    let profile = Profile::from_bytes(&bytes).unwrap();
    assert_eq!(profile, Profile::parse(json.as_bytes()).unwrap());
    assert_eq!(profile.to_json().trim(), json.trim());
    assert_eq!(profile.to_bytes().unwrap(), bytes);
}

#[test]
fn json_that_a_tool_read_as_doubles_is_the_same_profile() {
    fn through_doubles(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(through_doubles),
            Value::Object(fields) => fields.values_mut().for_each(through_doubles),
            Value::Number(number) if number.as_f64().unwrap().abs() > 9e15 => {
                *value = json!(number.as_f64());
            }
            _ => {}
        }
    }
    let wide_nonce = format(1).1.replacen("\"nonce\": 7", "\"nonce\": 18364758544493064721", 1);
    for json in [wide_nonce, format(2).1] {
        let mut rounded: Value = json.parse().unwrap();
        through_doubles(&mut rounded);
        assert_eq!(Profile::parse(rounded.to_string().as_bytes()), Profile::parse(json.as_bytes()));
    }
}

#[test]
fn every_flipped_bit_and_every_truncation_is_detected() {
    let (mut bytes, _) = format(2);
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
    let (bytes, json) = format(2);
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
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let error = Profile::parse(&utf16(&json, unit)).unwrap_err().to_string();
        assert!(
            error.contains("without a byte order mark") && error.contains("ambiguous"),
            "{error}"
        );
    }
}

#[test]
fn bad_json_is_refused_with_the_cause() {
    let (_, json) = format(2);
    for (text, cause) in [
        (json.replacen("\"sizes\"", "\"sises\"", 1), "unknown field `sises`"),
        (json.replacen("\"S(1)\"", "\"S(x)\"", 1), "has no valid `strides` at line"),
        (json.replacen("\"version\": 2", "\"version\": 3", 1), "newer"),
        (json.replacen("\"version\": 2", "\"version\": 2.0", 1), "expected u32 at line 3"),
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
