//! Convolutions over two or three dimensions and their gradients, on channels-last images.

pub mod dense;
pub mod depthwise;
mod filter;
mod patches;
mod slices;

use std::ops::Range;

pub use depthwise::Depthwise;
pub use filter::Filter;
pub use patches::Patches;

use crate::{Kernels, Matrix, Pool, Product};

/// Output position `p` reads input position `p * stride + tap * dilation - padding` for each tap. Positions
/// outside the input hold zero.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// The third axis of a convolution over two.
    pub const FLAT: Axis = Axis { input: 1, output: 1, taps: 1, stride: 1, padding: 0, dilation: 1 };

    #[inline]
    fn source(&self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The taps that fall inside the input.
    #[inline]
    fn taps_at(&self, position: usize) -> Range<usize> {
        inside(self.source(position, 0), self.dilation, self.taps, self.input)
    }

    /// The output positions at which the tap falls inside the input.
    #[inline]
    fn positions_of(&self, tap: usize) -> Range<usize> {
        inside(self.source(0, tap), self.stride, self.output, self.input)
    }

    /// The axis along which the taps, last first, lead from the output back to the input.
    fn reversed(&self) -> Option<Axis> {
        let padding = ((self.taps - 1) * self.dilation).checked_sub(self.padding).filter(|_| self.stride == 1)?;
        Some(Axis { input: self.output, output: self.input, padding, ..*self })
    }

    fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.padding == 0 && self.stride == 1 && self.input == self.output
    }
}

/// Those `i` below `count` for which `first + i * step` lies in `0..length`.
#[inline]
fn inside(first: isize, step: usize, count: usize, length: usize) -> Range<usize> {
    let steps_to = |target: isize| {
        let distance = (target - first).max(0) as usize;
        count.min(if step == 1 { distance } else { distance.div_ceil(step) })
    };
    steps_to(0)..steps_to(length as isize)
}

/// Which of a convolution's three tensors is written. The other two are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Output,
    /// The input's gradient, from the output's.
    Input,
    /// The weight's gradient, from the output's.
    Weight,
}

/// No size is zero, except perhaps `images`.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub images: usize,
    pub groups: usize,
    /// Channels in each group.
    pub inputs: usize,
    pub outputs: usize,
    /// Down, then across.
    pub axes: [Axis; 2],
    /// Through the planes of a volume, outside those two.
    pub deep: Axis,
    /// The weight's stride along it.
    pub deep_stride: isize,
    /// Dense, by image, plane, row, column and channel.
    pub input: *mut f32,
    pub output: *mut f32,
    pub weight: *mut f32,
    /// By output channel, input channel, row and column.
    pub weight_strides: [isize; 4],
    /// Dense. Only [`Wanted::Output`] uses it.
    pub bias: Option<*const f32>,
}

// SAFETY: it is only addresses. `convolve` gives each thread its own part of the wanted tensor.
unsafe impl Sync for Convolution {}

pub enum Form {
    Depthwise,
    Product(Product),
    Dense,
}

impl Convolution {
    pub(crate) fn taps(&self) -> usize {
        self.deep.taps * self.axes[0].taps * self.axes[1].taps
    }

    /// In each image of the output.
    pub(crate) fn pixels(&self) -> usize {
        self.deep.output * self.axes[0].output * self.axes[1].output
    }

    /// One group's channels of the input, with a row for each pixel.
    fn input_of(&self, group: usize) -> Matrix {
        Matrix { batch: self.inputs as isize, ..Matrix::dense(self.input, self.groups * self.inputs) }.item(group)
    }

    fn output_of(&self, group: usize) -> Matrix {
        Matrix { batch: self.outputs as isize, ..Matrix::dense(self.output, self.groups * self.outputs) }.item(group)
    }

    pub(crate) fn bias_of(&self, group: usize) -> Option<Matrix> {
        self.bias.map(|bias| Matrix { batch: self.outputs as isize, ..Matrix::dense(bias, 0) }.item(group))
    }

    /// One group's weights at one tap, with a row for each output channel.
    fn weight_of(&self, group: usize, tap: usize) -> Matrix {
        let ([row, column, down, across], width) = (self.weight_strides, self.axes[1].taps);
        let (plane, y, x) = (tap / width / self.axes[0].taps, tap / width % self.axes[0].taps, tap % width);
        let offset = plane as isize * self.deep_stride + y as isize * down + x as isize * across;
        let data = self.weight.wrapping_offset(offset);
        Matrix { data, batch: self.outputs as isize * row, row, column }.item(group)
    }

    pub(crate) fn form(&self, wanted: Wanted) -> Form {
        if self.inputs == 1 && self.outputs == 1 && self.deep.is_pointwise() && self.deep.input == 1 {
            return Form::Depthwise;
        }
        self.as_product(wanted).map_or(Form::Dense, Form::Product)
    }

    /// The convolution whose output is this one's input gradient. It is shared out by pixels and not by whole images,
    /// and needs no scattering, but its weights are slow to pack.
    fn reversed(&self, kernels: &Kernels) -> Option<Convolution> {
        const FEWEST_PIXELS: usize = 2048;
        let [output, input, down, across] = self.weight_strides;
        let pays = self.groups == 1 && self.inputs >= kernels.lanes && self.images * self.pixels() >= FEWEST_PIXELS;
        pays.then_some(Convolution {
            inputs: self.outputs,
            outputs: self.inputs,
            axes: [self.axes[0].reversed()?, self.axes[1].reversed()?],
            deep: self.deep.reversed()?,
            deep_stride: -self.deep_stride,
            input: self.output,
            output: self.input,
            weight: self.weight_of(0, self.taps() - 1).data.cast_mut(),
            weight_strides: [input, output, -down, -across],
            bias: None,
            ..*self
        })
    }

    /// The product that a convolution of one tap is, with a batch item for each group.
    fn as_product(&self, wanted: Wanted) -> Option<Product> {
        let (input, output, weight) = (self.input_of(0), self.output_of(0), self.weight_of(0, 0));
        let (pixels, inputs, outputs) = (self.images * self.pixels(), self.inputs, self.outputs);
        let ([rows, columns, depth], [left, right, out]) = match wanted {
            Wanted::Output => ([pixels, outputs, inputs], [input, weight.transposed(), output]),
            Wanted::Input => ([pixels, inputs, outputs], [output, weight, input]),
            Wanted::Weight => ([outputs, inputs, pixels], [output.transposed(), input, weight]),
        };
        let addend = self.bias_of(0).filter(|_| wanted == Wanted::Output);
        let product = Product { batches: self.groups, rows, columns, depth, left, right, addend, out };
        (self.axes.iter().chain([&self.deep]).all(Axis::is_pointwise) && out.column == 1).then_some(product)
    }
}

impl Kernels {
    /// # Safety
    /// Every element of each tensor must be valid, and the wanted one must overlap neither itself nor the others.
    pub unsafe fn convolve(&self, convolution: &Convolution, wanted: Wanted, pool: Pool<'_>) {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            match convolution.form(wanted) {
                Form::Depthwise => depthwise::convolve(self, convolution, wanted, pool),
                Form::Product(product) => self.multiply(&product, pool, None),
                Form::Dense => match (wanted, convolution.reversed(self), slices::count(convolution)) {
                    (Wanted::Input, Some(reversed), _) => dense::convolve(self, &reversed, Wanted::Output, pool),
                    (Wanted::Weight, _, count @ 2..) => slices::weight_gradient(self, convolution, count, pool),
                    _ => dense::convolve(self, convolution, wanted, pool),
                },
            }
        }
    }
}
