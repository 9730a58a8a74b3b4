//! A convolution as products of its weights with a matrix of patches.
//!
//! That matrix never exists whole. A block of it is made in cache for some pixels and channels, with its columns
//! by tap and then channel, so that it copies whole vectors. Blocks of weights are reordered to match, in cache too.

use std::ops::Range;

use super::{Convolution, Patches, Wanted};
use crate::ahead::Ahead;
use crate::blocked::{self, BAND, multiply_tiles, turns};
use crate::microkernels::ROWS;
use crate::packing::Panels;
use crate::share::Work;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Kernels, Matrix, Pool, Product, even_length, pieces, pieces_of};

/// Columns in a block of patches, unless one channel has more taps. Nine taps of 64 channels just fit.
const PATCH_COLUMNS: usize = 576;

/// One thread's work on one group.
struct Part<'a> {
    kernels: &'a Kernels,
    convolution: &'a Convolution,
    group: usize,
    /// Input channels in a block.
    channels: usize,
    /// The row stride of a block of patches.
    pitch: usize,
}

pub unsafe fn convolve(kernels: &Kernels, convolution: &Convolution, wanted: Wanted, pool: Pool<'_>) {
    let Convolution { images, groups: batches, inputs, outputs, .. } = *convolution;
    let (taps, pixels, lanes) = (convolution.taps(), convolution.pixels(), kernels.lanes);
    let ([rows, columns, depth], row_unit, row_weight) = match wanted {
        Wanted::Output => ([images * pixels, outputs, taps * inputs], ROWS, 1),
        // Patches overlap, so a thread takes whole images.
        Wanted::Input => ([images, inputs, taps * outputs], 1, pixels),
        Wanted::Weight => ([outputs, inputs, taps * images * pixels], ROWS, 1),
    };
    let work = Work { batches, rows, columns, units: [row_unit, lanes], row_weight, depth };
    work.share(pool, &|Block { item: group, rows, columns }| {
        let part = Part::new(kernels, convolution, group);
        // SAFETY: the part lies within the caller's tensors, and no other thread writes it.
        unsafe {
            match wanted {
                Wanted::Output => part.output(rows, columns),
                Wanted::Input => part.input_gradient(rows, columns),
                Wanted::Weight => part.weight_gradient(rows, columns, 0..images * pixels),
            }
        }
    });
}

/// All of the weights' gradient from these pixels, which are counted through all images.
pub unsafe fn weight_gradient_of(kernels: &Kernels, convolution: &Convolution, pixels: Range<usize>) {
    let Convolution { groups, inputs, outputs, .. } = *convolution;
    for group in 0..groups {
        // SAFETY: the caller's pixels lie within the convolution.
        unsafe { Part::new(kernels, convolution, group).weight_gradient(0..outputs, 0..inputs, pixels.clone()) };
    }
}

/// Packs the rows `depth` of the first group's weights, which are those of one block of channels.
pub unsafe fn pack_block(kernels: &Kernels, convolution: &Convolution, depth: Range<usize>, panels: Panels) {
    let (part, taps) = (Part::new(kernels, convolution, 0), convolution.taps());
    // SAFETY: the caller's block lies within the weights, and its panels have room.
    unsafe { part.pack_transposed(&(0..convolution.outputs, depth.start / taps..depth.end / taps), panels) };
}

/// Fills the matrix with those columns of these pixels' patches.
pub unsafe fn gather_block(
    kernels: &Kernels,
    convolution: &Convolution,
    pixels: Range<usize>,
    depth: Range<usize>,
    matrix: Matrix,
) {
    let (taps, input) = (convolution.taps(), convolution.input_of(0));
    let (input, channels) = (input.from(0, depth.start / taps), depth.len() / taps);
    // SAFETY: the caller's pixels and block lie within the convolution, and its matrix has room.
    unsafe { (kernels.gather_patches)(&Patches { convolution, input, channels, pixels, matrix }) };
}

