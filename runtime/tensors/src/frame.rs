//! One run of a schedule.

use pyo3::prelude::*;
use stoker_executor::{Memory, Slots, Stretch, Window};
use stoker_ir::Bindings;
use stoker_torch::{Obj, Tensor, TensorRef};

use crate::host::Tensors;
use crate::{Failure, Schedule};

/// Taking the GIL back can cost a whole switch interval, so shorter stretches keep it.
const WORK_WITHOUT_GIL: i64 = 4 << 20;

pub enum Inputs<'a, 'py> {
    Borrowed(&'a [Obj<'py>]),
    /// With the packed forms of those that are frozen.
    Frozen(&'a [Obj<'py>], &'a Slots),
    /// For a CUDA graph, with the address from which its kernels are to read their floats.
    Recorded(&'a [Obj<'py>], u64),
    /// Each is let go after its last use.
    Owned(Vec<Option<Tensor>>),
}

pub(crate) struct Frame<'a, 'py> {
    pub py: Python<'py>,
    pub schedule: &'a Schedule,
    pub tensors: Tensors,
    pub memory: Memory<'a>,
    pub objects: &'a [Obj<'py>],
    borrowed: &'a [Obj<'py>],
    pub is_watched: bool,
}

fn missing_input() -> Failure {
    Failure::fault("a program's input is missing or is not a tensor")
}

impl<'a, 'py> Frame<'a, 'py> {
    pub fn empty_like(&self, window: &Window) -> Result<Tensor, Failure> {
        let (sizes, strides) = (self.memory.sizes(window), self.memory.strides(window));
        Tensor::empty(self.schedule.torch, window.dtype, window.device, sizes, strides)
            .ok_or(Failure::no_room_on(window.device))
    }

    pub fn hold(&mut self, buffer: usize, tensor: Tensor) {
        self.memory.data[buffer] = tensor.get().data_ptr();
        self.tensors.held[buffer] = Some(tensor);
    }

    fn owner(&self, buffer: usize) -> Option<TensorRef<'_>> {
        match &self.tensors.held[buffer] {
            Some(tensor) => Some(tensor.get()),
            None => TensorRef::with(self.schedule.torch, self.borrowed.get(self.schedule.steps.input_of[buffer]?)?),
        }
    }

    /// A tensor that shares its storage with the window's buffer, if that is a tensor of the same dtype.
    fn shared(&self, window: &Window) -> Option<PyResult<Obj<'py>>> {
        let owner = self.owner(window.buffer).filter(|owner| owner.dtype() == Some(window.dtype))?;
        let memory = &self.memory;
        let (sizes, strides, offset) = (memory.sizes(window), memory.strides(window), memory.numbers[window.offset]);
        if offset != 0 || owner.sizes() != sizes || owner.strides() != strides {
            return Some(owner.window(self.schedule.torch, sizes, strides, offset)?.to_python(self.py));
        }
        Some(match &self.tensors.held[window.buffer] {
            Some(tensor) => tensor.to_python(self.py),
            None => Ok(self.borrowed[self.schedule.steps.input_of[window.buffer]?].clone()),
        })
    }

    /// As [`Frame::shared`], with no Python object.
    pub fn tensor(&self, window: &Window) -> Option<Tensor> {
        let (memory, owner) = (&self.memory, self.owner(window.buffer)?);
        let (sizes, strides, offset) = (memory.sizes(window), memory.strides(window), memory.numbers[window.offset]);
        (owner.dtype() == Some(window.dtype)).then(|| owner.window(self.schedule.torch, sizes, strides, offset))?
    }

    /// The window as an operator's argument, which must not outlive the step.
    pub fn argument(&self, window: &Window) -> Result<Obj<'py>, Failure> {
        if let Some(shared) = self.shared(window) {
            return Ok(shared?);
        }
        let memory = &self.memory;
        let (sizes, strides) = (memory.sizes(window), memory.strides(window));
        if sizes.contains(&0) {
            return Ok(self.empty_like(window)?.to_python(self.py)?);
        }
        // SAFETY: the window lies in a buffer that is live for this step, and results that alias it are copied.
        let tensor = unsafe {
            Tensor::borrowing(self.schedule.torch, memory.address(window), window.dtype, window.device, sizes, strides)
        };
        Ok(tensor.ok_or_else(|| Failure::fault("torch refused a window"))?.to_python(self.py)?)
    }

    /// A new tensor with the window's layout and these contents.
    pub fn copy_as(&self, window: &Window, source: &Obj<'py>) -> Result<Tensor, Failure> {
        let copy = self.empty_like(window)?;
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
        let torch = self.schedule.torch;
        match inputs {
            Inputs::Borrowed(objects) | Inputs::Frozen(objects, _) | Inputs::Recorded(objects, _) => {
                self.borrowed = objects;
                for &(buffer, position) in &self.schedule.steps.inputs {
                    let tensor = objects.get(position).and_then(|object| TensorRef::with(torch, object));
                    self.memory.data[buffer] = tensor.ok_or_else(missing_input)?.data_ptr();
                }
            }
            Inputs::Owned(tensors) => {
                for &(buffer, position) in &self.schedule.steps.inputs {
                    let tensor = tensors.get(position).and_then(Option::as_ref).ok_or_else(missing_input)?;
                    self.hold(buffer, tensor.get().to_owned(torch));
                }
            }
        }
        Ok(())
    }
}

impl Schedule {
    /// Runs every step below autograd, and returns the outputs.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Inputs<'_, 'py>,
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        match self.replays.get() {
            Some(replays) => {
                self.make_room(bindings);
                replays.run((py, self), inputs, objects, bindings, committed)
            }
            None => self.run_steps(py, inputs, objects, bindings, committed),
        }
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
        let packed = if let Inputs::Frozen(_, packed) = inputs { packed } else { &[] };
        self.make_room(bindings);
        let mut memory = self.steps.start(&self.host, packed, bindings, committed)?;
        if let Inputs::Recorded(_, address) = inputs {
            memory.gpu_reals = address;
        }
        for (buffer, constant) in &self.gpu_constants {
            memory.data[*buffer] = constant.address(py, torch)?;
        }
        let tensors = Tensors { torch, held: std::iter::repeat_with(|| None).take(memory.data.len() + 2).collect() };
        let is_watched = crate::watch::is_wanted(py)?;
        let mut frame = Frame { py, schedule: self, tensors, memory, objects, borrowed: &[], is_watched };
        frame.place_inputs(inputs)?;

        if is_watched {
            crate::watch::run(&mut frame)?;
        }
        for stretch in if is_watched { &[] } else { self.steps.stretches.as_slice() } {
            match stretch {
                Stretch::Native { steps, work } => {
                    let Frame { memory, tensors, .. } = &mut frame;
                    if memory.total(work) < WORK_WITHOUT_GIL {
                        memory.run(steps, tensors)?;
                    } else {
                        py.detach(|| memory.run(steps, tensors))?;
                    }
                }
                Stretch::Aten(call) => self.steps.calls[*call].run(&mut frame)?,
            }
        }
        self.steps.outputs.iter().map(|output| output.as_ref().map(|window| frame.output(window)).transpose()).collect()
    }
}
