//! The causes as a reader gets them. JSON has one for each source.

use std::collections::BTreeMap;

use super::CauseTotal;

/// So many sources that differ only in a list index, as each layer's slot of a cache does, are one
/// entry. Fewer are more likely to be different things, such as `args[0]` and `args[1]`.
const FOLDED_FROM: usize = 4;

/// The costliest first.
pub(super) fn listed(causes: &[CauseTotal]) -> Vec<CauseTotal> {
    let mut groups = BTreeMap::<_, Vec<CauseTotal>>::new();
    for total in causes.iter().filter(|total| total.is_notable()) {
        let key = (total.kind, &total.function, without_indices(&total.source), &total.failures);
        groups.entry(key).or_default().push(total.clone());
    }
    let mut listed: Vec<_> = groups.into_values().flat_map(folded).collect();
    listed.sort_by(|left, right| right.seconds.total_cmp(&left.seconds));
    listed
}

fn without_indices(source: &str) -> Vec<&str> {
    source.split('[').map(|part| part.trim_start_matches(|it: char| it.is_ascii_digit())).collect()
}

fn folded(group: Vec<CauseTotal>) -> Vec<CauseTotal> {
    if group.len() < FOLDED_FROM {
        return group;
    }
    vec![CauseTotal {
        compiles: group.iter().map(|it| it.compiles).fold(0, u64::saturating_add),
        seconds: group.iter().map(|it| it.seconds).sum(),
        more_sources: group.len() - 1,
        ..group[0].clone()
    }]
}
