//! Which configs are worth compiling: a callback, then a cap, then a performance model.

use super::{Kernel, Options, TopK, TuneError};

/// The configs that may serve this call, in the order that the kernel prefers.
pub(super) fn allowed<C>(
    configs: &[C],
    kernel: &mut dyn Kernel<C>,
) -> Result<Vec<usize>, TuneError> {
    let mut kept = kernel.prune(configs)?;
    if let Some(stray) = kept.iter().find(|position| **position >= configs.len()) {
        let problem = format!("it kept config {stray}, but there are only {}", configs.len());
        return Err(TuneError::setting("pruning callback", problem));
    }
    let mut seen = vec![false; configs.len()];
    kept.retain(|position| !std::mem::replace(&mut seen[*position], true));
    if kept.is_empty() {
        return Err(TuneError::setting("pruning callback", "it left no config"));
    }
    Ok(kept)
}

/// Those of `allowed` that a sweep tries, in the same order.
pub(super) fn shortlist<C>(
    configs: &[C],
    allowed: &[usize],
    options: &Options,
    kernel: &mut dyn Kernel<C>,
) -> Result<Vec<usize>, TuneError> {
    let mut kept = allowed.to_vec();
    kept.truncate(options.most_configs.unwrap_or(usize::MAX));
    let wanted = match options.top_k {
        Some(TopK::Count(count)) => count,
        // Without the margin, 0.28 of 25 would be a hair above 7 and round up to 8.
        Some(TopK::Fraction(share)) => (kept.len() as f64 * share - 1e-9).ceil().max(1.0) as usize,
        None => kept.len(),
    };
    if wanted >= kept.len() {
        return Ok(kept);
    }
    let mut ranked = Vec::new();
    for position in &kept {
        let estimate = kernel.estimate(&configs[*position])?;
        ranked.push((if estimate.is_nan() { f64::INFINITY } else { estimate }, *position));
    }
    ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
    kept.retain(|position| ranked[..wanted].iter().any(|(_, best)| best == position));
    Ok(kept)
}
