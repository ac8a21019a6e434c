//! A Python `Trial` as the tuner's `Kernel`.

use std::time::Duration;

use pyo3::prelude::*;
use shapewise::kernel::autotune::{CompileJob, Failure, Kernel, Output};

use super::values::Elements;

/// Python keeps the configs themselves.
pub(super) struct Config {
    pub(super) position: usize,
}

pub(super) struct Trial(pub(super) Py<PyAny>);

impl Trial {
    /// For work on behalf of no config, where every exception propagates.
    fn ask<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, Failure> {
        Python::attach(|py| call(self.0.bind(py))).map_err(|error| Failure::Fatal(error.into()))
    }

    /// For work on one config, where the trial's `excuse` says which exceptions cost only that.
    fn attempt<T>(
        &self,
        call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, Failure> {
        self.ask(|trial| match call(trial) {
            Ok(value) => Ok(Ok(value)),
            Err(error) => {
                match trial.call_method1("excuse", (error.value(trial.py()),))?.extract()? {
                    Some(cause) => Ok(Err(Failure::Config(cause))),
                    None => Err(error),
                }
            }
        })?
    }
}

impl Kernel<Config> for Trial {
    fn time(&mut self, config: &Config) -> Result<Duration, Failure> {
        let nanos = self.attempt(|trial| trial.call_method1("time", (config.position,))?.extract());
        nanos.map(Duration::from_nanos)
    }

    fn output(&mut self, config: &Config) -> Result<Output, Failure> {
        self.attempt(|trial| output(&trial.call_method1("output", (config.position,))?))
    }

    fn reference(&mut self) -> Result<Option<Output>, Failure> {
        self.ask(|trial| {
            let parts = trial.call_method0("reference")?;
            (!parts.is_none()).then(|| output(&parts)).transpose()
        })
    }

    fn prune(&mut self, _: &[Config]) -> Result<Vec<usize>, Failure> {
        self.ask(|trial| trial.call_method0("prune")?.extract())
    }

    fn estimate(&mut self, config: &Config) -> Result<f64, Failure> {
        self.ask(|trial| trial.call_method1("estimate", (config.position,))?.extract())
    }

    #[cfg(unix)]
    fn compile(&mut self, config: &Config) -> Result<Option<CompileJob>, Failure> {
        self.attempt(|trial| {
            let job: Option<(Bound<super::workers::Workers>, Vec<u8>)> =
                trial.call_method1("job", (config.position,))?.extract()?;
            Ok(job.map(|(workers, request)| workers.get().0.job(request)))
        })
    }

    fn keep_waiting(&mut self) -> Result<(), Failure> {
        self.ask(|trial| trial.py().check_signals())
    }

    fn block_on(&mut self, wait: &mut (dyn FnMut() + Send)) {
        Python::attach(|py| py.detach(wait));
    }
}

fn output(parts: &Bound<'_, PyAny>) -> PyResult<Output> {
    parts.try_iter()?.try_fold(Output::new(), |output, part| {
        let part = part?.cast_into::<Elements>()?;
        let Elements { name, element, bytes } = part.get();
        Ok(output.with(name, *element, bytes.clone()))
    })
}
