//! Convolutions and their gradients, on our own kernels.

use stoker_ir::DType;
use stoker_ir::program::{self, Convolved, Sliding};
use stoker_matmul::{Axis, Kernels, Pool, Wanted};

use crate::Memory;
use crate::halt::{Halt, malformed};
use crate::{Linker, Window};

pub(crate) struct Convolution {
    pub kernels: &'static Kernels,
    wanted: Wanted,
    sliding: Sliding,
    input: Window,
    weight: Window,
    output: Window,
    bias: Option<Window>,
}

impl Convolution {
    pub fn link(convolution: &program::Convolution, linker: &mut Linker<'_>) -> Result<Convolution, Halt> {
        let program::Convolution { writes, sliding, input, weight, output, bias } = convolution;
        let kernels = match (input.dtype, weight.dtype, writes) {
            (DType::F32, DType::F32, _) => Some(Kernels::best()),
            (DType::BF16, DType::BF16, Convolved::Output) => Kernels::for_bf16_pairs(),
            _ => None,
        };
        let sums_floats = bias.iter().chain([output]).all(|window| window.dtype == DType::F32);
        let kernels = kernels.filter(|_| sums_floats && [input, weight, output].iter().all(|it| it.sizes.len() == 5));
        let kernels = kernels.ok_or_else(|| malformed("a convolution has operands of the wrong rank or dtype"))?;
        let wanted = match writes {
            Convolved::Output => Wanted::Output,
            Convolved::Input => Wanted::Input,
            Convolved::Weight => Wanted::Weight,
        };
        let [input, weight, output] = [input, weight, output].map(|window| linker.window(window));
        let bias = bias.as_ref().map(|bias| linker.window(bias));
        Ok(Convolution { kernels, wanted, sliding: *sliding, input, weight, output, bias })
    }

    pub fn operands(&self, memory: &Memory<'_>) -> stoker_matmul::Convolution {
        let size = |window, dim: usize| memory.sizes(window)[dim] as usize;
        let Sliding { stride, padding, dilation, groups } = self.sliding;
        let axis = |axis: usize| Axis {
            input: size(&self.input, 2 + axis),
            output: size(&self.output, 2 + axis),
            taps: size(&self.weight, 2 + axis),
            stride: stride[axis],
            padding: padding[axis],
            dilation: dilation[axis],
        };
        // Two channels of a half type are one word.
        let per_word = 4 / self.input.dtype.bytes();
        let stride = |dim: usize| (memory.strides(&self.weight)[dim] as usize).div_ceil(per_word) as isize;
        stoker_matmul::Convolution {
            images: size(&self.input, 0),
            groups,
            inputs: size(&self.input, 1) / groups / per_word,
            outputs: size(&self.output, 1) / groups,
            axes: [axis(1), axis(2)],
            deep: axis(0),
            deep_stride: stride(2),
            input: memory.address(&self.input).cast(),
            output: memory.address(&self.output).cast(),
            weight: memory.address(&self.weight).cast(),
            weight_strides: [0, 1, 3, 4].map(stride),
            bias: self.bias.as_ref().map(|bias| memory.address(bias).cast_const().cast()),
        }
    }

    pub fn run(&self, memory: &Memory<'_>) {
        let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.host.parallel(tasks, task) };
        // SAFETY: this is what `program::Convolution` promises.
        unsafe { self.kernels.convolve(&self.operands(memory), self.wanted, pool) };
    }
}
