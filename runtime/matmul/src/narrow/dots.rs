//! Few rows times a transposed matrix, as in decoding. The weights are read once, in their own type.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use super::elements::{Operand, Stored, with_stored};
use super::words::{Conversion, Format, load};
use super::{Narrow, Sums};
use crate::microkernels::DOT_COLUMNS;
use crate::simd::{Vector, prefetch};
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Matrix, pieces};

/// The most of the depth that is summed at once, which bounds both the copy and the rounding error.
const BLOCK_DEPTH: usize = 4096;
/// How far ahead of the present columns memory is asked for, in bytes.
const LEAD: usize = 4 << 10;

/// Both operands have a row for each dot product's side, with unit stride along the depth.
pub struct Dots {
    /// Words, with zeros up to a whole vector.
    left: Matrix,
    right: Operand,
    rows: usize,
    columns: usize,
    depth: usize,
    sums: Sums,
    out: Matrix,
    accumulates: bool,
}

/// # Safety
/// As [`Kernels::multiply_narrow`], for one item whose `right` has unit row stride.
pub unsafe fn multiply(kernels: &Kernels, product: &Narrow) {
    let Narrow { rows, columns, sums, out, .. } = *product;
    let format = if sums == Sums::Integers { Format::I16Pair } else { Format::Float };
    for span in pieces(product.depth, BLOCK_DEPTH) {
        let (depth, pitch) = (span.len(), span.len().next_multiple_of(kernels.lanes));
        let mut copy = Workspace::new(Purpose::Left, rows * pitch);
        let left = Matrix::dense(copy.floats(), pitch);
        // SAFETY: the span lies within the product, and the copy has room.
        unsafe {
            for row in 0..rows {
                left.from(row, pitch - kernels.lanes).data.cast_mut().write_bytes(0, kernels.lanes);
                // One row at a time, the target's own row stride plays no part.
                let source = Operand { row: 0, ..product.left.from(row, span.start) };
                (kernels.convert)(&Conversion { source, rows: 1, depth, format, target: left.from(row, 0) });
            }
            let right = product.right.from(span.start, 0).transposed();
            (kernels.narrow_dots)(&Dots { left, right, rows, columns, depth, sums, out, accumulates: span.start > 0 });
        }
    }
}

impl Dots {
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            match self.sums {
                Sums::Integers => self.integers(),
                Sums::Floats | Sums::OfBf16 => with_stored!(self.right.element, S => self.floats::<V, S>()),
            }
        }
    }

    #[inline(always)]
    unsafe fn integers(&self) {
        for (column, row) in (0..self.columns).flat_map(|column| (0..self.rows).map(move |row| (column, row))) {
            // SAFETY: both rows have the whole depth, and the element lies within the output.
            unsafe {
                let left = std::slice::from_raw_parts(self.left.from(row, 0).data.cast::<i16>(), self.depth);
                let right = std::slice::from_raw_parts(self.right.from(column, 0).data.cast::<i8>(), self.depth);
                let sum: i32 = left.iter().zip(right).map(|(left, right)| i32::from(*left) * right.integer()).sum();
                let out = self.out.from(row, column).data.cast_mut().cast::<i32>();
                *out = sum.wrapping_add(if self.accumulates { *out } else { 0 });
            }
        }
    }

    #[inline(always)]
    unsafe fn floats<V: Vector, S: Stored>(&self) {
        let block = DOT_COLUMNS * self.right.row.unsigned_abs().max(1) * size_of::<S>();
        let lead = LEAD.next_multiple_of(block);
        for columns in pieces(self.columns, DOT_COLUMNS) {
            // Missing columns repeat the last, and are not stored.
            let start = |column: usize| self.right.from((columns.start + column).min(columns.end - 1), 0).data.cast();
            let starts = [start(0), start(1), start(2), start(3)];
            for rows in pieces(self.rows, 2) {
                let (left, out) = (self.left.from(rows.start, 0), self.out.from(rows.start, columns.start));
                // SAFETY: these rows and columns lie within the product.
                unsafe {
                    match rows.len() {
                        1 => self.tile::<V, S, 1>(left, starts, lead, out, columns.len()),
                        _ => self.tile::<V, S, 2>(left, starts, lead, out, columns.len()),
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, S: Stored, const R: usize>(
        &self,
        left: Matrix,
        starts: [*const S; DOT_COLUMNS],
        lead: usize,
        out: Matrix,
        columns: usize,
    ) {
        let (depth, line) = (self.depth, 64 / size_of::<S>());
        // SAFETY: whole vectors are read within the depth, and its rest through a copy.
        unsafe {
            let mut sums = [[V::splat(0.0); DOT_COLUMNS]; R];
            let (lines, whole) = (depth - depth % line, depth - depth % V::LANES);
            for first in (0..lines).step_by(line) {
                starts.iter().for_each(|start| prefetch(start.add(first).cast::<u8>().wrapping_add(lead)));
                for vector in 0..line / V::LANES {
                    let step = first + vector * V::LANES;
                    add_products::<V, S, R>(&mut sums, left.from(0, step), starts, step);
                }
            }
            for step in (lines..whole).step_by(V::LANES) {
                add_products::<V, S, R>(&mut sums, left.from(0, step), starts, step);
            }
            if whole < depth {
                let mut rests = [[S::default(); 16]; DOT_COLUMNS];
                for column in 0..DOT_COLUMNS {
                    rests[column].as_mut_ptr().copy_from_nonoverlapping(starts[column].add(whole), depth - whole);
                }
                add_products::<V, S, R>(&mut sums, left.from(0, whole), rests.each_ref().map(|it| it.as_ptr()), 0);
            }
            for row in 0..R {
                let (mut totals, place) = (V::sum_each(sums[row]), out.from(row, 0).data.cast_mut());
                if self.accumulates {
                    totals = totals.add(V::load_first(place, columns));
                }
                totals.store_first(place, columns);
            }
        }
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, S: Stored, const R: usize>(
    sums: &mut [[V; DOT_COLUMNS]; R],
    left: Matrix,
    starts: [*const S; DOT_COLUMNS],
    step: usize,
) {
    for column in 0..DOT_COLUMNS {
        // SAFETY: the caller's operands cover a vector from here.
        unsafe {
            let down = load::<V, S>(starts[column].add(step));
            for row in 0..R {
                sums[row][column] = V::load(left.from(row, 0).data).mul_add(down, sums[row][column]);
            }
        }
    }
}
