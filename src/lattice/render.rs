//! Entries as text, in the form that PyTorch's logs use.

use std::fmt::{self, Display, Formatter};

use super::atom::DimList;
use super::{FrameStateSizeEntry, Scalar, Size, Span, Stride};

const UNSET_REPR: &str = "<AutoUnset.token: 0>";
const DYNAMIC_REPR: &str = "<AutoDynamic.token: 0>";

impl Display for FrameStateSizeEntry {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match (&self.scalar, &self.sizes, &self.strides) {
            (scalar, DimList::Dynamic(_), DimList::Dynamic(_)) => match scalar {
                Scalar::Dynamic(_) => out.write_str("fully dynamic scalar or tensor"),
                Scalar::Value(value) => write!(out, "scalar {value}"),
                Scalar::Unset => out.write_str("scalar AutoUnset.token"),
            },
            (Scalar::Dynamic(_), DimList::List(sizes), DimList::List(strides)) => {
                let (sizes, strides) =
                    (list(sizes, Size::to_string), list(strides, Stride::to_string));
                write!(out, "tensor size=[{sizes}] stride=[{strides}]")
            }
            (scalar, sizes, strides) => write!(
                out,
                "unusual FrameStateSizeEntry(scalar={}, size={}, stride={})",
                scalar_repr(scalar),
                tuple_repr(sizes, size_repr),
                tuple_repr(strides, stride_repr),
            ),
        }
    }
}

impl Display for Size {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unset => out.write_str("auto unset"),
            Self::Value(value) => value.fmt(out),
            Self::Dynamic(_) => out.write_str("?"),
        }
    }
}

impl Display for Stride {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unset => out.write_str("auto unset"),
            Self::Value(value) => value.fmt(out),
            Self::InferStride(dim) => write!(out, "S({dim})"),
            Self::Dynamic => out.write_str("?"),
        }
    }
}

/// Both ends are inclusive: `4..8`.
impl<T: Display> Display for Span<T> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}..{}", self.least, self.greatest)
    }
}

fn list<T>(atoms: &[T], render: fn(&T) -> String) -> String {
    atoms.iter().map(render).collect::<Vec<_>>().join(", ")
}

fn tuple_repr<T: Copy>(dims: &DimList<T>, repr: fn(&T) -> String) -> String {
    match dims {
        DimList::Unset => UNSET_REPR.into(),
        DimList::Dynamic(_) => DYNAMIC_REPR.into(),
        DimList::List(atoms) if atoms.len() == 1 => format!("({},)", list(atoms, repr)),
        DimList::List(atoms) => format!("({})", list(atoms, repr)),
    }
}

fn scalar_repr(scalar: &Scalar) -> String {
    match scalar {
        Scalar::Unset => UNSET_REPR.into(),
        Scalar::Value(value) => value.to_string(),
        Scalar::Dynamic(_) => DYNAMIC_REPR.into(),
    }
}

fn size_repr(size: &Size) -> String {
    match size {
        Size::Unset => UNSET_REPR.into(),
        Size::Value(value) => value.to_string(),
        Size::Dynamic(_) => DYNAMIC_REPR.into(),
    }
}

fn stride_repr(stride: &Stride) -> String {
    match stride {
        Stride::Unset => UNSET_REPR.into(),
        Stride::Value(value) => value.to_string(),
        Stride::InferStride(dim) => format!("InferStride(dim={dim})"),
        Stride::Dynamic => DYNAMIC_REPR.into(),
    }
}
