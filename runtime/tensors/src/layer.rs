//! A product or convolution whose weights are frozen, or that has a kernel for an epilogue.

use std::sync::OnceLock;

use stoker_ir::program::{self, Convolved, Place, Program, Sliding, Step};
use stoker_matmul::{Kernels, Packed, Pool};

use crate::convolution::Convolution;
use crate::failure::Failure;
use crate::frame::Memory;
use crate::launch::Launch;
use crate::matmul::Product;
use crate::numbers::Number;

/// A kernel's operation is about as slow as this many multiplications of a product.
const COST_OF_WORK: usize = 6;

pub(crate) enum Producer {
    Product(Product),
    Convolution(Convolution),
}

pub(crate) struct Epilogue {
    pub launch: Launch,
    /// The producer's result, by position among the launch's buffers.
    pub buffer: usize,
    pub elements_per_point: Number,
    pub kept: bool,
    pub target: Option<usize>,
}

pub(crate) struct Layer {
    pub producer: Producer,
    /// Where its packed weights are kept, if they are frozen.
    pub slot: Option<usize>,
    pub epilogue: Option<Epilogue>,
}

/// Steps for which this is equal can share their packed weights.
pub(crate) type Weights = (program::Window, Option<Sliding>);

pub(crate) type Slots = [OnceLock<Packed>];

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
    #[inline]
    pub fn run(&self, memory: &mut Memory<'_>) -> Result<(), Failure> {
        let took_epilogue = match (self.slot, &self.epilogue) {
            (None, None) => None,
            _ => self.run_as_layer(memory)?,
        };
        match (took_epilogue, &self.producer) {
            (Some(true), _) => return Ok(()),
            (Some(false), _) => {}
            (None, Producer::Product(product)) => product.run(memory)?,
            (None, Producer::Convolution(convolution)) => convolution.run(memory),
        }
        self.epilogue.as_ref().map_or(Ok(()), |epilogue| epilogue.launch.run(memory))
    }

    /// Whether the epilogue has run too. `None` if nothing has.
    fn run_as_layer(&self, memory: &Memory<'_>) -> Result<Option<bool>, Failure> {
        let (kernels, operands);
        kernels = Kernels::best();
        let layer = match &self.producer {
            Producer::Product(product) => product.in_float32(memory).and_then(|it| kernels.product_layer(&it)),
            Producer::Convolution(convolution) => {
                operands = convolution.operands(memory);
                kernels.convolution_layer(&operands)
            }
        };
        let Some(layer) = layer else { return Ok(None) };
        let packed = self.slot.and_then(|slot| memory.packed.get(slot)).and_then(|slot| {
            if slot.get().is_none() {
                // No lock is held meanwhile, since a fork could leave it held.
                // SAFETY: the step's windows lie in live memory.
                slot.set(unsafe { kernels.pack_weights(&layer) }).ok();
            }
            slot.get()
        });
        let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.torch.parallel(tasks, task) };
        if let Some(Epilogue { launch, buffer, elements_per_point, kept, target }) = &self.epilogue {
            let parts = launch.in_parts(memory, *buffer);
            let epilogue = stoker_matmul::Epilogue {
                points: parts.points,
                elements_per_point: memory.numbers[*elements_per_point] as usize,
                kept: *kept,
                target: target.map(|position| parts.address(position).addr()),
                cost: (memory.numbers[launch.work] as usize).saturating_mul(COST_OF_WORK),
                run: &|points, start| parts.run(points, start.cast()),
            };
            // SAFETY: this is what the step and `program::Epilogue` promise, and the slot is this layer's.
            if unsafe { kernels.run_with_epilogue(&layer, packed, pool, &epilogue) } {
                return parts.finish().map(|()| Some(true));
            }
        }
        Ok(packed.map(|packed| {
            // SAFETY: as above.
            unsafe { kernels.run_packed(&layer, packed, pool) };
            false
        }))
    }
}
