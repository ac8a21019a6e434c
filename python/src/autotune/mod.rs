//! Bindings for the autotuner and the compile presets.

mod kernel;
mod tuner;
mod values;
#[cfg(unix)]
mod workers;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shapewise::kernel::autotune::TuneError;
use shapewise::kernel::autotune::presets::{self, Circumstances, Value};

use crate::raise;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<tuner::Tuner>()?;
    module.add_class::<tuner::Sweep>()?;
    module.add_class::<values::TuningKey>()?;
    module.add_class::<values::Elements>()?;
    module.add_function(wrap_pyfunction!(values::seeded_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(values::copies_to_rotate, module)?)?;
    module.add_function(wrap_pyfunction!(preset_options, module)?)?;
    #[cfg(unix)]
    {
        module.add_class::<workers::Workers>()?;
        module.add_function(wrap_pyfunction!(workers::serve_compiles, module)?)?;
    }
    Ok(())
}

/// Inductor's options under a preset, whether or not the installed release has them.
#[pyfunction]
fn preset_options<'py>(
    py: Python<'py>,
    preset: &str,
    has_tma: bool,
    can_draw_graphs: bool,
    shows_progress: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let given = Circumstances { has_tma, can_draw_graphs, shows_progress };
    let options = PyDict::new(py);
    for (name, value) in presets::options(preset, given).map_err(translate)? {
        match value {
            Value::Switch(on) => options.set_item(name, on),
            Value::Count(count) => options.set_item(name, count),
            Value::Text(text) => options.set_item(name, text),
        }?;
    }
    Ok(options)
}

/// For `map_err`. An exception that stopped a sweep is raised again as it was.
fn translate(error: TuneError) -> PyErr {
    match error {
        TuneError::Stopped(cause) => cause.downcast().map_or_else(raise, |original| *original),
        TuneError::Setting { .. } => PyValueError::new_err(error.to_string()),
        _ => raise(error),
    }
}
