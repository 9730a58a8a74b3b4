//! One CUDA graph of a schedule, with the memory that it reads and writes.
//!
//! torch does the capture, since ATen's operators inside it need a private pool of its allocator, and its generators.
//! A forward's results are copied out after each replay. Gradients, and what only later programs need, are lent, and the
//! graph is not replayed until all of that has been given back.

use pyo3::intern;
use pyo3::prelude::*;
use stoker_executor::Halt;
use stoker_ir::{Bindings, DType, Device};
use stoker_torch::{Obj, Tensor, TensorRef, Torch};

use super::capturable::Capturable;
use super::pool::Pool;
use crate::failure::Failure;
use crate::frame::Inputs;
use crate::schedule::Schedule;
use crate::views::tensor;

pub struct Recording {
    graph: Py<PyAny>,
    /// Where its kernels read their floats, which so may change from one replay to the next.
    numbers: Option<Tensor>,
    inputs: Vec<Input>,
    outputs: Vec<Option<Output>>,
}

enum Input {
    /// Read where it lies, which must be this address.
    InPlace(usize),
    /// Copied into this before each replay.
    Staged(Tensor),
}

enum Output {
    /// A window on the caller's own input.
    InInput {
        position: usize,
        sizes: Vec<i64>,
        strides: Vec<i64>,
        offset: i64,
    },
    Copied(Tensor),
    /// With its [`state`] while nobody has borrowed it.
    Lent(Tensor, (usize, usize)),
}

/// The references to a tensor's storage, and its address, which a borrower changes by resizing that storage.
fn state(tensor: &Tensor) -> (usize, usize) {
    (tensor.get().storage_references(), tensor.get().data_ptr() as usize)
}

/// All from its first element to its last, as one dim. Unlike the tensor itself, that can always be written.
fn flat<'py>(py: Python<'py>, torch: &'static Torch, tensor: TensorRef<'_>) -> Result<Obj<'py>, Failure> {
    let length = tensor.byte_span().len() / tensor.dtype().map_or(1, DType::bytes);
    Ok(tensor.window(torch, &[length as i64], &[1], 0).ok_or(Halt::OutOfGpuMemory)?.to_python(py)?)
}

fn empty_like(torch: &'static Torch, model: TensorRef<'_>) -> Result<Tensor, Failure> {
    let (dtype, device) = model.dtype().zip(model.device()).ok_or(Halt::OutOfGpuMemory)?;
    Tensor::empty(torch, dtype, device, model.sizes(), model.strides()).ok_or(Failure::Halt(Halt::OutOfGpuMemory))
}

/// Copies that are queued together.
#[derive(Default)]
struct Copies<'py> {
    targets: Vec<Obj<'py>>,
    sources: Vec<Obj<'py>>,
}

impl<'py> Copies<'py> {
    fn add(
        &mut self,
        py: Python<'py>,
        torch: &'static Torch,
        target: TensorRef<'_>,
        source: TensorRef<'_>,
    ) -> Result<(), Failure> {
        if target.numel() > 0 {
            self.targets.push(flat(py, torch, target)?);
            self.sources.push(flat(py, torch, source)?);
        }
        Ok(())
    }

    fn queue(self, py: Python<'py>, torch: &Torch) -> PyResult<()> {
        if !self.targets.is_empty() {
            torch.module(py).call_method1(intern!(py, "_foreach_copy_"), (self.targets, self.sources))?;
        }
        Ok(())
    }
}

