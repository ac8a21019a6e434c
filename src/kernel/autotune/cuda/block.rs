//! A config of a CUDA kernel.

use std::fmt::{self, Display};

use crate::kernel::cuda::Program;

/// One config: the threads of a block, which the source sees as `BLOCK_X`, `BLOCK_Y` and `BLOCK_Z`.
#[derive(Clone, PartialEq, Eq)]
pub struct Block {
    threads: [u32; 3],
    pub(super) shared_bytes: u32,
    defines: Vec<(String, String)>,
}

impl Block {
    /// A block of so many threads along x, y and z.
    pub fn new(threads: [u32; 3]) -> Self {
        Self { threads, shared_bytes: 0, defines: Vec::new() }
    }

    /// Defines a further macro.
    pub fn with_define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push((name.into(), value.to_string()));
        self
    }

    /// Gives each block this much dynamic shared memory.
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Its threads along x, y and z.
    pub fn threads(&self) -> [u32; 3] {
        self.threads
    }

    pub(super) fn apply(&self, program: &Program) -> Program {
        let sizes = ["BLOCK_X", "BLOCK_Y", "BLOCK_Z"].into_iter().zip(self.threads);
        let sized =
            sizes.fold(program.clone(), |program, (name, size)| program.with_define(name, size));
        self.defines.iter().fold(sized, |program, (name, value)| program.with_define(name, value))
    }

    /// What its results are stored under.
    pub(super) fn name(&self) -> String {
        let [x, y, z] = self.threads;
        let shared = (self.shared_bytes > 0).then(|| format!(" shared={}", self.shared_bytes));
        let defines = self.defines.iter().map(|(name, value)| format!(" {name}={value}"));
        [format!("{x}x{y}x{z}")].into_iter().chain(shared).chain(defines).collect()
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name())
    }
}
