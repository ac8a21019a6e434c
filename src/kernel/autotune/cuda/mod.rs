//! Tunes the block size of a kernel of the [CUDA JIT](crate::kernel::cuda), by the GPU's clock.

mod argument;
mod block;
mod trial;

use std::sync::Arc;

pub use argument::Argument;
use argument::Role;
pub use block::Block;
use trial::{Jobs, Trial};

use super::{Compiled, Key, Options, TuneError, Tuner};
use crate::Session;
use crate::kernel::cuda::{self, Compiler, Device, Program};
use crate::kernel::{KernelError, Target};

/// A CUDA kernel that is launched with the fastest of some blocks for each class of shapes.
///
/// ```
/// use shapewise::kernel::autotune::cuda::{Block, TunedKernel};
/// use shapewise::kernel::autotune::{Compiled, Options};
/// use shapewise::kernel::cuda::{Compiler, Program};
/// use shapewise::{Config, Session};
///
/// let source = "__global__ void twice(float* x, int n) {
///     int at = blockIdx.x * BLOCK_X + threadIdx.x;
///     if (at < n) x[at] *= 2;
/// }";
/// let (session, compiler) = (Session::open(Config::new()), Compiler::find()?.without_cache());
/// let blocks = [64, 256].map(|threads| Block::new([threads, 1, 1])).to_vec();
/// let program = Program::new(source, "twice");
/// let kernel = TunedKernel::new(&session, &compiler, &program, blocks, &["n"], Options::new())?;
///
/// let compiled = kernel.compile_all(&"sm_90".parse()?, &[4096])?;
/// assert!(compiled.iter().all(|each| matches!(each, Compiled::Binary(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TunedKernel {
    tuner: Tuner<Block>,
    /// One for each block.
    kernels: Vec<Arc<cuda::Kernel>>,
    /// The name of each integer parameter, and whether it is in the key.
    integers: Vec<(String, bool)>,
    compiler: String,
}

impl TunedKernel {
    /// `key` names the integer parameters that decide which block is fastest.
    pub fn new(
        session: &Session,
        compiler: &Compiler,
        program: &Program,
        blocks: Vec<Block>,
        key: &[&str],
        options: Options,
    ) -> Result<Self, TuneError> {
        let named = blocks.into_iter().map(|block| (block.name(), block));
        let tuner = Tuner::named(session, program.entry(), &program.identity(), named, options)?;
        let kernel = |block: &Block| {
            cuda::Kernel::new(session, compiler, block.apply(program)).map(Arc::new)
        };
        let kernels: Vec<_> = tuner.configs().iter().map(kernel).collect::<Result<_, _>>()?;
        let names = &kernels[0].specializer().counter.site().key.dimensions;
        if let Some(stray) = key.iter().find(|wanted| !names.iter().any(|name| name == *wanted)) {
            let problem = format!("`{stray}` is not an integer parameter of {}", program.entry());
            return Err(TuneError::setting("key", problem));
        }
        let integers =
            names.iter().map(|name| (name.clone(), key.contains(&name.as_str()))).collect();
        let compiler = format!("nvrtc {}", compiler.version());
        Ok(Self { tuner, kernels, integers, compiler })
    }

    /// Launches on the default stream with the best block for these arguments, and returns that
    /// block. `grid` gives the grid that goes with a block. Trials run on copies of the buffers.
    ///
    /// # Safety
    ///
    /// As for [`cuda::Kernel::launch`], with each of the blocks.
    pub unsafe fn launch(
        &self,
        device: &Device,
        grid: impl Fn(&Block) -> [u32; 3],
        arguments: &[Argument<'_>],
    ) -> Result<&Block, TuneError> {
        let (key, mut trial) = self.trial(device, &grid, arguments)?;
        let block = self.tuner.choose(&key, &mut trial)?;
        let given: Vec<_> = arguments.iter().map(|argument| argument.to_arg(None)).collect();
        // SAFETY: the caller's promise.
        unsafe { self.kernel(block).launch(device, &trial.launch(block), &given) }?;
        Ok(block)
    }

    /// [`Tuner::tune_ahead`]: tunes for these arguments, and leaves them as they are.
    ///
    /// # Safety
    ///
    /// As for [`TunedKernel::launch`].
    pub unsafe fn tune_ahead(
        &self,
        device: &Device,
        grid: impl Fn(&Block) -> [u32; 3],
        arguments: &[Argument<'_>],
    ) -> Result<&Block, TuneError> {
        let (key, mut trial) = self.trial(device, &grid, arguments)?;
        self.tuner.tune_ahead(&key, &mut trial)
    }

    /// Compiles every block in parallel, for these values of all the integer parameters. It needs
    /// no GPU.
    pub fn compile_all(
        &self,
        target: &Target,
        integers: &[i64],
    ) -> Result<Vec<Compiled>, TuneError> {
        self.check_count(integers)?;
        self.tuner.compile_all(&mut Jobs {
            owner: self,
            target: target.clone(),
            integers: integers.into(),
        })
    }

    /// Its tuner, which has the planned shapes and the sweeps.
    pub fn tuner(&self) -> &Tuner<Block> {
        &self.tuner
    }

    fn trial<'a>(
        &'a self,
        device: &'a Device,
        grid: &'a dyn Fn(&Block) -> [u32; 3],
        arguments: &'a [Argument<'a>],
    ) -> Result<(Key, Trial<'a>), TuneError> {
        let integer = |argument: &Argument| match argument.0 {
            Role::Integer(value) => Some(value),
            _ => None,
        };
        let integers: Vec<_> = arguments.iter().filter_map(integer).collect();
        self.check_count(&integers)?;
        let key = Key::new().with_device(&device.name()?).with_compiler(&self.compiler);
        let sizes = self.integers.iter().zip(&integers).filter(|((_, is_key), _)| *is_key);
        let key = sizes.fold(key, |key, ((name, _), size)| key.with_size(name, *size));
        let jobs = Jobs { owner: self, target: device.target().clone(), integers };
        Ok((key, Trial { jobs, device, grid, arguments }))
    }

    fn check_count(&self, integers: &[i64]) -> Result<(), TuneError> {
        let (wanted, given) = (self.integers.len(), integers.len());
        let problem = || format!("the kernel takes {wanted} integers, and was given {given}");
        (wanted == given).then_some(()).ok_or_else(|| TuneError::setting("arguments", problem()))
    }

    fn kernel(&self, block: &Block) -> &Arc<cuda::Kernel> {
        &self.kernels[self.tuner.configs().iter().position(|other| other == block).unwrap_or(0)]
    }
}

impl From<KernelError> for TuneError {
    fn from(error: KernelError) -> Self {
        Self::Stopped(error.into())
    }
}
