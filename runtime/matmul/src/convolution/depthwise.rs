//! Convolutions in which each channel has a filter of its own. Vectors run along the channels.

use std::ops::Range;

use super::{Convolution, Filter, Wanted};
use crate::packing::Panels;
use crate::share::Work;
use crate::simd::Vector;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Kernels, Matrix, Pool};

/// Each multiplication needs a load of its own, so it costs as much as this many in a product.
pub const COST: usize = 4;

/// One thread's work on a gradient. The matrices start at its first channel.
pub struct Depthwise<'a> {
    convolution: &'a Convolution,
    wanted: Wanted,
    /// Rows of the output, counted through all images.
    rows: Range<usize>,
    channels: usize,
    input: Matrix,
    output: Matrix,
    /// A row for each tap.
    weights: Matrix,
}

pub unsafe fn convolve(kernels: &Kernels, convolution: &Convolution, wanted: Wanted, pool: Pool<'_>) {
    let Convolution { images, groups, axes: [down, across], .. } = *convolution;
    let taps = convolution.taps();
    // Threads may share no element of the wanted tensor, and no sum may depend on how many there are.
    let (rows, rows_in_each) = match wanted {
        Wanted::Output => (images * down.output, 1),
        Wanted::Input => (images, down.output),
        Wanted::Weight => (1, images * down.output),
    };
    let (units, row_weight) = ([1, kernels.lanes], rows_in_each * across.output);
    let work = Work { batches: 1, rows, columns: groups, units, row_weight, depth: COST * taps };
    work.share(pool, &|Block { rows, columns, .. }| {
        let (first, channels, pitch) = (columns.start, columns.len(), columns.len().next_multiple_of(kernels.lanes));
        let mut workspace = Workspace::new(Purpose::Right, taps * pitch);
        let panels = Panels { data: workspace.floats(), rows: taps, width: pitch };
        let (weights, input, output) = (panels.panel(0), convolution.input_of(first), convolution.output_of(first));
        let stored = |tap| convolution.weight_of(first, tap).transposed();
        // SAFETY: the part lies within the caller's tensors, no other thread writes it, and the workspace has room.
        unsafe {
            match wanted {
                Wanted::Weight => panels.data.write_bytes(0, taps * pitch),
                Wanted::Input | Wanted::Output => pack(kernels, convolution, columns.clone(), panels),
            }
            if wanted == Wanted::Output {
                let pixels = rows.start * across.output..rows.end * across.output;
                let out = convolution.output_of(0).from(pixels.start, 0);
                return filter(kernels, convolution, pixels, columns, weights, out, None);
            }
            if wanted == Wanted::Input {
                let pixels = rows.start * down.input * across.input..rows.end * down.input * across.input;
                pixels.for_each(|pixel| input.from(pixel, 0).data.cast_mut().write_bytes(0, channels));
            }
            let rows = rows.start * rows_in_each..rows.end * rows_in_each;
            (kernels.depthwise)(&Depthwise { convolution, wanted, rows, channels, input, output, weights });
            if wanted == Wanted::Weight {
                (0..taps).for_each(|tap| weights.from(tap, 0).copy_to(stored(tap), 1, channels));
            }
        }
    });
}

/// Packs these channels' weights as one panel, with a row for each tap.
pub unsafe fn pack(kernels: &Kernels, convolution: &Convolution, channels: Range<usize>, panels: Panels) {
    let ([channel, _, down, across], [rows, columns]) = (convolution.weight_strides, convolution.axes);
    let together = if down == across * columns.taps as isize { rows.taps } else { 1 } * columns.taps;
    for tap in (0..convolution.taps()).step_by(together) {
        let source = Matrix { row: across, column: channel, ..convolution.weight_of(channels.start, tap) };
        let data = panels.panel(0).from(tap, 0).data.cast_mut();
        // SAFETY: the caller's channels lie within the weights, and its panel has room for all their taps.
        unsafe { (kernels.pack)(source, channels.len(), Panels { data, rows: together, ..panels }) };
    }
}

