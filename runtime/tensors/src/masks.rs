//! Dropout's masks, drawn without calling ATen.

use pyo3::prelude::*;
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten};
use stoker_ir::program::Raises;
use stoker_ir::{Device, Real, Size, program};
use stoker_torch::Bernoulli;

use crate::failure::Failure;
use crate::frame::Memory;
use crate::numbers::Number;
use crate::schedule::{Linker, Window};

/// A draw costs about as much as this many scalar operations in a kernel.
const WORK_PER_DRAW: i64 = 32;

/// `bernoulli_` with one probability and the default generator, on a dense tensor.
pub(crate) struct Mask {
    bernoulli: Bernoulli,
    window: Window,
    count: Number,
    probability: Real,
    pub work: Number,
}

/// Whether the elements fill a stretch of memory, in some order of the dims. ATen draws in memory order.
fn is_dense(window: &program::Window) -> bool {
    let mut dims: Vec<_> = window.sizes.iter().zip(&window.strides).filter(|(size, _)| **size != Size::ONE).collect();
    let mut filled = Size::ONE;
    while let Some(next) = dims.iter().position(|(_, stride)| **stride == filled) {
        filled = filled * dims.swap_remove(next).0;
    }
    dims.is_empty()
}

impl Mask {
    /// `None` for any other call.
    pub fn link(
        py: Python<'_>,
        op: &Aten,
        args: &[Arg<program::Window>],
        linker: &mut Linker<'_>,
    ) -> PyResult<Option<Mask>> {
        let (Operator::BernoulliInPlaceFloat, [Arg::Tensor(window), Arg::Real(probability), Arg::None]) =
            (op.operator, args)
        else {
            return Ok(None);
        };
        if linker.device(window.buffer) != Device::Cpu || !is_dense(window) {
            return Ok(None);
        }
        let count = Size::product(&window.sizes);
        Ok(linker.torch.bernoulli(py, window.dtype)?.map(|bernoulli| Mask {
            bernoulli,
            window: linker.window(window),
            count: linker.numbers.add(&count),
            probability: probability.clone(),
            work: linker.numbers.add(&(&count * WORK_PER_DRAW)),
        }))
    }

    pub fn run(&self, memory: &Memory<'_>) -> Result<(), Failure> {
        let (count, probability) = (memory.numbers[self.count], self.probability.eval(memory.bindings));
        if !(0.0..=1.0).contains(&probability) {
            return Err(Failure::Check(Raises::RuntimeError, Operator::BernoulliInPlaceFloat.base().into()));
        }
        if count > 0 {
            // SAFETY: the window is dense, and its buffer is live.
            unsafe { self.bernoulli.fill(memory.address(&self.window), count as usize, probability) };
        }
        Ok(())
    }
}
