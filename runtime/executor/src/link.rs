//! A program made ready to run: sizes in one table, allocations and frees written out.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustc_hash::FxHashMap;
use stoker_ir::attention::Attention;
use stoker_ir::graph::{Arg, Aten};
use stoker_ir::loops::Kernel;
use stoker_ir::program::{self, BufferId, Place, Program, Step};
use stoker_ir::{Cond, DType, Device, Real, Size};
use stoker_process::heap::Block;

use crate::convolution::Convolution;
use crate::halt::{Halt, malformed};
use crate::launch::Launch;
use crate::layer::{self, Epilogue, Layer, Producer, Weights};
use crate::masks::Mask;
use crate::matmul::Product;
use crate::narrow::NarrowProduct;
use crate::numbers::{Number, Numbers, Span};
use crate::{KernelCode, cuda};

/// A [`program::Window`] whose sizes are in the table.
pub struct Window {
    pub buffer: usize,
    pub dtype: DType,
    pub device: Device,
    pub sizes: Span,
    pub strides: Span,
    pub offset: Number,
}

/// A step that the executor runs itself.
pub struct Native(pub(crate) Action);

pub(crate) enum Action {
    Kernel(Launch),
    Cuda(cuda::Launches),
    Layer(Box<Layer>),
    Attention(Box<Attention<Window>>),
    Mask(Mask),
    Allocate(Window),
    /// Takes the arena of a GPU, whose slots are as in [`Steps::slots`].
    Arena(Device, Vec<(Number, Vec<usize>)>),
    Release(usize),
    Assert(Cond),
    Commit,
}

pub enum Stretch {
    Native {
        steps: Vec<Native>,
        work: Vec<Number>,
    },
    /// By position in [`Steps::calls`].
    Aten(usize),
}

/// What kernels a program's launches refer to.
#[derive(Clone, Copy)]
pub struct Kernels<'a> {
    pub kernels: &'a [Kernel],
    pub code: &'a [KernelCode],
}

pub struct Steps<Call> {
    /// What the steps' times are filed under. One that is pruned has that of the whole.
    pub identity: usize,
    pub numbers: Numbers,
    /// For each buffer that is an input, its position.
    pub input_of: Vec<Option<usize>>,
    /// The buffers that are inputs and are used, with their positions.
    pub inputs: Vec<(usize, usize)>,
    pub(crate) constants: Vec<(usize, Block)>,
    /// The buffers that are constants of another device, which the caller must put there.
    pub foreign_constants: Vec<usize>,
    /// The floats that its launches on a GPU take, one after another.
    pub gpu_reals: Vec<Real>,
    /// The bytes of each slot of the CPU's arena, and the buffers that lie there.
    pub(crate) slots: Vec<(Number, Vec<usize>)>,
    pub stretches: Vec<Stretch>,
    pub calls: Vec<Call>,
    pub labels: Vec<Label>,
    /// How many frozen weights its layers pack.
    pub packed_weights: usize,
    pub outputs: Vec<Option<Window>>,
}

/// Where one of the program's steps ended up.
pub struct Label {
    pub stretch: usize,
    pub within: usize,
    pub step: usize,
    pub name: String,
}

/// What the caller makes of a step that calls ATen.
pub enum Foreign<Call> {
    Call(Call),
    Mask(Mask),
}

/// The state of linking one program.
pub struct Linker<'a> {
    pub numbers: Numbers,
    pub(crate) gpu_reals: Vec<Real>,
    program: &'a Program,
    stretches: Vec<Stretch>,
    allocated: Vec<bool>,
    packed_weights: FxHashMap<Weights, usize>,
}

