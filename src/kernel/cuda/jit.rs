//! Asks the session about a launch, compiles the variant for it, and launches that.

use std::collections::HashMap;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::device::Function;
use super::launch::Encoded;
use super::signature::{INDEX, Kind, Parameter, Signature};
use super::{Arg, Compiler, Cubin, Device, Launch, Program, rewrite};
use crate::Session;
use crate::kernel::extents::SMALL;
use crate::kernel::{Assumptions, KernelError, LaunchHooks, LaunchScope, Specializer, Target};
use crate::text::printable;

/// A plain CUDA kernel that is compiled for the shapes that its job has. Threads may share it.
///
/// With no traffic it is compiled as written. In later runs an integer argument that never changed
/// is a constant, and the rest keep what held for all their values. Every launch is checked against
/// its variant's assumptions.
///
/// ```
/// use shapewise::kernel::cuda::{Arg, Compiler, Kernel, Launch, Program};
/// use shapewise::{Config, Session};
///
/// let source = "__global__ void clear(float* x, int rows, int width) {
///     if (blockIdx.x < rows && threadIdx.x < width) x[blockIdx.x * width + threadIdx.x] = 0;
/// }";
/// let (session, compiler) = (Session::open(Config::new()), Compiler::find()?.without_cache());
/// let kernel = Kernel::new(&session, &compiler, Program::new(source, "clear"))?;
/// let target = "sm_90".parse()?;
/// for rows in [3, 8] {
///     // With a GPU, this is `kernel.launch(&device, ..)`.
///     let arguments = [Arg::address(0), rows.into(), 96.into()];
///     kernel.rehearse(&target, &Launch::new([rows, 1, 1], [128, 1, 1]), &arguments)?;
/// }
/// let planned = kernel.precompile(&target)?;
/// assert_eq!(planned[0].assumptions().to_string(), "rows=0..2^31 width=96");
/// # Ok::<(), shapewise::kernel::KernelError>(())
/// ```
#[derive(Debug)]
pub struct Kernel {
    program: Program,
    signature: Signature,
    /// Where each shape parameter stands among all the parameters.
    shape_positions: Vec<usize>,
    specializer: Specializer,
    compiler: Compiler,
    hooks: LaunchHooks,
    variants: Mutex<HashMap<(Target, Assumptions), VariantCell>>,
}

/// A compile holds only its own cell, so launches of other variants go on meanwhile.
type VariantCell = Arc<OnceCell<Result<Variant, KernelError>>>;

/// A kernel compiled under some assumptions. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Variant(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    assumptions: Assumptions,
    cubin: Cubin,
    stands_in_for: Option<KernelError>,
    /// By the number of the GPU.
    loaded: Mutex<HashMap<usize, Function>>,
}

impl Kernel {
    /// A kernel whose shape parameters are all its integer parameters. Nothing is compiled yet.
    pub fn new(
        session: &Session,
        compiler: &Compiler,
        program: Program,
    ) -> Result<Self, KernelError> {
        let signature = read_signature(&program)?;
        let integers = signature.parameters.iter().filter(|own| is_shape(own));
        let names: Vec<_> = integers.map(|parameter| parameter.name.clone()).collect();
        Self::build(session, compiler, program, signature, &names)
    }

    /// A kernel with only these shape parameters: a seed or a step count is better left out.
    pub fn with_shape_parameters(
        session: &Session,
        compiler: &Compiler,
        program: Program,
        names: &[impl AsRef<str>],
    ) -> Result<Self, KernelError> {
        let names: Vec<_> = names.iter().map(|name| name.as_ref().to_string()).collect();
        let signature = read_signature(&program)?;
        Self::build(session, compiler, program, signature, &names)
    }

    fn build(
        session: &Session,
        compiler: &Compiler,
        program: Program,
        signature: Signature,
        names: &[String],
    ) -> Result<Self, KernelError> {
        let invalid = |problem| KernelError::invalid(&program.entry, problem);
        let shape_positions = shape_positions(&signature, names).map_err(invalid)?;
        let mut specializer = Specializer::new(session, &program.entry, &program.source, names);
        if let Some(extents) = extents(&signature, names) {
            specializer = specializer.with_extents(&extents)?;
        }
        let (compiler, hooks, variants) = (compiler.clone(), LaunchHooks::new(), Mutex::default());
        Ok(Self { program, signature, shape_positions, specializer, compiler, hooks, variants })
    }

