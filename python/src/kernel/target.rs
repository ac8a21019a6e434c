//! `Target`.

use pyo3::prelude::*;

use crate::raise;

/// A GPU architecture such as `sm_90a` or `gfx942`, or `xpu` or `interpreter`.
#[pyclass(module = "shapewise", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Target(pub(crate) shapewise::kernel::Target);

#[pymethods]
impl Target {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(Self).map_err(raise)
    }

    /// The first GPU of this machine. Raises `Error` if there is none.
    #[staticmethod]
    fn detect(py: Python<'_>) -> PyResult<Self> {
        py.detach(shapewise::kernel::Target::detect).map(Self).map_err(raise)
    }

    /// `cuda`, `hip`, `xpu` or `interpreter`.
    #[getter]
    fn backend(&self) -> String {
        self.0.backend().to_string()
    }

    /// Compute capability 8.0 or more.
    #[getter]
    fn is_ampere_or_newer(&self) -> bool {
        self.0.is_ampere_or_newer()
    }

    /// Compute capability 9.x.
    #[getter]
    fn is_hopper(&self) -> bool {
        self.0.is_hopper()
    }

    /// Compute capability 9.0 or more.
    #[getter]
    fn is_hopper_or_newer(&self) -> bool {
        self.0.is_hopper_or_newer()
    }

    /// Compute capability 10.x or 11.x.
    #[getter]
    fn is_blackwell(&self) -> bool {
        self.0.is_blackwell()
    }

    /// Compute capability 10.3.
    #[getter]
    fn is_blackwell_ultra(&self) -> bool {
        self.0.is_blackwell_ultra()
    }

    /// Compute capability 12.x.
    #[getter]
    fn is_sm12x(&self) -> bool {
        self.0.is_sm12x()
    }

    /// CDNA 2, 3 or 4.
    #[getter]
    fn is_cdna(&self) -> bool {
        self.0.is_cdna()
    }

    /// `gfx90a`.
    #[getter]
    fn is_cdna2(&self) -> bool {
        self.0.is_cdna2()
    }

    /// `gfx942`.
    #[getter]
    fn is_cdna3(&self) -> bool {
        self.0.is_cdna3()
    }

    /// `gfx950`.
    #[getter]
    fn is_cdna4(&self) -> bool {
        self.0.is_cdna4()
    }

    /// `gfx110x` or `gfx115x`.
    #[getter]
    fn is_rdna3(&self) -> bool {
        self.0.is_rdna3()
    }

    /// `gfx120x`.
    #[getter]
    fn is_rdna4(&self) -> bool {
        self.0.is_rdna4()
    }

    /// `gfx1250`.
    #[getter]
    fn is_gfx1250(&self) -> bool {
        self.0.is_gfx1250()
    }

    /// Whether the warps of a block can be given different roles.
    #[getter]
    fn supports_warp_specialization(&self) -> bool {
        self.0.supports_warp_specialization()
    }

    /// The major and minor compute capability of an NVIDIA target.
    #[getter]
    fn compute_capability(&self) -> Option<(u32, u32)> {
        self.0.compute_capability()
    }

    /// The bytes of local data share of an AMD target.
    #[getter]
    fn lds_bytes(&self) -> Option<u32> {
        self.0.lds_bytes()
    }

    /// The threads in a warp or wavefront.
    #[getter]
    fn warp_size(&self) -> Option<u32> {
        self.0.warp_size()
    }

    /// The element types that the tensor memory accelerator moves.
    #[getter]
    fn tma_element_types(&self) -> Vec<&'static str> {
        self.0.tma_element_types().to_vec()
    }

    /// Whether the tensor memory accelerator can be used with this release of `ptxas`.
    #[pyo3(signature = (ptxas = None, *, by_value_only = false))]
    fn supports_tma(&self, ptxas: Option<(u32, u32)>, by_value_only: bool) -> bool {
        if by_value_only { self.0.supports_tma_by_value(ptxas) } else { self.0.supports_tma(ptxas) }
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.__str__(),)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Target('{}')", self.0)
    }
}