impl Linker<'_> {
    pub fn device(&self, buffer: BufferId) -> Device {
        self.program.buffers[buffer.index()].device
    }

    pub fn window(&mut self, window: &program::Window) -> Window {
        Window {
            buffer: window.buffer.index(),
            dtype: window.dtype,
            device: self.device(window.buffer),
            sizes: self.numbers.add_all(&window.sizes),
            strides: self.numbers.add_all(&window.strides),
            offset: self.numbers.add(&window.offset),
        }
    }

    fn push(&mut self, step: Action, cost: Option<Number>) {
        match self.stretches.last_mut() {
            Some(Stretch::Native { steps, work }) => {
                steps.push(Native(step));
                work.extend(cost);
            }
            _ => self.stretches.push(Stretch::Native { steps: vec![Native(step)], work: cost.into_iter().collect() }),
        }
    }

    fn push_layer(&mut self, step: &Step, producer: Producer, work: Number) {
        let next = self.packed_weights.len();
        let slot = layer::frozen_weights(step, self.program).map(|it| *self.packed_weights.entry(it).or_insert(next));
        self.push(Action::Layer(Box::new(Layer { producer, slot, epilogue: None })), Some(work));
    }

    fn push_epilogue(&mut self, launch: Launch, epilogue: &program::Epilogue) -> Result<(), Halt> {
        let alone = || malformed("an epilogue follows no product or convolution");
        let Some(Stretch::Native { steps, work }) = self.stretches.last_mut() else { return Err(alone()) };
        let Some(Native(Action::Layer(layer))) = steps.last_mut() else { return Err(alone()) };
        work.push(launch.work);
        let elements_per_point = self.numbers.add(&epilogue.elements_per_point);
        let program::Epilogue { buffer, kept, target, feeds_next, .. } = *epilogue;
        layer.epilogue = Some(Epilogue { launch, buffer, elements_per_point, kept, target, feeds_next });
        Ok(())
    }

    fn in_arena(&self, buffer: BufferId) -> bool {
        matches!(self.program.buffers[buffer.index()].place, Place::Arena(_))
    }

    /// Allocates a buffer at its first use.
    fn allocate(&mut self, id: BufferId) {
        if std::mem::replace(&mut self.allocated[id.index()], true) || self.in_arena(id) {
            return;
        }
        let buffer = &self.program.buffers[id.index()];
        let (sizes, strides) = match &buffer.place {
            Place::Fresh { sizes, strides } => (sizes.clone(), strides.clone()),
            Place::Input(_) | Place::Arena(_) | Place::Returned | Place::Constant(_) => return,
        };
        let whole =
            self.window(&program::Window { buffer: id, dtype: buffer.dtype, sizes, strides, offset: Size::ZERO });
        self.push(Action::Allocate(whole), None);
    }

    fn step(&mut self, step: &Step, kernels: Kernels<'_>) -> Result<(), Halt> {
        if let Step::Kernel(launch) = step
            && let Some(linked) = cuda::Launches::link(launch, kernels, self)?
        {
            let work = self.numbers.add(&launch.work);
            if launch.joins_previous
                && let Some(Stretch::Native { steps, .. }) = self.stretches.last_mut()
                && let Some(Native(Action::Cuda(list))) = steps.last_mut()
            {
                list.join(linked);
            } else {
                self.push(Action::Cuda(linked), Some(work));
            }
            return Ok(());
        }
        let on_cpu = || step.buffers().iter().all(|id| self.device(*id) == Device::Cpu);
        match step {
            Step::Kernel(_) | Step::MatMul(_) | Step::Convolution(_) | Step::Attention(_) if !on_cpu() => {
                return Err(malformed("a step for the CPU has tensors elsewhere"));
            }
            Step::Kernel(launch) => {
                let linked = Launch::link(launch, kernels, &mut self.numbers)?;
                let work = linked.work;
                match &launch.epilogue {
                    Some(epilogue) => self.push_epilogue(linked, epilogue)?,
                    None => self.push(Action::Kernel(linked), Some(work)),
                }
            }
            Step::MatMul(product) => {
                let work = Size::product(product.out.sizes.iter().chain(product.left.sizes.last()));
                let producer = match product.is_narrow() {
                    true => Producer::Narrow(NarrowProduct::link(product, self)?),
                    false => Producer::Product(Product::link(product, self)?),
                };
                let work = self.numbers.add(&work);
                self.push_layer(step, producer, work);
            }
            Step::Convolution(convolution) => {
                let work =
                    Size::product(convolution.output.sizes.iter().chain(convolution.weight.sizes.iter().skip(1)));
                let (convolution, work) = (Convolution::link(convolution, self)?, self.numbers.add(&work));
                self.push_layer(step, Producer::Convolution(convolution), work);
            }
            Step::Attention(attention) => {
                let (attention, work) = crate::attention::link(attention, self)?;
                let work = self.numbers.add(&work);
                self.push(Action::Attention(Box::new(attention)), Some(work));
            }
            Step::Aten { .. } => unreachable!("the caller links these"),
            Step::Assert(cond) => self.push(Action::Assert(cond.clone()), None),
            Step::Commit => self.push(Action::Commit, None),
            // Each buffer is freed straight after its last use, which is never later than this.
            Step::Release(_) => {}
        }
        Ok(())
    }
}

