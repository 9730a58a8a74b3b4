//! Convolutions in which each channel has a filter of its own. Vectors run along the channels.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use std::ops::Range;

use super::{Convolution, Wanted};
use crate::share::Work;
use crate::simd::Vector;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Kernels, Matrix, Pool};

/// Each multiplication needs a load of its own, so it costs as much as this many in a product.
const COST: usize = 4;

/// One thread's work. The matrices start at its first channel.
pub struct Depthwise<'a> {
    convolution: &'a Convolution,
    wanted: Wanted,
    /// Rows of the output, counted through all images.
    rows: Range<usize>,
    channels: usize,
    input: Matrix,
    output: Matrix,
    /// A row for each tap, then one for the bias.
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
        let mut workspace = Workspace::new(Purpose::Right, (taps + 1) * pitch);
        let weights = Matrix::dense(workspace.floats(), pitch);
        let (input, output) = (convolution.input_of(first), convolution.output_of(first));
        let stored = |tap| convolution.weight_of(first, tap).transposed();
        // SAFETY: the part lies within the caller's tensors, no other thread writes it, and the workspace has room.
        unsafe {
            weights.data.cast_mut().write_bytes(0, (taps + 1) * pitch);
            if wanted != Wanted::Weight {
                (0..taps).for_each(|tap| stored(tap).copy_to(weights.from(tap, 0), 1, channels));
            }
            if let (Wanted::Output, Some(bias)) = (wanted, convolution.bias_of(first)) {
                bias.copy_to(weights.from(taps, 0), 1, channels);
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
        let inner = across.positions_of(0).start..across.positions_of(across.taps - 1).end;
        for row in self.rows.clone() {
            let (image, y) = (row / down.output, row % down.output);
            let window = |x: usize, columns| {
                let pixel =
                    ((image * down.input) as isize + down.source(y, 0)) * across.input as isize + across.source(x, 0);
                let input = Matrix { data: self.input.data.wrapping_offset(pixel * self.input.row), ..self.input };
                Window { output: self.output.from(row * across.output + x, 0), input, rows: down.taps_at(y), columns }
            };
            // SAFETY: each window holds only taps that fall inside the input.
            unsafe {
                if self.wanted != Wanted::Output {
                    for column in 0..across.taps {
                        let pixels = across.positions_of(column);
                        self.add_gradient::<V>(&window(pixels.start, column..column + 1), pixels.len());
                    }
                    continue;
                }
                let mut x = 0;
                while x < across.output {
                    if x >= inner.start && x + 4 <= inner.end {
                        self.filter::<V, 4, 2>(&window(x, 0..across.taps));
                        x += 4;
                    } else {
                        self.filter::<V, 1, 4>(&window(x, across.taps_at(x)));
                        x += 1;
                    }
                }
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

    /// Computes `P` pixels, `W` vectors at a time.
    #[inline(always)]
    unsafe fn filter<V: Vector, const P: usize, const W: usize>(&self, window: &Window) {
        let mut first = 0;
        // SAFETY: each step stays within the channels.
        unsafe {
            while first + W * V::LANES <= self.channels {
                self.filter_lanes::<V, P, W>(window, first, V::LANES);
                first += W * V::LANES;
            }
            while first < self.channels {
                // Going back over some channels is quicker than a mask.
                if self.channels >= V::LANES {
                    self.filter_lanes::<V, P, 1>(window, first.min(self.channels - V::LANES), V::LANES);
                } else {
                    self.filter_lanes::<V, P, 1>(window, 0, self.channels);
                }
                first += V::LANES;
            }
        }
    }

    #[inline(always)]
    unsafe fn filter_lanes<V: Vector, const P: usize, const W: usize>(
        &self,
        window: &Window,
        first: usize,
        lanes: usize,
    ) {
        // SAFETY: the caller's window covers these pixels and channels, and the weights have whole vectors.
        unsafe {
            let mut sums = [[V::splat(0.0); P]; W];
            for vector in 0..W {
                sums[vector] = [V::load(self.weights.from(self.convolution.taps(), first + vector * V::LANES).data); P];
            }
            for row in window.rows.clone() {
                for column in window.columns.clone() {
                    let (weights, input) = self.at_tap(window, row, column);
                    for vector in 0..W {
                        let channel = first + vector * V::LANES;
                        let weight = V::load(weights.add(channel));
                        for pixel in 0..P {
                            let value = V::load_first(input.from(pixel, 0).data.add(channel), lanes);
                            sums[vector][pixel] = value.mul_add(weight, sums[vector][pixel]);
                        }
                    }
                }
            }
            for pixel in 0..P {
                for vector in 0..W {
                    let place = window.output.from(pixel, 0).data.add(first + vector * V::LANES);
                    sums[vector][pixel].store_first(place.cast_mut(), lanes);
                }
            }
        }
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
