//! What this machine has, as far as plans depend on it, and how machine code gets onto its devices.

use stoker_cuda::{Driver, Module};
use stoker_executor::{KernelCode, Library};
use stoker_ir::Device;
use stoker_ir::loops::Kernel;
use stoker_ir::plan::Plan;
use stoker_matmul::Kernels;
use stoker_passes::Processor;
use stoker_workers::Built;

use crate::Fault;

/// Of the GPUs that this process uses. torch chooses operators by them, attention's above all, so traces differ.
pub fn architectures() -> Vec<u16> {
    let mut architectures = Driver::get().and_then(Driver::architectures).unwrap_or_default();
    architectures.dedup();
    architectures
}

pub(crate) fn processor() -> Processor {
    Processor {
        multiplies_bf16_pairs: Kernels::for_bf16_pairs().is_some(),
        multiplies_bytes: Kernels::for_integers().is_some(),
        has_tiles: stoker_matmul::has_amx(),
    }
}

/// Whether it has what a stored plan was made for, beyond what the plan's key says.
pub(crate) fn suits(plan: &Plan) -> bool {
    plan.capture.gpus.as_ref().is_none_or(|gpus| *gpus == architectures())
        && (processor().multiplies_bf16_pairs || !plan.lowered.iter().any(|lowered| lowered.needs_bf16_pairs()))
}

/// All of the plan's kernels in order, in runs that share a device.
pub(crate) fn kernels_by_device(plan: &Plan) -> Vec<(Device, Vec<&Kernel>)> {
    let with_kernels: Vec<_> = plan.lowered.iter().filter(|lowered| !lowered.kernels.is_empty()).collect();
    let runs = with_kernels.chunk_by(|earlier, later| earlier.device == later.device);
    runs.map(|run| (run[0].device, run.iter().flat_map(|lowered| &lowered.kernels).collect())).collect()
}

pub(crate) fn load(built: &Built, kernels: &[&Kernel], device: Device) -> Result<Vec<KernelCode>, Fault> {
    let located = built.kernels.iter().zip(kernels);
    if let Device::Cuda(device) = device {
        let modules: Vec<_> = built.libraries.iter().map(|cubin| Module::new(cubin)).collect();
        return Ok(located
            .map(|(at, kernel)| KernelCode::cuda(&modules[at.library], &at.symbol, kernel, device))
            .collect());
    }
    let libraries = built.libraries.iter().map(|bytes| Library::load(bytes)).collect::<Result<Vec<_>, _>>();
    let code = libraries
        .and_then(|libraries| located.map(|(at, _)| KernelCode::native(&libraries[at.library], &at.symbol)).collect());
    code.map_err(|error| error.to_string())
}
