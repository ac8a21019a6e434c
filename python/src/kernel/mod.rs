//! Bindings of the kernel tools.

pub(crate) mod target;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<target::Target>()
}
