//! Cubins and their kernels.
//!
//! A cubin reaches the driver at its first launch, on the launching thread, so a build in the background makes no call
//! that could disturb a capture. It is never unloaded: a stream, or a graph of the user's, may still need it.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{CUfunction, CUmodule};
use stoker_ir::Digest;

use crate::driver::checked;
use crate::{Current, Error, Stream};

/// The address of each module that is loaded, by its device and contents.
static LOADED: Mutex<BTreeMap<(u8, Digest), usize>> = Mutex::new(BTreeMap::new());

pub struct Module {
    /// In words, since the driver reads it in place as an ELF file.
    image: Vec<u64>,
    digest: Digest,
}

impl Module {
    pub fn new(cubin: &[u8]) -> Arc<Module> {
        let word = |bytes: &[u8]| u64::from_ne_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        Arc::new(Module { image: cubin.chunks(8).map(word).collect(), digest: stoker_ir::digest(&cubin) })
    }

    fn load(&self, current: &Current) -> Result<CUmodule, Error> {
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = loaded.get(&(current.device, self.digest)) {
            return Ok(*known as CUmodule);
        }
        // With lazy loading the driver may come back to the image, so that lives as long as the module.
        let (image, mut module) = (self.image.clone(), null_mut());
        // SAFETY: the image is a whole cubin, and the device's context is current.
        checked("cuModuleLoadData", unsafe { current.driver.0.cuModuleLoadData(&mut module, image.as_ptr().cast()) })?;
        std::mem::forget(image);
        loaded.insert((current.device, self.digest), module as usize);
        Ok(module)
    }
}

/// A kernel, for one device.
pub struct Function {
    module: Arc<Module>,
    name: CString,
    device: u8,
    address: OnceLock<usize>,
}

impl Function {
    pub fn new(module: Arc<Module>, name: &str, device: u8) -> Function {
        Function { module, name: CString::new(name).unwrap_or_default(), device, address: OnceLock::new() }
    }

    fn handle(&self, current: &Current) -> Result<CUfunction, Error> {
        assert_eq!(current.device, self.device, "a kernel runs in its own device's context");
        if let Some(address) = self.address.get() {
            return Ok(*address as CUfunction);
        }
        let _relaxed = current.driver.relax();
        let (module, mut function) = (self.module.load(current)?, null_mut());
        // SAFETY: the module is loaded, and the name ends in a zero.
        checked("cuModuleGetFunction", unsafe {
            current.driver.0.cuModuleGetFunction(&mut function, module, self.name.as_ptr())
        })?;
        Ok(*self.address.get_or_init(|| function as usize) as CUfunction)
    }

    /// Queues it on the stream, and does not wait.
    ///
    /// # Safety
    /// `arguments` must be the words of each of the kernel's parameters. The memory that they point to must stay the
    /// kernel's until the stream has run it.
    pub unsafe fn launch(
        &self,
        current: &Current,
        stream: Stream,
        (blocks, threads): (u32, u32),
        arguments: &[&[u64]],
    ) -> Result<(), Error> {
        let function = self.handle(current)?;
        let mut places: Vec<*mut c_void> = arguments.iter().map(|words| words.as_ptr().cast_mut().cast()).collect();
        // SAFETY: the driver only reads the arguments, and has copied them by the time it returns.
        checked("cuLaunchKernel", unsafe {
            current.driver.0.cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.raw(),
                places.as_mut_ptr(),
                null_mut(),
            )
        })
    }
}
