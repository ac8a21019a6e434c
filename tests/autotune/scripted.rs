//! A kernel whose times are made up, so that each decision about it is certain.

use std::time::Duration;

use shapewise::kernel::autotune::{Element, Failure, Kernel, Key, Options, Output, Tuner};
use shapewise::{Config, Session};

/// Fastest with the block nearest to an eighth of `n`, and wrong with each of `wrong`.
#[derive(Default)]
pub struct Scripted {
    pub n: i64,
    pub wrong: Vec<i64>,
    pub timed: usize,
    pub runs: usize,
}

pub fn micros(n: i64, block: i64) -> f64 {
    n as f64 * (1.0 + 0.2 * (n as f64 / 8.0 / block as f64).log2().powi(2))
}

impl Kernel<i64> for Scripted {
    fn time(&mut self, block: &i64) -> Result<Duration, Failure> {
        self.timed += 1;
        self.runs += 1;
        Ok(Duration::from_secs_f64(micros(self.n, *block) / 1e6))
    }

    fn output(&mut self, block: &i64) -> Result<Output, Failure> {
        self.runs += 1;
        let answer = if self.wrong.contains(block) { -block } else { self.n };
        Ok(Output::new().with("y", Element::I64, answer.to_ne_bytes()))
    }
}

impl Scripted {
    pub fn call(&mut self, tuner: &Tuner<i64>, n: i64) -> i64 {
        self.n = n;
        *tuner.choose(&Key::new().with_size("n", n), self).unwrap()
    }
}

pub fn options() -> Options {
    Options::new().with_warm_up(Duration::ZERO)
}

pub fn in_memory() -> Session {
    Session::open(Config::new())
}
