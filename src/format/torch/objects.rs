//! The values of a pickle, and what the classes of PyTorch's format mean.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::MODULE;
use crate::format::{FormatError, limits};
use crate::lattice::{DimList, FrameStateSizeEntry, Join, Number, Scalar, Size, Stride};
use crate::profile::{CodeId, CodeState, Place, Profile};

/// No class of the format has more than five fields; the rest is room for later releases.
const MOST_FIELDS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    None,
    Int(i64),
    Float(f64),
    /// A range of the pickle's bytes.
    BigInt {
        start: u32,
        length: u32,
    },
    /// A range of the pickle's bytes.
    Text {
        start: u32,
        length: u32,
    },
    /// A range of `Heap::items`.
    Tuple {
        start: u32,
        length: u32,
    },
    Class(Class),
    Unset,
    Dynamic,
    /// A position in `Heap::objects`.
    Object(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    DefaultDict,
    CodeId,
    CodeState,
    Entry,
    InferStride,
    AutoUnset,
    AutoDynamic,
    /// Early releases of Python 3.11 pickle an enum's member as `getattr(Enum, "token")`.
    MemberOfEnum,
}

impl Class {
    pub(super) fn named(module: &[u8], name: &[u8]) -> Result<Self, FormatError> {
        let (module, name) = (String::from_utf8_lossy(module), String::from_utf8_lossy(name));
        Ok(match (&*module, &*name) {
            ("collections", "defaultdict") => Self::DefaultDict,
            ("builtins", "getattr") => Self::MemberOfEnum,
            (MODULE, "CodeId") => Self::CodeId,
            (MODULE, "CodeState") => Self::CodeState,
            (MODULE, "FrameStateSizeEntry") => Self::Entry,
            (MODULE, "InferStride") => Self::InferStride,
            (MODULE, "AutoUnset") => Self::AutoUnset,
            (MODULE, "AutoDynamic") => Self::AutoDynamic,
            _ => return Err(refused(format!("it names `{module:.100}.{name:.100}`"))),
        })
    }
}

enum Object {
    /// An instance that awaits its fields.
    Blank(Class),
    /// A plain dict, which is only ever an instance's fields. A range of `Heap::fields`.
    Fields {
        start: u32,
        length: u32,
    },
    /// A `defaultdict`: of functions, or of one function's sources.
    Table(Vec<[Value; 2]>),
    CodeId(CodeId),
    /// The position of its table.
    CodeState(u32),
    Entry(Arc<FrameStateSizeEntry>),
    InferStride(u32),
}

pub(super) struct Heap<'a> {
    bytes: &'a [u8],
    items: Vec<Value>,
    fields: Vec<[Value; 2]>,
    objects: Vec<Object>,
    entries: HashSet<Arc<FrameStateSizeEntry>>,
    /// By start, so that a name which the pickle shares is copied once.
    names: HashMap<u32, Arc<str>>,
    rows: usize,
    spent: usize,
}

pub(super) fn refused(problem: impl Into<String>) -> FormatError {
    FormatError::Refused(problem.into())
}

fn misplaced(expected: &str) -> FormatError {
    refused(format!("something else stands in the place of {expected}"))
}

