//! Devices, their primary contexts, and the state of stream capture.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};

use crate::Error;

/// Proof that the driver's library is loaded.
#[derive(Clone, Copy)]
pub struct Driver(());

/// A `cudaStream_t`, as torch gives it. Null is the default stream of the current context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    pub(crate) fn raw(self) -> sys::CUstream {
        (self.0 as *mut c_void).cast()
    }
}

pub(crate) fn checked(call: &'static str, result: CUresult) -> Result<(), Error> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(Error::Call { call, code: format!("{result:?}") }) }
}

impl Driver {
    /// Loads the library, but does not initialise it: after that a forked child could not use the GPU.
    pub fn get() -> Result<Driver, Error> {
        static PRESENT: OnceLock<bool> = OnceLock::new();
        // SAFETY: loading the driver's library has no effect on the program.
        let present = PRESENT.get_or_init(|| unsafe { sys::is_culib_present() });
        present.then_some(Driver(())).ok_or(Error::NoDriver)
    }

    /// In a training process torch has done this already.
    pub fn initialise(self) -> Result<(), Error> {
        // SAFETY: it takes only flags, which must be zero.
        checked("cuInit", unsafe { sys::cuInit(0) })
    }

    /// The newest CUDA that it supports, as major and minor.
    pub fn version(self) -> Result<(u8, u8), Error> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        checked("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
        Ok(((version / 1000) as u8, (version % 1000 / 10) as u8))
    }

    /// Of each device. It fails until the driver has been initialised.
    pub fn architectures(self) -> Result<Vec<u16>, Error> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        checked("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
        (0..count.min(u8::MAX.into()) as u8).map(|device| self.architecture(device)).collect()
    }

    fn handle(self, device: u8) -> Result<sys::CUdevice, Error> {
        let mut handle = 0;
        // SAFETY: it writes one integer.
        checked("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut handle, device.into()) })?;
        Ok(handle)
    }

    /// As the 90 of `sm_90`. It needs no context, so it cannot disturb a capture.
    pub fn architecture(self, device: u8) -> Result<u16, Error> {
        let handle = self.handle(device)?;
        let attribute = |which| {
            let mut value: c_int = 0;
            // SAFETY: it writes one integer.
            checked("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut value, which, handle) })?;
            Ok(value as u16)
        };
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// The context that torch uses too. It is retained once, and never released.
    fn primary_context(self, device: u8) -> Result<sys::CUcontext, Error> {
        static RETAINED: [AtomicPtr<sys::CUctx_st>; 256] = [const { AtomicPtr::new(null_mut()) }; 256];
        let retained = &RETAINED[usize::from(device)];
        let mut context = retained.load(Ordering::Acquire);
        if context.is_null() {
            let handle = self.handle(device)?;
            // SAFETY: it writes one pointer.
            checked("cuDevicePrimaryCtxRetain", unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, handle) })?;
            retained.store(context, Ordering::Release);
        }
        Ok(context)
    }

    /// Makes the device's primary context current until the result is dropped. A new thread has no context, and
    /// torch's current device need not be the one that a tensor is on.
    pub fn enter(self, device: u8) -> Result<Current, Error> {
        let (wanted, mut found) = (self.primary_context(device)?, null_mut());
        // SAFETY: it writes one pointer.
        checked("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut found) })?;
        if found != wanted {
            // SAFETY: the context is retained.
            checked("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(wanted) })?;
        }
        Ok(Current { driver: self, device, pushed: found != wanted, on_this_thread: PhantomData })
    }

    /// Until the result is dropped, this thread's calls neither fail nor end a capture because one is under way.
    /// `None` while the driver is not initialised, when there can be no capture.
    pub fn relax(self) -> Option<Relaxed> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value with this thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().ok()?;
        Some(Relaxed { before: mode, on_this_thread: PhantomData })
    }
}

/// Proof that a device's context is current.
pub struct Current {
    pub(crate) driver: Driver,
    pub(crate) device: u8,
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Current {
    /// Whether work on this stream is being recorded into a graph, and not run.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        // The default stream cannot be captured, and asking about it is an error during some other captures.
        if stream.0 == 0 {
            return Ok(false);
        }
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: torch never destroys its streams.
        checked("cuStreamIsCapturing", unsafe { sys::cuStreamIsCapturing(stream.raw(), &mut status) })?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it pops what `enter` pushed on this thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

pub struct Relaxed {
    before: CUstreamCaptureMode,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: it swaps one value with this thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.before) };
    }
}
