//! What a call looks like.

use std::fmt::{self, Write};

/// The properties of a call that decide which config is fastest.
///
/// Sizes are grouped into classes. All else must be equal for two calls to share a result.
///
/// ```
/// use shapewise::kernel::autotune::Key;
///
/// let key = Key::new().with_shape("x", &[64, 300]).with_layout("x", "float32", &[300, 1]);
/// assert_eq!(key.to_string(), "x[0]=64 x[1]=300 x:float32[*,1]");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    pub(super) dimensions: Vec<String>,
    pub(super) shape: Vec<i64>,
    pub(super) variant: String,
    pub(super) device: String,
    pub(super) compiler: String,
}

impl Key {
    /// A key under which all calls are alike.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an integer whose near values are likely to share a best config.
    pub fn with_size(mut self, name: &str, size: i64) -> Self {
        self.dimensions.push(name.into());
        self.shape.push(size);
        self
    }

    /// Adds each size of a tensor.
    pub fn with_shape(self, name: &str, shape: &[i64]) -> Self {
        let add =
            |key: Self, (axis, size): (_, &i64)| key.with_size(&format!("{name}[{axis}]"), *size);
        shape.iter().enumerate().fold(self, add)
    }

    /// Adds a tensor's element type, and whether each stride, in elements, is 0, 1 or other.
    pub fn with_layout(mut self, name: &str, element: &str, strides: &[i64]) -> Self {
        let class = |stride: &i64| match stride {
            0 => "0",
            1 => "1",
            _ => "*",
        };
        let classes: Vec<_> = strides.iter().map(class).collect();
        _ = write!(self.variant, " {name}:{element}[{}]", classes.join(","));
        self
    }

    /// Adds a value that must match exactly, such as a flag.
    pub fn with_value(mut self, name: &str, value: impl fmt::Display) -> Self {
        _ = write!(self.variant, " {name}={value}");
        self
    }

    /// Names the kind of device that runs the kernel. The default is this machine's CPU.
    pub fn with_device(self, device: &str) -> Self {
        Self { device: device.into(), ..self }
    }

    /// Names the compiler and its version.
    pub fn with_compiler(self, compiler: &str) -> Self {
        Self { compiler: compiler.into(), ..self }
    }

    /// The sizes, with their names.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, i64)> {
        self.dimensions.iter().map(String::as_str).zip(self.shape.iter().copied())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: String = self.sizes().map(|(name, size)| format!(" {name}={size}")).collect();
        out.write_str((sizes + &self.variant).trim_start())
    }
}
