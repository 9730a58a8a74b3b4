//! Copies a block of any strides into rows of whole vectors.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use crate::Matrix;
use crate::microkernels::ROWS;
use crate::simd::Vector;

/// Reordering 3 x 3 filters is common enough to get code without branches.
const TAPS: usize = 9;

/// Where [`pack`] writes: panels of `width` columns, each with all the rows, one after another.
#[derive(Clone, Copy)]
pub struct Panels {
    pub data: *mut f32,
    pub rows: usize,
    /// A whole number of vectors.
    pub width: usize,
}

impl Panels {
    pub fn panel(self, panel: usize) -> Matrix {
        Matrix::dense(self.data.wrapping_add(panel * self.rows * self.width), self.width)
    }
}

/// The last vector of each row is filled with zeros. `N` is `V::LANES`.
#[inline(always)]
pub unsafe fn pack<V: Vector, const N: usize>(source: Matrix, columns: usize, panels: Panels) {
    /// Rows that are copied to one panel before the next, so that reads run along the source's rows.
    const BAND: usize = 8;
    let Panels { rows, width, .. } = panels;
    let band = if source.column == 1 { BAND } else { rows.max(1) };
    for top in (0..rows).step_by(band) {
        for (panel, first) in (0..columns).step_by(width).enumerate() {
            let (source, target) = (source.from(top, first), panels.panel(panel).from(top, 0));
            let (rows, columns) = (band.min(rows - top), width.min(columns - first));
            // SAFETY: the caller's source and panels cover these rows and columns.
            unsafe {
                match source {
                    Matrix { column: 1, .. } => copy_rows::<V>(source, target, rows, columns),
                    Matrix { row: 1, .. } => transpose::<V, N>(source, target, rows, columns, true, None),
                    _ => {
                        target.data.cast_mut().write_bytes(0, rows * width);
                        source.copy_to(target, rows, columns);
                    }
                }
            }
        }
    }
}

/// Copies strips of [`ROWS`] rows one after another, each a column at a time, so that a strip fills few cache lines.
pub unsafe fn pack_strips(source: Matrix, rows: usize, depth: usize, target: *mut f32) {
    let whole = if source.row == 1 { rows / ROWS } else { 0 };
    // SAFETY: the caller's source covers these rows and this depth, and its target has room for whole strips.
    unsafe {
        for step in 0..depth {
            let (from, to) = (source.from(0, step).data.cast::<[f32; ROWS]>(), target.cast::<[f32; ROWS]>().add(step));
            (0..whole).for_each(|strip| *to.add(strip * depth) = *from.add(strip));
        }
        for top in (whole * ROWS..rows).step_by(ROWS) {
            let strip = Matrix::dense(target.add(top * depth), ROWS);
            source.from(top, 0).transposed().copy_to(strip, depth, ROWS.min(rows - top));
        }
    }
}

#[inline(always)]
unsafe fn copy_rows<V: Vector>(source: Matrix, target: Matrix, rows: usize, columns: usize) {
    for row in 0..rows {
        let (from, to) = (source.from(row, 0).data, target.from(row, 0).data.cast_mut());
        for first in (0..columns).step_by(V::LANES) {
            // SAFETY: the target's rows are whole vectors.
            unsafe { V::load_first(from.add(first), V::LANES.min(columns - first)).store(to.add(first)) };
        }
    }
}

/// Copies a source of unit row stride to a target of unit column stride, which is also the addend's.
/// With `padded`, the target's last vector is filled with zeros.
#[inline(always)]
pub unsafe fn transpose<V: Vector, const N: usize>(
    source: Matrix,
    target: Matrix,
    rows: usize,
    columns: usize,
    padded: bool,
    addend: Option<Matrix>,
) {
    for first in (0..columns).step_by(N) {
        for top in (0..rows).step_by(N) {
            let (source, target) = (source.from(top, first), target.from(top, first));
            let addend = addend.map(|addend| addend.from(top, first));
            let (rows, columns) = (N.min(rows - top), N.min(columns - first));
            // SAFETY: the square is cut off at the edges of the caller's matrices.
            unsafe {
                if rows == N && columns == N {
                    transpose_square::<V, N>(source, target, [N, N, N], addend);
                } else if N > TAPS && [rows, columns] == [TAPS, N] {
                    transpose_square::<V, N>(source, target, [TAPS, N, N], addend);
                } else if N > TAPS && [rows, columns] == [N, TAPS] && !padded {
                    transpose_square::<V, N>(source, target, [N, TAPS, TAPS], addend);
                } else {
                    transpose_square::<V, N>(source, target, [rows, columns, if padded { N } else { columns }], addend);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn transpose_square<V: Vector, const N: usize>(
    source: Matrix,
    target: Matrix,
    [rows, columns, stored_columns]: [usize; 3],
    addend: Option<Matrix>,
) {
    // SAFETY: no lane past `rows` or `columns` is read, and none past `stored_columns` is written.
    unsafe {
        let mut square = [V::splat(0.0); N];
        for column in 0..N {
            if column < columns {
                square[column] = V::load_first(source.from(0, column).data, rows);
            }
        }
        V::transpose(&mut square);
        for row in 0..N {
            if row < rows {
                let mut values = square[row];
                if let Some(addend) = addend {
                    values = values.add(V::load_first(addend.from(row, 0).data, columns));
                }
                values.store_first(target.from(row, 0).data.cast_mut(), stored_columns);
            }
        }
    }
}
