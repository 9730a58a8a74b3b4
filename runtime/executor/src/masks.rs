//! Dropout's masks, drawn without calling ATen.

use stoker_ir::Operator;
use stoker_ir::program::Raises;
use stoker_ir::{Device, Real, Size, program};

use crate::numbers::Number;
use crate::{Halt, Memory};
use crate::{Linker, Window};

/// A draw costs about as much as this many scalar operations in a kernel.
const WORK_PER_DRAW: i64 = 32;

/// A generator, as it fills tensors of one dtype.
pub trait Draw: Send + Sync {
    /// # Safety
    /// `data` must be `count` writable elements, with `count` above zero.
    unsafe fn fill(&self, data: *mut u8, count: usize, probability: f64);
}

/// `bernoulli_` with one probability and the default generator, on a dense tensor.
pub struct Mask {
    draw: Box<dyn Draw>,
    window: Window,
    count: Number,
    probability: Real,
    pub(crate) work: Number,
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
    /// `None` unless the window is dense, and on the CPU.
    pub fn link(
        window: &program::Window,
        probability: &Real,
        draw: Box<dyn Draw>,
        linker: &mut Linker<'_>,
    ) -> Option<Mask> {
        let count = Size::product(&window.sizes);
        (linker.device(window.buffer) == Device::Cpu && is_dense(window)).then(|| Mask {
            draw,
            window: linker.window(window),
            count: linker.numbers.add(&count),
            probability: probability.clone(),
            work: linker.numbers.add(&(&count * WORK_PER_DRAW)),
        })
    }

    pub(crate) fn run(&self, memory: &Memory<'_>) -> Result<(), Halt> {
        let (count, probability) = (memory.numbers[self.count], self.probability.eval(memory.bindings));
        if !(0.0..=1.0).contains(&probability) {
            return Err(Halt::Check(Raises::RuntimeError, Operator::BernoulliInPlaceFloat.base().into()));
        }
        if count > 0 {
            // SAFETY: the window is dense, and its buffer is live.
            unsafe { self.draw.fill(memory.address(&self.window), count as usize, probability) };
        }
        Ok(())
    }
}
