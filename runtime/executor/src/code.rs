//! The code behind a kernel: machine code from a shared library, a cubin, or the tile interpreter.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use stoker_codegen::cuda::{Forms, function_name};
use stoker_cuda::{Function, Module};
use stoker_ir::loops::Kernel;
use stoker_tiles::Prepared;

use crate::cuda;

type Entry = unsafe extern "C" fn(*const *mut c_void, *const i64, *const f64, i64, i64, *mut c_void) -> i32;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot hold machine code in memory: {0}")]
    Memory(#[from] io::Error),
    #[error("cannot load machine code: {0}")]
    Loader(String),
    #[error("the machine code has no kernel named {0}")]
    Missing(String),
    #[error("the C compiler has changed what arithmetic means, as -ffast-math does")]
    Inexact,
}

/// A loaded shared library of kernels.
pub struct Library(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

/// The loader takes a path that it has seen for the library that it saw there, and descriptors are reused.
/// So each load spells its number into the path, with components that lead nowhere.
fn unique_path(file: &File) -> CString {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let number = format!("{:b}", LOADS.fetch_add(1, Ordering::Relaxed));
    let detour: String = number.chars().map(|bit| if bit == '0' { "/" } else { "./" }).collect();
    CString::new(format!("/proc/self/fd/{detour}{}", file.as_raw_fd())).expect("the path has no zero byte")
}

impl Library {
    /// Loads from memory, so the bytes that were checked are the bytes that run.
    pub fn load(bytes: &[u8]) -> Result<Arc<Library>, LoadError> {
        static LIBM: Once = Once::new();
        // SAFETY: the name ends in a zero.
        let descriptor = unsafe { libc::memfd_create(c"stoker-kernels".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error().into());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(bytes)?;
        // Kernels name no version of its functions, and so cannot name it either.
        // SAFETY: the process has loaded it already, and this only makes its names visible.
        LIBM.call_once(|| _ = unsafe { libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) });
        // SAFETY: kernel libraries have no constructors.
        let handle = unsafe { libc::dlopen(unique_path(&file).as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        // SAFETY: a failed `dlopen` leaves a message for this thread.
        let reason = || LoadError::Loader(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
        let library = Library(NonNull::new(handle).ok_or_else(reason)?);
        library.probe().map(|()| Arc::new(library))
    }

    /// Runs `compiler/codegen/src/c/probe.c`.
    fn probe(&self) -> Result<(), LoadError> {
        type Probe = unsafe extern "C" fn(*const f32) -> i32;
        let operands = [0.75, f32::NAN, -0.0, 1.0 + 1.0 / 4096.0, 3.0];
        // SAFETY: the library is open, and this is the function's signature.
        let faults = unsafe {
            let probe = libc::dlsym(self.0.as_ptr(), c"stoker_probe".as_ptr());
            std::mem::transmute::<*mut c_void, Option<Probe>>(probe).map(|probe| probe(operands.as_ptr()))
        };
        match faults {
            Some(0) => Ok(()),
            Some(_) => Err(LoadError::Inexact),
            None => Err(LoadError::Missing("stoker_probe".to_owned())),
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: every entry point holds its library, so none is left.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

#[derive(Clone)]
enum Code {
    Native { entry: Entry, _library: Arc<Library> },
    Interpreted(Arc<Prepared>),
    Cuda(Arc<cuda::Code>),
}

#[derive(Clone)]
pub struct KernelCode(Code);

impl KernelCode {
    pub fn native(library: &Arc<Library>, symbol: &str) -> Result<KernelCode, LoadError> {
        let missing = || LoadError::Missing(symbol.to_owned());
        let name = CString::new(symbol).map_err(|_| missing())?;
        // SAFETY: the library is open, and a kernel's symbol has this signature.
        let entry = unsafe {
            std::mem::transmute::<*mut c_void, Option<Entry>>(libc::dlsym(library.0.as_ptr(), name.as_ptr()))
        };
        Ok(KernelCode(Code::Native { entry: entry.ok_or_else(missing)?, _library: library.clone() }))
    }

    pub fn interpreted(kernel: &Kernel) -> KernelCode {
        KernelCode(Code::Interpreted(Arc::new(Prepared::new(kernel))))
    }

    pub fn cuda(module: &Arc<Module>, symbol: &str, kernel: &Kernel, device: u8) -> KernelCode {
        let forms = Forms::of(kernel);
        let function = |form| Function::new(module.clone(), &function_name(symbol, form), device);
        let functions = (0..forms.count()).map(function).collect();
        KernelCode(Code::Cuda(Arc::new(cuda::Code { device, forms, functions })))
    }

    pub(crate) fn on_gpu(&self) -> Option<&Arc<cuda::Code>> {
        if let Code::Cuda(code) = &self.0 { Some(code) } else { None }
    }

    /// Returns whether the kernel's checks passed.
    ///
    /// # Safety
    /// The arguments must be as the C function of [`Kernel`] needs them.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        buffers: &[*mut c_void],
        ints: &[i64],
        reals: &[f64],
        (begin, end): (i64, i64),
        scratch: *mut c_void,
    ) -> bool {
        let (buffers, ints, reals) = (buffers.as_ptr(), ints.as_ptr(), reals.as_ptr());
        // SAFETY: the caller vouches for the arguments.
        0 == unsafe {
            match &self.0 {
                Code::Native { entry, .. } => entry(buffers, ints, reals, begin, end, scratch),
                Code::Cuda(_) => unreachable!("it is linked as a launch on its GPU"),
                Code::Interpreted(prepared) => prepared.run(buffers, ints, reals, begin, end, scratch),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_no_library_are_refused() {
        assert!(matches!(Library::load(b"not a shared object"), Err(LoadError::Loader(_))));
    }

    #[test]
    fn one_descriptor_never_gets_the_same_path_twice() {
        let file = File::open("/dev/null").unwrap();
        let paths: std::collections::BTreeSet<_> = (0..100).map(|_| unique_path(&file)).collect();
        assert_eq!(paths.len(), 100);
        assert!(paths.iter().all(|path| File::open(path.to_str().unwrap()).is_ok()));
    }
}
