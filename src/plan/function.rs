//! The plan for the inputs of one function.

use foldhash::HashMap;

use super::{Dimension, GraphPlan};
use crate::lattice::{Dims, FrameStateSizeEntry, Scalar, Size, Span};
use crate::profile::{CodeId, CodeState};

/// What is static and what dynamic among one function's inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionPlan {
    id: CodeId,
    dimensions: Vec<Dimension>,
}

impl FunctionPlan {
    pub(super) fn new(id: &CodeId, state: &CodeState, graphs: &[GraphPlan]) -> Self {
        let mut traffic = HashMap::<&str, Vec<&Dimension>>::default();
        for counted in graphs.iter().flat_map(GraphPlan::dimensions) {
            traffic.entry(counted.name()).or_default().push(counted);
        }
        let mut dimensions: Vec<_> =
            state.entries().flat_map(|(source, entry)| dimensions_of(source, entry)).collect();
        for dimension in &mut dimensions {
            for counted in traffic.get(dimension.name()).into_iter().flatten() {
                dimension.add_traffic(counted);
            }
        }
        Self { id: id.clone(), dimensions }
    }

    /// Which function.
    pub fn id(&self) -> &CodeId {
        &self.id
    }

    /// Every size of its tensors and every integer, and the strides, floats and ranks that vary.
    /// They are named `x.size()[0]`, `x.stride()[0]`, `x.dim()` and, for a number, `x`.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions
    }
}

fn dimensions_of(source: &str, entry: &FrameStateSizeEntry) -> Vec<Dimension> {
    let mut dimensions = Vec::new();
    let mut add = |suffix: &str, is_dynamic, span| {
        dimensions.push(Dimension::new(format!("{source}{suffix}"), is_dynamic, span));
    };
    match entry.sizes() {
        Dims::List(sizes) => {
            for (dim, size) in sizes.iter().enumerate().filter(|(_, size)| **size != Size::Unset) {
                add(&format!(".size()[{dim}]"), size.is_dynamic(), size.span());
            }
            for dim in (0..sizes.len()).filter(|dim| entry.is_stride_dynamic(*dim)) {
                add(&format!(".stride()[{dim}]"), true, None);
            }
        }
        Dims::Dynamic(ranks @ Some(_)) => add(".dim()", true, ranks),
        Dims::Dynamic(None) | Dims::Unset => {}
    }
    match entry.value() {
        Scalar::Value(value) => {
            if let Some(value) = value.as_i64() {
                add("", false, Some(Span::of(value)));
            }
        }
        Scalar::Dynamic(Some(span)) => {
            let ends = span.least.as_i64().zip(span.greatest.as_i64());
            add("", true, ends.and_then(|(least, greatest)| Span::new(least, greatest)));
        }
        // PyTorch's files keep no values, nor whether it was a number or a rank that varied.
        Scalar::Dynamic(None) if entry.sizes() == Dims::Dynamic(None) => add("", true, None),
        Scalar::Dynamic(None) | Scalar::Unset => {}
    }
    dimensions
}
