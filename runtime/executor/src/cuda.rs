//! Queues one kernel on torch's current stream.

use std::sync::Arc;

use stoker_codegen::cuda::Geometry;
use stoker_cuda::{Current, Driver, Function, Stream};
use stoker_ir::{DType, Device, program};

use crate::halt::{Halt, malformed};
use crate::parameters::Parameters;
use crate::{Host, Memory, Owners};
use crate::{Kernels, Linker};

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
    pub fn link(
        launch: &program::Launch,
        kernels: Kernels<'_>,
        linker: &mut Linker<'_>,
    ) -> Result<Option<Launch>, Halt> {
        let Some(code) = kernels.code.get(launch.kernel).and_then(|code| code.on_gpu()) else { return Ok(None) };
        if launch.buffers.iter().any(|(buffer, _)| linker.device(*buffer) != Device::Cuda(code.function.device())) {
            return Err(malformed("a kernel's tensors are not all on its device"));
        }
        let parameters = Parameters::link(launch, &kernels.kernels[launch.kernel], &mut linker.numbers);
        Ok(Some(Launch { code: code.clone(), parameters }))
    }

    /// A failed check is not seen here. As in eager, it is a device-side assert, which a later call reports.
    pub fn run(&self, memory: &Memory<'_>, owners: &mut dyn Owners) -> Result<(), Halt> {
        let (Memory { host, numbers, data, bindings, .. }, Code { function, geometry }) = (memory, &*self.code);
        if numbers[self.parameters.points] == 0 {
            return Ok(());
        }
        let grid = geometry.grid(numbers[self.parameters.points], numbers[self.parameters.scratch_bytes] as usize);
        let device = Device::Cuda(function.device());
        let workspace = (grid.workspace_bytes > 0).then(|| {
            owners
                .allocate(data.len(), DType::U8, device, &[grid.workspace_bytes as i64], &[1])
                .ok_or(Halt::OutOfGpuMemory)
        });
        let workspace = workspace.transpose()?;

        let arguments: Vec<u64> = (self.parameters.addresses(data, numbers).map(|address| address as u64))
            .chain(numbers[self.parameters.ints.clone()].iter().map(|int| *int as u64))
            .chain(self.parameters.reals.iter().map(|real| real.eval(bindings).to_bits()))
            .chain([workspace.map_or(0, |address| address as u64)])
            .collect();
        let (current, stream) = enter(*host, function.device())?;
        // SAFETY: the passes sized every buffer for these parameters. torch's allocator hands freed memory only to
        // work that comes later on the same stream.
        unsafe { function.launch(&current, stream, (grid.blocks, geometry.threads), &arguments) }?;
        owners.release(data.len());
        Ok(())
    }
}

/// Makes the device's context current, and gives the stream on which eager would run.
pub fn enter(host: &dyn Host, device: u8) -> Result<(Current, Stream), Halt> {
    let stream =
        host.cuda_stream(device).ok_or_else(|| Halt::Fault(format!("torch has no stream on cuda:{device}")))?;
    Ok((Driver::get()?.enter(device)?, Stream(stream)))
}
