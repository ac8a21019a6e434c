//! Arguments that say which buffers a trial must copy.

use std::fmt;

use crate::kernel::KernelError;
use crate::kernel::autotune::Element;
use crate::kernel::cuda::{self, Arg, Buffer};

/// One argument of a tuned launch.
#[derive(Clone, Copy)]
pub struct Argument<'a>(pub(super) Role<'a>);

#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    Integer(i64),
    Input(&'a dyn Memory),
    Output(&'a dyn Memory, Element, Option<&'a dyn Reference>),
    Other(Arg<'a>),
}

impl<'a> Argument<'a> {
    /// The value of an integer parameter.
    pub fn integer(value: i64) -> Self {
        Self(Role::Integer(value))
    }

    /// A buffer that the kernel only reads.
    pub fn input<T: cuda::Element + 'static>(buffer: &'a Buffer<T>) -> Self {
        Self(Role::Input(buffer))
    }

    /// A buffer that the kernel writes, whose contents are checked as this type.
    pub fn output<T: cuda::Element + 'static>(buffer: &'a Buffer<T>, element: Element) -> Self {
        Self(Role::Output(buffer, element, None))
    }

    /// An output whose right contents `reference` computes, when the tuner needs them. If a launch has
    /// such outputs, they alone are checked, and the blocks do not vote.
    pub fn output_with_reference<T: cuda::Element + 'static>(
        buffer: &'a Buffer<T>,
        element: Element,
        reference: &'a impl Fn() -> Result<Vec<T>, KernelError>,
    ) -> Self {
        Self(Role::Output(buffer, element, Some(reference)))
    }

    /// Anything else, such as a float. Trials get it as it is, so they must not write through it.
    pub fn other(value: impl Into<Arg<'a>>) -> Self {
        Self(Role::Other(value.into()))
    }

    pub(super) fn memory(&self) -> Option<&'a dyn Memory> {
        match self.0 {
            Role::Input(memory) | Role::Output(memory, ..) => Some(memory),
            Role::Integer(_) | Role::Other(_) => None,
        }
    }

    /// With `copy` in place of its buffer, if there is one.
    pub(super) fn to_arg(self, copy: Option<&dyn Memory>) -> Arg<'a> {
        match self.0 {
            Role::Integer(value) => value.into(),
            Role::Input(own) | Role::Output(own, ..) => {
                Arg::address(copy.map_or(own.address(), Memory::address))
            }
            Role::Other(value) => value,
        }
    }
}

impl fmt::Debug for Argument<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_arg(None).fmt(out)
    }
}

/// A buffer of any element type.
pub(super) trait Memory {
    fn address(&self) -> u64;
    fn size(&self) -> usize;
    fn duplicate(&self) -> Result<Box<dyn Memory>, KernelError>;
    fn bytes(&self) -> Result<Vec<u8>, KernelError>;
}

impl<T: cuda::Element + 'static> Memory for Buffer<T> {
    fn address(&self) -> u64 {
        Buffer::address(self)
    }

    fn size(&self) -> usize {
        self.len() * size_of::<T>()
    }

    fn duplicate(&self) -> Result<Box<dyn Memory>, KernelError> {
        Ok(Box::new(self.try_clone()?))
    }

    fn bytes(&self) -> Result<Vec<u8>, KernelError> {
        Ok(bytes_of(&self.download()?))
    }
}

/// Computes the right contents of a buffer of any element type.
pub(super) trait Reference {
    fn bytes(&self) -> Result<Vec<u8>, KernelError>;
}

impl<T: cuda::Element, F: Fn() -> Result<Vec<T>, KernelError>> Reference for F {
    fn bytes(&self) -> Result<Vec<u8>, KernelError> {
        Ok(bytes_of(&self()?))
    }
}

fn bytes_of<T: cuda::Element>(values: &[T]) -> Vec<u8> {
    // SAFETY: an `Element` has no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }.to_vec()
}
