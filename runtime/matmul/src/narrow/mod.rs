//! Products of half types and of bytes, which are summed in 32 bits. No operand is ever widened whole.

mod blocked;
pub mod elements;
pub mod words;

use std::sync::LazyLock;

use self::elements::{Element, Operand};
use crate::dots::{self, FEW};
use crate::microkernels::ROWS;
use crate::remaining::Remaining;
use crate::share::Work;
use crate::workspace::{Purpose, Workspace};
use crate::{Block, Kernels, LEAST_TAKEN, Matrix, Pool, Product, even_length, pieces, swapped};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sums {
    Floats,
    /// Floats too, where bfloat16 holds every element exactly.
    OfBf16,
    /// Both operands are [`Element::I8`], and `out` holds `i32`.
    Integers,
}

/// `out = left @ right`, for each item of a batch. Only the depth may not be zero.
#[derive(Clone, Copy, Debug)]
pub struct Narrow {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Operand,
    pub right: Operand,
    pub sums: Sums,
    /// Is written. Its column stride is one, unless it has one column.
    pub out: Matrix,
}

// SAFETY: it is only addresses. `multiply_narrow` gives each thread its own part of the output.
unsafe impl Sync for Narrow {}

impl Narrow {
    /// All but its addend.
    pub(crate) fn of(&Product { batches, rows, columns, depth, left, right, out, .. }: &Product) -> Narrow {
        let (left, right) = (Operand::floats(left), Operand::floats(right));
        Narrow { batches, rows, columns, depth, left, right, sums: Sums::Floats, out }
    }

    fn part(&self, block: &Block) -> Narrow {
        let (row, column) = (block.rows.start, block.columns.start);
        Narrow {
            batches: 1,
            rows: block.rows.len(),
            columns: block.columns.len(),
            left: self.left.item(block.item).from(row, 0),
            right: self.right.item(block.item).from(0, column),
            out: self.out.item(block.item).from(row, column),
            ..*self
        }
    }

    fn transposed(&self) -> Narrow {
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Narrow { rows: self.columns, columns: self.rows, left, right, out: self.out.transposed(), ..*self }
    }
}

