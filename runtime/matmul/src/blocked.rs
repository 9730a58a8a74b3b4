//! The general product. A block of `right` is packed into panels that stay in the second-level cache, while
//! strips of `left` pass over it. Rows of `left` are read in place; only a transposed `left` is copied.

use std::ops::Range;

use crate::ahead::Ahead;
use crate::microkernels::{ROWS, TURN, Tile};
use crate::packing::{Panels, pack_strips};
use crate::remaining::Remaining;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Finished, Kernels, Matrix, Product, even_length, pieces};

/// Rows of `left` that are copied or prefetched together: whole strips, and whole vectors.
pub const BAND: usize = 48;
/// Streamed rows of `right` that are read side by side, few enough for the processor's own prefetcher.
const STREAMS: usize = 16;
/// Floats of `right` that stay in the first-level cache wherever they lie.
const SMALL: usize = 8 << 10;

/// The most floats of a copied `left` that are kept for later blocks of `right`.
pub const KEPT: usize = 512 << 10;

/// How `left` is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Left {
    InPlace,
    /// A band at a time, as each step along the depth would touch a page of its own.
    Copied,
    /// Likewise, but only once for all the columns.
    Kept,
}

/// A block of `right`.
#[derive(Clone)]
pub struct Span {
    pub depth: Range<usize>,
    pub columns: Range<usize>,
}

/// The blocks that a thread takes, each with the one that it is likely to take next.
pub fn spans(
    remaining: &Remaining,
    block_columns: usize,
    depth: usize,
    block_depth: usize,
) -> impl Iterator<Item = (Span, Option<Span>)> {
    let from = move |start: usize, columns| Span { depth: start..depth.min(start + block_depth), columns };
    std::iter::from_fn(move || remaining.take(block_columns)).flat_map(move |columns| {
        (0..depth.max(1)).step_by(block_depth).map(move |start| {
            let deeper = (start + block_depth < depth).then(|| from(start + block_depth, columns.clone()));
            (from(start, columns.clone()), deeper.or_else(|| Some(from(0, remaining.peek(block_columns)?))))
        })
    })
}

struct Blocked<'a> {
    kernels: &'a Kernels,
    product: &'a Product,
    /// Whether panels of whole vectors are read in place.
    in_place: bool,
    left: Left,
    left_copy: Workspace,
    right_copy: Workspace,
    /// For `left` and for `right`.
    ahead: [Ahead; 2],
}

/// # Safety
/// As [`Kernels::multiply`], for one item. With `streamed`, `right` must have unit column stride.
pub unsafe fn multiply(kernels: &Kernels, product: &Product, streamed: bool, finished: Finished<'_>) {
    // SAFETY: as the caller promises.
    unsafe { multiply_columns(kernels, product, &Remaining::all(product.columns), streamed, finished) }
}

/// The same, for as many of the columns as this thread gets.
pub unsafe fn multiply_columns(
    kernels: &Kernels,
    product: &Product,
    remaining: &Remaining,
    streamed: bool,
    finished: Finished<'_>,
) {
    let Product { rows, columns, depth, right, .. } = *product;
    let small = right.column == 1 && right.row.unsigned_abs().saturating_mul(depth) <= SMALL;
    let panel = kernels.panel_width();
    let block_depth = even_length(depth, if streamed && !small { STREAMS } else { kernels.block_depth }, 1);
    let block_columns = even_length(columns, (kernels.block_floats / block_depth / panel).max(1) * panel, panel);
    let (step, all_of_left) = (product.left.column.unsigned_abs(), rows.next_multiple_of(BAND) * depth);
    let (left, left_floats) = if step <= 1 || step.saturating_mul(block_depth) <= SMALL {
        (Left::InPlace, 0)
    } else if (columns > block_columns || remaining.is_shared) && all_of_left <= KEPT {
        (Left::Kept, all_of_left)
    } else {
        (Left::Copied, BAND * block_depth)
    };
    let mut blocked = Blocked {
        kernels,
        product,
        in_place: streamed || small,
        left,
        left_copy: Workspace::new(Purpose::Left, left_floats),
        right_copy: Workspace::new(Purpose::Right, block_columns * block_depth),
        ahead: [Ahead::NOTHING, Ahead::NOTHING],
    };
    for (span, next) in spans(remaining, block_columns, depth, block_depth) {
        let next = next.as_ref();
        let turns = |rows| turns(kernels, rows, span.columns.len(), span.depth.len());
        if let Some(Span { depth, columns }) = next.filter(|_| !streamed) {
            blocked.ahead[1] =
                Ahead::new(right.from(depth.start, columns.start), depth.len(), columns.len(), turns(rows));
        }
        // SAFETY: the span lies within `right`, and the workspace has room for it.
        let panels = unsafe { blocked.pack_right(&span) };
        for band in pieces(rows, BAND) {
            let next_band = if band.end < rows { Some((band.end, &span)) } else { next.map(|next| (0, next)) };
            if let Some((top, span @ Span { depth, columns })) = next_band {
                let block = match left {
                    Left::Kept if columns.start > 0 => Matrix::dense(blocked.copy_of_left(top, span), depth.len()),
                    _ => product.left.from(top, depth.start),
                };
                blocked.ahead[0] = Ahead::new(block, BAND.min(rows - top), depth.len(), turns(band.len()));
            }
            // SAFETY: the band and the span lie within the product, and the span's panels are packed.
            unsafe { blocked.multiply_band(band.clone(), &span, panels) };
            if span.depth.end == depth {
                finished(band, span.columns.clone());
            }
        }
    }
}

