//! A product or convolution whose weights are frozen, or that has a kernel for an epilogue.

use std::sync::OnceLock;

use stoker_ir::program::{self, Convolved, Place, Program, Sliding, Step};
use stoker_matmul::{Feeder, Kernels, Packed, Pool};

use crate::convolution::Convolution;
use crate::launch::Launch;
use crate::matmul::Product;
use crate::narrow::NarrowProduct;
use crate::numbers::Number;
use crate::{Halt, Memory};

/// A kernel's operation is about as slow as this many multiplications of a product.
const COST_OF_WORK: usize = 6;

pub(crate) enum Producer {
    Product(Product),
    Narrow(NarrowProduct),
    Convolution(Convolution),
}

pub(crate) struct Epilogue {
    pub launch: Launch,
    /// The producer's result, by position among the launch's buffers.
    pub buffer: usize,
    pub elements_per_point: Number,
    pub kept: bool,
    pub target: Option<usize>,
    pub feeds_next: bool,
}

pub(crate) struct Layer {
    pub producer: Producer,
    /// Where its packed weights are kept, if they are frozen.
    pub slot: Option<usize>,
    pub epilogue: Option<Epilogue>,
}

/// Steps for which this is equal can share their packed weights.
pub(crate) type Weights = (program::Window, Option<Sliding>);

/// The packed forms of frozen weights.
pub type Slots = [OnceLock<Packed>];

pub(crate) fn frozen_weights(step: &Step, program: &Program) -> Option<Weights> {
    let (window, sliding) = match step {
        Step::MatMul(product) if product.tuning.is_none() => (&product.right, None),
        Step::Convolution(it) if it.writes == Convolved::Output => (&it.weight, Some(it.sliding)),
        _ => return None,
    };
    let Place::Input(position) = program.buffers[window.buffer.index()].place else { return None };
    let is_static =
        window.sizes.iter().chain(&window.strides).chain([&window.offset]).all(|it| it.as_const().is_some());
    (is_static && program.constant_inputs.contains(&position)).then(|| (window.clone(), sliding))
}

impl Layer {
    fn kernels(&self) -> &'static Kernels {
        match &self.producer {
            Producer::Product(_) => Kernels::best(),
            Producer::Narrow(product) => product.kernels,
            Producer::Convolution(convolution) => convolution.kernels,
        }
    }

    #[inline]
    pub fn run(&self, memory: &mut Memory<'_>) -> Result<(), Halt> {
        let took_epilogue = match (self.slot, &self.epilogue) {
            (None, None) => None,
            _ => self.run_as_layer(memory)?,
        };
        match (took_epilogue, &self.producer) {
            (Some(true), _) => return Ok(()),
            (Some(false), _) => {}
            (None, Producer::Product(product)) => product.run(memory)?,
            (None, Producer::Narrow(product)) => product.run(memory),
            (None, Producer::Convolution(convolution)) => convolution.run(memory),
        }
        self.epilogue.as_ref().map_or(Ok(()), |epilogue| epilogue.launch.run(memory))
    }

    /// Runs this and the next layer as one, if it feeds that and doing so pays. Otherwise neither has run.
    pub fn feed(&self, next: &Layer, memory: &Memory<'_>) -> Result<bool, Halt> {
        let Some(Epilogue { launch, buffer, elements_per_point, target: Some(target), feeds_next: true, .. }) =
            &self.epilogue
        else {
            return Ok(false);
        };
        let (mut operands, mut next_operands, parts) = (None, None, launch.in_parts(memory));
        let Some((layer, packed)) = self.prepare(memory, &mut operands) else { return Ok(false) };
        let Some((next_layer, next_packed)) = next.prepare(memory, &mut next_operands) else { return Ok(false) };
        let feeder = Feeder {
            layer: &layer,
            packed,
            elements_per_point: memory.numbers[*elements_per_point] as usize,
            run: &|points, result, fed| parts.run(points, &[(*buffer, result), (*target, fed)]),
        };
        let ran = next.run_with_epilogue(memory, &next_layer, next_packed, Some(&feeder))?;
        parts.finish().map(|()| ran)
    }

    /// Whether the epilogue has run too. `None` if nothing has.
    fn run_as_layer(&self, memory: &Memory<'_>) -> Result<Option<bool>, Halt> {
        let mut operands = None;
        let Some((layer, packed)) = self.prepare(memory, &mut operands) else { return Ok(None) };
        if self.run_with_epilogue(memory, &layer, packed, None)? {
            return Ok(Some(true));
        }
        let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.host.parallel(tasks, task) };
        Ok(packed.map(|packed| {
            // SAFETY: this is what the step promises, and the slot is this layer's.
            unsafe { self.kernels().run_packed(&layer, packed, pool) };
            false
        }))
    }

    /// Packs frozen weights at their first use. `operands` is a place for a convolution's.
    fn prepare<'a>(
        &self,
        memory: &'a Memory<'_>,
        operands: &'a mut Option<stoker_matmul::Convolution>,
    ) -> Option<(stoker_matmul::Layer<'a>, Option<&'a Packed>)> {
        let kernels = self.kernels();
        let layer = match &self.producer {
            Producer::Product(product) => kernels.product_layer(&product.in_float32(memory)?),
            Producer::Narrow(product) => kernels.product_layer(&product.in_pairs(memory)?),
            Producer::Convolution(convolution) => {
                kernels.convolution_layer(operands.insert(convolution.operands(memory)))
            }
        }?;
        let packed = self.slot.and_then(|slot| memory.packed.get(slot)).and_then(|slot| {
            if slot.get().is_none() {
                // No lock is held meanwhile, since a fork could leave it held.
                // SAFETY: the step's windows lie in live memory.
                slot.set(unsafe { kernels.pack_weights(&layer) }).ok();
            }
            slot.get()
        });
        Some((layer, packed))
    }

    /// False if nothing has run.
    fn run_with_epilogue(
        &self,
        memory: &Memory<'_>,
        layer: &stoker_matmul::Layer<'_>,
        packed: Option<&Packed>,
        feeder: Option<&Feeder<'_>>,
    ) -> Result<bool, Halt> {
        let Some(Epilogue { launch, buffer, elements_per_point, kept, target, .. }) = &self.epilogue else {
            return Ok(false);
        };
        let parts = launch.in_parts(memory);
        let epilogue = stoker_matmul::Epilogue {
            points: parts.points,
            elements_per_point: memory.numbers[*elements_per_point] as usize,
            kept: *kept,
            target: target.map(|position| parts.address(position).addr()),
            cost: (memory.numbers[launch.work] as usize).saturating_mul(COST_OF_WORK),
            run: &|points, start| parts.run(points, &[(*buffer, start)]),
        };
        let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.host.parallel(tasks, task) };
        // SAFETY: this is what the steps and `program::Epilogue` promise, and the slots are these layers'.
        let ran = unsafe { self.kernels().run_with_epilogue(layer, packed, pool, &epilogue, feeder) };
        parts.finish().map(|()| ran)
    }
}
