//! Makes a depthwise convolution's input a few rows at a time, just ahead of its filter, so that it stays in cache.
//!
//! Such an input is mostly the widened result of a cheap layer, and the largest tensor of its model.

use std::ops::Range;

use crate::epilogue::{bands, rows_of};
use crate::layer::{Kind, Layer, Packed};
use crate::workspace::{Purpose, Workspace};
use crate::{Convolution, Kernels, Matrix};

/// A smaller input stays in the second-level caches anyway.
const FEWEST_FLOATS: usize = 256 << 10;
/// Rows that two stretches of the output share are made twice. A stretch has this many times as many of its own.
const OWN_PER_SHARED_ROW: usize = 4;

/// A layer and its epilogue, which writes nothing but the input. Each point writes the run of it that it reads.
#[derive(Clone, Copy)]
pub struct Feeder<'a> {
    pub layer: &'a Layer<'a>,
    pub packed: Option<&'a Packed>,
    pub elements_per_point: usize,
    /// Takes points, and where the layer's output and the input would start if those points' elements lay in them.
    pub run: &'a (dyn Fn(Range<usize>, *const f32, *mut f32) + Sync),
}

fn row_floats(convolution: &Convolution) -> usize {
    convolution.axes[1].input * convolution.groups
}

/// The rows of the input that one row of the output spans.
fn reach(convolution: &Convolution) -> usize {
    (convolution.axes[0].taps - 1) * convolution.axes[0].dilation + 1
}

impl Feeder<'_> {
    /// The fewest floats of `fed`'s output that a thread should do at a stretch. `None` if feeding does not pay.
    pub(crate) fn stretch(&self, kernels: &Kernels, fed: &Layer<'_>, threads: usize) -> Option<usize> {
        let (Kind::Depthwise(convolution), layer) = (fed.kind, self.layer) else { return None };
        let [down, across] = convolution.axes;
        let rows = (reach(convolution).saturating_sub(down.stride) * OWN_PER_SHARED_ROW).div_ceil(down.stride);
        let floats = layer.rows * layer.columns;
        let suits = !matches!(layer.kind, Kind::Depthwise(_))
            && layer.sums_alike(kernels, self.packed)
            && floats == convolution.images * down.input * row_floats(convolution)
            && floats >= FEWEST_FLOATS
            && layer.packed_floats() <= kernels.block_floats / 4
            && (reach(convolution) * row_floats(convolution)).max(self.elements_per_point) <= kernels.block_floats
            && rows * threads <= convolution.images * down.output;
        suits.then_some(rows * across.output * fed.columns)
    }
}

/// The part of the input that one thread holds.
pub(crate) struct Supply<'a> {
    kernels: &'a Kernels,
    feeder: &'a Feeder<'a>,
    packed: &'a Packed,
    convolution: &'a Convolution,
    /// Room for `capacity` points of the input, then for a band of the feeder's output.
    memory: Workspace,
    held: Range<usize>,
    capacity: usize,
    band: usize,
}

impl<'a> Supply<'a> {
    /// `packed` has the feeder's weights.
    pub fn new(kernels: &'a Kernels, feeder: &'a Feeder<'a>, packed: &'a Packed, convolution: &'a Convolution) -> Self {
        let (per_point, needed) = (feeder.elements_per_point, reach(convolution) * row_floats(convolution));
        let (_, band) = bands(feeder.layer, per_point, false);
        // Spare room saves moving the rows that are still needed.
        let capacity = (kernels.block_floats / 2).clamp(needed, 4 * needed).div_ceil(per_point) + 1 + band;
        let memory = Workspace::new(Purpose::Staging, (capacity + band) * per_point + 2 * feeder.layer.columns);
        Supply { kernels, feeder, packed, convolution, memory, held: 0..0, capacity, band }
    }

    /// As [`Kernels::compute`], for all the channels of the depthwise layer.
    pub unsafe fn compute(
        &mut self,
        fed: &Layer<'_>,
        packed: &Packed,
        pixels: Range<usize>,
        out: Matrix,
        wanted_next: Option<Matrix>,
    ) {
        let ([down, across], row_floats) = (self.convolution.axes, row_floats(self.convolution));
        for row in pixels.start / across.output..pixels.end.div_ceil(across.output) {
            let (image, top) = (row / down.output, row % down.output * down.stride);
            let element = |y: usize| (image * down.input + y.saturating_sub(down.padding).min(down.input)) * row_floats;
            // SAFETY: these rows lie within the input.
            let input = unsafe { self.hold(element(top)..element(top + reach(self.convolution))) };
            let (convolution, mut layer) = (Convolution { input, ..*self.convolution }, *fed);
            layer.kind = Kind::Depthwise(&convolution);
            let part = pixels.start.max(row * across.output)..pixels.end.min((row + 1) * across.output);
            let at_part = |matrix: Matrix| matrix.from(part.start - pixels.start, 0);
            let (out, wanted_next) = (at_part(out), wanted_next.map(at_part));
            // SAFETY: all that this row reads is held, and the caller vouches for the output.
            unsafe { self.kernels.compute(&layer, packed, part, 0..fed.columns, out, wanted_next) };
        }
    }

    /// Makes these elements present, and says where the input would start.
    unsafe fn hold(&mut self, elements: Range<usize>) -> *mut f32 {
        let Feeder { layer, elements_per_point: per_point, run, .. } = *self.feeder;
        let (memory, all_points) = (self.memory.floats(), (layer.rows * layer.columns).div_ceil(per_point));
        let wanted = elements.start / per_point..elements.end.div_ceil(per_point);
        if wanted.start < self.held.start || wanted.start > self.held.end {
            self.held = wanted.start..wanted.start;
        }
        while self.held.end < wanted.end {
            let points = self.held.end..all_points.min((self.held.end / self.band + 1) * self.band);
            if points.end - self.held.start > self.capacity {
                let kept = memory.wrapping_add((wanted.start - self.held.start) * per_point);
                // SAFETY: both lie within what is held.
                unsafe { memory.copy_from(kept, (self.held.end - wanted.start) * per_point) };
                self.held.start = wanted.start;
            }
            let (rows, scratch) = (rows_of(layer, &points, per_point), memory.wrapping_add(self.capacity * per_point));
            let output = scratch.wrapping_sub(rows.start * layer.columns);
            // SAFETY: the rows lie within the feeder's layer, and the scratch has room for a band.
            unsafe {
                self.kernels.compute(
                    layer,
                    self.packed,
                    rows,
                    0..layer.columns,
                    Matrix::dense(scratch, layer.columns),
                    None,
                )
            };
            self.held.end = points.end;
            run(points, output, memory.wrapping_sub(self.held.start * per_point));
        }
        memory.wrapping_sub(self.held.start * per_point)
    }
}