/// Input channels in a block.
pub fn block_channels(kernels: &Kernels, convolution: &Convolution) -> usize {
    let (fitting, inputs, lanes) = ((PATCH_COLUMNS / convolution.taps()).max(1), convolution.inputs, kernels.lanes);
    if fitting < lanes { fitting } else { even_length(inputs, fitting / lanes * lanes, lanes) }.min(inputs)
}

/// Output channels by input channels.
type WeightBlock = (Range<usize>, Range<usize>);

impl<'a> Part<'a> {
    fn new(kernels: &'a Kernels, convolution: &'a Convolution, group: usize) -> Part<'a> {
        let channels = block_channels(kernels, convolution);
        Part {
            kernels,
            convolution,
            group,
            channels,
            pitch: (channels * convolution.taps()).next_multiple_of(kernels.lanes),
        }
    }

    fn weights(&self, (outputs, inputs): &WeightBlock, tap: usize) -> Matrix {
        self.convolution.weight_of(self.group, tap).from(outputs.start, inputs.start)
    }

    /// Whether each output channel's weights are dense, by input channel and then tap, as torch makes them.
    fn taps_run_fastest(&self) -> bool {
        let ([_, channel, down, across], [rows, columns]) = (self.convolution.weight_strides, self.convolution.axes);
        let steps = |stride, taps: usize, wanted: usize| taps == 1 || stride == wanted as isize;
        let taps = self.convolution.taps();
        let planes_adjoin = steps(self.convolution.deep_stride, self.convolution.deep.taps, rows.taps * columns.taps);
        let rows_adjoin = steps(down, rows.taps, columns.taps) && steps(across, columns.taps, 1);
        taps > 1 && channel == taps as isize && planes_adjoin && rows_adjoin
    }

    fn prefetcher(&self, block: Option<&WeightBlock>, turns: usize) -> Ahead {
        let Some(block @ (outputs, inputs)) = block.filter(|_| self.taps_run_fastest()) else { return Ahead::NOTHING };
        Ahead::new(
            Matrix { column: 1, ..self.weights(block, 0) },
            outputs.len(),
            inputs.len() * self.convolution.taps(),
            turns,
        )
    }

    fn patches(&self, pixels: Range<usize>, inputs: &Range<usize>, matrix: Matrix) -> Patches<'_> {
        let input = self.convolution.input_of(self.group).from(0, inputs.start);
        Patches { convolution: self.convolution, input, channels: inputs.len(), pixels, matrix }
    }

    /// Packs with a row for each tap and input channel, and a column for each output channel.
    unsafe fn pack_transposed(&self, (outputs, inputs): &WeightBlock, panels: Panels) {
        let (taps, width) = (self.convolution.taps(), panels.width);
        let mut staging = Workspace::new(Purpose::Staging, panels.rows * width);
        let staged = Panels { data: staging.floats(), ..panels };
        for (panel, outputs) in pieces_of(outputs, width).enumerate() {
            let (columns, block) = (outputs.len(), (outputs, inputs.clone()));
            // SAFETY: the block lies within the weights, and each panel has room for all its taps.
            unsafe {
                if self.taps_run_fastest() {
                    (self.kernels.pack)(Matrix { row: 1, ..self.weights(&block, 0).transposed() }, columns, staged);
                }
                for tap in 0..taps {
                    let source = match self.taps_run_fastest() {
                        true => Matrix::dense(staged.panel(0).from(tap, 0).data, taps * width),
                        false => self.weights(&block, tap).transposed(),
                    };
                    let data = panels.panel(panel).from(tap * inputs.len(), 0).data.cast_mut();
                    (self.kernels.pack)(source, columns, Panels { data, rows: inputs.len(), width });
                }
            }
        }
    }

    /// Copies the block to a matrix with a row for each output channel and columns as patches have, or back from it.
    unsafe fn reorder(&self, block @ (outputs, inputs): &WeightBlock, matrix: Matrix, back: bool) {
        let (taps, channels, by_vectors) = (self.convolution.taps(), inputs.len(), self.taps_run_fastest());
        // SAFETY: the block lies within the weights, and the matrix has room for it.
        unsafe {
            for output in (0..outputs.len()).filter(|_| by_vectors) {
                let by_channel = Matrix::dense(self.weights(block, 0).from(output, 0).data, taps);
                if back && output + 2 < outputs.len() {
                    let later = self.weights(block, 0).from(output + 2, 0).data;
                    Ahead::new(Matrix::dense(later, 0), 1, channels * taps, 1).turn();
                }
                let by_tap = Matrix::dense(matrix.from(output, 0).data, channels);
                match back {
                    true => (self.kernels.transpose)(by_tap.transposed(), by_channel, channels, taps, None),
                    false => (self.kernels.transpose)(by_channel.transposed(), by_tap, taps, channels, None),
                }
            }
            for tap in (0..taps).filter(|_| !by_vectors) {
                let (weights, columns) = (self.weights(block, tap), matrix.from(0, tap * channels));
                let (source, target) = if back { (columns, weights) } else { (weights, columns) };
                source.copy_to(target, outputs.len(), channels);
            }
        }
    }

    unsafe fn output(&self, pixels: Range<usize>, outputs: Range<usize>) {
        let Part { kernels, convolution, group, channels, pitch } = *self;
        let (width, output) = (kernels.panel_width(), convolution.output_of(group));
        let columns = even_length(outputs.len(), (kernels.block_floats / pitch / width).max(1) * width, width);
        let (mut left, mut right) =
            (Workspace::new(Purpose::Left, BAND * pitch), Workspace::new(Purpose::Right, pitch * columns));
        let left = Matrix::dense(left.floats(), pitch);
        let with_inputs =
            |outputs: Range<usize>| pieces(convolution.inputs, channels).map(move |inputs| (outputs.clone(), inputs));
        let mut blocks = pieces_of(&outputs, columns).flat_map(with_inputs).peekable();
        while let Some(ref block @ (ref outputs, ref inputs)) = blocks.next() {
            let (columns, depth) = (outputs.len(), convolution.taps() * inputs.len());
            let panels = Panels { data: right.floats(), rows: depth, width };
            let mut ahead =
                [Ahead::NOTHING, self.prefetcher(blocks.peek(), turns(kernels, pixels.len(), columns, depth))];
            // SAFETY: the block and each band lie within the part, and the workspaces have room for them.
            unsafe {
                self.pack_transposed(block, panels);
                for band in pieces_of(&pixels, BAND) {
                    let (rows, out) = (band.len(), output.from(band.start, outputs.start));
                    let bias = convolution.bias_of(group).map(|bias| bias.from(0, outputs.start));
                    let addend = if inputs.start == 0 { bias } else { Some(out) };
                    (kernels.gather_patches)(&self.patches(band, inputs, left));
                    let product =
                        Product { batches: 1, rows, columns, depth, left, right: panels.panel(0), addend, out };
                    multiply_tiles(kernels, &product, depth * width, &mut ahead);
                }
            }
        }
    }

    unsafe fn input_gradient(&self, images: Range<usize>, inputs: Range<usize>) {
        let Part { kernels, convolution, group, channels, pitch } = *self;
        let image_pixels = convolution.deep.input * convolution.axes[0].input * convolution.axes[1].input;
        for pixel in images.start * image_pixels..images.end * image_pixels {
            // SAFETY: these channels of these images are the part.
            unsafe {
                convolution.input_of(group).from(pixel, inputs.start).data.cast_mut().write_bytes(0, inputs.len())
            };
        }
        let (pixels, width) =
            (images.start * convolution.pixels()..images.end * convolution.pixels(), kernels.panel_width());
        let depth = even_length(convolution.outputs, (kernels.block_floats / pitch).max(BAND), 1);
        let mut staging = Workspace::new(Purpose::Staging, ROWS * pitch);
        let mut right = Workspace::new(Purpose::Right, depth * pitch.next_multiple_of(width));
        let mut out = Workspace::new(Purpose::Out, 2 * ROWS * pitch);
        let (staged, out) = (Matrix::dense(staging.floats(), pitch), Matrix::dense(out.floats(), pitch));
        let with_outputs =
            |inputs: Range<usize>| pieces(convolution.outputs, depth).map(move |outputs| (outputs, inputs.clone()));
        let mut blocks = pieces_of(&inputs, channels).flat_map(with_outputs).peekable();
        while let Some((outputs, inputs)) = blocks.next() {
            let (columns, depth) = (convolution.taps() * inputs.len(), outputs.len());
            let panels = Panels { data: right.floats(), rows: depth, width };
            let mut ahead =
                [Ahead::NOTHING, self.prefetcher(blocks.peek(), turns(kernels, pixels.len(), columns, depth))];
            // SAFETY: the block and each band lie within the part, and the workspaces have room for them.
            unsafe {
                for rows in pieces_of(&outputs, ROWS) {
                    self.reorder(&(rows.clone(), inputs.clone()), staged, false);
                    for (panel, columns) in pieces(columns, width).enumerate() {
                        let data = panels.panel(panel).from(rows.start - outputs.start, 0).data.cast_mut();
                        (kernels.pack)(
                            staged.from(0, columns.start),
                            columns.len(),
                            Panels { data, rows: rows.len(), width },
                        );
                    }
                }
                for band in pieces_of(&pixels, 2 * ROWS) {
                    let (rows, left) = (band.len(), convolution.output_of(group).from(band.start, outputs.start));
                    ahead[0] = Ahead::new(left.from(rows, 0), rows, depth, turns(kernels, rows, columns, depth));
                    let product =
                        Product { batches: 1, rows, columns, depth, left, right: panels.panel(0), addend: None, out };
                    multiply_tiles(kernels, &product, depth * width, &mut ahead);
                    (kernels.scatter_patches)(&self.patches(band, &inputs, out));
                }
            }
        }
    }

    unsafe fn weight_gradient(&self, outputs: Range<usize>, inputs: Range<usize>, pixels: Range<usize>) {
        /// Output channels whose sums are held at once.
        const MOST_OUTPUTS: usize = 4 * BAND;
        let Part { kernels, convolution, group, channels, pitch } = *self;
        let depth = even_length(pixels.len(), (kernels.block_floats / 2 / pitch).max(BAND), 1);
        let rows = even_length(outputs.len(), MOST_OUTPUTS, ROWS);
        let (mut staging, mut out) =
            (Workspace::new(Purpose::Staging, depth * pitch), Workspace::new(Purpose::Out, rows * pitch));
        let (right, out) = (Matrix::dense(staging.floats(), pitch), Matrix::dense(out.floats(), pitch));
        for inputs in pieces_of(&inputs, channels) {
            for outputs in pieces_of(&outputs, rows) {
                let (rows, columns) = (outputs.len(), convolution.taps() * inputs.len());
                // SAFETY: the block and each band lie within the part, and the workspaces have room for them.
                unsafe {
                    for band in pieces_of(&pixels, depth).chain(pixels.is_empty().then_some(0..0)) {
                        let left = convolution.output_of(group).from(band.start, outputs.start).transposed();
                        let (depth, addend) = (band.len(), (band.start > pixels.start).then_some(out));
                        (kernels.gather_patches)(&self.patches(band, &inputs, right));
                        let product = Product { batches: 1, rows, columns, depth, left, right, addend, out };
                        if convolution.outputs <= BAND {
                            // So few rows do not pay for packing the patches.
                            multiply_tiles(kernels, &product, kernels.panel_width(), &mut [Ahead::NOTHING; 2]);
                        } else {
                            blocked::multiply(kernels, &product, false, &|_, _| {});
                        }
                    }
                    self.reorder(&(outputs, inputs.clone()), out, true);
                }
            }
        }
    }
}
