//! The launch hook, with callbacks in Python.

use std::cell::Cell;
use std::collections::HashMap;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use shapewise::kernel::{self, HookError, HookId, LaunchFilter, LaunchMetadata};

use super::specializer::Specializer;
use crate::raise;

thread_local! {
    /// A `KeyboardInterrupt` or `SystemExit` from a callback, raised once the launch is closed.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

#[pyclass(module = "shapewise._native", frozen)]
pub(crate) struct LaunchHooks(kernel::LaunchHooks);

#[pymethods]
impl LaunchHooks {
    #[new]
    fn new() -> Self {
        Self(kernel::LaunchHooks::new())
    }

    fn set_filter(&self, include: Option<&str>, exclude: Option<&str>) -> PyResult<()> {
        LaunchFilter::new(include, exclude).map(|filter| self.0.set_filter(filter)).map_err(raise)
    }

    fn add(&self, priority: i32, enter: Option<Py<PyAny>>, exit: Option<Py<PyAny>>) -> LaunchHook {
        LaunchHook { hooks: self.0.clone(), id: self.0.add(priority, Callbacks { enter, exit }) }
    }
}

impl LaunchHooks {
    /// Calls `launch` as one launch of `kernel`, and `warn` with each new warning. `metadata`
    /// gives, if there is any, a name or `None`, and pairs of a metric's name and its amount.
    pub(super) fn launch<'py>(
        &self,
        kernel: &Specializer,
        shape: &[i64],
        metadata: impl FnOnce() -> Option<PyResult<Bound<'py, PyAny>>>,
        launch: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
        warn: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let metadata = || match metadata() {
            Some(given) => given.and_then(read).map_err(|error| failure(warn.py(), error)),
            None => Ok(LaunchMetadata::new()),
        };
        let scope = self.0.enter(&kernel.0, shape, metadata);
        let result = INTERRUPTION.take().map_or_else(launch, Err);
        if result.is_ok() {
            scope.succeeded(None)
        } else {
            drop(scope)
        }
        let result = INTERRUPTION.take().map_or(result, Err);
        for warning in self.0.take_warnings() {
            warn.call1((warning,))?;
        }
        result
    }
}

fn read(metadata: Bound<'_, PyAny>) -> PyResult<LaunchMetadata> {
    let (name, metrics): (Option<String>, Vec<(String, f64)>) = metadata.extract()?;
    let named = name.into_iter().fold(LaunchMetadata::new(), LaunchMetadata::with_name);
    Ok(metrics.iter().fold(named, |all, (name, amount)| all.with_metric(name, *amount)))
}

fn failure(py: Python<'_>, error: PyErr) -> HookError {
    let message = error.to_string();
    if !error.is_instance_of::<PyException>(py) {
        INTERRUPTION.set(Some(error));
    }
    message.into()
}

struct Callbacks {
    enter: Option<Py<PyAny>>,
    exit: Option<Py<PyAny>>,
}

impl kernel::LaunchHook for Callbacks {
    fn enter(&self, launch: &kernel::LaunchEvent) -> Result<(), HookError> {
        call(self.enter.as_ref(), launch)
    }

    fn exit(&self, launch: &kernel::LaunchEvent) -> Result<(), HookError> {
        call(self.exit.as_ref(), launch)
    }
}

fn call(callback: Option<&Py<PyAny>>, launch: &kernel::LaunchEvent) -> Result<(), HookError> {
    let Some(callback) = callback else { return Ok(()) };
    Python::attach(|py| {
        let called = callback.call1(py, (LaunchEvent(launch.clone()),));
        called.map(drop).map_err(|error| failure(py, error))
    })
}

/// A hook that was added. As a context manager, it is removed on leaving.
#[pyclass(module = "shapewise.triton", frozen)]
pub(crate) struct LaunchHook {
    hooks: kernel::LaunchHooks,
    id: HookId,
}

#[pymethods]
impl LaunchHook {
    /// Stops the callbacks.
    fn remove(&self) {
        self.hooks.remove(self.id);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.remove();
    }
}

/// One launch, as a hook sees it.
#[pyclass(module = "shapewise.triton", frozen)]
pub(crate) struct LaunchEvent(kernel::LaunchEvent);

#[pymethods]
impl LaunchEvent {
    /// The name that its `launch_metadata` gave, else the kernel's.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The values of its integer arguments, in order.
    #[getter]
    fn shape(&self) -> &[i64] {
        self.0.shape()
    }

    /// The amounts that its `launch_metadata` gave.
    #[getter]
    fn metrics(&self) -> HashMap<&str, f64> {
        self.0.metrics().collect()
    }

    /// How many launches were open on this thread when it began.
    #[getter]
    fn depth(&self) -> usize {
        self.0.depth()
    }

    /// On exit, whether the kernel was launched.
    #[getter]
    fn succeeded(&self) -> bool {
        self.0.succeeded()
    }

    fn __repr__(&self) -> String {
        format!("<LaunchEvent {} {:?}>", self.name(), self.shape())
    }
}
