//! The specializer of one signature of a Triton kernel.

use pyo3::prelude::*;
use shapewise::kernel;

use crate::raise;
use crate::session::Session;

#[pyclass(module = "shapewise._native", frozen)]
pub(crate) struct Specializer(pub(super) kernel::Specializer);

#[pymethods]
impl Specializer {
    #[new]
    fn new(session: &Session, name: &str, source: &str, signature: &str, of: Vec<String>) -> Self {
        Self(kernel::Specializer::for_triton(&session.0, name, source, signature, &of))
    }

    /// The name, signature and shape parameters of each stored site of `source`.
    #[staticmethod]
    fn stored(session: &Session, source: &str) -> Vec<(String, String, Vec<String>)> {
        kernel::Specializer::stored(&session.0, source)
    }

    fn select(&self, shape: Vec<i64>) -> PyResult<Assumptions> {
        self.0.select(&shape).map(Assumptions).map_err(raise)
    }

    /// The planned variants and the generic one, each with the shapes to compile it for.
    fn ahead_of_time(&self) -> Vec<(Assumptions, Vec<Vec<i64>>)> {
        let variants = self.0.ahead_of_time().into_iter();
        variants.map(|(variant, shapes)| (Assumptions(variant), shapes)).collect()
    }

    fn calls(&self) -> u64 {
        self.0.calls()
    }
}

#[pyclass(module = "shapewise._native", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Assumptions(pub(super) kernel::Assumptions);

#[pymethods]
impl Assumptions {
    /// For each shape parameter, its constant if it has one, and what it is a multiple of.
    fn arguments(&self) -> Vec<(Option<i64>, u64)> {
        self.0.arguments().iter().map(|own| (own.constant(), own.multiple_of())).collect()
    }

    fn strength(&self) -> u32 {
        self.0.strength()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
