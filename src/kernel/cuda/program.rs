//! CUDA C++ with its options: all that decides a cubin but the target and the compiler.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use once_cell::sync::Lazy;
use regex::Regex;

/// One kernel of a CUDA C++ source, and the options to compile it with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub(super) source: String,
    pub(super) entry: String,
    pub(super) file: PathBuf,
    pub(super) options: Vec<String>,
}

impl Program {
    /// The kernel `entry` of `source`. It may be qualified or a template, as in `ops::scale<float>`.
    pub fn new(source: impl Into<String>, entry: &str) -> Self {
        let (source, entry) = (source.into(), entry.into());
        Self { source, entry, file: "kernel.cu".into(), options: Vec::new() }
    }

    /// Says where the source came from, for the compiler's messages and for headers beside it.
    pub fn in_file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: path.into(), ..self }
    }

    /// Adds one of NVRTC's options, such as `--use_fast_math` or `-Iinclude`.
    pub fn with_option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// The source, entry and options, but not where the file lies. Stored tunings are found by a
    /// hash of this text, so its spelling never changes.
    pub(crate) fn identity(&self) -> String {
        let quoted = |text: &String| serde_json::json!(text).to_string();
        let options = self.options.iter().map(quoted).collect::<Vec<_>>().join(", ");
        let (source, entry) = (quoted(&self.source), quoted(&self.entry));
        format!(r#"Program {{ source: {source}, entry: {entry}, file: "", options: [{options}] }}"#)
    }

    /// Defines a macro.
    pub fn with_define(self, name: &str, value: impl Display) -> Self {
        self.with_option(format!("-D{name}={value}"))
    }

    /// The CUDA C++.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The kernel's name.
    pub fn entry(&self) -> &str {
        &self.entry
    }

    /// The macros by name and then the other options, so that the order in which they were added
    /// does not miss the cache. Those that bear on one macro keep their order.
    pub(super) fn ordered_options(&self) -> Vec<String> {
        fn macro_name(option: &str) -> Option<&str> {
            let rest = option.strip_prefix("-D").or(option.strip_prefix("-U"))?;
            rest.split(['=', '(']).next().filter(|name| !name.is_empty())
        }
        let mut options = self.options.clone();
        options.sort_by_cached_key(|option| macro_name(option).map(String::from).ok_or(()));
        options
    }

    /// The contents of every header that the program may read, but for the compiler's own. `None`
    /// if a macro names one, since only the preprocessor could tell which.
    pub(super) fn headers(&self) -> Option<Vec<Vec<u8>>> {
        let search = self.option_values(&["--include-path", "-I"]);
        let beside = |path: &Path| path.parent().unwrap_or(Path::new("")).to_path_buf();
        let mut names = self.option_values(&["--pre-include", "-include"]);
        names.extend(included(&self.source)?);
        let mut pending = vec![(beside(&self.file), names)];
        let (mut seen, mut headers) = (BTreeSet::new(), Vec::new());
        while let Some((folder, names)) = pending.pop() {
            let own = [folder, beside(&self.file)];
            for name in names {
                for path in own.iter().chain(&search).map(|folder| folder.join(&name)) {
                    if path.is_file() && seen.insert(path.canonicalize().ok()?) {
                        let bytes = std::fs::read(&path).ok()?;
                        pending.push((beside(&path), included(&String::from_utf8_lossy(&bytes))?));
                        headers.push(bytes);
                    }
                }
            }
        }
        Some(headers)
    }

    /// The values of an option, be they joined to it, after `=` or a space, or the next option.
    fn option_values(&self, spellings: &[&str]) -> Vec<PathBuf> {
        let value = |(position, option): (usize, &String)| {
            let rest = spellings.iter().find_map(|flag| option.trim().strip_prefix(flag))?;
            match rest.trim_start_matches(['=', ' ']) {
                "" => self.options.get(position + 1).map(PathBuf::from),
                joined => Some(joined.into()),
            }
        };
        self.options.iter().enumerate().filter_map(value).collect()
    }
}

fn included(text: &str) -> Option<Vec<PathBuf>> {
    static INCLUDE: Lazy<Regex> = Lazy::new(|| {
        Regex::new(r#"(?m)^[ \t]*#[ \t]*include(?:_next)?\b[ \t]*(?:["<]([^">\n]+)[">])?"#)
            .expect("the pattern is valid")
    });
    INCLUDE.captures_iter(text).map(|found| Some(found.get(1)?.as_str().into())).collect()
}
