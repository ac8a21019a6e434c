//! Keys, and the contents of arrays.

use std::sync::Arc;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shapewise::kernel::autotune::{self, Element, Key};

use super::translate;

/// What a call looks like.
#[pyclass(module = "shapewise._native", frozen)]
pub(super) struct TuningKey(pub(super) Key);

#[pymethods]
impl TuningKey {
    #[new]
    fn new(
        sizes: Vec<(String, i64)>,
        layouts: Vec<(String, String, Vec<i64>)>,
        values: Vec<(String, String)>,
        device: &str,
        compiler: &str,
    ) -> Self {
        let key = Key::new().with_device(device).with_compiler(compiler);
        let key = sizes.iter().fold(key, |key, (name, size)| key.with_size(name, *size));
        let key = layouts
            .iter()
            .fold(key, |key, (name, element, strides)| key.with_layout(name, element, strides));
        Self(values.iter().fold(key, |key, (name, value)| key.with_value(name, value)))
    }
}

/// One named part of what a config computed.
#[pyclass(module = "shapewise._native", frozen)]
pub(super) struct Elements {
    pub(super) name: String,
    pub(super) element: Element,
    pub(super) bytes: Arc<[u8]>,
}

#[pymethods]
impl Elements {
    /// Elements of a type that the tuner does not know are compared as bytes.
    #[new]
    fn new(name: String, element: &str, bytes: &[u8]) -> Self {
        Self { name, element: element.parse().unwrap_or(Element::U8), bytes: bytes.into() }
    }

    /// From the memory of an array that the caller keeps alive, since the stable ABI of Python 3.10
    /// has no buffers. If `like` holds the same bytes, they are shared and not copied.
    #[staticmethod]
    fn copied(
        name: String,
        element: &str,
        address: usize,
        length: usize,
        like: Option<&Self>,
    ) -> PyResult<Self> {
        let mut part = Self::new(name, element, &[]);
        if length > 0 {
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, length) };
            let same = like.map(|like| &like.bytes).filter(|known| ***known == *bytes);
            if same.is_none() {
                // An `Arc` that finds no memory ends the process, so the room is tried for first.
                let mut room = Vec::<u8>::new();
                room.try_reserve_exact(length)
                    .map_err(|it| PyMemoryError::new_err(it.to_string()))?;
                std::hint::black_box(room);
            }
            part.bytes = same.map_or_else(|| bytes.into(), Arc::clone);
        }
        Ok(part)
    }
}

#[pyfunction]
pub(super) fn seeded_bytes<'py>(
    py: Python<'py>,
    element: &str,
    count: usize,
    seed: u64,
) -> PyResult<Bound<'py, PyBytes>> {
    let element: Element = element.parse().map_err(translate)?;
    Ok(PyBytes::new(py, &py.detach(|| element.seeded(count, seed))))
}

/// Without `cache_bytes`, the cache is this CPU's.
#[pyfunction]
pub(super) fn copies_to_rotate(argument_bytes: usize, cache_bytes: Option<usize>) -> usize {
    autotune::copies_to_rotate(
        argument_bytes,
        cache_bytes.unwrap_or_else(autotune::cpu_cache_bytes),
    )
}
