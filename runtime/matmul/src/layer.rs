//! Products and convolutions whose weights are packed whole, so that any rows of the output can be had on their own.
//!
//! Frozen weights are packed once. Small ones are packed for each call, by each thread, when an epilogue wants the
//! output a band at a time. Either way an element is summed as the blocked product or the plain convolution sums it.

use std::ops::Range;

use crate::ahead::Ahead;
use crate::blocked::{multiply_tiles, turns};
use crate::convolution::{Form, dense, depthwise};
use crate::method::Method;
use crate::microkernels::ROWS;
use crate::packing::Panels;
use crate::share::Work;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Convolution, Kernels, Matrix, Pool, Product, even_length, pieces, pieces_of};

/// Floats of the left operand that stay in cache while every panel passes over them.
const HELD_FLOATS: usize = 64 << 10;

/// A product or a forward convolution. Its output has a row for each pixel.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub(crate) kind: Kind<'a>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) depth: usize,
    pub(crate) out: Matrix,
    block_depth: usize,
    /// Of each panel.
    width: usize,
}

// SAFETY: it is only addresses, and each thread gets its own part of the output.
unsafe impl Sync for Layer<'_> {}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind<'a> {
    Product(Product),
    Dense(&'a Convolution),
    Depthwise(&'a Convolution),
}

/// A layer's weights: for each block of the depth, one panel after another.
pub struct Packed(Workspace);

impl Kernels {
    /// `None` unless it is one matrix whose rows can be read in place, and has too many for plain dot products.
    pub fn product_layer<'a>(&self, product: &Product) -> Option<Layer<'a>> {
        let Product { batches, rows, columns, depth, left, addend, out, .. } = *product;
        let in_place = left.column == 1 && addend.is_none_or(|addend| addend.column == 1 && addend.data != out.data);
        let block_depth = even_length(depth, self.block_depth, 1);
        let width = self.width_for(columns);
        let layer = Layer { kind: Kind::Product(*product), rows, columns, depth, out, block_depth, width };
        (batches == 1 && rows > 2 && columns > self.lanes / 4 && depth > 0 && in_place).then_some(layer)
    }

    /// `None` for groups of several channels.
    pub fn convolution_layer<'a>(&self, convolution: &'a Convolution) -> Option<Layer<'a>> {
        let (rows, columns) = (convolution.images * convolution.pixels(), convolution.groups * convolution.outputs);
        let (depth, out) = (convolution.taps() * convolution.inputs, Matrix::dense(convolution.output, columns));
        let (kind, block_depth, width) = match convolution.form(crate::Wanted::Output) {
            Form::Product(product) => return self.product_layer(&product),
            Form::Depthwise => (Kind::Depthwise(convolution), depth, columns.next_multiple_of(self.lanes)),
            Form::Dense if convolution.groups > 1 => return None,
            Form::Dense => {
                let block_depth = dense::block_channels(self, convolution) * convolution.taps();
                (Kind::Dense(convolution), block_depth, self.width_for(columns))
            }
        };
        (rows > 0).then_some(Layer { kind, rows, columns, depth, out, block_depth, width })
    }

    /// The result serves any layer with the same weights and the same sizes but for its rows.
    ///
    /// # Safety
    /// As [`Kernels::multiply`] or [`Kernels::convolve`], for the weights.
    pub unsafe fn pack_weights(&self, layer: &Layer<'_>) -> Packed {
        // SAFETY: as the caller promises.
        unsafe { self.pack_into(layer, Workspace::lasting(layer.packed_floats())) }
    }

    pub(crate) unsafe fn pack_into(&self, layer: &Layer<'_>, mut workspace: Workspace) -> Packed {
        for depth in pieces(layer.depth, layer.block_depth) {
            let panels = layer.panels(workspace.floats(), &depth);
            // SAFETY: the block lies within the weights, and the workspace has room for them all.
            unsafe {
                match layer.kind {
                    Kind::Product(product) => (self.pack)(product.right.from(depth.start, 0), layer.columns, panels),
                    Kind::Dense(convolution) => dense::pack_block(self, convolution, depth, panels),
                    Kind::Depthwise(convolution) => depthwise::pack(self, convolution, 0..layer.columns, panels),
                }
            }
        }
        Packed(workspace)
    }

    /// # Safety
    /// As [`Kernels::multiply`] or [`Kernels::convolve`]. These kernels must have packed the layer's weights.
    pub unsafe fn run_packed(&self, layer: &Layer<'_>, packed: &Packed, pool: Pool<'_>) {
        let units = [ROWS, layer.width];
        let work =
            Work { batches: 1, rows: layer.rows, columns: layer.columns, units, row_weight: 1, depth: layer.cost() };
        work.share(pool, &|Block { rows, columns, .. }| {
            // SAFETY: the part lies within the layer, and no other thread writes it.
            unsafe { self.compute(layer, packed, rows.clone(), columns.clone(), layer.out.from(rows.start, 0), None) }
        });
    }

