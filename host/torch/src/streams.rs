//! torch's current CUDA stream, which belongs to a thread and a device.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::Torch;
use crate::symbols::Loaded;

type CurrentStream = unsafe extern "C" fn(i32, *mut *mut c_void) -> i32;

impl Torch {
    /// The address that a `cudaStream_t` is. `None` in a build without CUDA, or if there is no such device.
    pub fn cuda_stream(&self, device: u8) -> Option<usize> {
        static FUNCTION: OnceLock<Option<CurrentStream>> = OnceLock::new();
        // SAFETY: this is its signature in torch's stable C ABI.
        let find = || unsafe { Loaded::open().ok()?.function("aoti_torch_get_current_cuda_stream") };
        let (function, mut stream) = ((*FUNCTION.get_or_init(find))?, null_mut());
        // SAFETY: it writes one pointer, and catches its exceptions.
        (unsafe { function(device.into(), &mut stream) } == 0).then_some(stream as usize)
    }
}
