//! The timer for the CPU.

use std::time::{Duration, Instant};

use once_cell::sync::Lazy;

use super::{Failure, Kernel, Output};

const MOST_COPIES: usize = 64;
const USUAL_CACHE_BYTES: usize = 1 << 20;

type Run<'a, C, A, R> = Box<dyn FnMut(&C, &mut A) -> R + 'a>;
type Read<'a, A, R> = Box<dyn Fn(&A, &R) -> Output + 'a>;
type Reference<'a, A, R> = Box<dyn FnMut(&mut A) -> R + 'a>;

/// A function of a config `C` and arguments `A`, timed by the wall clock.
///
/// It runs on clones of the arguments, so the caller's never change. Timed calls rotate over enough
/// clones that each starts outside the L2 cache. Nothing is cloned unless the tuner runs something.
pub struct CpuKernel<'a, C, A, R> {
    arguments: &'a A,
    bytes: usize,
    run: Run<'a, C, A, R>,
    read: Option<Read<'a, A, R>>,
    reference: Option<Reference<'a, A, R>>,
    copies: Vec<A>,
    calls: usize,
}

impl<'a, C, A: Clone, R> CpuKernel<'a, C, A, R> {
    /// `bytes` is roughly how much memory `arguments` hold.
    pub fn new(arguments: &'a A, bytes: usize, run: impl FnMut(&C, &mut A) -> R + 'a) -> Self {
        let (run, copies) = (Box::new(run), Vec::new());
        Self { arguments, bytes, run, read: None, reference: None, copies, calls: 0 }
    }

    /// Says what a call computed, from its arguments afterwards and its result. Without this,
    /// answers are not checked.
    pub fn with_output(self, read: impl Fn(&A, &R) -> Output + 'a) -> Self {
        Self { read: Some(Box::new(read)), ..self }
    }

    /// Checks each config against this function, in place of a vote.
    pub fn with_reference(self, reference: impl FnMut(&mut A) -> R + 'a) -> Self {
        Self { reference: Some(Box::new(reference)), ..self }
    }

    fn read(&self, arguments: &A, result: &R) -> Output {
        self.read.as_ref().map(|read| read(arguments, result)).unwrap_or_default()
    }
}

impl<C, A: Clone, R> Kernel<C> for CpuKernel<'_, C, A, R> {
    fn time(&mut self, config: &C) -> Result<Duration, Failure> {
        let count = copies_to_rotate(self.bytes, cpu_cache_bytes());
        self.copies.resize_with(count, || self.arguments.clone());
        let copy = &mut self.copies[self.calls % count];
        self.calls += 1;
        let started = Instant::now();
        let result = std::hint::black_box((self.run)(config, std::hint::black_box(copy)));
        let elapsed = started.elapsed();
        drop(result);
        // Restoring it now, and not before its next turn, lets it leave the cache meanwhile.
        copy.clone_from(self.arguments);
        Ok(elapsed)
    }

    fn output(&mut self, config: &C) -> Result<Output, Failure> {
        let mut copy = self.arguments.clone();
        let result = (self.run)(config, &mut copy);
        Ok(self.read(&copy, &result))
    }

    fn reference(&mut self) -> Result<Option<Output>, Failure> {
        let Some(reference) = &mut self.reference else { return Ok(None) };
        let mut copy = self.arguments.clone();
        let result = reference(&mut copy);
        Ok(Some(self.read(&copy, &result)))
    }
}

impl<C, A, R> std::fmt::Debug for CpuKernel<'_, C, A, R> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("CpuKernel").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// How many copies of arguments of this size a timer should rotate over: enough to fill the cache
/// three times, up to 64.
pub fn copies_to_rotate(argument_bytes: usize, cache_bytes: usize) -> usize {
    match argument_bytes {
        0 => 1,
        bytes => cache_bytes.saturating_mul(3).div_ceil(bytes).clamp(1, MOST_COPIES),
    }
}

/// The size of one core's L2 cache.
pub fn cpu_cache_bytes() -> usize {
    static BYTES: Lazy<Option<usize>> = Lazy::new(|| {
        let text =
            std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
        text.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
    });
    BYTES.unwrap_or(USUAL_CACHE_BYTES)
}

/// What tells this kind of CPU from others that share a store.
pub(super) fn cpu_name() -> &'static str {
    static NAME: Lazy<String> = Lazy::new(|| {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let field = |wanted: &str| {
            let mut fields = info.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(name, _)| name.trim() == wanted).map(|(_, value)| value.trim())
        };
        // Virtual machines give many generations one name, so the numbers are needed too.
        let fields = ["model name", "cpu family", "model", "CPU implementer", "CPU part"];
        let words =
            [std::env::consts::ARCH].into_iter().chain(fields.into_iter().filter_map(field));
        words.collect::<Vec<_>>().join(" ")
    });
    &NAME
}
