//! Products with few rows or few columns, as dot products. The large operand is read once, in place, in its own type.
//!
//! The four columns that are summed together come from four quarters of the matrix. Each is then one long stream, which
//! the processor fetches ahead by itself. Prefetch instructions would only halve the rate.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use crate::narrow::elements::{Stored, with_stored};
use crate::narrow::words::{Conversion, Format, load};
use crate::simd::Vector;
use crate::workspace::{Purpose, Workspace};
use crate::{Element, Kernels, Matrix, Narrow, Operand, Sums, pieces};

/// Up to this many rows, adding up lanes costs less than transposing `right`.
pub const FEW: usize = 8;
/// Columns that are summed together.
pub const STREAMS: usize = 4;
/// The most of the depth that is summed at once, which bounds both the copies and the rounding error.
const BLOCK_DEPTH: usize = 4096;

/// Both operands have a row for each side of a dot product, with unit stride along the depth.
pub struct Dots {
    /// Floats, or pairs of `i16`.
    left: Matrix,
    right: Operand,
    rows: usize,
    columns: usize,
    depth: usize,
    sums: Sums,
    addend: Option<Matrix>,
    out: Matrix,
}

/// `rows` rows as words with unit column stride, and the copy if that took one.
unsafe fn along_rows(
    kernels: &Kernels,
    source: Operand,
    [rows, depth]: [usize; 2],
    format: Format,
    purpose: Purpose,
) -> (Matrix, Option<Workspace>) {
    if let Some(words) = format.in_place(source, depth).filter(|words| words.column == 1) {
        return (words, None);
    }
    let mut copy = Workspace::new(purpose, rows * depth);
    let target = Matrix::dense(copy.floats(), depth);
    for row in 0..rows {
        let (source, target) = (Operand { row: 0, ..source.from(row, 0) }, target.from(row, 0));
        // SAFETY: the caller's matrix has this row, and the copy has room.
        unsafe { (kernels.convert)(&Conversion { source, rows: 1, depth, format, target }) };
    }
    (target, Some(copy))
}

/// # Safety
/// As [`Kernels::multiply_narrow`], for one item. Integers need a `right` of unit row stride, and no addend.
pub unsafe fn multiply(kernels: &Kernels, product: &Narrow, addend: Option<Matrix>) {
    let Narrow { rows, columns, sums, out, .. } = *product;
    let format = if sums == Sums::Integers { Format::I16Pair } else { Format::Float };
    for span in pieces(product.depth, BLOCK_DEPTH) {
        let (depth, addend) = (span.len(), if span.start == 0 { addend } else { Some(out) });
        let (left, right) = (product.left.from(0, span.start), product.right.from(span.start, 0).transposed());
        // SAFETY: the span lies within the product, and the copies live to its end.
        unsafe {
            let (left, _left_copy) = along_rows(kernels, left, [rows, depth], format, Purpose::Left);
            let copy =
                (right.column != 1).then(|| along_rows(kernels, right, [columns, depth], format, Purpose::Right));
            let right = copy.as_ref().map_or(right, |(copy, _)| Operand::floats(*copy));
            (kernels.dots)(&Dots { left, right, rows, columns, depth, sums, addend, out });
        }
    }
}

impl Dots {
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            match (self.sums, self.right.element) {
                (Sums::Integers, Element::I8) => self.integers(),
                (_, element) => with_stored!(element, S => self.floats::<V, S>()),
            }
        }
    }

    #[inline(always)]
    unsafe fn integers(&self) {
        for column in 0..self.columns {
            for row in 0..self.rows {
                // SAFETY: both rows have the whole depth, and the element lies within the output.
                unsafe {
                    let left = std::slice::from_raw_parts(self.left.from(row, 0).data.cast::<i16>(), self.depth);
                    let right = std::slice::from_raw_parts(self.right.from(column, 0).data.cast::<i8>(), self.depth);
                    let sum: i32 =
                        left.iter().zip(right).map(|(left, right)| i32::from(*left) * i32::from(*right)).sum();
                    let out = self.out.from(row, column).data.cast_mut().cast::<i32>();
                    *out = sum.wrapping_add(if self.addend.is_some() { *out } else { 0 });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn floats<V: Vector, S: Stored>(&self) {
        let quarter = self.columns.div_ceil(STREAMS);
        for first in 0..quarter {
            for rows in pieces(self.rows, 2) {
                // SAFETY: these rows and columns lie within the product.
                unsafe {
                    match rows.len() {
                        1 => self.tile::<V, S, 1>(rows.start, first, quarter),
                        _ => self.tile::<V, S, 2>(rows.start, first, quarter),
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, S: Stored, const R: usize>(&self, top: usize, first: usize, quarter: usize) {
        let (depth, left, whole) = (self.depth, self.left.from(top, 0), self.depth - self.depth % V::LANES);
        // SAFETY: whole vectors are read within the depth, and its rest through a copy.
        unsafe {
            let mut starts = [std::ptr::null::<S>(); STREAMS];
            for stream in 0..STREAMS {
                // A missing column repeats the last, and is not stored.
                starts[stream] = self.right.from((first + stream * quarter).min(self.columns - 1), 0).data.cast();
            }
            let mut sums = [[V::splat(0.0); STREAMS]; R];
            for vector in 0..depth / V::LANES {
                let step = vector * V::LANES;
                add_products::<V, S, R>(&mut sums, left.from(0, step), starts, step, V::LANES);
            }
            if whole < depth {
                let mut rests = [[S::default(); 16]; STREAMS];
                for stream in 0..STREAMS {
                    rests[stream].as_mut_ptr().copy_from_nonoverlapping(starts[stream].add(whole), depth - whole);
                    starts[stream] = rests[stream].as_ptr();
                }
                add_products::<V, S, R>(&mut sums, left.from(0, whole), starts, 0, depth - whole);
            }
            for row in 0..R {
                let mut totals = [0.0; STREAMS];
                V::sum_each(sums[row]).store_first(totals.as_mut_ptr(), STREAMS);
                for stream in 0..STREAMS {
                    let (row, column) = (top + row, first + stream * quarter);
                    if column < self.columns {
                        let addend = self.addend.map(|addend| *addend.from(row, column).data);
                        *self.out.from(row, column).data.cast_mut() =
                            addend.map_or(totals[stream], |it| totals[stream] + it);
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, S: Stored, const R: usize>(
    sums: &mut [[V; STREAMS]; R],
    left: Matrix,
    starts: [*const S; STREAMS],
    step: usize,
    lanes: usize,
) {
    for stream in 0..STREAMS {
        // SAFETY: the caller's `starts` cover a vector from here, and its `left` these lanes.
        unsafe {
            let down = load::<V, S>(starts[stream].add(step));
            for row in 0..R {
                sums[row][stream] = V::load_first(left.from(row, 0).data, lanes).mul_add(down, sums[row][stream]);
            }
        }
    }
}