impl Recording {
    /// Runs nothing on the GPU. So many of the first outputs will be `copied` out.
    pub fn make<'py>(
        py: Python<'py>,
        (schedule, program): (&Schedule, &Capturable),
        pool: &mut Pool,
        given: &[Obj<'py>],
        in_place: &[bool],
        bindings: &Bindings,
        copied: usize,
    ) -> Result<Recording, Failure> {
        let (torch, mut fixed, mut inputs) = (schedule.torch, given.to_vec(), Vec::new());
        for (position, object) in given.iter().enumerate() {
            inputs.push(match TensorRef::of(object) {
                Some(found) if !in_place[position] => {
                    let staged = empty_like(torch, found)?;
                    fixed[position] = staged.to_python(py)?;
                    Input::Staged(staged)
                }
                found => Input::InPlace(found.map_or(0, |found| found.data_ptr() as usize)),
            });
        }
        let (device, count) = (Device::Cuda(program.device), schedule.steps.gpu_reals.len() as i64);
        let numbers = (count > 0).then(|| Tensor::empty(torch, DType::F64, device, &[count], &[1]));
        let numbers = numbers.map(|made| made.ok_or(Halt::OutOfGpuMemory)).transpose()?;
        let recorded = Inputs::Recorded(&fixed, numbers.as_ref().map_or(0, |numbers| numbers.get().data_ptr() as u64));
        let capture = match &pool.recorder {
            Some(recorder) => recorder,
            None => {
                let stream = super::enter(&schedule.host, program.device)?.0.new_stream()?;
                let made = py.import("stoker._cuda")?.call_method1("Recorder", (program.device, stream.0))?;
                pool.recorder.insert(made.unbind())
            }
        };
        let capture = capture.bind(py);
        capture.call_method0("begin")?;
        let made = schedule.run_steps(py, recorded, &[], &mut bindings.clone(), &mut false);
        let graph = capture.call_method0("end");
        let (made, graph) = (made?, graph?.unbind());

        let output = |(number, object): (usize, Option<Obj<'py>>)| {
            let Some(object) = object else { return Ok(None) };
            let found = tensor(&object)?;
            if let Some(position) = program.output_inputs[number]
                && let input = tensor(&fixed[position])?
                && input.storage_id() == found.storage_id()
            {
                let (sizes, strides) = (found.sizes().to_vec(), found.strides().to_vec());
                let offset = found.storage_offset() - input.storage_offset();
                return Ok(Some(Output::InInput { position, sizes, strides, offset }));
            }
            let own = found.window(torch, found.sizes(), found.strides(), 0).ok_or(Halt::OutOfGpuMemory)?;
            Ok(Some(if number < copied { Output::Copied(own) } else { Output::Lent(own, (0, 0)) }))
        };
        let mut outputs = made.into_iter().enumerate().map(output).collect::<Result<Vec<_>, Failure>>()?;
        for output in outputs.iter_mut().flatten() {
            if let Output::Lent(own, idle) = output {
                *idle = state(own);
            }
        }
        Ok(Recording { graph, numbers, inputs, outputs })
    }

    /// Queues this call's floats, behind the last replay.
    pub fn send_numbers(&self, schedule: &Schedule, device: u8, bindings: &Bindings) -> Result<(), Failure> {
        let Some(numbers) = &self.numbers else { return Ok(()) };
        let values: Vec<f64> = schedule.steps.gpu_reals.iter().map(|real| real.eval(bindings)).collect();
        let (current, stream) = super::enter(&schedule.host, device)?;
        // SAFETY: the tensor was made for as many, and only work on this stream uses it.
        Ok(unsafe { current.upload(stream, &values, numbers.get().data_ptr() as u64) }?)
    }

    /// The inputs that are not where the graph reads them.
    pub fn misplaced<'a>(&'a self, addresses: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        (0..addresses.len()).filter(|at| matches!(self.inputs[*at], Input::InPlace(wanted) if wanted != addresses[*at]))
    }

    /// Whether all that it has lent is back.
    pub fn is_free(&self) -> bool {
        !self.outputs.iter().flatten().any(|output| matches!(output, Output::Lent(own, idle) if state(own) != *idle))
    }

    /// Calls `started` once the graph is on the stream.
    pub fn launch<'py>(
        &self,
        py: Python<'py>,
        torch: &'static Torch,
        given: &[Obj<'py>],
        started: impl FnOnce(),
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (mut before, mut after, mut outputs) = (Copies::default(), Copies::default(), Vec::new());
        for (input, object) in self.inputs.iter().zip(given) {
            if let Input::Staged(staged) = input {
                before.add(py, torch, staged.get(), tensor(object)?)?;
            }
        }
        for output in &self.outputs {
            let made = match output {
                None => None,
                Some(Output::InInput { position, sizes, strides, offset }) => {
                    let input = tensor(&given[*position])?;
                    if (input.sizes(), input.strides(), 0) == (sizes, strides, *offset) {
                        outputs.push(Some(given[*position].clone()));
                        continue;
                    }
                    Some(input.window(torch, sizes, strides, *offset).ok_or(Halt::OutOfGpuMemory)?)
                }
                Some(Output::Copied(own)) => {
                    let copy = empty_like(torch, own.get())?;
                    after.add(py, torch, copy.get(), own.get())?;
                    Some(copy)
                }
                Some(Output::Lent(own, _)) => {
                    let own = own.get();
                    Some(own.window(torch, own.sizes(), own.strides(), 0).ok_or(Halt::OutOfGpuMemory)?)
                }
            };
            outputs.push(made.map(|made| made.to_python(py)).transpose()?);
        }
        before.queue(py, torch)?;
        self.graph.call_method0(py, intern!(py, "replay"))?;
        started();
        after.queue(py, torch)?;
        Ok(outputs)
    }
}