    /// Shows its launches to these hooks, and counts only those that pass their filter.
    pub fn with_hooks(self, hooks: &LaunchHooks) -> Self {
        Self { hooks: hooks.clone(), ..self }
    }

    /// Its shape parameters, traffic and plan.
    pub fn specializer(&self) -> &Specializer {
        &self.specializer
    }

    /// Launches the variant for these arguments, compiling it first if need be, and counts the
    /// launch. It returns before the kernel has run, unless the launch is [timed](Launch::timed).
    ///
    /// # Safety
    ///
    /// The kernel must be sound for these arguments and this grid. An argument for a type that is
    /// not read from the source must have that type's layout, and a stream must be live.
    pub unsafe fn launch(
        &self,
        device: &Device,
        launch: &Launch<'_>,
        arguments: &[Arg<'_>],
    ) -> Result<Variant, KernelError> {
        let (variant, encoded, shape) = self.prepare(device.target(), launch, arguments)?;
        if launch.grid.contains(&0) {
            return Ok(variant);
        }
        let function = variant.loaded_on(device)?;
        let mut pointers: Vec<_> = encoded.iter().map(Encoded::pointer).collect();
        let scope = self.enter(launch, &shape);
        // SAFETY: `encode` gave each parameter bytes of its type, and the caller vouches for the rest.
        let time = unsafe { function.launch(launch, &mut pointers) }?;
        if let Some(scope) = scope {
            scope.succeeded(time);
        }
        Ok(variant)
    }

    /// Does all that [`Kernel::launch`] does but run the kernel, and so needs no GPU.
    pub fn rehearse(
        &self,
        target: &Target,
        launch: &Launch<'_>,
        arguments: &[Arg<'_>],
    ) -> Result<Variant, KernelError> {
        let (variant, _, shape) = self.prepare(target, launch, arguments)?;
        if !launch.grid.contains(&0)
            && let Some(scope) = self.enter(launch, &shape)
        {
            scope.succeeded(None);
        }
        Ok(variant)
    }

    /// The variant for these values of the shape parameters and at most 2^30 threads. No launch is
    /// counted.
    pub fn variant(&self, target: &Target, shape: &[i64]) -> Result<Variant, KernelError> {
        self.compiled(target, self.specializer.select(shape)?)
    }

    /// The variant that assumes nothing.
    pub fn generic(&self, target: &Target) -> Result<Variant, KernelError> {
        self.compiled(target, self.specializer.generic())
    }

    /// Compiles what the next run will start with: the planned variants, or the generic one if
    /// there is no traffic.
    pub fn precompile(&self, target: &Target) -> Result<Vec<Variant>, KernelError> {
        match self.specializer.planned() {
            none if none.is_empty() => Ok(vec![self.generic(target)?]),
            planned => planned.into_iter().map(|each| self.compiled(target, each)).collect(),
        }
    }

    /// The source and options of the variant with these assumptions, as NVRTC gets them.
    pub fn program_for(&self, assumptions: &Assumptions) -> Program {
        rewrite::specialize(&self.program, &self.signature, assumptions)
    }

    fn prepare<'a>(
        &self,
        target: &Target,
        launch: &Launch<'_>,
        arguments: &[Arg<'a>],
    ) -> Result<(Variant, Vec<Encoded<'a>>, Vec<i64>), KernelError> {
        let parameters = &self.signature.parameters;
        let invalid = |problem: String| KernelError::invalid(&self.program.entry, problem);
        if arguments.len() != parameters.len() {
            let (wanted, given) = (parameters.len(), arguments.len());
            return Err(invalid(format!("it takes {wanted} arguments, and was given {given}")));
        }
        let encode = |(position, (argument, parameter)): (usize, (&Arg<'a>, &Parameter))| {
            argument.encode(parameter).map_err(|problem| {
                invalid(format!("parameter {} `{}` {problem}", position + 1, parameter.name))
            })
        };
        let encoded = arguments.iter().zip(parameters).enumerate().map(encode);
        let encoded = encoded.collect::<Result<Vec<_>, _>>()?;
        let shape: Vec<_> = self.shape_positions.iter().map(|&at| encoded[at].integer()).collect();
        // A thread's own number is an index too, whatever the extents are.
        let assumptions = self.specializer.select_for(&shape, launch.threads() <= SMALL)?;
        Ok((self.compiled(target, assumptions)?, encoded, shape))
    }

    fn enter(&self, launch: &Launch<'_>, shape: &[i64]) -> Option<LaunchScope> {
        let metadata = || Ok(launch.metadata.map(|metadata| metadata()).unwrap_or_default());
        launch.is_recorded.then(|| self.hooks.enter(&self.specializer, shape, metadata))
    }

    fn compiled(&self, target: &Target, assumptions: Assumptions) -> Result<Variant, KernelError> {
        let key = (target.clone(), assumptions.clone());
        let cell = Arc::clone(self.variants.lock().entry(key).or_default());
        cell.get_or_init(|| self.compile(target, assumptions)).clone()
    }

    /// A profile must not break a kernel that compiles without one.
    fn compile(&self, target: &Target, assumptions: Assumptions) -> Result<Variant, KernelError> {
        let (assumptions, cubin, stands_in_for) =
            match self.compiler.compile_to_run(&self.program_for(&assumptions), target) {
                Ok(cubin) => (assumptions, cubin, None),
                Err(error) if assumptions.is_generic() => return Err(error),
                Err(error) => {
                    let generic = self.generic(target)?;
                    let reason = printable(format_args!("{assumptions}, since {error}"));
                    tracing::warn!("the generic kernel is used for {reason}");
                    (generic.assumptions().clone(), generic.cubin().clone(), Some(error))
                }
            };
        let loaded = Mutex::default();
        Ok(Variant(Arc::new(Compiled { assumptions, cubin, stands_in_for, loaded })))
    }
}

impl Variant {
    /// What it takes for granted.
    pub fn assumptions(&self) -> &Assumptions {
        &self.0.assumptions
    }

    /// Its machine code.
    pub fn cubin(&self) -> &Cubin {
        &self.0.cubin
    }

    /// If this is the generic kernel in place of a variant that did not compile, why that did not.
    pub fn stands_in_for(&self) -> Option<&KernelError> {
        self.0.stands_in_for.as_ref()
    }

    fn loaded_on(&self, device: &Device) -> Result<Function, KernelError> {
        let mut loaded = self.0.loaded.lock();
        if let Some(function) = loaded.get(&device.ordinal()) {
            return Ok(function.clone());
        }
        Ok(loaded.entry(device.ordinal()).or_insert(device.load(&self.0.cubin)?).clone())
    }
}

fn read_signature(program: &Program) -> Result<Signature, KernelError> {
    Signature::read(&program.source, &program.entry)
        .map_err(|problem| KernelError::invalid(&program.entry, problem))
}

fn is_shape(parameter: &Parameter) -> bool {
    matches!(parameter.kind, Kind::Integer { .. } | Kind::Index) && !parameter.name.is_empty()
}

fn shape_positions(signature: &Signature, names: &[String]) -> Result<Vec<usize>, String> {
    let mut indices = signature.parameters.iter().filter(|own| own.kind == Kind::Index);
    if let Some(left_out) = indices.find(|own| is_shape(own) && !names.contains(&own.name)) {
        return Err(format!("`{}` is a {INDEX}, and so must be a shape parameter", left_out.name));
    }
    let position = |(place, name): (usize, &String)| {
        if names[..place].contains(name) {
            return Err(format!("the shape parameter `{name}` is named twice"));
        }
        let found = signature.parameters.iter().position(|own| own.name == *name && is_shape(own));
        found.ok_or_else(|| format!("`{name}` is not a parameter of a plain integer type"))
    };
    names.iter().enumerate().map(position).collect()
}

/// What must be small for 32-bit indices: the declared extents, and each parameter of the index
/// type. Only the author knows what bounds the indices, so without a declaration they stay wide.
fn extents(signature: &Signature, names: &[String]) -> Option<String> {
    let indices = signature.parameters.iter().filter(|own| own.kind == Kind::Index);
    let indices = indices.map(|own| &own.name).filter(|name| names.contains(name));
    let all: Vec<_> = signature.extents.iter().chain(indices).map(String::as_str).collect();
    (!signature.extents.is_empty()).then(|| all.join(", "))
}
