//! Splits CUDA C++ into words and marks, without preprocessing it.

use std::ops::Range;

use once_cell::sync::Lazy;
use regex::Regex;

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    pub(super) start: usize,
}

impl Token<'_> {
    pub(super) fn span(&self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    pub(super) fn is_word(&self) -> bool {
        self.text.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
    }

    pub(super) fn is_directive(&self) -> bool {
        self.text.starts_with('#')
    }
}

/// The code, in which a literal or a preprocessor directive is one token, and the comments.
pub(super) fn split(source: &str) -> (Vec<Token<'_>>, Vec<Token<'_>>) {
    static TOKEN: Lazy<Regex> = Lazy::new(|| {
        let forms = [
            r"//(?:\\\r?\n|[^\n])*",
            r"/\*(?s:.*?)\*/",
            r"#(?:\\\r?\n|/\*(?s:.*?)\*/|[^\n])*",
            r#"R"\((?s:.*?)\)""#,
            r#""(?:\\(?s:.)|[^"\\\n])*""#,
            r"'(?:\\.|[^'\\\n])*'",
            r"\d[\w'.]*",
            r"\w+",
            r"\S",
        ];
        Regex::new(&forms.join("|")).expect("the pattern is valid")
    });
    let tokens = TOKEN.find_iter(source);
    let tokens = tokens.map(|found| Token { text: found.as_str(), start: found.start() });
    tokens.partition(|token| !token.text.starts_with("//") && !token.text.starts_with("/*"))
}

/// The position of the bracket that closes the one at `open`.
pub(super) fn closing(tokens: &[Token<'_>], open: usize) -> Option<usize> {
    let opener = tokens.get(open)?.text;
    let closer = if opener == "(" { ")" } else { "}" };
    let mut depth = 0_usize;
    (open..tokens.len()).find(|&position| {
        depth += usize::from(tokens[position].text == opener);
        depth -= usize::from(tokens[position].text == closer);
        depth == 0
    })
}

/// Splits a list at the commas that are in no brackets.
pub(super) fn items<'a, 'b>(list: &'a [Token<'b>]) -> impl Iterator<Item = &'a [Token<'b>]> {
    let mut depth = 0_usize;
    list.split(move |token| {
        match token.text {
            "(" | "[" | "{" | "<" => depth += 1,
            ")" | "]" | "}" | ">" => depth = depth.saturating_sub(1),
            _ => {}
        }
        token.text == "," && depth == 0
    })
}