impl<Call> Steps<Call> {
    pub fn link<E: From<Halt>>(
        program: &Program,
        kernels: Kernels<'_>,
        mut link_call: impl FnMut(
            &mut Linker<'_>,
            &Aten,
            &[Arg<program::Window>],
            &[Option<program::Window>],
        ) -> Result<Foreign<Call>, E>,
    ) -> Result<Self, E> {
        let count = program.buffers.len();
        let uses = program.buffers_in_use();
        let mut last_use = vec![None; count];
        for (position, buffers) in uses.iter().enumerate() {
            buffers.iter().for_each(|buffer| last_use[buffer.index()] = Some(position));
        }
        program.outputs.iter().flatten().for_each(|window| last_use[window.buffer.index()] = Some(usize::MAX));

        let mut linker = Linker {
            numbers: Numbers::default(),
            gpu_reals: Vec::new(),
            program,
            stretches: Vec::new(),
            allocated: vec![false; count],
            packed_weights: FxHashMap::default(),
        };
        let mut slots: Vec<_> =
            program.arena.iter().map(|slot| (linker.numbers.add(&slot.bytes), Vec::new())).collect();
        for (index, buffer) in program.buffers.iter().enumerate().filter(|(index, _)| last_use[*index].is_some()) {
            if let Place::Arena(slot) = buffer.place {
                slots[slot].1.push(index);
            }
        }
        slots.retain(|(_, buffers)| !buffers.is_empty());
        if let Some(slot) = program.arena.first().filter(|slot| slot.device != Device::Cpu && !slots.is_empty()) {
            linker.push(Action::Arena(slot.device, std::mem::take(&mut slots)), None);
        }
        let (mut labels, mut calls) = (Vec::new(), Vec::new());
        for (position, (step, buffers)) in program.steps.iter().zip(&uses).enumerate() {
            buffers.iter().for_each(|buffer| linker.allocate(*buffer));
            match step {
                Step::Aten { op, args, results } => match link_call(&mut linker, op, args, results)? {
                    Foreign::Call(call) => {
                        linker.stretches.push(Stretch::Aten(calls.len()));
                        calls.push(call);
                    }
                    Foreign::Mask(mask) => {
                        let work = mask.work;
                        linker.push(Action::Mask(mask), Some(work));
                    }
                },
                _ => linker.step(step, kernels)?,
            }
            label(&mut labels, step, position, &linker.stretches);
            for &buffer in buffers {
                if last_use[buffer.index()] == Some(position) && !linker.in_arena(buffer) {
                    linker.push(Action::Release(buffer.index()), None);
                }
            }
        }
        program.outputs.iter().flatten().for_each(|window| linker.allocate(window.buffer));
        let outputs =
            program.outputs.iter().map(|output| output.as_ref().map(|window| linker.window(window))).collect();

        let packed_weights = linker.packed_weights.len();
        let Linker { numbers, stretches, gpu_reals, .. } = linker;
        let (mut input_of, mut inputs, mut constants) = (vec![None; count], Vec::new(), Vec::new());
        let mut foreign_constants = Vec::new();
        for (index, buffer) in program.buffers.iter().enumerate().filter(|(index, _)| last_use[*index].is_some()) {
            match (&buffer.place, buffer.device) {
                (Place::Input(position), _) => {
                    input_of[index] = Some(*position);
                    inputs.push((index, *position));
                }
                (Place::Constant(bytes), Device::Cpu) => constants.push((index, aligned_copy(bytes)?)),
                (Place::Constant(_), _) => foreign_constants.push(index),
                (Place::Arena(_) | Place::Fresh { .. } | Place::Returned, _) => {}
            }
        }
        static LINKED: AtomicUsize = AtomicUsize::new(0);
        Ok(Steps {
            identity: LINKED.fetch_add(1, Ordering::Relaxed),
            numbers,
            input_of,
            inputs,
            constants,
            foreign_constants,
            gpu_reals,
            calls,
            slots,
            stretches,
            labels,
            packed_weights,
            outputs,
        })
    }
}

pub fn aligned_copy(bytes: &[u8]) -> Result<Block, Halt> {
    let block = Block::new(bytes.len()).ok_or(Halt::OutOfMemory)?;
    // SAFETY: the block is new, and at least this long.
    unsafe { block.data().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(block)
}

/// Adds the step that has just been linked. An epilogue runs inside the step before it, and joins that one's label.
fn label(labels: &mut Vec<Label>, step: &Step, position: usize, stretches: &[Stretch]) {
    let Some((title, last)) = step.title().zip(stretches.last()) else { return };
    let stretch = stretches.len() - 1;
    let within = if let Stretch::Native { steps, .. } = last { steps.len() - 1 } else { 0 };
    match labels.last_mut() {
        Some(_) if step.joins_previous() => {}
        Some(host) if (host.stretch, host.within) == (stretch, within) => {
            host.name = format!("{} + {title}", host.name)
        }
        _ => labels.push(Label { stretch, within, step: position, name: format!("stoker::{title}") }),
    }
}
