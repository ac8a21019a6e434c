//! Traffic, and the dispatch of calls to static variants.

use pyo3::prelude::*;

use crate::session::Session;

#[pyfunction]
fn save_traffic(py: Python<'_>, session: &Session) {
    py.detach(|| session.0.save_traffic());
}

#[pyfunction]
fn restart_traffic(session: &Session) {
    session.0.restart_traffic();
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(save_traffic, module)?)?;
    module.add_function(wrap_pyfunction!(restart_traffic, module)?)
}
