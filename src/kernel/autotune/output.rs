//! What a config computed, and whether two configs computed the same.

use std::sync::Arc;

use super::Element;

/// How many elements are read to find a part's typical magnitude.
const SCALE_SAMPLES: usize = 1024;

/// All that one call computed: what it returned, and the arguments that it may have changed.
///
/// Integers must be equal. Floats may differ by rounding, to the precision of the coarsest part.
#[derive(Clone, Debug, Default)]
pub struct Output {
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
struct Part {
    name: String,
    element: Element,
    bytes: Arc<[u8]>,
}

impl Output {
    /// Nothing, which agrees only with nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds elements in this machine's byte order. A part with no bytes still counts towards the
    /// precision, which is how a result that was computed from coarser inputs says so.
    pub fn with(mut self, name: &str, element: Element, bytes: impl Into<Arc<[u8]>>) -> Self {
        self.parts.push(Part { name: name.into(), element, bytes: bytes.into() });
        self
    }

    /// The first place where this is not `expected`.
    pub(super) fn difference(&self, expected: &Self, tolerance: Option<f64>) -> Option<String> {
        let types =
            self.parts.iter().chain(&expected.parts).filter_map(|part| part.element.tolerance());
        let tolerance = tolerance.unwrap_or_else(|| types.fold(0.0, f64::max));
        let [mut found, mut wanted] = [self, expected]
            .map(|output| output.parts.iter().filter(|part| !part.bytes.is_empty()));
        loop {
            let difference = match (found.next(), wanted.next()) {
                (None, None) => return None,
                (Some(found), Some(wanted)) if found.outline() == wanted.outline() => {
                    found.difference(wanted, tolerance)
                }
                (found, wanted) => {
                    let [found, wanted] =
                        [found, wanted].map(|part| part.map_or("nothing".into(), Part::outline));
                    Some(format!("it gives {found}, not {wanted}"))
                }
            };
            if difference.is_some() {
                return difference;
            }
        }
    }
}

impl Part {
    fn outline(&self) -> String {
        format!("{} of size {}", self.name, self.elements().len())
    }

    /// The types may differ, since a reference often computes in a finer one.
    fn difference(&self, expected: &Self, tolerance: f64) -> Option<String> {
        let is_same_type = self.element == expected.element;
        if is_same_type
            && (Arc::ptr_eq(&self.bytes, &expected.bytes) || self.bytes == expected.bytes)
        {
            return None;
        }
        let is_rounded = self.element.tolerance().or(expected.element.tolerance()).is_some();
        let scale = expected.typical_magnitude();
        // The tolerance that would forgive a pair, which is infinite if none would.
        let error = |found: f64, wanted: f64| match is_rounded {
            _ if found == wanted && (is_rounded || !is_same_type) => 0.0,
            true if found.is_nan() && wanted.is_nan() => 0.0,
            // Terms of the typical size may cancel, so an element near zero has their error.
            true if found.is_finite() && wanted.is_finite() => {
                (found - wanted).abs() / wanted.abs().max(scale)
            }
            _ => f64::INFINITY,
        };
        let pairs = self.elements().zip(expected.elements()).enumerate();
        let unequal = pairs.filter(|(_, (found, wanted))| !is_same_type || found != wanted);
        let values = unequal.map(|(index, (found, wanted))| {
            let (found, wanted) = (self.element.value(found), expected.element.value(wanted));
            (error(found, wanted), index, found, wanted)
        });
        let wrong = values.filter(|(error, ..)| *error > tolerance);
        let (error, index, found, wanted) =
            wrong.reduce(|worst, next| if next.0 > worst.0 { next } else { worst })?;
        let place = format!("element {index} of {} is {found}, not {wanted}", self.name);
        Some(match error.is_finite() {
            true => format!(
                "{place}: the largest relative error is {error:.1e}, and `tolerance` is {tolerance:e}"
            ),
            false => place,
        })
    }

    /// A median, since memory that was never written may hold huge values.
    fn typical_magnitude(&self) -> f64 {
        let step = (self.elements().len() / SCALE_SAMPLES) | 1;
        let values = self.elements().step_by(step).map(|bytes| self.element.value(bytes).abs());
        let mut values: Vec<_> = values.filter(|value| value.is_normal()).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
    }

    fn elements(&self) -> std::slice::ChunksExact<'_, u8> {
        self.bytes.chunks_exact(self.element.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(values: &[f32]) -> Output {
        let bytes: Vec<_> = values.iter().flat_map(|value| value.to_ne_bytes()).collect();
        Output::new().with("y", Element::F32, bytes)
    }

    #[test]
    fn rounding_is_forgiven_and_nothing_else() {
        let expected = floats(&[10.0, 1e-6, f32::NAN, f32::INFINITY, 1e38, 20.0]);
        let differs = |values: &[f32]| floats(values).difference(&expected, None);
        assert_eq!(differs(&[10.0001, -1e-4, -f32::NAN, f32::INFINITY, 1e38, 20.0]), None);
        assert!(differs(&[10.1, 1e-6, f32::NAN, f32::INFINITY, 1e38, 20.0]).is_some());
        assert!(differs(&[f32::NAN, 1e-6, f32::NAN, f32::INFINITY, 1e38, 20.0]).is_some());
        assert!(differs(&[10.0, 1e-6, f32::NAN, 5.0, 1e38, 20.0]).is_some());
        assert_eq!(differs(&[10.0]).unwrap(), "it gives y of size 1, not y of size 6");

        let integer = |value: i64| Output::new().with("n", Element::I64, value.to_ne_bytes());
        assert!(integer(i64::MAX).difference(&integer(i64::MAX - 1), Some(0.5)).is_some());
    }
}