impl Blocked<'_> {
    /// How many of the span's first columns are read in place.
    fn columns_in_place(&self, span: &Span) -> usize {
        let (columns, panel) = (span.columns.len(), self.kernels.panel_width());
        match self.in_place {
            true if columns.is_multiple_of(self.kernels.lanes) => columns,
            true => columns - columns % panel,
            false => 0,
        }
    }

    /// Where the strips of the band that starts at `top` are copied to.
    fn copy_of_left(&mut self, top: usize, span: &Span) -> *mut f32 {
        let offset = if self.left == Left::Kept { top * self.product.depth + BAND * span.depth.start } else { 0 };
        self.left_copy.floats().wrapping_add(offset)
    }

    unsafe fn pack_right(&mut self, span: &Span) -> Panels {
        let skipped = self.columns_in_place(span);
        let width = self.kernels.width_for(span.columns.len());
        let panels = Panels { data: self.right_copy.floats(), rows: span.depth.len(), width };
        if skipped < span.columns.len() {
            let source = self.product.right.from(span.depth.start, span.columns.start + skipped);
            // SAFETY: as the caller promises.
            unsafe { (self.kernels.pack)(source, span.columns.len() - skipped, panels) };
        }
        panels
    }

    unsafe fn multiply_band(&mut self, band: Range<usize>, span: &Span, panels: Panels) {
        let (kernels, product, depth) = (self.kernels, self.product, span.depth.len());
        let mut left = product.left.from(band.start, span.depth.start);
        let mut strip_stride = ROWS as isize * left.row;
        let out = product.out.from(band.start, span.columns.start);
        let first_addend = product.addend.map(|addend| addend.from(band.start, span.columns.start));
        let mut addend = if span.depth.start == 0 { first_addend } else { Some(out) };
        // SAFETY: each step stays within the band and the span, which the caller vouches for.
        unsafe {
            if self.left != Left::InPlace {
                let copy = self.copy_of_left(band.start, span);
                if self.left == Left::Copied || span.columns.start == 0 {
                    pack_strips(left, band.len(), depth, copy);
                }
                (left, strip_stride) = (Matrix::dense(copy, ROWS).transposed(), (ROWS * depth) as isize);
            }
            if let Some(strided) = addend.filter(|addend| addend.column != 1) {
                strided.copy_to(out, band.len(), span.columns.len());
                addend = Some(out);
            }
            let (rows, columns, in_place) = (band.len(), span.columns.len(), self.columns_in_place(span));
            let right = product.right.from(span.depth.start, span.columns.start);
            let whole = Product { batches: 1, rows, columns, depth, left, right, addend, out };
            multiply_strips(
                kernels,
                &Product { columns: in_place, ..whole },
                strip_stride,
                panels.width,
                &mut self.ahead,
            );
            let rest = whole.part(&Block { item: 0, rows: 0..rows, columns: in_place..columns });
            let rest = Product { right: panels.panel(0), ..rest };
            multiply_strips(kernels, &rest, strip_stride, depth * panels.width, &mut self.ahead);
        }
    }
}

/// The calls of [`Ahead::turn`] that [`multiply_tiles`] makes.
pub fn turns(kernels: &Kernels, rows: usize, columns: usize, depth: usize) -> usize {
    rows.div_ceil(ROWS) * columns.div_ceil(kernels.panel_width()) * depth.div_ceil(TURN)
}

/// Multiplies operands that are in cache already. `right` is the first panel, and the others follow it at steps of
/// `panel_stride`.
///
/// # Safety
/// As [`Kernels::multiply`], for one item. The panels must have whole vectors in each row, and they and the addend
/// must have unit column stride.
#[inline]
pub unsafe fn multiply_tiles(kernels: &Kernels, product: &Product, panel_stride: usize, ahead: &mut [Ahead; 2]) {
    // SAFETY: as the caller promises.
    unsafe { multiply_strips(kernels, product, ROWS as isize * product.left.row, panel_stride, ahead) }
}

/// As [`multiply_tiles`], where `left` is only the first strip, and the others follow it at steps of `strip_stride`.
pub unsafe fn multiply_strips(
    kernels: &Kernels,
    product: &Product,
    strip_stride: isize,
    panel_stride: usize,
    ahead: &mut [Ahead; 2],
) {
    let Product { rows, columns, depth, left, right, addend, out, .. } = *product;
    let (width, shift) = (kernels.panel_width(), kernels.lanes.ilog2());
    let mut tile = Tile { depth, columns, left, right, addend, out };
    for strip in pieces(rows, ROWS) {
        (tile.right, tile.addend, tile.out) =
            (right, addend.map(|addend| addend.from(strip.start, 0)), out.from(strip.start, 0));
        for columns in pieces(columns, width) {
            tile.columns = columns.len();
            // SAFETY: the tile lies within the caller's matrices.
            unsafe { kernels.outer[(columns.len() - 1) >> shift][strip.len() - 1](&tile, ahead) };
            tile.right.data = tile.right.data.wrapping_add(panel_stride);
            tile.out.data = tile.out.data.wrapping_add(width);
            if let Some(addend) = &mut tile.addend {
                addend.data = addend.data.wrapping_add(width);
            }
        }
        tile.left.data = tile.left.data.wrapping_offset(strip_stride);
    }
}
