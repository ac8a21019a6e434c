//! Decides which configs computed the right answer.

use super::Output;

/// Answers take memory, and a kernel that draws random numbers gives a new one each time.
const MOST_ANSWERS: usize = 8;

pub(super) struct Vote {
    reference: Option<Output>,
    tolerance: Option<f64>,
    /// Each distinct answer, with the places in the sweep's order of those who gave it.
    answers: Vec<(Output, Vec<usize>)>,
    voters: usize,
}

impl Vote {
    pub(super) fn new(reference: Option<Output>, tolerance: Option<f64>) -> Self {
        Self { reference, tolerance, answers: Vec::new(), voters: 0 }
    }

    /// Takes an answer. If it is already sure to be wrong, says why.
    pub(super) fn cast(&mut self, voter: usize, output: Output) -> Option<String> {
        if let Some(reference) = &self.reference {
            let difference = output.difference(reference, self.tolerance)?;
            return Some(format!("it differs from the reference: {difference}"));
        }
        self.voters += 1;
        let agrees = |answer: &Output| output.difference(answer, self.tolerance).is_none();
        if let Some((_, voters)) = self.answers.iter_mut().find(|(answer, _)| agrees(answer)) {
            voters.push(voter);
            return None;
        }
        let is_first =
            self.answers.iter().flat_map(|(_, voters)| voters).all(|other| voter < *other);
        if self.answers.len() >= MOST_ANSWERS && !is_first {
            return Some("it differs from every other config".into());
        }
        self.answers.push((output, vec![voter]));
        None
    }

    /// Those who were outvoted, each with how its answer differs.
    pub(super) fn losers(&self) -> Vec<(usize, String)> {
        let majority = self.answers.iter().find(|(_, voters)| voters.len() * 2 > self.voters);
        let first = self.answers.iter().min_by_key(|(_, voters)| voters.iter().min());
        let Some((right, winners)) = majority.or(first) else { return Vec::new() };
        let whom = if majority.is_some() { "most configs" } else { "the first config" };
        let wrong = self.answers.iter().filter(|(_, voters)| voters != winners);
        wrong
            .flat_map(|(answer, voters)| {
                let difference = answer.difference(right, self.tolerance).unwrap_or_default();
                voters
                    .iter()
                    .map(move |voter| (*voter, format!("it differs from {whom}: {difference}")))
            })
            .collect()
    }
}