    /// `out` starts at the first of the rows, and at column zero. So does `wanted_next`, which is only prefetched.
    /// `columns` starts at a panel.
    pub(crate) unsafe fn compute(
        &self,
        layer: &Layer<'_>,
        packed: &Packed,
        rows: Range<usize>,
        columns: Range<usize>,
        out: Matrix,
        wanted_next: Option<Matrix>,
    ) {
        let panels = |depth: &Range<usize>| layer.panels(packed.0.read().cast_mut(), depth);
        let (mut patches, addend) = match layer.kind {
            Kind::Depthwise(convolution) => {
                let weights = panels(&(0..layer.depth)).panel(0);
                // SAFETY: its one panel has all the channels, and the caller vouches for the rest.
                return unsafe { depthwise::filter(self, convolution, rows, columns, weights, out, wanted_next) };
            }
            Kind::Product(product) => (None, product.addend),
            Kind::Dense(convolution) => {
                let floats = (HELD_FLOATS + 2 * ROWS * layer.block_depth).min(rows.len() * layer.block_depth);
                (Some(Workspace::new(Purpose::Left, floats)), convolution.bias_of(0))
            }
        };
        let held_rows = even_length(rows.len(), (HELD_FLOATS / layer.block_depth).max(ROWS), ROWS);
        let is_large = layer.packed_floats() > self.block_floats / 4;
        for band in pieces_of(&rows, held_rows) {
            let out = out.from(band.start - rows.start, 0);
            let wanted_next = wanted_next.map(|wanted| wanted.from(band.start - rows.start, 0));
            for depth in pieces(layer.depth, layer.block_depth) {
                let left = match (layer.kind, &mut patches) {
                    (Kind::Product(product), _) => product.left.from(band.start, depth.start),
                    (Kind::Dense(convolution), Some(patches)) => {
                        let matrix = Matrix::dense(patches.floats(), depth.len());
                        // SAFETY: the band lies within the output, and the workspace has room for its patches.
                        unsafe { dense::gather_block(self, convolution, band.clone(), depth.clone(), matrix) };
                        matrix
                    }
                    _ => unreachable!("only these go by panels"),
                };
                let addend = if depth.start == 0 { addend.map(|addend| addend.from(band.start, 0)) } else { Some(out) };
                let later = depth.end..layer.depth.min(depth.end + layer.block_depth);
                // Small weights stay in cache, so each strip of rows may as well meet all their panels at once.
                for part in pieces_of(&columns, if is_large { layer.width } else { columns.len() }) {
                    let mut ahead = [Ahead::NOTHING, Ahead::NOTHING];
                    let turns = turns(self, band.len(), part.len(), depth.len());
                    // Narrow layers wait for memory, unless the next band and the epilogue's target arrive meanwhile.
                    if !is_large && matches!(layer.kind, Kind::Product(_)) {
                        ahead[0] = Ahead::new(left.from(band.len(), 0), band.len(), depth.len(), turns);
                    }
                    if let Some(wanted) = wanted_next.filter(|_| !is_large) {
                        ahead[1] = Ahead::new(wanted, 1, band.len() * layer.columns, turns);
                    } else if is_large {
                        let (block, column) =
                            if part.end < columns.end { (&depth, part.end) } else { (&later, columns.start) };
                        ahead[1] =
                            Ahead::new(panels(block).panel(column / layer.width), 1, block.len() * layer.width, turns);
                    }
                    let product = Product {
                        batches: 1,
                        rows: band.len(),
                        columns: part.len(),
                        depth: depth.len(),
                        left,
                        right: panels(&depth).panel(part.start / layer.width),
                        addend: addend.map(|addend| addend.from(0, part.start)),
                        out: out.from(0, part.start),
                    };
                    // SAFETY: the band and the columns lie within the layer, and panels have whole vectors.
                    unsafe { multiply_tiles(self, &product, depth.len() * layer.width, &mut ahead) };
                }
            }
        }
    }
}

impl Layer<'_> {
    pub(crate) fn packed_floats(&self) -> usize {
        self.depth * self.columns.next_multiple_of(self.width)
    }

    /// Whether it sums in the same order when it goes by bands. The number of threads, which has a say in that, must
    /// change no bits.
    pub(crate) fn sums_alike(&self, kernels: &Kernels, packed: Option<&Packed>) -> bool {
        match self.kind {
            Kind::Product(product) => packed.is_some() || product.method(kernels) == Method::Blocked,
            Kind::Dense(_) | Kind::Depthwise(_) => true,
        }
    }

    /// The multiplications of a product that take as long as one element of the output.
    pub(crate) fn cost(&self) -> usize {
        if matches!(self.kind, Kind::Depthwise(_)) { self.depth * depthwise::COST } else { self.depth }
    }

    fn panels(&self, packed: *mut f32, depth: &Range<usize>) -> Panels {
        let data = packed.wrapping_add(depth.start * self.columns.next_multiple_of(self.width));
        Panels { data, rows: depth.len(), width: self.width }
    }
}
