//! Which function is this?

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

const CONTINUATION_SUFFIX: &str = ".<resume>";

/// One version of one function, as run by one caller. Cheap to clone.
///
/// The path of the file is kept for display and takes no part in comparisons, so a profile
/// survives a move.
///
/// ```
/// use shapewise::CodeId;
///
/// let source = "def forward(x): ...";
/// let id = CodeId::new("model.Net.forward").in_file("model.py", source.as_bytes(), 1);
/// assert_eq!(id, CodeId::new("model.Net.forward").in_file("moved.py", source.as_bytes(), 1));
/// ```
#[derive(Clone, Debug)]
pub struct CodeId(pub(crate) Arc<CodeFields>);

#[derive(Clone, Debug)]
pub(crate) struct CodeFields {
    pub(crate) family: FamilyId,
    pub(crate) place: Place,
    pub(crate) body: u64,
    /// PyTorch's hash of the closure, where it means something outside one process.
    pub(crate) closure_hash: Option<i64>,
    /// The program that ran the function, as `name#hash`; empty if unknown.
    pub(crate) script: Arc<str>,
    pub(crate) file: Arc<str>,
}

/// What stays the same when a function's file is edited.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FamilyId {
    pub(crate) name: Arc<str>,
    /// `None` in a record imported from PyTorch, which matches any caller.
    pub(crate) caller: Option<Arc<str>>,
}

/// How PyTorch names a function.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    /// The file's CRC32 in hex, or its path if there is no such file.
    pub(crate) file_hash: Arc<str>,
    pub(crate) line: u32,
    pub(crate) function: Arc<str>,
}

impl CodeId {
    /// A function with this module and qualified name, which must be the same in every process.
    pub fn new(name: &str) -> Self {
        let function = name.rsplit('.').next().unwrap_or(name).into();
        Self(Arc::new(CodeFields {
            family: FamilyId { name: name.into(), caller: Some("".into()) },
            place: Place { file_hash: "".into(), line: 0, function },
            body: 0,
            closure_hash: None,
            script: "".into(),
            file: "".into(),
        }))
    }

    /// Says where the function stands. After an edit to `contents`, what varied in the old version
    /// starts dynamic in the new one, and the old static values are left behind.
    pub fn in_file(self, path: &str, contents: &[u8], line: u32) -> Self {
        let function = Arc::clone(&self.0.place.function);
        self.at(path, &format!("{:08x}", crc32fast::hash(contents)), line, &function)
    }

    /// Adds a fingerprint of the code that ignores line numbers and comments, to tell namesakes
    /// apart after an edit.
    pub fn with_body(self, fingerprint: u64) -> Self {
        self.edited(|fields| fields.body = fingerprint)
    }

    /// Says what a shared wrapper is running. Each caller has a record of its own, and until it
    /// has one it starts from the record with no caller.
    pub fn with_caller(self, caller: &str) -> Self {
        self.edited(|fields| fields.family.caller = Some(caller.into()))
    }

    /// Says which program ran the function. Batch sizes are often set there, so an edit to it
    /// counts as an edit to the function.
    #[doc(hidden)]
    pub fn with_script(self, name: &str, hash: u32) -> Self {
        self.edited(|fields| fields.script = format!("{name}#{hash:08x}").into())
    }

    /// Makes this the part of the function that resumes after a graph break. Its body is then a
    /// fingerprint of the statement that broke, and its line is that statement's.
    pub fn continuation(self) -> Self {
        let name = format!("{}{CONTINUATION_SUFFIX}", self.function_name());
        self.edited(|fields| fields.family.name = name.into())
    }

    /// Sets PyTorch's fields as PyTorch has them.
    #[doc(hidden)]
    pub fn at(self, path: &str, file_hash: &str, line: u32, function: &str) -> Self {
        self.edited(|fields| {
            fields.file = path.into();
            fields.place = Place { file_hash: file_hash.into(), line, function: function.into() };
        })
    }

    #[doc(hidden)]
    pub fn with_closure_hash(self, closure_hash: Option<i64>) -> Self {
        self.edited(|fields| fields.closure_hash = closure_hash)
    }

