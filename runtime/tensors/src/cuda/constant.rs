//! A constant that belongs in a GPU's memory, and goes there at its first use.

use std::sync::OnceLock;

use pyo3::prelude::*;
use stoker_executor::Halt;
use stoker_ir::{DType, Device};
use stoker_torch::{Tensor, Torch};

use crate::failure::Failure;
use crate::views::copy_into;

pub(crate) struct Constant {
    bytes: Vec<u8>,
    device: Device,
    uploaded: OnceLock<Tensor>,
}

impl Constant {
    pub fn new(bytes: &[u8], device: Device) -> Constant {
        Constant { bytes: bytes.to_vec(), device, uploaded: OnceLock::new() }
    }

    pub fn address(&self, py: Python<'_>, torch: &'static Torch) -> Result<*mut u8, Failure> {
        if let Some(uploaded) = self.uploaded.get() {
            return Ok(uploaded.get().data_ptr());
        }
        let sizes = [self.bytes.len() as i64];
        // SAFETY: the bytes outlive the tensor, which is only read.
        let source =
            unsafe { Tensor::borrowing(torch, self.bytes.as_ptr().cast_mut(), DType::U8, Device::Cpu, &sizes, &[1]) };
        let target = Tensor::empty(torch, DType::U8, self.device, &sizes, &[1]);
        let (source, target) = source.zip(target).ok_or(Halt::OutOfGpuMemory)?;
        // This copy returns only when it is done, so any stream may read the result.
        copy_into(&target.to_python(py)?, &source.to_python(py)?)?;
        Ok(self.uploaded.get_or_init(|| target).get().data_ptr())
    }
}