/// `weights` starts at the first of the channels. `out` starts at the first of the pixels, and at channel zero.
pub unsafe fn filter(
    kernels: &Kernels,
    convolution: &Convolution,
    pixels: Range<usize>,
    channels: Range<usize>,
    weights: Matrix,
    out: Matrix,
    wanted_next: Option<Matrix>,
) {
    let (first, channels) = (channels.start, channels.len());
    let (input, bias) = (convolution.input_of(first), convolution.bias_of(first).map(|bias| bias.data));
    let output = out.from(0, first);
    // SAFETY: the caller vouches for the pixels and channels.
    unsafe { (kernels.filter)(&Filter { convolution, pixels, channels, input, output, weights, bias, wanted_next }) };
}

/// Neighbouring pixels of the output, and the taps that fall inside the input for all of them.
struct Window {
    /// The first pixel, and the input under its first tap, which may lie outside the tensor.
    output: Matrix,
    input: Matrix,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Depthwise<'_> {
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        let [down, across] = self.convolution.axes;

        for row in self.rows.clone() {
            let (image, y) = (row / down.output, row % down.output);
            let window = |x: usize, columns| {
                let pixel =
                    ((image * down.input) as isize + down.source(y, 0)) * across.input as isize + across.source(x, 0);
                let input = Matrix { data: self.input.data.wrapping_offset(pixel * self.input.row), ..self.input };
                Window { output: self.output.from(row * across.output + x, 0), input, rows: down.taps_at(y), columns }
            };
            for column in 0..across.taps {
                let pixels = across.positions_of(column);
                // SAFETY: the window holds only taps that fall inside the input.
                unsafe { self.add_gradient::<V>(&window(pixels.start, column..column + 1), pixels.len()) };
            }
        }
    }

    /// The weights of a tap and the input under it.
    #[inline(always)]
    fn at_tap(&self, window: &Window, row: usize, column: usize) -> (*const f32, Matrix) {
        let [down, across] = &self.convolution.axes;
        let input = window.input.from(row * down.dilation * across.input + column * across.dilation, 0);
        (
            self.weights.from(row * across.taps + column, 0).data,
            Matrix { row: input.row * across.stride as isize, ..input },
        )
    }

    #[inline(always)]
    unsafe fn add_gradient<V: Vector>(&self, window: &Window, pixels: usize) {
        let whole = self.channels - self.channels % V::LANES;
        for row in window.rows.clone() {
            let (weights, input) = self.at_tap(window, row, window.columns.start);
            // SAFETY: each step stays within the channels.
            unsafe {
                for first in (0..whole).step_by(V::LANES) {
                    self.add_lanes::<V>(
                        weights.add(first),
                        [input, window.output].map(|matrix| matrix.from(0, first)),
                        pixels,
                        V::LANES,
                    );
                }
                if whole < self.channels {
                    let matrices = [input, window.output].map(|matrix| matrix.from(0, whole));
                    self.add_lanes::<V>(weights.add(whole), matrices, pixels, self.channels - whole);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_lanes<V: Vector>(
        &self,
        weights: *const f32,
        [input, output]: [Matrix; 2],
        pixels: usize,
        lanes: usize,
    ) {
        // SAFETY: the caller's matrices cover these pixels and lanes, and the weights have whole vectors.
        unsafe {
            let (weight, mut sum) = (V::load(weights), V::splat(0.0));
            for pixel in 0..pixels {
                let (place, gradient) = (input.from(pixel, 0).data, V::load_first(output.from(pixel, 0).data, lanes));
                if self.wanted == Wanted::Input {
                    gradient.mul_add(weight, V::load_first(place, lanes)).store_first(place.cast_mut(), lanes);
                } else {
                    sum = gradient.mul_add(V::load_first(place, lanes), sum);
                }
            }
            if self.wanted == Wanted::Weight {
                weight.add(sum).store(weights.cast_mut());
            }
        }
    }
}
