//! The timer for CUDA: runs blocks on copies of one launch's buffers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::argument::{Memory, Role};
use super::{Argument, Block, TunedKernel};
use crate::kernel::autotune::{CompileJob, Compiled, Failure, Kernel, Output, copies_to_rotate};
use crate::kernel::cuda::{Device, Launch};
use crate::kernel::{KernelError, Target};

/// A copy of each buffer, by the original's address: one that is passed twice stays one.
type Copies = BTreeMap<u64, Box<dyn Memory>>;

/// Only [`TunedKernel`]'s unsafe methods make one, and their callers vouch for its launches.
pub(super) struct Trial<'a> {
    pub(super) jobs: Jobs<'a>,
    pub(super) device: &'a Device,
    pub(super) grid: &'a dyn Fn(&Block) -> [u32; 3],
    pub(super) arguments: &'a [Argument<'a>],
}

impl Trial<'_> {
    pub(super) fn launch(&self, block: &Block) -> Launch<'static> {
        Launch::new((self.grid)(block), block.threads()).with_shared_bytes(block.shared_bytes)
    }

    fn has_reference(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument.0, Role::Output(.., Some(_))))
    }

    fn copies(&self) -> Result<Copies, KernelError> {
        let buffers = self.arguments.iter().filter_map(Argument::memory);
        buffers.map(|buffer| Ok((buffer.address(), buffer.duplicate()?))).collect()
    }

    fn run(&self, block: &Block, copies: &Copies) -> Result<(), KernelError> {
        let copy = |argument: &Argument| Some(&**copies.get(&argument.memory()?.address())?);
        let given: Vec<_> =
            self.arguments.iter().map(|argument| argument.to_arg(copy(argument))).collect();
        let (kernel, launch) = (self.jobs.owner.kernel(block), self.launch(block).unrecorded());
        // SAFETY: the copies are as long as the buffers that the caller vouched for.
        unsafe { kernel.launch(self.device, &launch, &given) }.map(drop)
    }
}

impl Kernel<Block> for Trial<'_> {
    /// One launch on each of enough copies that the first has left the cache when the last is made.
    fn time(&mut self, block: &Block) -> Result<Duration, Failure> {
        let bytes = self.arguments.iter().filter_map(Argument::memory).map(Memory::size).sum();
        let count = copies_to_rotate(bytes, self.device.l2_cache_bytes()?);
        let rotation = (0..count).map(|_| self.copies()).collect::<Result<Vec<_>, _>>()?;
        let time =
            self.device.time(|| rotation.iter().try_for_each(|copies| self.run(block, copies)))?;
        Ok(time / count as u32)
    }

    fn output(&mut self, block: &Block) -> Result<Output, Failure> {
        let copies = self.copies()?;
        self.run(block, &copies)?;
        self.device.synchronize()?;
        let mut output = Output::new();
        for (position, argument) in self.arguments.iter().enumerate() {
            if let Role::Output(buffer, element, reference) = argument.0
                && reference.is_some() == self.has_reference()
            {
                output = output.with(&name(position), element, copies[&buffer.address()].bytes()?);
            }
        }
        Ok(output)
    }

    fn reference(&mut self) -> Result<Option<Output>, Failure> {
        let mut output = Output::new();
        for (position, argument) in self.arguments.iter().enumerate() {
            if let Role::Output(_, element, Some(reference)) = argument.0 {
                output = output.with(&name(position), element, reference.bytes()?);
            }
        }
        Ok(self.has_reference().then_some(output))
    }

    fn compile(&mut self, block: &Block) -> Result<Option<CompileJob>, Failure> {
        self.jobs.compile(block)
    }
}

fn name(position: usize) -> String {
    format!("argument {}", position + 1)
}

/// The half of a trial that needs no GPU.
pub(super) struct Jobs<'a> {
    pub(super) owner: &'a TunedKernel,
    pub(super) target: Target,
    pub(super) integers: Vec<i64>,
}

impl Kernel<Block> for Jobs<'_> {
    fn time(&mut self, _: &Block) -> Result<Duration, Failure> {
        Err(Failure::Config("there is no GPU to run it".into()))
    }

    /// NVRTC is thread-safe, and the kernel keeps the variant.
    fn compile(&mut self, block: &Block) -> Result<Option<CompileJob>, Failure> {
        let kernel = Arc::clone(self.owner.kernel(block));
        let (target, integers) = (self.target.clone(), self.integers.clone());
        Ok(Some(Box::new(move |_| match kernel.variant(&target, &integers) {
            Ok(variant) => Compiled::Binary(variant.cubin().bytes().into()),
            Err(error) => Compiled::Failed(error.to_string()),
        })))
    }
}

impl From<KernelError> for Failure {
    fn from(error: KernelError) -> Self {
        match error {
            KernelError::Invalid { .. } => Self::Fatal(error.into()),
            _ => Self::Config(error.to_string()),
        }
    }
}
