//! Queues one kernel on torch's current stream.

use std::sync::Arc;

use pyo3::prelude::*;
use stoker_codegen::cuda::Geometry;
use stoker_cuda::Function;
use stoker_ir::{DType, Device, Real, program};
use stoker_torch::Tensor;

use crate::failure::Failure;
use crate::frame::Memory;
use crate::launch::extents;
use crate::numbers::{Number, Span};
use crate::schedule::{Kernels, Linker, malformed};

pub(crate) struct Code {
    pub function: Function,
    pub geometry: Geometry,
}

pub(crate) struct Launch {
    code: Arc<Code>,
    /// Each with its offset in bytes.
    buffers: Vec<(usize, Number)>,
    ints: Span,
    reals: Vec<Real>,
    points: Number,
    scratch_bytes: Number,
}

impl Launch {
    /// `None` for a kernel that runs on the CPU.
    pub fn link(launch: &program::Launch, kernels: Kernels<'_>, linker: &mut Linker<'_>) -> PyResult<Option<Launch>> {
        let Some(code) = kernels.code.get(launch.kernel).and_then(|code| code.on_gpu()) else { return Ok(None) };
        let kernel = &kernels.kernels[launch.kernel];
        let given = (launch.buffers.len(), launch.ints.len(), launch.reals.len());
        if given != (kernel.buffers.len(), kernel.ints as usize, kernel.reals as usize) {
            return Err(malformed("a launch has the wrong number of arguments"));
        }
        if launch.buffers.iter().any(|(buffer, _)| linker.device(*buffer) != Device::Cuda(code.function.device())) {
            return Err(malformed("a kernel's tensors are not all on its device"));
        }
        let (points, scratch_bytes) = extents(kernel, &launch.ints);
        let (numbers, buffers) = (&mut linker.numbers, launch.buffers.iter().zip(&kernel.buffers));
        Ok(Some(Launch {
            code: code.clone(),
            buffers: buffers.map(|((id, at), dtype)| (id.index(), numbers.add(&(at * dtype.bytes() as i64)))).collect(),
            ints: numbers.add_all(&launch.ints),
            reals: launch.reals.clone(),
            points: numbers.add(&points),
            scratch_bytes: numbers.add(&scratch_bytes),
        }))
    }

    /// A failed check is not seen here. As in eager, it is a device-side assert, which a later call reports.
    pub fn run(&self, memory: &Memory<'_>) -> Result<(), Failure> {
        let (Memory { torch, numbers, data, bindings, .. }, Code { function, geometry }) = (memory, &*self.code);
        if numbers[self.points] == 0 {
            return Ok(());
        }
        let grid = geometry.grid(numbers[self.points], numbers[self.scratch_bytes] as usize);
        let device = Device::Cuda(function.device());
        let workspace = (grid.workspace_bytes > 0).then(|| {
            Tensor::empty(torch, DType::U8, device, &[grid.workspace_bytes as i64], &[1]).ok_or(Failure::OutOfMemory)
        });
        let workspace = workspace.transpose()?;

        let address = |&(buffer, at): &(usize, Number)| data[buffer].wrapping_offset(numbers[at] as isize) as u64;
        let arguments: Vec<u64> = (self.buffers.iter().map(address))
            .chain(numbers[self.ints.clone()].iter().map(|int| *int as u64))
            .chain(self.reals.iter().map(|real| real.eval(bindings).to_bits()))
            .chain([workspace.as_ref().map_or(0, |tensor| tensor.get().data_ptr() as u64)])
            .collect();
        let (current, stream) = super::enter(torch, function.device())?;
        // SAFETY: the passes sized every buffer for these parameters. torch's allocator hands freed memory only to
        // work that comes later on the same stream.
        Ok(unsafe { function.launch(&current, stream, (grid.blocks, geometry.threads), &arguments) }?)
    }
}