    /// A function as PyTorch's files know it.
    pub(crate) fn imported(file: Arc<str>, place: Place, closure_hash: Option<i64>) -> Self {
        let family = FamilyId { name: Arc::clone(&place.function), caller: None };
        Self(Arc::new(CodeFields { family, place, body: 0, closure_hash, script: "".into(), file }))
    }

    /// The module and qualified name.
    pub fn name(&self) -> &str {
        &self.0.family.name
    }

    /// What the function was running: empty for a plain function, `None` for a record imported
    /// from PyTorch.
    pub fn caller(&self) -> Option<&str> {
        self.0.family.caller.as_deref()
    }

    /// A path at which the file was seen.
    pub fn file(&self) -> &str {
        &self.0.file
    }

    /// The function's first line.
    pub fn line(&self) -> u32 {
        self.0.place.line
    }

    pub(crate) fn family(&self) -> &FamilyId {
        &self.0.family
    }

    pub(crate) fn place(&self) -> &Place {
        &self.0.place
    }

    pub(crate) fn body(&self) -> u64 {
        self.0.body
    }

    /// The texts that this version was compiled from: its file and its program.
    pub(crate) fn texts(&self) -> (&str, &str) {
        (&self.0.place.file_hash, &self.0.script)
    }

    /// What tells this version from the others of its family, in a tombstone.
    pub(crate) fn digest(&self) -> u64 {
        let Place { file_hash, line, function } = self.place();
        let closure = self.0.closure_hash.map(|hash| hash.to_string()).unwrap_or_default();
        let [line, body] = [u64::from(*line), self.body()].map(|number| number.to_string());
        super::digest([&**file_hash, &line, function, &body, &closure, &self.0.script])
    }

    pub(crate) fn script_name(&self) -> &str {
        self.0.script.rsplit_once('#').map_or("", |(name, _)| name)
    }

    pub(crate) fn is_continuation(&self) -> bool {
        self.name().ends_with(CONTINUATION_SUFFIX)
    }

    fn function_name(&self) -> &str {
        self.0.family.function_name()
    }

    fn edited(mut self, edit: impl FnOnce(&mut CodeFields)) -> Self {
        edit(Arc::make_mut(&mut self.0));
        self
    }

    fn identity(&self) -> (&FamilyId, &Place, u64, Option<i64>, &str) {
        (&self.0.family, &self.0.place, self.0.body, self.0.closure_hash, &self.0.script)
    }
}

impl FamilyId {
    /// What stands for it in the record of a run.
    pub(crate) fn digest(&self) -> u64 {
        super::digest([&*self.name].into_iter().chain(self.caller.as_deref()))
    }

    /// The name of the function, which its continuations share.
    fn function_name(&self) -> &str {
        self.name.strip_suffix(CONTINUATION_SUFFIX).unwrap_or(&self.name)
    }

    /// Whether records of this family can reach `other`. PyTorch's know only the last part of a name.
    pub(crate) fn may_stand_for(&self, other: &Self) -> bool {
        let function = other.function_name().rsplit('.').next().unwrap_or_default();
        let resumes = || other.name.ends_with(CONTINUATION_SUFFIX) && self.name.contains(function);
        self == other || (self.caller.is_none() && (*self.name == *function || resumes()))
    }

    /// Whether a user who types `query` means this function: the query is whole dotted parts of
    /// its name, or of something that its caller names.
    pub(crate) fn answers_to(&self, query: &str) -> bool {
        let ends_with_query = |name: &str| {
            name.strip_suffix(query).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let mut called = self.caller.as_deref().unwrap_or("").split([' ', '#']);
        !query.is_empty()
            && (ends_with_query(&self.name)
                || ends_with_query(self.function_name())
                || called.any(ends_with_query))
    }
}

impl PartialEq for CodeId {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for CodeId {}

impl Ord for CodeId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl PartialOrd for CodeId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for CodeId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for FamilyId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.caller.as_deref() {
            None => write!(out, "{} [imported]", self.name),
            Some("") => out.write_str(&self.name),
            Some(caller) => write!(out, "{} [{caller}]", self.name),
        }
    }
}

impl fmt::Display for CodeId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.family.fmt(out)?;
        if self.file().is_empty() {
            Ok(())
        } else {
            write!(out, " at {}:{}", self.file(), self.line())
        }
    }
}
