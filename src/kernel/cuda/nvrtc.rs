//! Calls into NVRTC. cudarc's binding cannot be given a path, and panics without the library.

use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::Library;

use super::locate;

type Handle = *mut c_void;
type Text = *const c_char;
/// An `nvrtcResult`; zero is success.
type Status = c_int;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> Status;
type GetBytes = unsafe extern "C" fn(Handle, *mut u8) -> Status;

/// The functions of `nvrtc.h` that are used. NVRTC lets threads compile different programs at once.
pub(super) struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status) -> Text,
    count_architectures: unsafe extern "C" fn(*mut c_int) -> Status,
    architectures: unsafe extern "C" fn(*mut c_int) -> Status,
    create:
        unsafe extern "C" fn(*mut Handle, Text, Text, c_int, *const Text, *const Text) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    add_name: unsafe extern "C" fn(Handle, Text) -> Status,
    lowered_name: unsafe extern "C" fn(Handle, Text, *mut Text) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, *const Text) -> Status,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
}

/// A header's name and text.
pub(super) type Header = (&'static CStr, &'static CStr);

pub(super) struct Output {
    pub(super) image: Vec<u8>,
    pub(super) symbol: String,
    pub(super) log: String,
}

pub(super) struct Rejection {
    pub(super) cause: String,
    pub(super) log: String,
}

impl Nvrtc {
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        // SAFETY: the file is named as NVRTC, and the types are those of `nvrtc.h`.
        unsafe { Self::bind(path) }.map_err(|error| match error.source() {
            Some(cause) => cause.to_string(),
            None => format!("{}: {error}", path.display()),
        })
    }

    unsafe fn bind(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: as in `load`. No library is ever unloaded, so the pointers stay valid.
        unsafe {
            let library: &Library = Box::leak(Box::new(Library::new(path)?));
            for builtins in locate::builtins(path) {
                std::mem::forget(Library::new(builtins.as_path()));
            }
            Ok(Self {
                version: *library.get("nvrtcVersion")?,
                error_string: *library.get("nvrtcGetErrorString")?,
                count_architectures: *library.get("nvrtcGetNumSupportedArchs")?,
                architectures: *library.get("nvrtcGetSupportedArchs")?,
                create: *library.get("nvrtcCreateProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                add_name: *library.get("nvrtcAddNameExpression")?,
                lowered_name: *library.get("nvrtcGetLoweredName")?,
                compile: *library.get("nvrtcCompileProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
            })
        }
    }

    pub(super) fn version(&self) -> (c_int, c_int) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { (self.version)(&mut major, &mut minor) };
        (major, minor)
    }

    /// The compute capabilities that it builds for, such as 90.
    pub(super) fn architectures(&self) -> Vec<c_int> {
        let mut count = 0;
        // SAFETY: the list has the length that NVRTC asked for.
        unsafe {
            (self.count_architectures)(&mut count);
            let mut list = vec![0; usize::try_from(count).unwrap_or(0)];
            if !list.is_empty() {
                (self.architectures)(list.as_mut_ptr());
            }
            list
        }
    }

    pub(super) fn compile(
        &self,
        source: &str,
        file: &str,
        entry: &str,
        options: &[String],
        headers: &[Header],
    ) -> Result<Output, Rejection> {
        let mut program = Compilation { nvrtc: self, handle: ptr::null_mut() };
        let built = program.build(source, file, entry, options, headers);
        let log = program.fetch(self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_string();
        match built {
            Ok((image, symbol)) => Ok(Output { image, symbol, log }),
            Err(cause) => Err(Rejection { cause, log }),
        }
    }

    fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for every status, known or not.
        Err(unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into())
    }
}

/// Owns an `nvrtcProgram`.
struct Compilation<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
}

impl Compilation<'_> {
    fn build(
        &mut self,
        source: &str,
        file: &str,
        entry: &str,
        options: &[String],
        headers: &[Header],
    ) -> Result<(Vec<u8>, String), String> {
        let text = |text: &str| CString::new(text).map_err(|_| "it holds a NUL byte".to_string());
        let (source, file, entry) = (text(source)?, text(file)?, text(entry)?);
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<Text> = options.iter().map(|option| option.as_ptr()).collect();
        let count = c_int::try_from(options.len()).map_err(|error| error.to_string())?;
        let (names, texts): (Vec<Text>, Vec<Text>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let (nvrtc, mut symbol) = (self.nvrtc, ptr::null());
        // SAFETY: the strings outlive the calls, and the symbol is copied while the program lives.
        let symbol = unsafe {
            let handle = &mut self.handle;
            let (given, texts, names) = (headers.len() as c_int, texts.as_ptr(), names.as_ptr());
            nvrtc.check((nvrtc.create)(
                handle,
                source.as_ptr(),
                file.as_ptr(),
                given,
                texts,
                names,
            ))?;
            nvrtc.check((nvrtc.add_name)(*handle, entry.as_ptr()))?;
            nvrtc.check((nvrtc.compile)(*handle, count, options.as_ptr()))?;
            nvrtc.check((nvrtc.lowered_name)(*handle, entry.as_ptr(), &mut symbol))?;
            CStr::from_ptr(symbol).to_string_lossy().into_owned()
        };
        match self.fetch(nvrtc.cubin)? {
            image if image.is_empty() => Err("its options leave no machine code".into()),
            image => Ok((image, symbol)),
        }
    }

    fn fetch(&self, (get_size, get_bytes): (GetSize, GetBytes)) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: NVRTC rejects a null handle, and the buffer has the size that it asked for.
        unsafe {
            self.nvrtc.check(get_size(self.handle, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                self.nvrtc.check(get_bytes(self.handle, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }
}

impl Drop for Compilation<'_> {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is live, and is not used again.
            unsafe { (self.nvrtc.destroy)(&mut self.handle) };
        }
    }
}
