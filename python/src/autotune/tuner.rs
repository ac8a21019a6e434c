//! `Tuner` and its reports.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat};
use shapewise::kernel::autotune::{self, Compiled, Options, TopK};

use super::kernel::{Config, Trial};
use super::translate;
use super::values::TuningKey;
use crate::session::Session;

/// Chooses among configs, which it knows by position and text.
///
/// Its methods keep the interpreter's lock except while they wait or call Python. A fork needs that
/// lock, so it never comes while the tuner holds one of the session's.
#[pyclass(module = "shapewise._native", frozen)]
pub(super) struct Tuner(autotune::Tuner<Config>);

#[pymethods]
impl Tuner {
    #[new]
    fn new(
        session: &Session,
        name: &str,
        source: &str,
        labels: Vec<String>,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let configs = labels.into_iter().enumerate();
        let configs = configs.map(|(position, label)| (label, Config { position }));
        let options = options(settings)?.without_publishing();
        let tuner = autotune::Tuner::named(&session.0, name, source, configs, options);
        tuner.map(Self).map_err(translate)
    }

    /// Raises what the constructor would on these configs and settings.
    #[staticmethod]
    fn check(labels: Vec<String>, settings: &Bound<'_, PyDict>) -> PyResult<()> {
        let session = Session(shapewise::Session::open(shapewise::Config::new()));
        Self::new(&session, "", "", labels, settings).map(drop)
    }

    fn known(&self, key: &TuningKey) -> Option<usize> {
        self.0.known(&key.0).map(|config| config.position)
    }

    fn keep_last_choice(&self, key: &TuningKey) -> Option<usize> {
        self.0.keep_last_choice(&key.0).map(|config| config.position)
    }

    fn choose(&self, key: &TuningKey, trial: Py<PyAny>) -> PyResult<usize> {
        Ok(self.0.choose(&key.0, &mut Trial(trial)).map_err(translate)?.position)
    }

    fn tune_ahead(&self, key: &TuningKey, trial: Py<PyAny>) -> PyResult<usize> {
        Ok(self.0.tune_ahead(&key.0, &mut Trial(trial)).map_err(translate)?.position)
    }

    fn candidates(&self, key: Option<&TuningKey>, trial: Py<PyAny>) -> PyResult<Vec<usize>> {
        self.0.candidates(key.map(|key| &key.0), &mut Trial(trial)).map_err(translate)
    }

    fn planned(&self) -> Vec<Vec<(String, i64)>> {
        let sizes =
            |key: autotune::Key| key.sizes().map(|(name, size)| (name.into(), size)).collect();
        self.0.planned().into_iter().map(sizes).collect()
    }

    /// For each config: its binary, why there is none, or `None` if no worker could try.
    fn compile_all(&self, py: Python<'_>, trial: Py<PyAny>) -> PyResult<Vec<Py<PyAny>>> {
        let outcomes = self.0.compile_all(&mut Trial(trial)).map_err(translate)?;
        let outcome = |compiled| match compiled {
            Compiled::Binary(binary) => binary.into_py_any(py),
            Compiled::Failed(cause) => cause.into_py_any(py),
            _ => Ok(py.None()),
        };
        outcomes.into_iter().map(outcome).collect()
    }

    fn sweeps(&self) -> Vec<Sweep> {
        self.0.sweeps().into_iter().map(Sweep).collect()
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }
}

fn options(settings: &Bound<'_, PyDict>) -> PyResult<Options> {
    settings.iter().filter(|(_, value)| !value.is_none()).try_fold(
        Options::new(),
        |all, (name, value)| {
            let name = name.to_string();
            let bad = |what| PyValueError::new_err(format!("{name}: {value:?} is not {what}"));
            Ok(match name.as_str() {
                "top_k" => {
                    let top_k = match value.cast::<PyFloat>() {
                        Ok(share) => Some(TopK::Fraction(share.value())),
                        Err(_) if value.is_instance_of::<PyBool>() => None,
                        Err(_) => value.extract().ok().map(TopK::Count),
                    };
                    all.with_top_k(
                        top_k.ok_or_else(|| bad("a count of 1 or more or a fraction in (0, 1]"))?,
                    )
                }
                "max_configs" => {
                    let most = value.extract().ok().filter(|most| *most > 0);
                    all.with_max_configs(most.ok_or_else(|| bad("a count of 1 or more"))?)
                }
                "tolerance" => all.with_tolerance(value.extract().map_err(|_| bad("a number"))?),
                "exact_shapes" => all.with_exact_shapes(value.is_truthy()?),
                "cache_results" => all.with_cache(value.is_truthy()?),
                _ => return Err(bad("a known setting")),
            })
        },
    )
}

/// One sweep of one class of shapes. It prints as a table.
#[pyclass(module = "shapewise._native", frozen)]
pub(super) struct Sweep(autotune::Sweep);

#[pymethods]
impl Sweep {
    /// The shapes that the winner serves.
    #[getter]
    fn shapes(&self) -> &str {
        &self.0.class
    }

    /// The winner's position among the configs.
    #[getter]
    fn winner(&self) -> usize {
        self.0.winner
    }

    /// How long the sweep took.
    #[getter]
    fn seconds(&self) -> f64 {
        self.0.elapsed.as_secs_f64()
    }

    /// By position, the seconds of one call: the median, the 20th and the 80th percentile.
    #[getter]
    fn timings(&self) -> std::collections::BTreeMap<usize, (f64, f64, f64)> {
        let timings = self.0.trials.iter().filter_map(|(position, _, outcome)| {
            let timing = outcome.timing()?;
            Some((
                *position,
                [timing.median, timing.low, timing.high].map(|time| time.as_secs_f64()).into(),
            ))
        });
        timings.collect()
    }

    /// By position, why a config failed or how its answer was wrong.
    #[getter]
    fn failures(&self) -> std::collections::BTreeMap<usize, &str> {
        let trials = self.0.trials.iter();
        trials.filter_map(|(position, _, outcome)| Some((*position, outcome.problem()?))).collect()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
