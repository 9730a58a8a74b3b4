//! One run of a schedule.

use std::borrow::Cow;
use std::ptr::null_mut;

use pyo3::prelude::*;
use stoker_ir::Bindings;
use stoker_torch::{Block, Obj, Tensor, TensorRef, Torch};

use crate::failure::Failure;
use crate::launch::Arguments;
use crate::layer::Slots;
use crate::schedule::{Native, Schedule, Stretch, Window};

/// Taking the GIL back can cost a whole switch interval, so shorter stretches keep it.
const WORK_WITHOUT_GIL: i64 = 4 << 20;
/// Keeps slots of a round size from all starting in the same cache sets.
const SLOT_GAP: usize = 192;

pub(crate) enum Inputs<'a, 'py> {
    Borrowed(&'a [Obj<'py>]),
    /// With the packed forms of those that are frozen.
    Frozen(&'a [Obj<'py>], &'a Slots),
    /// Each is let go after its last use.
    Owned(Vec<Option<Tensor>>),
}

/// The part of a run that native steps see, which may go without the GIL.
pub(crate) struct Memory<'a> {
    pub torch: &'static Torch,
    pub threads: usize,
    pub numbers: Cow<'a, [i64]>,
    pub bindings: &'a mut Bindings,
    pub committed: &'a mut bool,
    /// By buffer: its first byte.
    pub data: Vec<*mut u8>,
    /// By buffer: the tensor that owns it, unless that is a borrowed input or there is none.
    pub tensors: Vec<Option<Tensor>>,
    pub arguments: Arguments,
    /// Empty unless weights are frozen.
    pub packed: &'a Slots,
}

// SAFETY: releasing the GIL keeps the work on this thread, and the addresses outlive it.
unsafe impl Send for Memory<'_> {}

impl Memory<'_> {
    pub fn sizes(&self, window: &Window) -> &[i64] {
        &self.numbers[window.sizes.clone()]
    }

    pub fn strides(&self, window: &Window) -> &[i64] {
        &self.numbers[window.strides.clone()]
    }

    pub fn address(&self, window: &Window) -> *mut u8 {
        self.data[window.buffer].wrapping_offset(self.numbers[window.offset] as isize * window.dtype.bytes() as isize)
    }

    pub fn empty_like(&self, window: &Window) -> Result<Tensor, Failure> {
        Tensor::empty(self.torch, window.dtype, window.device, self.sizes(window), self.strides(window))
            .ok_or(Failure::no_room_on(window.device))
    }

    pub fn hold(&mut self, buffer: usize, tensor: Tensor) {
        self.data[buffer] = tensor.get().data_ptr();
        self.tensors[buffer] = Some(tensor);
    }

    pub fn run(&mut self, steps: &[Native]) -> Result<(), Failure> {
        let mut steps = steps.iter();
        while let Some(step) = steps.next() {
            match step {
                Native::Kernel(launch) => launch.run(self)?,
                Native::Layer(layer) => match steps.as_slice() {
                    [Native::Layer(next), ..] if layer.feed(next, self)? => _ = steps.next(),
                    _ => layer.run(self)?,
                },
                Native::Attention(attention) => crate::attention::run(attention, self),
                Native::Cuda(launch) => launch.run(self)?,
                Native::Mask(mask) => mask.run(self)?,
                Native::Allocate(whole) => self.hold(whole.buffer, self.empty_like(whole)?),
                Native::Release(buffer) => self.tensors[*buffer] = None,
                Native::Assert(cond) if cond.eval(self.bindings) => {}
                Native::Assert(_) => return Err(Failure::Assert),
                Native::Commit => *self.committed = true,
            }
        }
        Ok(())
    }
}

pub(crate) struct Frame<'a, 'py> {
    pub py: Python<'py>,
    pub schedule: &'a Schedule,
    pub memory: Memory<'a>,
    pub objects: &'a [Obj<'py>],
    borrowed: &'a [Obj<'py>],
    _arena: Option<Block>,
}

fn missing_input() -> Failure {
    Failure::Fault("a program's input is missing or is not a tensor".into())
}

