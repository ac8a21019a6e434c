//! The callable that stands in for a compiled graph. A call with nothing to decide stays in here.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use shapewise::traffic::{Arm, Dispatch, Moment, Rule, Step};

use super::FORKS;
use crate::profile::CodeId;
use crate::session::Session;

/// On a device, about one call in this many is timed, and counts for the time of all of them.
const DEVICE_STRIDE: u64 = 64;

/// Shapes with at most this many integers are read without allocating.
const INLINE_RANK: usize = 8;

/// Where one integer of a shape is: an argument, or what this function makes of that argument.
type Probe = (usize, Option<Py<PyAny>>);

/// A subclass decides the other calls, in `attend(shape, arguments, weight)`. Arms are numbered:
/// 0 is the generic graph, and the variants follow.
#[pyclass(module = "shapewise._native", frozen, subclass)]
pub(super) struct Dispatcher {
    dispatch: Dispatch,
    probes: Vec<Probe>,
    generic: Py<PyAny>,
    variants: Mutex<Vec<Option<Py<PyAny>>>>,
    /// Says whether a call may be recomputed later. It is absent if no call can be.
    may_recompute: Option<Py<PyAny>>,
    is_on_device: bool,
    device_calls: AtomicU64,
    forks: AtomicU32,
}

#[pymethods]
impl Dispatcher {
    #[new]
    #[pyo3(signature = (
        session, function, generic, *, fingerprint, dimensions, probes, environment, operations,
        compile_nanos, hot_after, forbids_trials, is_on_device, may_recompute
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        session: &Session,
        function: &CodeId,
        generic: Py<PyAny>,
        fingerprint: &str,
        dimensions: Vec<String>,
        probes: Vec<Probe>,
        environment: String,
        operations: u64,
        compile_nanos: u64,
        hot_after: Option<u64>,
        forbids_trials: bool,
        is_on_device: bool,
        may_recompute: Option<Py<PyAny>>,
    ) -> Self {
        let counter = session.0.counter(&function.0, fingerprint, dimensions);
        let rule = Rule { hot_after, forbids_trials, compile_nanos, operations };
        Self {
            dispatch: Dispatch::new(&session.0, counter, environment, rule),
            probes,
            generic,
            variants: Mutex::default(),
            may_recompute,
            is_on_device,
            device_calls: AtomicU64::new(0),
            forks: AtomicU32::new(FORKS.load(Ordering::Relaxed)),
        }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(slf: &Bound<'_, Self>, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let (this, py) = (slf.get(), slf.py());
        let (mut inline, mut spilled) = ([0; INLINE_RANK], Vec::new());
        let shape = inline.get_mut(..this.probes.len()).unwrap_or_else(|| {
            spilled.resize(this.probes.len(), 0);
            &mut spilled
        });
        if this.read_shape(arguments, shape).is_none() {
            return this.generic.call1(py, arguments);
        }
        let forks = FORKS.load(Ordering::Relaxed);
        if this.forks.load(Ordering::Relaxed) != forks {
            this.forks.store(forks, Ordering::Relaxed);
            slf.call_method0(intern!(py, "forked"))?;
        }

        let weight = this.weight();
        let may_recompute = match &this.may_recompute {
            Some(ask) => ask.call0(py)?.is_truthy(py)?,
            None => false,
        };
        let is_plain = !(may_recompute || this.is_on_device && weight > 0);
        let Some(arm) = this.dispatch.route(shape).filter(|_| is_plain) else {
            let call = (PyTuple::new(py, &*shape)?, arguments, weight);
            return Ok(slf.call_method1(intern!(py, "attend"), call)?.unbind());
        };
        let code = this.code(py, number(arm))?;
        let start = Instant::now();
        let result = code.call1(py, arguments)?;
        this.dispatch.record(shape, weight * start.elapsed().as_nanos() as u64);
        Ok(result)
    }

    /// `run` or `time` with an arm, or `compile`, or `compile winner`.
    fn step(&self, shape: Vec<i64>, is_pinned: bool, has_peers: bool) -> (&'static str, usize) {
        match self.dispatch.step(&shape, Moment { is_pinned, has_peers }) {
            Step::Run(arm) => ("run", number(arm)),
            Step::Time(arm) => ("time", number(arm)),
            Step::Compile { is_winner: false } => ("compile", 0),
            Step::Compile { is_winner: true } => ("compile winner", 0),
        }
    }

    fn code(&self, py: Python<'_>, arm: usize) -> PyResult<Py<PyAny>> {
        let Some(slot) = arm.checked_sub(1) else { return Ok(self.generic.clone_ref(py)) };
        let variant =
            self.variants.lock().get(slot).and_then(|it| Some(it.as_ref()?.clone_ref(py)));
        variant.ok_or_else(|| PyIndexError::new_err("no such variant"))
    }

    fn record(&self, shape: Vec<i64>, nanos: u64) {
        self.dispatch.record(&shape, nanos);
    }

    fn compiled(&self, shape: Vec<i64>, variant: Py<PyAny>, compile_nanos: u64) {
        self.variants.lock().push(Some(variant));
        self.dispatch.compiled(&shape, compile_nanos);
    }

    fn failed(&self, shape: Vec<i64>, compile_nanos: u64, may_pass: bool) {
        self.dispatch.failed(&shape, compile_nanos, may_pass);
    }

    fn sample(&self, shape: Vec<i64>, arm: usize, nanos: u64) -> Option<String> {
        self.dispatch.sample(&shape, arm.checked_sub(1).map_or(Arm::Generic, Arm::Variant), nanos)
    }

    fn conclude(&self) -> Vec<String> {
        self.dispatch.conclude()
    }

    /// Frees the variants that no call will run again.
    fn drop_losers(&self) {
        let mut variants = self.variants.lock();
        let lost = variants.iter_mut().enumerate().filter(|(slot, _)| !self.dispatch.needs(*slot));
        let lost: Vec<_> = lost.filter_map(|(_, variant)| variant.take()).collect();
        // Freeing them can run Python code, which must not find the lock held.
        drop(variants);
        drop(lost);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.generic)?;
        let variants = self.variants.try_lock();
        variants.iter().flat_map(|all| all.iter()).try_for_each(|variant| visit.call(variant))
    }
}

impl Dispatcher {
    /// `None` unless each is a plain integer. Reading a symbolic one would add a guard on it.
    fn read_shape(&self, arguments: &Bound<'_, PyTuple>, shape: &mut [i64]) -> Option<()> {
        for ((position, reader), value) in self.probes.iter().zip(shape) {
            let mut found = arguments.get_item(*position).ok()?;
            if let Some(reader) = reader {
                found = reader.bind(arguments.py()).call1((found,)).ok()?;
            }
            *value = found.cast_exact::<PyInt>().ok()?.extract().ok()?;
        }
        Some(())
    }

    /// How many calls the time of this one stands for.
    fn weight(&self) -> u64 {
        if !self.is_on_device {
            return 1;
        }
        // Steps of the golden ratio spread the timed calls evenly over any cycle of shapes.
        let calls = self.device_calls.fetch_add(1, Ordering::Relaxed) + 1;
        let is_timed = calls.wrapping_mul(0x9e37_79b9_7f4a_7c15) < u64::MAX / DEVICE_STRIDE;
        if is_timed { DEVICE_STRIDE } else { 0 }
    }
}

fn number(arm: Arm) -> usize {
    match arm {
        Arm::Generic => 0,
        Arm::Variant(slot) => slot + 1,
    }
}
