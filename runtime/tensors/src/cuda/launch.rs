//! Queues one kernel on torch's current stream.

use std::sync::Arc;

use pyo3::prelude::*;
use stoker_codegen::cuda::Geometry;
use stoker_cuda::Function;
use stoker_ir::{DType, Device, program};
use stoker_torch::Tensor;

use crate::failure::Failure;
use crate::frame::Memory;
use crate::parameters::Parameters;
use crate::schedule::{Kernels, Linker, malformed};

pub(crate) struct Code {
    pub function: Function,
    pub geometry: Geometry,
}

pub(crate) struct Launch {
    code: Arc<Code>,
    parameters: Parameters,
}

impl Launch {
    /// `None` for a kernel that runs on the CPU.
    pub fn link(launch: &program::Launch, kernels: Kernels<'_>, linker: &mut Linker<'_>) -> PyResult<Option<Launch>> {
        let Some(code) = kernels.code.get(launch.kernel).and_then(|code| code.on_gpu()) else { return Ok(None) };
        if launch.buffers.iter().any(|(buffer, _)| linker.device(*buffer) != Device::Cuda(code.function.device())) {
            return Err(malformed("a kernel's tensors are not all on its device"));
        }
        let parameters = Parameters::link(launch, &kernels.kernels[launch.kernel], &mut linker.numbers)?;
        Ok(Some(Launch { code: code.clone(), parameters }))
    }

    /// A failed check is not seen here. As in eager, it is a device-side assert, which a later call reports.
    pub fn run(&self, memory: &Memory<'_>) -> Result<(), Failure> {
        let (Memory { torch, numbers, data, bindings, .. }, Code { function, geometry }) = (memory, &*self.code);
        if numbers[self.parameters.points] == 0 {
            return Ok(());
        }
        let grid = geometry.grid(numbers[self.parameters.points], numbers[self.parameters.scratch_bytes] as usize);
        let device = Device::Cuda(function.device());
        let workspace = (grid.workspace_bytes > 0).then(|| {
            Tensor::empty(torch, DType::U8, device, &[grid.workspace_bytes as i64], &[1]).ok_or(Failure::OutOfGpuMemory)
        });
        let workspace = workspace.transpose()?;

        let arguments: Vec<u64> = (self.parameters.addresses(data, numbers).map(|address| address as u64))
            .chain(numbers[self.parameters.ints.clone()].iter().map(|int| *int as u64))
            .chain(self.parameters.reals.iter().map(|real| real.eval(bindings).to_bits()))
            .chain([workspace.as_ref().map_or(0, |tensor| tensor.get().data_ptr() as u64)])
            .collect();
        let (current, stream) = super::enter(torch, function.device())?;
        // SAFETY: the passes sized every buffer for these parameters. torch's allocator hands freed memory only to
        // work that comes later on the same stream.
        Ok(unsafe { function.launch(&current, stream, (grid.blocks, geometry.threads), &arguments) }?)
    }
}
