//! torch's current GPU and stream, which belong to a thread.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use stoker_ir::Device;

use crate::symbols::Loaded;
use crate::{Obj, Torch};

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

    /// Zero, as it will be, until torch has initialised CUDA. In a forked child it stays so.
    pub fn current_gpu(&self, py: Python<'_>) -> u8 {
        static PLACES: PyOnceLock<Option<(Py<PyDict>, Py<PyAny>)>> = PyOnceLock::new();
        let places = PLACES.get_or_init(py, || {
            let module = self.module(py);
            let variables = module.getattr("cuda").ok()?.cast_into::<PyModule>().ok()?.dict().unbind();
            Some((variables, module.getattr("_C").ok()?.getattr("_cuda_getDevice").ok()?.unbind()))
        });
        let read = |(variables, getter): &(Py<PyDict>, Py<PyAny>)| {
            let initialised = variables.bind(py).get_item(intern!(py, "_initialized")).ok()??.is_truthy().ok()?;
            initialised.then(|| getter.call0(py).ok()?.extract(py).ok())?
        };
        places.as_ref().and_then(read).unwrap_or(0)
    }

    pub(crate) fn set_current_gpu(&self, py: Python<'_>, device: u8) -> PyResult<()> {
        if self.current_gpu(py) != device {
            // Unlike `set_device`, this makes no context on a GPU that has none.
            self.module(py).getattr("_C")?.call_method1("_cuda_maybeExchangeDevice", (device,))?;
        }
        Ok(())
    }

    /// As [`Torch::device_of`], but `cuda` with no index is the current GPU.
    pub fn device_meant_by(&self, object: &Obj<'_>) -> Option<Device> {
        self.device_of(object).or_else(|| {
            let is_device = object.get_type().is(self.module(object.py()).getattr("device").ok()?);
            (is_device && object.getattr("type").ok()?.eq("cuda").ok()?)
                .then(|| Device::Cuda(self.current_gpu(object.py())))
        })
    }
}
