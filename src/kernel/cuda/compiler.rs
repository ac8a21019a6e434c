//! NVRTC behind a cache.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::Slot;
use super::nvrtc::{Nvrtc, Output};
use super::{Cubin, Program, headers, locate};
use crate::kernel::{KernelError, Target};
use crate::text::printable;

const ADVICE: &str =
    "install a CUDA toolkit or the wheel nvidia-cuda-nvrtc, or set SHAPEWISE_NVRTC";

/// NVRTC, and a folder of what it has compiled. It needs no GPU or driver. Cheap to clone, and
/// threads may compile at once.
///
/// ```
/// use shapewise::kernel::cuda::{Compiler, Program};
///
/// let program = Program::new("__global__ void clear(float* x) { x[threadIdx.x] = 0; }", "clear");
/// let cubin = Compiler::find()?.without_cache().compile(&program, &"sm_90".parse()?)?;
/// assert!(cubin.bytes().starts_with(b"\x7fELF"));
/// # Ok::<(), shapewise::kernel::KernelError>(())
/// ```
#[derive(Clone)]
pub struct Compiler {
    installation: Arc<Installation>,
    cache: Option<PathBuf>,
}

struct Installation {
    nvrtc: Nvrtc,
    path: PathBuf,
    version: String,
    /// NVRTC does not tell its patch releases apart, but their sizes do.
    library_bytes: u64,
    include_options: Vec<String>,
    warned_of_cache: AtomicBool,
}

impl Compiler {
    /// The NVRTC that `SHAPEWISE_NVRTC` names, else the first in a toolkit or a Python environment.
    /// The cache is the folder `cubins` in `SHAPEWISE_DIR`, or in its default.
    pub fn find() -> Result<Self, KernelError> {
        Self::find_beside(None)
    }

    /// Also searches the installation of the interpreter `python`.
    pub(crate) fn find_beside(python: Option<&Path>) -> Result<Self, KernelError> {
        match locate::variable(locate::VARIABLE) {
            Some(path) => Self::at(Path::new(&path))
                .map_err(|cause| unavailable(format!("{}: {cause}", locate::VARIABLE))),
            None => Self::first_of(locate::candidates(python)).map_err(|cause| {
                let searched = "it is in no toolkit or Python environment that was searched";
                unavailable(format!("{}; {ADVICE}", cause.as_deref().unwrap_or(searched)))
            }),
        }
    }

