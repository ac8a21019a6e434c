//! The enums and records that cross between the PyTorch adapter and the session.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shapewise::traffic::CountedGraph;

use crate::text::Text;

/// A Python enum with the members of the core's enum of the same name.
macro_rules! mirrored {
    ($($name:ident { $($member:ident),+ })+) => {$(
        #[pyclass(module = "shapewise._native", frozen, eq, hash, from_py_object)]
        #[derive(Clone, Copy, PartialEq, Hash)]
        pub(crate) enum $name { $($member),+ }

        impl From<$name> for shapewise::$name {
            fn from(member: $name) -> Self {
                match member { $($name::$member => Self::$member),+ }
            }
        }
    )+};
}

/// The way back, for an enum that the core answers with.
macro_rules! answered {
    ($($name:ident { $($member:ident),+ })+) => {
        mirrored! { $($name { $($member),+ })+ }
        $(impl From<shapewise::$name> for $name {
            fn from(member: shapewise::$name) -> Self {
                match member { $(shapewise::$name::$member => Self::$member),+ }
            }
        })+
    };
}

/// A frozen Python class that is made from its fields, by keyword.
macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$option:meta])* $field:ident: $kind:ty),+ $(,)? })+) => {$(
        $(#[$doc])*
        #[pyclass(module = "shapewise._native", frozen, from_py_object)]
        #[derive(Clone)]
        pub(crate) struct $name { $($(#[$option])* pub(crate) $field: $kind),+ }

        #[pymethods]
        impl $name {
            #[new]
            #[pyo3(signature = (*, $($field),+))]
            #[allow(clippy::too_many_arguments)]
            fn new($($field: $kind),+) -> Self {
                Self { $($field),+ }
            }
        }
    )+};
}

mirrored! {
    CauseKind {
        Size, SizeZeroOrOne, Stride, Rank, Dtype, Device, Grad, Number, Value, Structure, Other
    }
    Detail { Plain, Constant, Float, Switch, Class, Identity, Alias, FromTensor, Filled, Hook, Inference, Global }
    Stage { Tracing, Backend, BackendInLockstep }
    Outcome { Failed, FailedToEager, Limit, LimitError, GivenUp }
    BuildState { Built, Dropped, InCaller, Failed, Unfinished }
    CodeEvent { Loaded, Carried, Awaited, Unstored, Verified, Differed, Unverified, Missed }
    Cure {
        RunAgain, KeepAlike, CheckStores, MoveOut, UseInductor, UseRelease, UseNoGrad, UseOperator,
        ReadOnce, ImportEarly, NamePass, UseHooks, TurnOff, Unknown
    }
}

answered! {
    Retry { No, Unchanged, WithLess, WithoutRemedy }
    Origin { Program, Process, Shapewise }
}

records! {
    /// The guard on which one graph turned a call away.
    Miss {
        graph: u64,
        guards_passed: u64,
        kind: CauseKind,
        detail: Detail,
        source: Text,
        dimension: Option<usize>,
        before: Text,
        after: Text,
        line: Option<(Text, u32)>,
        is_of_instance: bool,
    }
    /// What is known of a compile before it is traced.
    Frame {
        code: u64,
        graph: u64,
        instance: u64,
        freed: Vec<u64>,
        misses: Vec<Miss>,
        titles: (Text, Text),
        wrapped_place: Text,
        is_automatic: bool,
        may_use_symbols: bool,
        may_use_integer_symbols: bool,
        graphs_checked: usize,
        must_compile: bool,
        graphs_left: usize,
        limit: Option<usize>,
        lockstep_setting: Option<String>,
        is_evidence: bool,
        forbids_expiry: bool,
    }
    /// A size or number that was made a symbol, with the line that pinned it if one did.
    Symbol {
        #[pyo3(get)] source: Text,
        #[pyo3(get)] dimension: Option<usize>,
        #[pyo3(get)] pinned_at: Option<Text>,
    }
    /// A use of a symbol that is not on the list, or whose value is outside its range.
    UnlistedUse { source: Text, dimension: Option<usize>, line: Text, is_for_all_values: bool }
    /// What becomes of a function that got no code, and the type of its error.
    Failure { outcome: Outcome, error: Text }
    /// How many graphs the backend was handed, what happened to stored code, why and where the
    /// tracer gave up, where the calls are counted, and the graph's operations and elements.
    Report { graphs: u64, code: Vec<(CodeEvent, Text, Cure)>, uncompiled: Option<(Text, Text)>, site: Option<Site>, work: Option<(f64, f64)> }
}

/// What the remedies have done in a compile so far.
#[pyclass(module = "shapewise._native", frozen, get_all)]
pub(crate) struct Remedied {
    pub(crate) sources: Vec<String>,
    pub(crate) is_past_limit: bool,
}

/// The fields of the adapter's `Site` that say where its calls are counted.
#[derive(Clone, FromPyObject)]
pub(crate) struct Site {
    fingerprint: String,
    names: Vec<Text>,
    follows: BTreeMap<(Text, Option<usize>), Vec<usize>>,
}

impl From<Site> for CountedGraph {
    fn from(Site { fingerprint, names, follows }: Site) -> Self {
        Self {
            fingerprint,
            dimensions: names.into_iter().map(|name| name.0).collect(),
            follows: follows.into_iter().map(|((name, dim), at)| ((name.0, dim), at)).collect(),
        }
    }
}

impl From<Miss> for shapewise::Miss {
    fn from(it: Miss) -> Self {
        let cause = shapewise::Cause::new(it.kind.into()).of(&it.source.0);
        let cause = cause.with_values(it.before.0, it.after.0);
        let cause = it.dimension.into_iter().fold(cause, shapewise::Cause::in_dimension);
        let cause = it.line.into_iter().fold(cause, |cause, (file, line)| cause.at(&file.0, line));
        Self::new(it.graph, it.guards_passed, cause, it.detail.into(), it.is_of_instance)
    }
}

impl From<Frame> for shapewise::Frame {
    fn from(it: Frame) -> Self {
        Self {
            code: it.code,
            graph: it.graph,
            instance: it.instance,
            freed: it.freed,
            misses: it.misses.into_iter().map(Into::into).collect(),
            titles: [it.titles.0.0, it.titles.1.0],
            wrapped_place: it.wrapped_place.0,
            is_automatic: it.is_automatic,
            may_use_symbols: it.may_use_symbols,
            may_use_integer_symbols: it.may_use_integer_symbols,
            graphs_checked: it.graphs_checked,
            must_compile: it.must_compile,
            graphs_left: it.graphs_left,
            limit: it.limit,
            lockstep_setting: it.lockstep_setting,
            is_evidence: it.is_evidence,
            forbids_expiry: it.forbids_expiry,
        }
    }
}

impl From<UnlistedUse> for shapewise::UnlistedUse {
    fn from(UnlistedUse { source, dimension, line, is_for_all_values }: UnlistedUse) -> Self {
        Self { source: source.0, dimension, line: line.0, is_for_all_values }
    }
}

impl Report {
    pub(super) fn tell(self, compile: &mut shapewise::Compile) {
        compile.count_graphs(self.graphs);
        for (event, reason, cure) in self.code {
            compile.note_code(event.into(), &reason.0, cure.into());
        }
        self.uncompiled
            .into_iter()
            .for_each(|(why, line)| compile.note_uncompiled(&why.0, &line.0));
        self.work
            .into_iter()
            .for_each(|(operations, elements)| compile.set_work(operations, elements));
        self.site.into_iter().for_each(|site| compile.set_counted(&site.into()));
    }
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CauseKind>()?;
    module.add_class::<Detail>()?;
    module.add_class::<Stage>()?;
    module.add_class::<Outcome>()?;
    module.add_class::<BuildState>()?;
    module.add_class::<CodeEvent>()?;
    module.add_class::<Cure>()?;
    module.add_class::<Retry>()?;
    module.add_class::<Origin>()?;
    module.add_class::<UnlistedUse>()?;
    module.add_class::<Miss>()?;
    module.add_class::<Frame>()?;
    module.add_class::<Symbol>()?;
    module.add_class::<Failure>()?;
    module.add_class::<Report>()?;
    module.add_class::<Remedied>()
}
