//! The `run` of a specialized Triton kernel. Every launch pays for each step here, and
//! `benches/triton_launch.py` says how much.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::hook::LaunchHooks;
use super::look::{Look, Parameter, Reader, Shape};
use super::specializer::{Assumptions, Specializer};

/// As `_Variant` in `_kernel.py`.
#[derive(FromPyObject)]
struct Variant {
    specializer: Py<Specializer>,
    assumptions: Py<Assumptions>,
    run: Py<PyAny>,
    /// What to return for each compiled kernel that `run` has given.
    guarded: Py<PyDict>,
}

/// A variant, and the Python object that it was read from.
type Route = Arc<(Variant, Py<PyAny>)>;

/// Remembers what the `_Dispatcher` of `_kernel.py` has answered, and calls it for the rest.
#[pyclass(module = "shapewise._native", frozen, weakref)]
pub(crate) struct Launcher {
    dispatcher: Py<PyAny>,
    reader: Reader,
    hooks: Py<LaunchHooks>,
    has_metadata: bool,
    warn: Py<PyAny>,
    routes: Mutex<HashMap<Look, Vec<Route>>>,
}

#[pymethods]
impl Launcher {
    #[new]
    fn new(
        dispatcher: Bound<'_, PyAny>,
        parameters: Vec<Parameter>,
        describe: Py<PyAny>,
        hooks: Py<LaunchHooks>,
        has_metadata: bool,
        warn: Py<PyAny>,
    ) -> PyResult<Self> {
        let reader = Reader::new(dispatcher.py(), parameters, describe)?;
        let (dispatcher, routes) = (dispatcher.unbind(), Mutex::default());
        Ok(Self { dispatcher, reader, hooks, has_metadata, warn, routes })
    }

    /// What `kernel[grid](...)` calls.
    #[pyo3(signature = (grid, /, *args, **kwargs))]
    fn launch<'py>(
        &self,
        grid: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.__call__(args, grid, false, kwargs)
    }

    #[pyo3(signature = (*args, grid, warmup, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        grid: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = Bound::is_truthy)] warmup: bool,
        kwargs: Option<Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut shape) = (args.py(), Shape::new());
        let (dispatcher, kwargs) =
            (self.dispatcher.bind(py), &kwargs.unwrap_or_else(|| PyDict::new(py)));
        let route = self.find(args, kwargs, &mut shape)?;
        kwargs.set_item(intern!(py, "grid"), grid)?;
        kwargs.set_item(intern!(py, "warmup"), warmup)?;
        let Some((variant, object)) = route.as_deref() else {
            return dispatcher.getattr(intern!(py, "plain"))?.call_method(
                "run",
                args,
                Some(kwargs),
            );
        };
        let launch = || match variant.run.bind(py).call(args, Some(kwargs)) {
            Ok(compiled) => match variant.guarded.bind(py).get_item(&compiled)? {
                Some(guarded) => Ok(guarded),
                None => dispatcher.call_method1("guard", (object, compiled, kwargs)),
            },
            Err(error) if error.is_instance_of::<PyException>(py) => {
                dispatcher.call_method1("recover", (object, error.into_value(py), args, kwargs))
            }
            interrupt => interrupt,
        };
        if warmup {
            return launch();
        }
        let ask = || dispatcher.call_method1(intern!(py, "metadata"), (object, args, kwargs));
        let (kernel, metadata) = (variant.specializer.get(), || self.has_metadata.then(ask));
        self.hooks.get().launch(kernel, &shape, metadata, launch, self.warn.bind(py))
    }

    /// Has the dispatcher asked again.
    fn forget(&self) {
        let routes = std::mem::take(&mut *self.routes.lock());
        drop(routes);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.dispatcher)
    }
}

impl Launcher {
    /// `None` if the launch is left to Triton.
    fn find<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        shape: &mut Shape,
    ) -> PyResult<Option<Route>> {
        let (py, mut look) = (args.py(), Look::new());
        let is_read = match self.reader.read(args, kwargs, &mut look, shape) {
            // The dispatcher meets the same error, and reports it.
            Err(error) if error.is_instance_of::<PyException>(py) => false,
            outcome => outcome?,
        };
        if is_read
            && let Some(routes) = self.routes.lock().get(&look)
            && let Ok(selected) = routes[0].0.specializer.get().0.select(shape)
            && let Some(route) = routes
                .iter()
                .find(|it| it.0.assumptions.get().0.arguments() == selected.arguments())
        {
            return Ok(Some(Arc::clone(route)));
        }

        let answer = self.dispatcher.bind(py).call_method1("look_up", (args, kwargs))?;
        let Some((object, sizes)) = answer.extract::<Option<(Bound<PyAny>, Vec<i64>)>>()? else {
            return Ok(None);
        };
        *shape = sizes.into();
        let route = Arc::new((object.extract()?, object.unbind()));
        if is_read {
            self.routes.lock().entry(look).or_default().push(Arc::clone(&route));
        }
        Ok(Some(route))
    }
}
