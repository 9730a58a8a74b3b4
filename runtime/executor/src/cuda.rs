//! Queues kernels on torch's current stream.

use std::sync::Arc;

use stoker_codegen::cuda::{Forms, List};
use stoker_cuda::{Current, Driver, Function, Stream};
use stoker_ir::{DType, Device, program};

use crate::halt::{Halt, malformed};
use crate::parameters::Parameters;
use crate::{Host, Memory, Owners};
use crate::{Kernels, Linker};

pub(crate) struct Code {
    pub device: u8,
    pub forms: Forms,
    /// By form.
    pub functions: Vec<Function>,
}

/// Launches of one kernel, none of which depends on another.
pub(crate) struct Launches {
    code: Arc<Code>,
    /// Each with the position of its first float among the program's.
    each: Vec<(Parameters, usize)>,
}

impl Launches {
    /// `None` for a kernel that runs on the CPU.
    pub fn link(
        launch: &program::Launch,
        kernels: Kernels<'_>,
        linker: &mut Linker<'_>,
    ) -> Result<Option<Launches>, Halt> {
        let Some(code) = kernels.code.get(launch.kernel).and_then(|code| code.on_gpu()) else { return Ok(None) };
        if launch.buffers.iter().any(|(buffer, _)| linker.device(*buffer) != Device::Cuda(code.device)) {
            return Err(malformed("a kernel's tensors are not all on its device"));
        }
        let parameters = Parameters::link(launch, &kernels.kernels[launch.kernel], &mut linker.numbers);
        let first_real = linker.gpu_reals.len();
        linker.gpu_reals.extend_from_slice(&launch.reals);
        Ok(Some(Launches { code: code.clone(), each: vec![(parameters, first_real)] }))
    }

    pub fn join(&mut self, others: Launches) {
        self.each.extend(others.each);
    }

    /// A failed check is not seen here. As in eager, it is a device-side assert, which a later call reports.
    pub fn run(&self, memory: &Memory<'_>, owners: &mut dyn Owners) -> Result<(), Halt> {
        let (Memory { host, numbers, data, bindings, .. }, Code { device, forms, functions }) = (memory, &*self.code);
        let (current, stream) = enter(*host, *device)?;
        // SAFETY: the passes sized every buffer for these parameters, and the form has admitted them. torch's allocator
        // hands freed memory only to work that comes later on the same stream.
        let launch = |form: usize, size, parameters: &[&[u64]]| unsafe {
            functions[form].launch(&current, stream, size, parameters)
        };
        let launch_list = |(form, threads, list): (_, _, List)| launch(form, (list.blocks, threads), &[list.words()]);
        let (mut waiting, mut arguments) = (None, Vec::new());
        for (parameters, first_real) in &self.each {
            let ints = &numbers[parameters.ints.clone()];
            arguments.clear();
            arguments.extend(parameters.addresses(data, numbers).map(|address| address as u64));
            let Some(grid) = forms.grid(&arguments, ints) else { continue };
            arguments.extend(ints.iter().map(|int| *int as u64));
            arguments.extend(parameters.reals.iter().map(|real| real.eval(bindings).to_bits()));
            let in_memory = if memory.gpu_reals == 0 { 0 } else { memory.gpu_reals + 8 * *first_real as u64 };
            arguments.extend((!parameters.reals.is_empty()).then_some(in_memory));
            if grid.takes_list {
                let push =
                    |(form, _, list): &mut (usize, u32, List)| *form == grid.form && list.push(&grid, &arguments);
                if !waiting.as_mut().is_some_and(push) {
                    waiting
                        .replace((grid.form, grid.threads, List::of(&grid, &arguments)))
                        .map_or(Ok(()), launch_list)?;
                }
                continue;
            }
            let (bytes, device) = (grid.workspace_bytes as i64, Device::Cuda(*device));
            let workspace = (bytes > 0).then(|| owners.allocate(data.len(), DType::U8, device, &[bytes], &[1]));
            arguments.push(workspace.map_or(Some(0), |made| Some(made? as u64)).ok_or(Halt::OutOfGpuMemory)?);
            launch(grid.form, (grid.blocks, grid.threads), &arguments.chunks(1).collect::<Vec<_>>())?;
            owners.release(data.len());
        }
        Ok(waiting.map_or(Ok(()), launch_list)?)
    }
}

/// Makes the device's context current, and gives the stream on which eager would run.
pub fn enter(host: &dyn Host, device: u8) -> Result<(Current, Stream), Halt> {
    let stream =
        host.cuda_stream(device).ok_or_else(|| Halt::Fault(format!("torch has no stream on cuda:{device}")))?;
    Ok((Driver::get()?.enter(device)?, Stream(stream)))
}
