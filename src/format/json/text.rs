//! JSON as editors and shells save it, and the limits on it.

use std::borrow::Cow;

use crate::format::{FormatError, limits};

// How many brackets are open around the fields of these.
const VERSION_DEPTH: usize = 5;
const ENTRY_DEPTH: usize = 7;

/// The text of a JSON object, in UTF-8 or as its byte order mark says, or `None` if the bytes do
/// not start like one.
pub(crate) fn decode_text(bytes: &[u8]) -> Option<Result<Cow<'_, str>, FormatError>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let start = text.trim_start_matches(['\0', ' ', '\t', '\r', '\n']).strip_prefix('{')?;
    Some(if start.starts_with('\0') || text.starts_with('\0') {
        Err(FormatError::damaged(
            "its text has zero bytes, as UTF-16 without a byte order mark does; that encoding is \
             ambiguous, so save the file as UTF-8",
        ))
    } else if is_malformed {
        Err(FormatError::damaged(format!("its text is not valid {}", encoding.name())))
    } else {
        Ok(text)
    })
}

/// Measures a document without building anything. Its syntax is the parser's concern.
pub(super) fn check_limits(text: &str) -> Result<(), FormatError> {
    // For each open bracket: its commas so far, and whether it holds a list of dimensions.
    let mut open: Vec<(usize, bool)> = Vec::new();
    let (mut values, mut functions, mut entries, mut last_string) = (0, 0, 0, &b""[..]);
    let mut rest = text.as_bytes();
    while let Some(byte) = rest.split_off_first() {
        match byte {
            b'"' => {
                let (length, least_decoded) = measure_string(rest);
                // PyTorch's envelope holds a whole pickle in one string.
                let is_pickle = last_string == b"data" && open.len() == 1;
                if !is_pickle && last_string != b"payload" {
                    limits::NAME_BYTES.check(least_decoded)?;
                }
                last_string = rest.get(..length).unwrap_or(rest);
                rest = rest.get(length + 1..).unwrap_or_default();
            }
            b'[' | b'{' => {
                let is_inside_part = open.last().is_some_and(|(_, is_part)| *is_part);
                open.push((
                    0,
                    is_inside_part || matches!(last_string, b"scalar" | b"sizes" | b"strides"),
                ));
                limits::NESTING.check(open.len())?;
            }
            b':' => {
                functions += usize::from(open.len() == VERSION_DEPTH && last_string == b"line");
                entries += usize::from(open.len() == ENTRY_DEPTH && last_string == b"source");
                limits::FUNCTIONS.check(functions).and(limits::ENTRIES.check(entries))?;
            }
            b']' | b'}' => (_, last_string) = (open.pop(), b""),
            b',' => {
                (values, last_string) = (values + 1, b"");
                limits::VALUES.check(values)?;
                if let Some((commas, true)) = open.last_mut() {
                    *commas += 1;
                    limits::DIMENSIONS.check(*commas + 1)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// The bytes up to a string's closing quote, and the fewest that they can decode to.
fn measure_string(rest: &[u8]) -> (usize, usize) {
    let (mut length, mut decoded) = (0, 0);
    loop {
        length += match rest.get(length..) {
            None | Some([] | [b'"', ..]) => return (length, decoded),
            Some([b'\\', b'u', ..]) => 6,
            Some([b'\\', ..]) => 2,
            Some(_) => 1,
        };
        decoded += 1;
    }
}
