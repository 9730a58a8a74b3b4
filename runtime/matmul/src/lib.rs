//! Prebuilt matrix products, convolutions and attention for AVX-512, AVX2, SSE2 and NEON.
//!
//! The output is cut into parts, and each thread does its parts alone, with no barriers. How an element is summed
//! depends on the sizes and strides but never on the cut, so results do not change with the number of threads.
#![allow(unsafe_code, reason = "vector instructions on tensors behind raw pointers")]

mod ahead;
mod attention;
mod blocked;
mod convolution;
mod dots;
mod epilogue;
mod feeder;
mod layer;
mod method;
mod microkernels;
mod narrow;
mod packing;
mod remaining;
mod share;
mod simd;
mod swapped;
mod workspace;

use std::ops::Range;

pub use attention::{Attention, Gradient, PerHead, Softmax};
pub use convolution::{Axis, Convolution, Wanted};
pub use epilogue::Epilogue;
pub use feeder::Feeder;
pub use layer::{Layer, Packed};
pub use narrow::elements::{Element, Operand};
pub use narrow::{Narrow, Sums};
pub use simd::{Kernels, has_amx};

use crate::method::Method;
use crate::share::Work;

/// Strides count elements, and may be anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub data: *const f32,
    pub batch: isize,
    pub row: isize,
    pub column: isize,
}

impl Matrix {
    /// The matrix that starts at this element.
    fn from(self, row: usize, column: usize) -> Matrix {
        Matrix { data: self.data.wrapping_offset(row as isize * self.row + column as isize * self.column), ..self }
    }

    fn item(self, item: usize) -> Matrix {
        Matrix { data: self.data.wrapping_offset(item as isize * self.batch), ..self }
    }

    fn transposed(self) -> Matrix {
        Matrix { row: self.column, column: self.row, ..self }
    }

    /// Both must cover that many rows and columns, and not overlap.
    unsafe fn copy_to(self, target: Matrix, rows: usize, columns: usize) {
        for row in 0..rows {
            for column in 0..columns {
                // SAFETY: as the caller promises.
                unsafe { *target.from(row, column).data.cast_mut() = *self.from(row, column).data };
            }
        }
    }

    fn dense(data: *const f32, row: usize) -> Matrix {
        Matrix { data, batch: 0, row: row as isize, column: 1 }
    }
}

/// `out = left @ right + addend`, for each item of a batch. Any size may be zero.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Matrix,
    pub right: Matrix,
    pub addend: Option<Matrix>,
    /// Is written. Its column stride is one, unless it has one column.
    pub out: Matrix,
}

// SAFETY: it is only addresses. `multiply` gives each thread its own part of the output.
unsafe impl Sync for Product {}

/// A rectangle of one item's output.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Block {
    item: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Calls its second argument once with each number below its first, and returns when all those calls have.
pub type ParallelFor<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// The caller's threads.
#[derive(Clone, Copy)]
pub struct Pool<'a> {
    pub threads: usize,
    pub run: ParallelFor<'a>,
}

impl Pool<'_> {
    pub const SERIAL: Pool<'static> = Pool { threads: 1, run: &|tasks, task| (0..tasks).for_each(task) };
}

/// Reports finished rows and columns, counted from the start of a part.
type Finished<'a> = &'a dyn Fn(Range<usize>, Range<usize>);

impl Product {
    fn part(&self, block: &Block) -> Product {
        let (row, column) = (block.rows.start, block.columns.start);
        Product {
            batches: 1,
            rows: block.rows.len(),
            columns: block.columns.len(),
            depth: self.depth,
            left: self.left.item(block.item).from(row, 0),
            right: self.right.item(block.item).from(0, column),
            addend: self.addend.map(|addend| addend.item(block.item).from(row, column)),
            out: self.out.item(block.item).from(row, column),
        }
    }

    fn transposed(&self) -> Product {
        Product {
            rows: self.columns,
            columns: self.rows,
            left: self.right.transposed(),
            right: self.left.transposed(),
            addend: self.addend.map(Matrix::transposed),
            out: self.out.transposed(),
            ..*self
        }
    }
}

impl Kernels {
    /// `tuning` is one of [`Product::tunings`]. Any other leaves the choice of a method to the rules.
    ///
    /// # Safety
    /// Every element of each matrix must be valid. `out` must overlap neither itself nor an operand, except that
    /// it may be the same matrix as `addend`.
    pub unsafe fn multiply(&self, product: &Product, pool: Pool<'_>, tuning: Option<u8>) {
        let product = &product.oriented();
        let tuned = tuning.and_then(|tuning| self.tuned(product, tuning));
        let (kernels, method) =
            tuned.as_ref().map_or_else(|| (self, product.method(self)), |tuned| (&tuned.0, tuned.1));
        let Product { batches, rows, columns, depth, .. } = *product;
        let work = Work { batches, rows, columns, units: [microkernels::ROWS, self.lanes], row_weight: 1, depth };
        let work = if method == Method::Dots { work.of_dots() } else { work };
        let panel = (method == Method::Blocked).then(|| kernels.panel_width());
        // SAFETY: each part lies within the caller's matrices, and no other thread has its output.
        work.share_columns(pool, panel.or(Some(LEAST_TAKEN)), &|block, columns| unsafe {
            let part = product.part(&block);
            let pieces = std::iter::from_fn(|| columns.take(usize::MAX));
            let pieces = pieces.map(|columns| part.part(&Block { item: 0, rows: 0..part.rows, columns }));
            match method {
                Method::Blocked => blocked::multiply_columns(kernels, &part, columns, false, &|_, _| {}),
                Method::Streamed => pieces.for_each(|piece| blocked::multiply(kernels, &piece, true, &|_, _| {})),
                Method::Dots => pieces.for_each(|piece| dots::multiply(kernels, &Narrow::of(&piece), piece.addend)),
                Method::Swapped => pieces.for_each(|piece| swapped::multiply(kernels, &piece)),
            }
        });
    }
}

/// Columns that a thread takes at once, where each piece is a product of its own that packs `left` again.
const LEAST_TAKEN: usize = 96;

fn pieces_of(range: &Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
    let start = range.start;
    pieces(range.len(), length).map(move |piece| start + piece.start..start + piece.end)
}

/// `0..total` in pieces of `length`, the last perhaps shorter.
fn pieces(total: usize, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece = move |start: usize| (start < total).then(|| start..total.min(start + length));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

/// A multiple of `unit` that cuts `total` as evenly as it can into the fewest pieces of about `most`.
fn even_length(total: usize, most: usize, unit: usize) -> usize {
    if total <= most { total.max(1) } else { total.div_ceil(total.div_ceil(most)) }.next_multiple_of(unit)
}