impl<'a, 'py> Frame<'a, 'py> {
    fn owner(&self, buffer: usize) -> Option<TensorRef<'_>> {
        match &self.memory.tensors[buffer] {
            Some(tensor) => Some(tensor.get()),
            None => TensorRef::with(self.memory.torch, self.borrowed.get(self.schedule.input_of[buffer]?)?),
        }
    }

    /// A tensor that shares its storage with the window's buffer, if that is a tensor of the same dtype.
    fn shared(&self, window: &Window) -> Option<PyResult<Obj<'py>>> {
        let owner = self.owner(window.buffer).filter(|owner| owner.dtype() == Some(window.dtype))?;
        let memory = &self.memory;
        let (sizes, strides, offset) = (memory.sizes(window), memory.strides(window), memory.numbers[window.offset]);
        if offset != 0 || owner.sizes() != sizes || owner.strides() != strides {
            return Some(owner.window(memory.torch, sizes, strides, offset)?.to_python(self.py));
        }
        Some(match &memory.tensors[window.buffer] {
            Some(tensor) => tensor.to_python(self.py),
            None => Ok(self.borrowed[self.schedule.input_of[window.buffer]?].clone()),
        })
    }

    /// The window as an operator's argument, which must not outlive the step.
    pub fn argument(&self, window: &Window) -> Result<Obj<'py>, Failure> {
        if let Some(shared) = self.shared(window) {
            return Ok(shared?);
        }
        let memory = &self.memory;
        let (sizes, strides) = (memory.sizes(window), memory.strides(window));
        if sizes.contains(&0) {
            return Ok(memory.empty_like(window)?.to_python(self.py)?);
        }
        // SAFETY: the window lies in a buffer that is live for this step, and results that alias it are copied.
        let tensor = unsafe {
            Tensor::borrowing(memory.torch, memory.address(window), window.dtype, window.device, sizes, strides)
        };
        Ok(tensor.ok_or_else(|| Failure::Fault("torch refused a window".into()))?.to_python(self.py)?)
    }

    /// A new tensor with the window's layout and these contents.
    pub fn copy_as(&self, window: &Window, source: &Obj<'py>) -> Result<Tensor, Failure> {
        let copy = self.memory.empty_like(window)?;
        crate::views::copy_into(&copy.to_python(self.py)?, source)?;
        Ok(copy)
    }

    fn output(&self, window: &Window) -> Result<Obj<'py>, Failure> {
        match self.shared(window) {
            Some(shared) => Ok(shared?),
            None => Ok(self.copy_as(window, &self.argument(window)?)?.to_python(self.py)?),
        }
    }

    fn place_inputs(&mut self, inputs: Inputs<'a, 'py>) -> Result<(), Failure> {
        let torch = self.memory.torch;
        match inputs {
            Inputs::Borrowed(objects) | Inputs::Frozen(objects, _) => {
                self.borrowed = objects;
                for &(buffer, position) in &self.schedule.inputs {
                    let tensor = objects.get(position).and_then(|object| TensorRef::with(torch, object));
                    self.memory.data[buffer] = tensor.ok_or_else(missing_input)?.data_ptr();
                }
            }
            Inputs::Owned(tensors) => {
                for &(buffer, position) in &self.schedule.inputs {
                    let tensor = tensors.get(position).and_then(Option::as_ref).ok_or_else(missing_input)?;
                    self.memory.hold(buffer, tensor.get().to_owned(torch));
                }
            }
        }
        Ok(())
    }
}

impl Schedule {
    /// The arena is one block of the process's heap, taken for the length of a run.
    fn lease_arena(&self, numbers: &[i64], data: &mut [*mut u8]) -> Result<Option<Block>, Failure> {
        if self.slots.is_empty() {
            return Ok(None);
        }
        let room = |bytes: i64| (bytes.max(0) as usize).next_multiple_of(64) + if bytes >= 4096 { SLOT_GAP } else { 0 };
        let total = self.slots.iter().fold(0usize, |total, (bytes, _)| total.saturating_add(room(numbers[*bytes])));
        let arena = Block::new(total).ok_or(Failure::OutOfMemory)?;
        let mut next = arena.data();
        for (bytes, buffers) in &self.slots {
            buffers.iter().for_each(|buffer| data[*buffer] = next);
            next = next.wrapping_add(room(numbers[*bytes]));
        }
        Ok(Some(arena))
    }

    /// Runs every step below autograd, and returns the outputs.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Inputs<'_, 'py>,
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        if let Some(graphs) = &self.graphs
            && let Some(outputs) = graphs.run(py, self, &inputs, bindings, committed)?
        {
            return Ok(outputs);
        }
        self.run_steps(py, inputs, objects, bindings, committed)
    }

    /// As [`Schedule::run`], but never by replaying a CUDA graph.
    pub fn run_steps<'py>(
        &self,
        py: Python<'py>,
        inputs: Inputs<'_, 'py>,
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let torch = self.torch;
        let (_below, _recycling) = (torch.below_autograd(), torch.recycling());
        let numbers = self.numbers.evaluate(&bindings.ints);
        let mut data = vec![null_mut(); self.input_of.len()];
        let arena = self.lease_arena(&numbers, &mut data)?;
        self.constants.iter().for_each(|(buffer, block)| data[*buffer] = block.data());
        for (buffer, constant) in &self.gpu_constants {
            data[*buffer] = constant.address(py, torch)?;
        }
        let tensors = std::iter::repeat_with(|| None).take(data.len()).collect();
        let (threads, arguments) = (torch.threads(), Arguments::default());
        let packed = if let Inputs::Frozen(_, packed) = inputs { packed } else { &[] };
        let memory = Memory { torch, threads, numbers, bindings, committed, data, tensors, arguments, packed };
        let mut frame = Frame { py, schedule: self, memory, objects, borrowed: &[], _arena: arena };
        frame.place_inputs(inputs)?;

        let is_watched = crate::watch::is_wanted(py)?;
        if is_watched {
            crate::watch::run(&mut frame)?;
        }
        for stretch in if is_watched { &[] } else { self.stretches.as_slice() } {
            match stretch {
                Stretch::Native { steps, work } => {
                    let memory = &mut frame.memory;
                    if work.iter().fold(0i64, |sum, work| sum.saturating_add(memory.numbers[*work])) < WORK_WITHOUT_GIL
                    {
                        memory.run(steps)?;
                    } else {
                        py.detach(|| memory.run(steps))?;
                    }
                }
                Stretch::Aten(call) => call.run(&mut frame)?,
            }
        }
        self.outputs.iter().map(|output| output.as_ref().map(|window| frame.output(window)).transpose()).collect()
    }
}
