//! The forward of a depthwise convolution. Vectors run along the channels.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use std::ops::Range;

use super::{Convolution, inside};
use crate::Matrix;
use crate::simd::{Vector, prefetch};

/// Neighbouring pixels of the output whose sums are held at once.
const PIXELS: usize = 8;
/// An input with more floats comes from beyond the second-level cache.
const CACHED_FLOATS: usize = 256 << 10;

/// One thread's work. The matrices and the bias start at its first channel.
pub struct Filter<'a> {
    pub convolution: &'a Convolution,
    /// Of the output, counted through all images.
    pub pixels: Range<usize>,
    pub channels: usize,
    pub input: Matrix,
    /// Starts at the first of the pixels.
    pub output: Matrix,
    /// A row of whole vectors for each tap.
    pub weights: Matrix,
    pub bias: Option<*const f32>,
    /// Memory that is laid out as the output is, and is about to be used.
    pub wanted_next: Option<Matrix>,
}

/// Some pixels in one row of the output.
struct Run {
    /// The input's first pixel in the row under the first row of taps, which may lie outside the tensor.
    input: Matrix,
    output: Matrix,
    /// The rows of taps that fall inside the input.
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Filter<'_> {
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        let [down, across] = self.convolution.axes;
        let mut pixel = self.pixels.start;
        while pixel < self.pixels.end {
            let (row, x) = (pixel / across.output, pixel % across.output);
            let (image, y) = (row / down.output, row % down.output);
            let top = ((image * down.input) as isize + down.source(y, 0)) * across.input as isize;
            let run = Run {
                input: Matrix { data: self.input.data.wrapping_offset(top * self.input.row), ..self.input },
                output: self.output.from(pixel - self.pixels.start, 0),
                rows: down.taps_at(y),
                columns: x..across.output.min(x + self.pixels.end - pixel),
            };
            // SAFETY: the run lies within the caller's pixels.
            unsafe {
                match (across.taps, across.stride, across.dilation == 1 && self.channels >= V::LANES) {
                    (3, 1, true) => self.slide::<V, 3, 1>(&run),
                    (3, 2, true) => self.slide::<V, 3, 2>(&run),
                    (5, 1, true) => self.slide::<V, 5, 1>(&run),
                    (5, 2, true) => self.slide::<V, 5, 2>(&run),
                    (7, 1, true) => self.slide::<V, 7, 1>(&run),
                    _ => self.tap_by_tap::<V>(&run),
                }
            }
            pixel += run.columns.len();
        }
    }

    #[inline(always)]
    unsafe fn bias<V: Vector>(&self, channel: usize, lanes: usize) -> V {
        // SAFETY: the caller's channels lie within the bias.
        unsafe {
            match self.bias {
                Some(bias) => V::load_first(bias.add(channel), lanes),
                None => V::splat(0.0),
            }
        }
    }

    /// Loads each pixel of the input once for all the taps in a row that meet it.
    #[inline(always)]
    unsafe fn slide<V: Vector, const TAPS: usize, const STRIDE: usize>(&self, run: &Run) {
        let ([down, across], pitch) = (self.convolution.axes, self.input.row);
        let row_pitch = (down.dilation * across.input) as isize * pitch;
        let is_large = self.convolution.images * down.input * across.input * self.channels > CACHED_FLOATS;
        // The rows that the next row of the output adds to this one's.
        let later_rows = if is_large { down.taps..down.taps + down.stride.min(2) } else { 0..0 };
        for x in run.columns.clone().step_by(PIXELS) {
            let (pixels, left) = (PIXELS.min(run.columns.end - x), across.source(x, 0));
            let present = inside(left, 1, (pixels - 1) * STRIDE + TAPS, across.input);
            let present = (1_u32 << present.end.max(present.start)) - (1 << present.start);
            let output = run.output.from(x - run.columns.start, 0);
            let wanted = self.wanted_next.filter(|_| is_large).map(|wanted| {
                wanted.data.wrapping_byte_offset(output.data.addr().wrapping_sub(self.output.data.addr()) as isize)
            });
            for channel in (0..self.channels).step_by(V::LANES) {
                // Each turn of this loop fetches its share of what follows, in the order of memory.
                for row in later_rows.clone() {
                    let start = run.input.data.wrapping_offset(row as isize * row_pitch + left * pitch);
                    fetch::<V>(start.wrapping_add(channel * PIXELS * STRIDE), PIXELS * STRIDE);
                }
                if let Some(wanted) = wanted {
                    fetch::<V>(wanted.wrapping_add(channel * PIXELS), PIXELS);
                }
                // Going back over some channels is quicker than a mask.
                let channel = channel.min(self.channels - V::LANES);
                // SAFETY: only pixels inside the input are read, and only the run's are written.
                unsafe {
                    let mut sums = [self.bias::<V>(channel, V::LANES); PIXELS];
                    for row in run.rows.clone() {
                        let mut weights = [V::splat(0.0); TAPS];
                        for tap in 0..TAPS {
                            weights[tap] = V::load(self.weights.from(row * TAPS + tap, 0).data.add(channel));
                        }
                        let mut place =
                            run.input.data.wrapping_offset(row as isize * row_pitch + left * pitch + channel as isize);
                        macro_rules! each_column {
                            ($($column:literal)+) => {$(
                                if $column < (PIXELS - 1) * STRIDE + TAPS && present & 1 << $column != 0 {
                                    add_column::<V, TAPS, STRIDE, $column>(&mut sums, &weights, V::load(place));
                                }
                                place = place.wrapping_offset(pitch);
                            )+};
                        }
                        each_column!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
                        _ = place;
                    }
                    for pixel in 0..PIXELS {
                        if pixel < pixels {
                            sums[pixel].store(output.from(pixel, 0).data.add(channel).cast_mut());
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tap_by_tap<V: Vector>(&self, run: &Run) {
        let across = self.convolution.axes[1];
        let inner = across.positions_of(0).start..across.positions_of(across.taps - 1).end.min(run.columns.end);
        let mut x = run.columns.start;
        while x < run.columns.end {
            let together = x >= inner.start && x + PIXELS <= inner.end;
            for channel in (0..self.channels).step_by(V::LANES) {
                // SAFETY: the taps are those that fall inside the input for all the pixels.
                unsafe {
                    match together {
                        true => self.sum_taps::<V, PIXELS>(run, x, 0..across.taps, channel),
                        false => self.sum_taps::<V, 1>(run, x, across.taps_at(x), channel),
                    }
                }
            }
            x += if together { PIXELS } else { 1 };
        }
    }

    #[inline(always)]
    unsafe fn sum_taps<V: Vector, const P: usize>(&self, run: &Run, x: usize, taps: Range<usize>, channel: usize) {
        let ([down, across], lanes) = (self.convolution.axes, V::LANES.min(self.channels - channel));
        // SAFETY: the caller's taps fall inside the input, and the weights have whole vectors.
        unsafe {
            let mut sums = [self.bias::<V>(channel, lanes); P];
            for row in run.rows.clone() {
                for tap in taps.clone() {
                    let weight = V::load(self.weights.from(row * across.taps + tap, 0).data.add(channel));
                    let input = run.input.from(row * down.dilation * across.input + across.source(x, tap) as usize, 0);
                    for pixel in 0..P {
                        let value = V::load_first(input.from(pixel * across.stride, 0).data.add(channel), lanes);
                        sums[pixel] = value.mul_add(weight, sums[pixel]);
                    }
                }
            }
            for pixel in 0..P {
                let place = run.output.from(x - run.columns.start + pixel, 0).data.add(channel);
                sums[pixel].store_first(place.cast_mut(), lanes);
            }
        }
    }
}

#[inline(always)]
fn fetch<V: Vector>(start: *const f32, vectors: usize) {
    for line in (0..vectors * V::LANES).step_by(16) {
        prefetch(start.wrapping_add(line).cast());
    }
}

/// Adds one pixel of the input to each sum that has a tap on it.
#[inline(always)]
unsafe fn add_column<V: Vector, const TAPS: usize, const STRIDE: usize, const COLUMN: usize>(
    sums: &mut [V; PIXELS],
    weights: &[V; TAPS],
    value: V,
) {
    for tap in 0..TAPS {
        if COLUMN >= tap && (COLUMN - tap).is_multiple_of(STRIDE) && (COLUMN - tap) / STRIDE < PIXELS {
            let sum = &mut sums[(COLUMN - tap) / STRIDE];
            // SAFETY: the caller has the instruction set.
            *sum = unsafe { value.mul_add(weights[tap], *sum) };
        }
    }
}
