//! Both ends of a compile worker.

use std::ffi::OsString;
use std::process::Command;

use pyo3::prelude::*;
use shapewise::kernel::autotune::{self, Compiled};

/// Processes that run `program` with `arguments`, which must lead to `serve_compiles`.
#[pyclass(module = "shapewise._native", frozen)]
pub(super) struct Workers(pub(super) autotune::Workers);

#[pymethods]
impl Workers {
    #[new]
    fn new(program: OsString, arguments: Vec<OsString>) -> Self {
        Self(autotune::Workers::new(move || {
            let mut command = Command::new(&program);
            command.args(&arguments).env("SHAPEWISE_DISABLE", "1");
            command
        }))
    }
}

/// Answers requests with `compile`, which returns a binary, why there is none, or `None` to leave
/// the work to the parent.
#[pyfunction]
pub(super) fn serve_compiles(compile: &Bound<'_, PyAny>) -> PyResult<()> {
    Ok(autotune::serve(|request| {
        let Ok(reply) = compile.call1((request,)) else { return Compiled::Declined };
        let failed = reply.extract().map(Compiled::Failed);
        failed.or_else(|_| reply.extract().map(Compiled::Binary)).unwrap_or(Compiled::Declined)
    })?)
}
