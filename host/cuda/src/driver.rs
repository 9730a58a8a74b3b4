//! Devices, their primary contexts, and the state of stream capture.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice_attribute, CUfunction, CUmodule, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
    CUstreamCaptureStatus,
};

use crate::Error;
use crate::library::{Library, functions};

pub const OUT_OF_MEMORY: i32 = 2;
/// A kernel's assert has failed.
pub const ASSERT: i32 = 710;

functions! {
    CUresult:
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuMemcpyHtoDAsync_v2(target: u64, source: *const c_void, bytes: usize, stream: CUstream);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

pub(crate) fn checked(call: &'static str, status: CUresult) -> Result<(), Error> {
    crate::checked(call, status as i32)
}

#[derive(Clone, Copy)]
pub struct Driver(pub(crate) &'static Functions);

/// A `cudaStream_t`, as torch gives it. Null is the default stream of the current context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    pub(crate) fn raw(self) -> CUstream {
        self.0 as CUstream
    }
}

impl Driver {
    /// Loads the library, but does not initialise it: after that a forked child could not use the GPU.
    pub fn get() -> Result<Driver, Error> {
        static FOUND: OnceLock<Option<Functions>> = OnceLock::new();
        // CUDA's runtime opens it by this name. A plain `libcuda.so` may be a toolkit's stub.
        let find = || Functions::find(Library::open(c"libcuda.so.1")?);
        FOUND.get_or_init(find).as_ref().map(Driver).ok_or(Error::NoDriver)
    }

    /// In a training process torch has done this already.
    pub fn initialise(self) -> Result<(), Error> {
        // SAFETY: it takes only flags, which must be zero.
        checked("cuInit", unsafe { self.0.cuInit(0) })
    }

    /// The newest CUDA that it supports, as major and minor.
    pub fn version(self) -> Result<(u8, u8), Error> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        checked("cuDriverGetVersion", unsafe { self.0.cuDriverGetVersion(&mut version) })?;
        Ok(((version / 1000) as u8, (version % 1000 / 10) as u8))
    }

    /// Of each device. It fails until the driver has been initialised.
    pub fn architectures(self) -> Result<Vec<u16>, Error> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        checked("cuDeviceGetCount", unsafe { self.0.cuDeviceGetCount(&mut count) })?;
        (0..count.min(u8::MAX.into()) as u8).map(|device| self.architecture(device)).collect()
    }

    fn handle(self, device: u8) -> Result<c_int, Error> {
        let mut handle = 0;
        // SAFETY: it writes one integer.
        checked("cuDeviceGet", unsafe { self.0.cuDeviceGet(&mut handle, device.into()) })?;
        Ok(handle)
    }

    /// As the 90 of `sm_90`. It needs no context, so it cannot disturb a capture.
    pub fn architecture(self, device: u8) -> Result<u16, Error> {
        let handle = self.handle(device)?;
        let attribute = |which| {
            let mut value: c_int = 0;
            // SAFETY: it writes one integer.
            checked("cuDeviceGetAttribute", unsafe { self.0.cuDeviceGetAttribute(&mut value, which, handle) })?;
            Ok(value as u16)
        };
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// The context that torch uses too. It is retained once, and never released.
    fn primary_context(self, device: u8) -> Result<CUcontext, Error> {
        static RETAINED: [AtomicPtr<sys::CUctx_st>; 256] = [const { AtomicPtr::new(null_mut()) }; 256];
        let retained = &RETAINED[usize::from(device)];
        let mut context = retained.load(Ordering::Acquire);
        if context.is_null() {
            let handle = self.handle(device)?;
            // SAFETY: it writes one pointer.
            checked("cuDevicePrimaryCtxRetain", unsafe { self.0.cuDevicePrimaryCtxRetain(&mut context, handle) })?;
            retained.store(context, Ordering::Release);
        }
        Ok(context)
    }

    /// Makes the device's primary context current until the result is dropped. A new thread has no context, and
    /// torch's current device need not be the one that a tensor is on.
    pub fn enter(self, device: u8) -> Result<Current, Error> {
        let (wanted, mut found) = (self.primary_context(device)?, null_mut());
        // SAFETY: it writes one pointer.
        checked("cuCtxGetCurrent", unsafe { self.0.cuCtxGetCurrent(&mut found) })?;
        if found != wanted {
            // SAFETY: the context is retained.
            checked("cuCtxPushCurrent", unsafe { self.0.cuCtxPushCurrent_v2(wanted) })?;
        }
        Ok(Current { driver: self, device, pushed: found != wanted, on_this_thread: PhantomData })
    }

    /// Until the result is dropped, this thread's calls neither fail nor end a capture because one is under way.
    /// `None` while the driver is not initialised, when there can be no capture.
    pub fn relax(self) -> Option<Relaxed> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value with this thread's.
        let status = unsafe { self.0.cuThreadExchangeStreamCaptureMode(&mut mode) };
        (status == CUresult::CUDA_SUCCESS).then(|| Relaxed { driver: self, before: mode, on_this_thread: PhantomData })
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
    /// A stream that nobody else has. It is never destroyed, since torch files memory under its address.
    pub fn new_stream(&self) -> Result<Stream, Error> {
        let mut stream = null_mut();
        // SAFETY: it writes one pointer, and the context is current.
        checked("cuStreamCreate", unsafe {
            self.driver.0.cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint)
        })?;
        Ok(Stream(stream as usize))
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `target` must have room for the values until the stream has copied them.
    pub unsafe fn upload(&self, stream: Stream, values: &[f64], target: u64) -> Result<(), Error> {
        // SAFETY: the driver has taken what it needs of pageable memory by the time it returns.
        checked("cuMemcpyHtoDAsync", unsafe {
            self.driver.0.cuMemcpyHtoDAsync_v2(target, values.as_ptr().cast(), size_of_val(values), stream.raw())
        })
    }

    /// Whether work on this stream is being recorded into a graph, and not run.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        // The default stream cannot be captured, and asking about it is an error during some other captures.
        if stream.0 == 0 {
            return Ok(false);
        }
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: torch never destroys its streams.
        checked("cuStreamIsCapturing", unsafe { self.driver.0.cuStreamIsCapturing(stream.raw(), &mut status) })?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it pops what `enter` pushed on this thread.
            unsafe { self.driver.0.cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

pub struct Relaxed {
    driver: Driver,
    before: CUstreamCaptureMode,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: it swaps one value with this thread's.
        unsafe { self.driver.0.cuThreadExchangeStreamCaptureMode(&mut self.before) };
    }
}
