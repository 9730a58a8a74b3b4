//! Which device each of a plan's kernels is for, and how its code gets there.

use std::collections::BTreeMap;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use stoker_actors::Fault;
use stoker_codegen::cuda;
use stoker_cuda::{Driver, Module, Nvrtc, Relaxed};
use stoker_ir::Device;
use stoker_ir::graph::{Graph, Op};
use stoker_ir::loops::{Gpu, Kernel};
use stoker_ir::plan::Plan;
use stoker_passes::{Processor, kernel_device};
use stoker_tensors::{KernelCode, Kernels};
use stoker_workers::Built;

/// The back end has never run on a real GPU, so this many of a plan's first calls are checked unless the user says.
pub const VERIFIED_CALLS: u32 = 2;

/// All of the plan's kernels in order, in runs that share a device.
pub fn kernels_by_device(plan: &Plan) -> Vec<(Device, Vec<&Kernel>)> {
    let mut runs: Vec<(Device, Vec<&Kernel>)> = Vec::new();
    for (graph, lowered) in plan.capture.graphs.iter().zip(&plan.lowered) {
        match (kernel_device(graph), runs.last_mut()) {
            _ if lowered.kernels.is_empty() => {}
            (device, Some((last, kernels))) if *last == device => kernels.extend(&lowered.kernels),
            (device, _) => runs.push((device, lowered.kernels.iter().collect())),
        }
    }
    runs
}

pub fn has_gpu_kernels(plan: &Plan) -> bool {
    kernels_by_device(plan).iter().any(|(device, _)| *device != Device::Cpu)
}

pub fn gpu(device: u8) -> Result<Gpu, Fault> {
    stoker_cuda::gpu(device).map_err(|error| format!("cannot build for cuda:{device}: {error}"))
}

pub fn load_cubins(built: &Built, kernels: &[&Kernel], device: u8) -> Vec<KernelCode> {
    let modules: Vec<_> = built.libraries.iter().map(|cubin| Module::new(cubin)).collect();
    let located = built.kernels.iter().zip(kernels);
    located.map(|(at, kernel)| KernelCode::cuda(&modules[at.library], &at.symbol, kernel, device)).collect()
}

/// Of the GPUs that this process uses. torch chooses operators by them, attention's above all, so traces differ.
pub fn architectures() -> Vec<u16> {
    let mut architectures = Driver::get().and_then(Driver::architectures).unwrap_or_default();
    architectures.dedup();
    architectures
}

pub fn processor() -> Processor {
    Processor {
        multiplies_bf16_pairs: Kernels::for_bf16_pairs().is_some(),
        multiplies_bytes: Kernels::for_integers().is_some(),
        has_tiles: stoker_tensors::has_amx(),
    }
}

/// Whether this machine has what a stored plan was made for, beyond what its key says.
pub fn suit(plan: &Plan) -> bool {
    plan.capture.gpus.as_ref().is_none_or(|gpus| *gpus == architectures())
        && (processor().multiplies_bf16_pairs || !plan.lowered.iter().any(|lowered| lowered.needs_bf16_pairs()))
}

/// A trace may try an operator on the GPU, which must not end a capture on another thread.
pub fn spare_captures() -> Option<Relaxed> {
    Driver::get().ok()?.relax()
}

/// The graph, as if all its tensors were on a GPU.
fn moved_to_gpu(graph: &Graph) -> Graph {
    let mut graph = graph.clone();
    let paths =
        graph.nodes.iter_mut().filter_map(|node| if let Op::Update(path) = &mut node.op { Some(path) } else { None });
    graph.types.iter_mut().chain(paths.flatten().map(|(_, ty)| ty)).for_each(|ty| ty.device = Device::Cuda(0));
    graph
}

/// For checks with no GPU: the CUDA C that all kernels begin with, and by name each function that the installed plans
/// would need on a GPU.
#[pyfunction]
fn cuda_source(py: Python<'_>) -> PyResult<(String, BTreeMap<String, String>)> {
    let (prelude, mut functions) = (cuda::render(&[]), BTreeMap::new());
    let options = stoker_passes::Options { device: Device::Cuda(0), ..Default::default() };
    let variants: Vec<_> = crate::site::all(py).iter().flat_map(|site| site.variants(py).to_vec()).collect();
    for plan in variants.iter().filter_map(|variant| variant.ready()).map(|built| &built.plan) {
        for graph in &plan.capture.graphs {
            let lowered = stoker_passes::lower(&moved_to_gpu(graph), &plan.capture.hints, &options);
            for kernel in &lowered.map_err(|error| PyRuntimeError::new_err(error.to_string()))?.kernels {
                kernel.verify().map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
                functions.insert(stoker_codegen::symbol(kernel), cuda::render(&[kernel]).split_off(prelude.len()));
            }
        }
    }
    Ok((prelude, functions))
}

/// Builds as a worker would, and returns what the assembler says of each function's registers and spills.
#[pyfunction]
fn cuda_build_report(py: Python<'_>, source: &str, architecture: u16) -> PyResult<String> {
    let build = || {
        let nvrtc = Nvrtc::get()?;
        let mut options = cuda::options(Gpu { architecture, toolkit: nvrtc.version().0 });
        options.push("--ptxas-options=--verbose".to_owned());
        nvrtc.build(source, &options)
    };
    py.detach(build).map(|cubin| cubin.log).map_err(|error| PyRuntimeError::new_err(error.to_string()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(cuda_source, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_build_report, module)?)
}
