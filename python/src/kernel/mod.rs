//! Bindings of the kernel tools.

mod hook;
mod launcher;
mod look;
mod specializer;
pub(crate) mod target;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<hook::LaunchEvent>()?;
    module.add_class::<hook::LaunchHook>()?;
    module.add_class::<hook::LaunchHooks>()?;
    module.add_class::<launcher::Launcher>()?;
    module.add_class::<specializer::Assumptions>()?;
    module.add_class::<specializer::Specializer>()?;
    module.add_class::<target::Target>()
}