    /// The NVRTC in this file, or in this folder, toolkit or Python environment.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, KernelError> {
        Self::at(path.as_ref()).map_err(unavailable)
    }

    fn at(path: &Path) -> Result<Self, String> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let libraries = if path.is_file() { vec![path.clone()] } else { locate::under(&path) };
        let absent = || format!("there is none at {}", path.display());
        Self::first_of(libraries).map_err(|cause| cause.unwrap_or_else(absent))
    }

    /// The error is that of the first file that exists and does not load.
    fn first_of(libraries: Vec<PathBuf>) -> Result<Self, Option<String>> {
        let mut failure = None;
        for path in libraries {
            match Nvrtc::load(&path) {
                Ok(nvrtc) => return Ok(Self::new(nvrtc, path)),
                Err(cause) if path.is_file() => _ = failure.get_or_insert(cause),
                Err(_) => {}
            }
        }
        Err(failure)
    }

    fn new(nvrtc: Nvrtc, path: PathBuf) -> Self {
        let (major, minor) = nvrtc.version();
        let includes = locate::include_folders(&path).into_iter();
        let installation = Installation {
            version: format!("{major}.{minor}"),
            library_bytes: path.metadata().map_or(0, |metadata| metadata.len()),
            include_options: includes.map(|folder| format!("-I{}", folder.display())).collect(),
            warned_of_cache: AtomicBool::new(false),
            nvrtc,
            path,
        };
        let store = locate::variable("SHAPEWISE_DIR").map(PathBuf::from);
        let store = store.or_else(|| Some(dirs::cache_dir()?.join("shapewise")));
        let compiler = Self { installation: Arc::new(installation), cache: None };
        match store {
            Some(store) => compiler.with_store(&store),
            None => compiler,
        }
    }

    pub(crate) fn with_store(self, store: &Path) -> Self {
        self.with_cache(store.join("cubins"))
    }

    /// Keeps cubins in this folder, which processes may share.
    pub fn with_cache(self, folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { cache: Some(std::path::absolute(&folder).unwrap_or(folder)), ..self }
    }

    /// Neither reads nor writes cubins.
    pub fn without_cache(self) -> Self {
        Self { cache: None, ..self }
    }

    /// NVRTC's release, such as `13.2`.
    pub fn version(&self) -> &str {
        &self.installation.version
    }

    /// The library that was loaded.
    pub fn path(&self) -> &Path {
        &self.installation.path
    }

    /// Compiles a program as it stands, unless the cache has it for the same source, headers,
    /// options, target and compiler. A cache that cannot be written is a warning.
    pub fn compile(&self, program: &Program, target: &Target) -> Result<Cubin, KernelError> {
        let (cubin, unsaved) = self.compile_and_save(program, target)?;
        if let Some(error) = unsaved
            && !self.installation.warned_of_cache.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("{}; kernels will be compiled again by the next run", printable(error));
        }
        Ok(cubin)
    }

    /// As `compile`, but content with any cached cubin that a GPU of this target runs.
    pub(super) fn compile_to_run(
        &self,
        program: &Program,
        target: &Target,
    ) -> Result<Cubin, KernelError> {
        let major = self.check_target(target)?;
        let cached = |target: &Target| self.slot(program, &options(program, target))?.read();
        match target.with_subsets().iter().find_map(cached) {
            Some(output) => Ok(cubin(output, true, major)),
            None => self.compile(program, target),
        }
    }

    /// Also gives the reason if the cache could not be written.
    pub(crate) fn compile_and_save(
        &self,
        program: &Program,
        target: &Target,
    ) -> Result<(Cubin, Option<crate::Error>), KernelError> {
        let major = self.check_target(target)?;
        let mut options = options(program, target);
        let slot = self.slot(program, &options);
        if let Some(output) = slot.as_ref().and_then(Slot::read) {
            return Ok((cubin(output, true, major), None));
        }
        options.extend_from_slice(&self.installation.include_options);
        let (nvrtc, file) = (&self.installation.nvrtc, program.file.to_string_lossy());
        let built = headers::with_stand_ins(|headers| {
            nvrtc.compile(&program.source, &file, &program.entry, &options, headers)
        });
        let output = built.map_err(|rejection| KernelError::Compile {
            kernel: program.entry.clone(),
            target: target.to_string(),
            cause: rejection.cause,
            log: rejection.log,
        })?;
        let unsaved = slot.and_then(|slot| slot.write(&output).err());
        Ok((cubin(output, false, major), unsaved))
    }

    /// No path takes part in the key, so a cache can be built on one machine for another.
    fn slot(&self, program: &Program, options: &[String]) -> Option<Slot> {
        let (folder, headers) = (self.cache.as_ref()?, program.headers()?);
        let sizes = (self.installation.library_bytes, options.len());
        let compiler = format!("{} {sizes:?}", self.version());
        let texts = [&compiler, &program.source, &program.entry].into_iter().chain(options);
        Some(Slot::new(
            folder,
            texts.map(String::as_bytes).chain(headers.iter().map(Vec::as_slice)),
        ))
    }

    /// Returns the target's major compute capability.
    pub(crate) fn check_target(&self, target: &Target) -> Result<u32, KernelError> {
        let known = self.installation.nvrtc.architectures();
        let is_known = |(major, minor): &(u32, u32)| {
            known.iter().any(|&number| i64::from(number) == i64::from(major * 10 + minor))
        };
        target.compute_capability().filter(is_known).map(|(major, _)| major).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|number| format!("sm_{number}")).collect();
            let problem = format!("NVRTC {} builds only for {}", self.version(), names.join(", "));
            KernelError::Target { name: target.to_string(), problem }
        })
    }
}

fn options(program: &Program, target: &Target) -> Vec<String> {
    [format!("--gpu-architecture={target}")].into_iter().chain(program.ordered_options()).collect()
}

fn cubin(Output { image, symbol, log }: Output, was_cached: bool, major: u32) -> Cubin {
    Cubin { bytes: image.into(), symbol: symbol.into(), log: log.into(), was_cached, major }
}

fn unavailable(cause: String) -> KernelError {
    KernelError::Unavailable { what: "NVRTC", cause }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = out.debug_struct("Compiler");
        fields.field("path", &self.path()).field("version", &self.version());
        fields.field("cache", &self.cache).finish()
    }
}
