//! Presets of Inductor's options. The Python package drops those that a release lacks.

use super::TuneError;
use super::options::usable_cpus;

const ALWAYS_ON: [&str; 7] = [
    "epilogue_fusion",
    "shape_padding",
    "group_fusion",
    "dce",
    "benchmark_combo_kernel",
    "combo_kernel_foreach_dynamic_shapes",
    "cuda.enable_cuda_lto",
];
const ALWAYS_OFF: [&str; 6] = [
    "memory_planning",
    "combo_kernels",
    "triton.cudagraphs",
    "triton.use_block_ptr",
    "triton.autotune_at_compile_time",
    "triton.cooperative_reductions",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Switch(bool),
    Count(usize),
    Text(&'static str),
}

/// What a preset depends on.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    pub has_tma: bool,
    pub can_draw_graphs: bool,
    pub shows_progress: bool,
}

pub fn options(
    preset: &str,
    given: Circumstances,
) -> Result<Vec<(&'static str, Value)>, TuneError> {
    if !["default", "maximum", "debug"].contains(&preset) {
        let problem = format!("{preset:?} is not one of default, maximum and debug");
        return Err(TuneError::setting("preset", problem));
    }
    let (is_maximum, is_debug) = (preset == "maximum", preset == "debug");
    let switches = [
        ("triton.enable_persistent_tma_matmul", given.has_tma),
        ("max_autotune", is_maximum),
        ("coordinate_descent_tuning", is_maximum),
        ("debug", is_debug),
        ("trace.enabled", is_debug),
        ("trace.graph_diagram", is_debug && given.can_draw_graphs),
        ("verbose_progress", given.shows_progress),
        ("disable_progress", !given.shows_progress),
    ];
    let fixed =
        ALWAYS_ON.map(|name| (name, true)).into_iter().chain(ALWAYS_OFF.map(|name| (name, false)));
    let others = [
        ("triton.multi_kernel", Value::Count(0)),
        ("cuda.compile_opt_level", Value::Text("-O2")),
        (
            "compile_threads",
            Value::Count(if cfg!(windows) { 1 } else { usable_cpus().clamp(4, 32) }),
        ),
    ];
    Ok(fixed.chain(switches).map(|(name, on)| (name, Value::Switch(on))).chain(others).collect())
}
