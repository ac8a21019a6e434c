//! `Session`, `Compile` and the settings.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shapewise::{Retry, Stage};

use crate::entry::Entry;
use crate::profile::{CodeId, Profile};
use crate::raise;

/// The settings in the environment, with some variables replaced or, by `None`, unset.
#[pyclass(module = "shapewise._native", frozen)]
pub(crate) struct Settings(pub(crate) shapewise::Settings);

#[pymethods]
impl Settings {
    #[new]
    fn new(overrides: HashMap<String, Option<OsString>>) -> PyResult<Self> {
        let lookup =
            |name: &str| overrides.get(name).cloned().unwrap_or_else(|| std::env::var_os(name));
        shapewise::Settings::read(&lookup).map(Self).map_err(raise)
    }

    #[getter]
    fn job(&self) -> Option<&str> {
        self.0.config.job()
    }

    #[getter]
    fn key(&self) -> (Option<&str>, &str, &str) {
        self.0.key()
    }

    #[getter]
    fn is_job_named(&self) -> bool {
        self.0.is_job_named()
    }

    #[getter]
    fn stores(&self) -> (bool, bool) {
        self.0.stores()
    }

    #[getter]
    fn disabled(&self) -> bool {
        self.0.disabled
    }

    #[getter]
    fn log(&self) -> &str {
        &self.0.log
    }

    #[getter]
    fn hot_after(&self) -> Option<u64> {
        self.0.hot_after
    }

    fn same_profile(&self, other: &Self) -> bool {
        self.0.config == other.0.config
    }
}

/// One process's view of a job's profile. Settings that are not given come from the environment.
#[pyclass(module = "shapewise", frozen)]
pub(crate) struct Session(pub(crate) shapewise::Session);

#[pymethods]
impl Session {
    #[new]
    #[pyo3(signature = (job = None, *, dir = None, redis = None, group = None))]
    fn new(
        py: Python<'_>,
        job: Option<OsString>,
        dir: Option<PathBuf>,
        redis: Option<OsString>,
        group: Option<OsString>,
    ) -> PyResult<Self> {
        let given =
            [("JOB", job), ("DIR", dir.map(Into::into)), ("REDIS_URL", redis), ("GROUP", group)];
        let given = given.into_iter().filter(|(_, value)| value.is_some());
        let overrides = given.map(|(name, value)| (format!("SHAPEWISE_{name}"), value));
        Ok(Self::_open(py, &Settings::new(overrides.collect())?))
    }

    #[staticmethod]
    fn _open(py: Python<'_>, settings: &Settings) -> Self {
        Self(py.detach(|| shapewise::Session::open(settings.0.config.clone())))
    }

    fn _reopen(&self, py: Python<'_>, settings: &Settings, as_new_process: bool) {
        py.detach(|| self.0.reopen(settings.0.config.clone(), as_new_process));
    }

    /// Begins a compile of `function`.
    fn compile(&self, function: &CodeId) -> Compile {
        Compile(Some(self.0.compile(&function.0)))
    }

    fn _compile_called(&self, own: &CodeId, shared: &CodeId) -> Compile {
        Compile(Some(self.0.compile_called(&own.0, &shared.0)))
    }

    /// Saves the new facts: to the folder now, to Redis in the background.
    fn publish(&self, py: Python<'_>) {
        py.detach(|| self.0.publish());
    }

    /// Publishes, and waits until every store has the facts. Raises `Error` if one does not.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.flush()).map_err(raise)
    }

    /// Ends the job: publishes, waits briefly for Redis, and compacts the profile.
    fn finish(&self, py: Python<'_>) {
        py.detach(|| self.0.finish());
    }

    /// A copy of all that the session knows.
    fn profile(&self) -> Profile {
        Profile(self.0.profile())
    }

    /// Joins another copy of this job's profile, and says whether it held anything new.
    fn merge(&self, other: &Profile) -> bool {
        self.0.merge(other.0.clone())
    }

    fn _adopt(&self, other: &Profile) -> bool {
        self.0.adopt(&other.0)
    }

    /// What the profile has done so far.
    fn summary(&self) -> HashMap<&'static str, usize> {
        let summary = self.0.summary();
        HashMap::from([
            ("functions_seen", summary.functions_seen),
            ("functions_found", summary.functions_found),
            ("symbols_up_front", summary.symbols_up_front),
            ("new_facts", summary.new_facts),
        ])
    }

    /// The warnings about the stores since the last call.
    fn take_warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.0.take_warnings())
    }
}

/// A compile under way. Ask it about each input, then call `succeeded`.
#[pyclass(module = "shapewise")]
pub(crate) struct Compile(Option<shapewise::Compile>);

impl Compile {
    pub(crate) fn open(&mut self) -> PyResult<&mut shapewise::Compile> {
        self.0
            .as_mut()
            .ok_or_else(|| raise("this compile has ended; begin another with Session.compile"))
    }
}

#[pymethods]
impl Compile {
    /// Records one input, and returns all that is known about it.
    fn observe(&mut self, source: &str, entry: &Entry) -> PyResult<Entry> {
        Ok(Entry(self.open()?.observe(source, &entry.0).entry().clone()))
    }

    /// After a failure: sets stored facts aside, and says whether to compile again.
    fn should_retry(&mut self) -> PyResult<bool> {
        Ok(self.open()?.should_retry())
    }

    /// Saves the new facts.
    fn succeeded(&mut self, py: Python<'_>) {
        if let Some(compile) = self.0.take() {
            py.detach(|| compile.succeeded());
        }
    }

    /// `no`, `unchanged` or `with less`.
    fn _failed(&mut self, is_in_backend: bool) -> PyResult<&'static str> {
        let stage = if is_in_backend { Stage::Backend } else { Stage::Tracing };
        Ok(match self.open()?.failed(stage) {
            Retry::No => "no",
            Retry::Unchanged => "unchanged",
            Retry::WithLess => "with less",
        })
    }

    fn _abandon(&mut self) {
        if let Some(compile) = self.0.take() {
            compile.abandon();
        }
    }

    fn _keep(&mut self) -> PyResult<()> {
        self.open().map(shapewise::Compile::keep)
    }

    fn _function(&mut self) -> PyResult<CodeId> {
        Ok(CodeId(self.open()?.function().clone()))
    }

    fn _is_caller_open(&mut self) -> PyResult<bool> {
        Ok(self.open()?.is_caller_open())
    }

    fn _set_caller_guarded(&mut self, is_guarded: bool) -> PyResult<()> {
        self.open().map(|compile| compile.set_caller_guarded(is_guarded))
    }

    fn _extra_compiles(&mut self) -> PyResult<u32> {
        Ok(self.open()?.extra_compiles())
    }
}