impl Kernels {
    /// Kernels for pairs of bfloat16, where they are faster than widening. Intel's processors run that instruction at
    /// no more than float32's rate.
    pub fn for_bf16_pairs() -> Option<&'static Kernels> {
        static PAIRS: LazyLock<Option<&Kernels>> = LazyLock::new(|| {
            crate::simd::bf16_pairs().into_iter().find(|kernels| kernels.is_right(Element::Bf16, Sums::OfBf16))
        });
        *PAIRS
    }

    pub fn for_integers() -> Option<&'static Kernels> {
        static INTEGERS: LazyLock<Option<&Kernels>> = LazyLock::new(|| {
            crate::simd::integers().into_iter().find(|kernels| kernels.is_right(Element::I8, Sums::Integers))
        });
        *INTEGERS
    }

    /// The fastest for these sums. `None` only for integers.
    pub fn for_sums(sums: Sums) -> Option<&'static Kernels> {
        match sums {
            Sums::Floats => Some(Kernels::best()),
            Sums::OfBf16 => Kernels::for_bf16_pairs().or(Some(Kernels::best())),
            Sums::Integers => Kernels::for_integers(),
        }
    }

    /// Multiplies small whole numbers, whose sums are exact. Few machines have these instructions for tests to run on.
    fn is_right(&self, element: Element, sums: Sums) -> bool {
        const SIZE: usize = 71;
        let number = |at: usize| (at * 37 % 251) as u8 as i8;
        let bytes = |at| match element {
            Element::I8 => vec![number(at) as u8],
            _ => ((f32::from(number(at)).to_bits() >> 16) as u16).to_ne_bytes().to_vec(),
        };
        let (operand, mut out) = ((0..SIZE * SIZE).flat_map(bytes).collect::<Vec<u8>>(), vec![0.0_f32; SIZE * SIZE]);
        let left = Operand { data: operand.as_ptr(), element, batch: 0, row: SIZE as isize, column: 1 };
        let (rows, columns, depth, target) = (SIZE, SIZE, SIZE, Matrix::dense(out.as_mut_ptr(), SIZE));
        let product = Narrow { batches: 1, rows, columns, depth, left, right: left, sums, out: target };
        // SAFETY: all three are dense squares, and the allocator aligns them.
        unsafe { self.multiply_narrow(&product, Pool::SERIAL) };
        out.iter().enumerate().all(|(at, sum)| {
            let term = |step| i32::from(number(at / SIZE * SIZE + step)) * i32::from(number(step * SIZE + at % SIZE));
            (0..SIZE).map(term).sum::<i32>() == if sums == Sums::Integers { sum.to_bits() as i32 } else { *sum as i32 }
        })
    }

    /// # Safety
    /// Every element of each matrix must be valid, and `out` must overlap neither itself nor an operand. These must be
    /// kernels for the product's sums.
    pub unsafe fn multiply_narrow(&self, product: &Narrow, pool: Pool<'_>) {
        let product = &if product.columns == 1 && product.out.row == 1 { product.transposed() } else { *product };
        let Narrow { batches, rows, columns, depth, right, .. } = *product;
        let is_dots = right.row == 1 && (rows <= 2 || rows <= FEW && depth >= 4 * self.lanes);
        let fills_vectors = rows.next_multiple_of(self.lanes) <= 2 * rows;
        let is_swapped =
            right.row == 1 && rows <= swapped::MOST_ROWS && fills_vectors && columns.min(depth) >= 4 * rows;
        let is_streamed = blocked::streams(self, product);
        let work = Work { batches, rows, columns, units: [ROWS, self.lanes], row_weight: 1, depth };
        let work = if is_dots { work.of_dots() } else { work };
        let panel = if is_dots || is_swapped { LEAST_TAKEN } else { self.panel_width() };
        // SAFETY: each part lies within the caller's matrices, and no other thread has its output.
        work.share_columns(pool, Some(panel), &|block, columns| unsafe {
            let part = product.part(&block);
            let pieces = std::iter::from_fn(|| columns.take(usize::MAX));
            let pieces = pieces.map(|columns| part.part(&Block { item: 0, rows: 0..part.rows, columns }));
            match (is_dots, is_swapped) {
                (true, _) => pieces.for_each(|piece| dots::multiply(self, &piece, None)),
                (_, true) => pieces.for_each(|piece| self.multiply_swapped(&piece)),
                _ => blocked::multiply(self, &part, columns, is_streamed, &|_, _| {}),
            }
        });
    }

    /// As [`swapped::multiply`]: the weights become the operand that needs no transposing.
    unsafe fn multiply_swapped(&self, product: &Narrow) {
        let (rows, pitch) = (product.rows, product.rows.next_multiple_of(self.lanes));
        let block_columns = even_length(product.columns, swapped::RESULT_FLOATS / pitch, self.lanes);
        let mut workspace = Workspace::new(Purpose::Out, block_columns * pitch);
        let result = Matrix::dense(workspace.floats(), pitch);
        for columns in pieces(product.columns, block_columns) {
            let part = product.part(&Block { item: 0, rows: 0..rows, columns });
            // SAFETY: the part lies within the product, and the workspace has room for its transposed result.
            unsafe {
                blocked::multiply(
                    self,
                    &Narrow { out: result, ..part.transposed() },
                    &Remaining::all(rows),
                    false,
                    &|done, across| {
                        let source = result.transposed().from(across.start, done.start);
                        (self.transpose)(
                            source,
                            part.out.from(across.start, done.start),
                            across.len(),
                            done.len(),
                            None,
                        );
                    },
                );
            }
        }
    }
}