impl<'a> Heap<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        let (items, fields, objects, entries, names) = Default::default();
        Self { bytes, items, fields, objects, entries, names, rows: 0, spent: 0 }
    }

    /// Counts memory that is about to be kept.
    pub(super) fn spend(&mut self, values: usize) -> Result<(), FormatError> {
        self.spent += values;
        limits::VALUES.check(self.spent)
    }

    pub(super) fn text(&self, value: Value) -> Result<&'a [u8], FormatError> {
        let Value::Text { start, length } = value else { return Err(misplaced("a name")) };
        Ok(&self.bytes[start as usize..][..length as usize])
    }

    pub(super) fn new_tuple(&mut self, items: &[Value]) -> Result<Value, FormatError> {
        limits::DIMENSIONS.check(items.len())?;
        if items.iter().any(|item| matches!(item, Value::Tuple { .. })) {
            return Err(refused("it nests tuples"));
        }
        self.spend(items.len())?;
        let tuple = Value::Tuple { start: self.items.len() as u32, length: items.len() as u32 };
        self.items.extend_from_slice(items);
        Ok(tuple)
    }

    pub(super) fn new_fields(&mut self) -> Result<Value, FormatError> {
        self.add(Object::Fields { start: 0, length: 0 })
    }

    pub(super) fn call(&mut self, class: Value, arguments: Value) -> Result<Value, FormatError> {
        let (Value::Class(class), Some(arguments)) = (class, self.tuple(arguments)) else {
            return Err(misplaced("a class and its arguments"));
        };
        let member_of = |class| match class {
            Class::AutoUnset => Ok(Value::Unset),
            Class::AutoDynamic => Ok(Value::Dynamic),
            _ => Err(refused("it calls `builtins.getattr`")),
        };
        match (class, arguments) {
            (Class::CodeId | Class::CodeState | Class::Entry | Class::InferStride, []) => {
                self.add(Object::Blank(class))
            }
            (Class::DefaultDict, [Value::Class(Class::CodeState | Class::Entry)]) => {
                self.add(Object::Table(Vec::new()))
            }
            (Class::AutoUnset | Class::AutoDynamic, [Value::Int(0)]) => member_of(class),
            (Class::MemberOfEnum, &[Value::Class(of), name]) if self.text(name)? == b"token" => {
                member_of(of)
            }
            (Class::MemberOfEnum, _) => member_of(class),
            _ => Err(refused(format!("it calls {class:?} with other arguments"))),
        }
    }

    pub(super) fn set_items(&mut self, target: Value, items: &[Value]) -> Result<(), FormatError> {
        let (pairs, []) = items.as_chunks() else {
            return Err(FormatError::damaged("a key has no value"));
        };
        let Value::Object(target) = target else { return Err(misplaced("a dict")) };
        match &mut self.objects[target as usize] {
            Object::Table(rows) => {
                self.rows += pairs.len();
                limits::ENTRIES.check(self.rows.saturating_sub(limits::FUNCTIONS.most))?;
                rows.extend_from_slice(pairs);
            }
            Object::Fields { start, length: length @ 0 } if pairs.len() <= MOST_FIELDS => {
                (*start, *length) = (self.fields.len() as u32, pairs.len() as u32);
                self.fields.extend_from_slice(pairs);
                // Fields that are never built into anything would pile up.
                limits::NESTING.check(self.fields.len() / MOST_FIELDS)?;
            }
            _ => return Err(misplaced("a table of functions or sources")),
        }
        Ok(())
    }

    /// Gives an instance its fields, which are then dropped.
    pub(super) fn build(&mut self, target: Value, fields: Value) -> Result<(), FormatError> {
        let (Value::Object(target), Value::Object(holder)) = (target, fields) else {
            return Err(misplaced("an instance and its fields"));
        };
        let spent = std::mem::replace(
            &mut self.objects[holder as usize],
            Object::Blank(Class::DefaultDict),
        );
        let (&Object::Blank(class), Object::Fields { start, length }) =
            (&self.objects[target as usize], spent)
        else {
            return Err(misplaced("an instance and its fields"));
        };
        if length == 0 || (start + length) as usize != self.fields.len() {
            return Err(misplaced("an instance's fields"));
        }
        let start = start as usize;
        self.objects[target as usize] = match class {
            Class::Entry => Object::Entry(self.entry(start)?),
            Class::InferStride => {
                Object::InferStride(small(self.field(start, "dim")?, "a dimension")?)
            }
            Class::CodeId => Object::CodeId(self.code_id(start)?),
            Class::CodeState => match self.field(start, "automatic_dynamic")? {
                Value::Object(table) => Object::CodeState(table),
                _ => return Err(misplaced("a table of sources")),
            },
            _ => return Err(misplaced("an instance")),
        };
        self.fields.truncate(start);
        Ok(())
    }

    pub(super) fn into_profile(mut self, root: Value) -> Result<Profile, FormatError> {
        self.items = Vec::new();
        let mut names = std::mem::take(&mut self.names);
        let Some(Object::Table(rows)) = self.object(root) else {
            return Err(misplaced("a table of functions"));
        };
        limits::FUNCTIONS.check(rows.len())?;
        let mut functions = Vec::with_capacity(rows.len());
        let mut total = 0;
        for &[id, state] in rows {
            let (Some(Object::CodeId(id)), Some(&Object::CodeState(table))) =
                (self.object(id), self.object(state))
            else {
                return Err(misplaced("a function and its state"));
            };
            let Object::Table(sources) = &self.objects[table as usize] else {
                return Err(misplaced("a table of sources"));
            };
            // Functions may share a table, so the rows of the pickle do not bound this.
            total += sources.len();
            limits::ENTRIES.check(total)?;
            functions.push((id, sources));
        }

        let mut profile = Profile::new();
        // PyTorch 2.16 saves an empty twin of each function that has a closure.
        for (id, sources) in functions.into_iter().filter(|(_, sources)| !sources.is_empty()) {
            let mut state = CodeState::default();
            for &[source, entry] in sources {
                let Some(Object::Entry(entry)) = self.object(entry) else {
                    return Err(misplaced("an entry"));
                };
                let source = intern(&mut names, self.bytes, source)?;
                state.entries.entry(source).or_insert_with(|| Arc::clone(entry)).join(entry);
            }
            profile.family_mut(id.family()).versions.entry(id.clone()).or_default().absorb(state);
        }
        Ok(profile)
    }

    fn add(&mut self, object: Object) -> Result<Value, FormatError> {
        self.objects.push(object);
        self.spend(1).map(|()| Value::Object(self.objects.len() as u32 - 1))
    }

    fn object(&self, value: Value) -> Option<&Object> {
        if let Value::Object(position) = value { self.objects.get(position as usize) } else { None }
    }

    fn tuple(&self, value: Value) -> Option<&[Value]> {
        let Value::Tuple { start, length } = value else { return None };
        Some(&self.items[start as usize..][..length as usize])
    }

    fn field(&self, start: usize, name: &str) -> Result<Value, FormatError> {
        let is_named =
            |[key, _]: &&[Value; 2]| self.text(*key).is_ok_and(|key| key == name.as_bytes());
        let value = self.fields[start..].iter().find(is_named).map(|[_, value]| *value);
        value.ok_or_else(|| {
            refused(format!("it lacks the field `{name}`, which PyTorch 2.8 and later write"))
        })
    }

    fn code_id(&mut self, start: usize) -> Result<CodeId, FormatError> {
        let mut name = |field| {
            self.field(start, field).and_then(|value| intern(&mut self.names, self.bytes, value))
        };
        let (file, file_hash, function) = (name("filename")?, name("file_hash")?, name("name")?);
        let line = small(self.field(start, "firstlineno")?, "a line number")?;
        let closure_hash = match self.field(start, "closure_hash") {
            Ok(Value::Int(hash)) => Some(hash),
            _ => None,
        };
        self.spend(8)?;
        Ok(CodeId::imported(file, Place { file_hash, line, function }, closure_hash))
    }

    /// The excluded values depend on the order of one process's calls, and are dropped.
    fn entry(&mut self, start: usize) -> Result<Arc<FrameStateSizeEntry>, FormatError> {
        let scalar = match self.field(start, "scalar")? {
            Value::Unset => Scalar::Unset,
            Value::Dynamic => Scalar::Dynamic(None),
            Value::Int(value) => Scalar::Value(value.into()),
            Value::Float(value) => Scalar::Value(value.into()),
            Value::BigInt { start, length } => {
                self.spend(length as usize / 8)?;
                Scalar::Value(Number::from_le_bytes(
                    &self.bytes[start as usize..][..length as usize],
                ))
            }
            _ => return Err(misplaced("a number")),
        };
        let sizes = self.list(self.field(start, "size")?, |value| match value {
            Value::Int(size) => Some(Size::Value(size)),
            Value::Dynamic => Some(Size::Dynamic(None)),
            Value::Unset => Some(Size::Unset),
            _ => None,
        })?;
        let strides =
            self.list(self.field(start, "stride")?, |value| match (value, self.object(value)) {
                (Value::Int(stride), _) => Some(Stride::Value(stride)),
                (Value::Dynamic, _) => Some(Stride::Dynamic),
                (Value::Unset, _) => Some(Stride::Unset),
                (_, Some(Object::InferStride(dim))) => Some(Stride::InferStride(*dim)),
                _ => None,
            })?;
        let entry = FrameStateSizeEntry { scalar, sizes, strides };
        // Entries may share a long tuple, which would otherwise be read again and again for free.
        self.spend((entry.sizes.atoms().len() + entry.strides.atoms().len()).saturating_sub(16))?;
        if let Some(known) = self.entries.get(&entry) {
            return Ok(Arc::clone(known));
        }
        limits::check_entry(&entry)?;
        let entry = Arc::new(entry);
        self.entries.insert(Arc::clone(&entry));
        Ok(entry)
    }

    fn list<T: Copy>(
        &self,
        value: Value,
        atom: impl Fn(Value) -> Option<T>,
    ) -> Result<DimList<T>, FormatError> {
        let atoms = match value {
            Value::Unset => return Ok(DimList::Unset),
            Value::Dynamic => return Ok(DimList::Dynamic(None)),
            _ => self.tuple(value).and_then(|items| items.iter().copied().map(atom).collect()),
        };
        atoms.map(DimList::List).ok_or_else(|| misplaced("sizes or strides"))
    }
}

fn small(value: Value, what: &str) -> Result<u32, FormatError> {
    match value {
        Value::Int(value) => u32::try_from(value).map_err(|_| misplaced(what)),
        _ => Err(misplaced(what)),
    }
}

fn intern(
    names: &mut HashMap<u32, Arc<str>>,
    bytes: &[u8],
    value: Value,
) -> Result<Arc<str>, FormatError> {
    let Value::Text { start, length } = value else { return Err(misplaced("a name")) };
    let text = &bytes[start as usize..][..length as usize];
    // Python pickles a path that is not UTF-8 with lone surrogates in it.
    let decode =
        || str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text).into(), Arc::from);
    Ok(Arc::clone(names.entry(start).or_insert_with(decode)))
}
