//! A program that has steps for the host beside its GPU's, as an optimizer's has for its counters.
//!
//! If no step touches both devices, the host's may all go first. What is left can be a CUDA graph.

use pyo3::prelude::*;
use stoker_executor::Kernels;
use stoker_ir::program::{BufferId, Program, Step};
use stoker_ir::{Bindings, Device};
use stoker_torch::Obj;

use super::capturable::Capturable;
use crate::{Failure, Inputs, Schedule};

pub(crate) struct Halves {
    host: Schedule,
    pub gpu: Schedule,
}

/// `None` if a step has buffers on both devices.
fn half(program: &Program, for_host: bool) -> Option<Program> {
    let is_on_host = |buffer: &BufferId| program.buffers[buffer.index()].device == Device::Cpu;
    let mut half = Program { steps: Vec::new(), ..program.clone() };
    for step in program.steps.iter().filter(|step| !matches!(step, Step::Release(_))) {
        let (on_host, on_gpu): (Vec<_>, Vec<_>) = step.buffers().into_iter().partition(is_on_host);
        if !on_host.is_empty() && !on_gpu.is_empty() {
            return None;
        }
        half.steps.extend((on_gpu.is_empty() == for_host).then(|| step.clone()));
    }
    half.outputs.iter_mut().for_each(|output| _ = output.take_if(|window| is_on_host(&window.buffer) != for_host));
    Some(half)
}

impl Halves {
    /// `None` unless the program has steps on the host, and only those keep it from being recorded.
    pub fn link(py: Python<'_>, program: &Program, kernels: Kernels<'_>) -> PyResult<Option<Halves>> {
        let mut devices = program.buffers.iter().map(|buffer| buffer.device);
        let is_mixed = devices.clone().any(|device| device == Device::Cpu) && devices.any(|it| it != Device::Cpu);
        let halves = is_mixed.then(|| half(program, true).zip(half(program, false))).flatten();
        let Some((host, gpu)) = halves.filter(|(_, gpu)| Capturable::of(gpu, kernels.kernels).is_some()) else {
            return Ok(None);
        };
        Ok(Some(Halves {
            host: Schedule::link_whole(py, &host, kernels)?,
            gpu: Schedule::link_whole(py, &gpu, kernels)?,
        }))
    }

    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let on_host = self.host.run_steps(py, Inputs::Borrowed(inputs), objects, bindings, committed)?;
        let on_gpu = self.gpu.run(py, Inputs::Borrowed(inputs), objects, bindings, committed)?;
        Ok(on_host.into_iter().zip(on_gpu).map(|(on_host, on_gpu)| on_host.or(on_gpu)).collect())
    }
}
