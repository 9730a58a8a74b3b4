//! Products with few rows or few columns, as dot products. The large operand is read once, in place.

use crate::microkernels::{DOT_COLUMNS, Tile};
use crate::packing::Panels;
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Matrix, Product, pieces};

/// Up to this many rows, adding up lanes costs less than transposing `right`.
pub const FEW: usize = 8;
/// The most of the depth that is summed at once, which bounds both the copies and the rounding error.
const BLOCK_DEPTH: usize = 4096;

/// `rows` rows of `matrix` with unit column stride, and the copy if that took one.
unsafe fn along_rows(
    kernels: &Kernels,
    matrix: Matrix,
    rows: usize,
    columns: usize,
    purpose: Purpose,
) -> (Matrix, Option<Workspace>) {
    if matrix.column == 1 {
        return (matrix, None);
    }
    let width = columns.next_multiple_of(kernels.lanes);
    let mut copy = Workspace::new(purpose, rows * width);
    let panels = Panels { data: copy.floats(), rows, width };
    // SAFETY: the caller's matrix has these rows and columns, and the copy has room.
    unsafe { (kernels.pack)(matrix, columns, panels) };
    (panels.panel(0), Some(copy))
}

/// # Safety
/// As [`Kernels::multiply`], for one item whose depth is not zero.
pub unsafe fn multiply(kernels: &Kernels, product: &Product) {
    let Product { rows, columns, out, .. } = *product;
    for depth in pieces(product.depth, BLOCK_DEPTH) {
        let (left, right) = (product.left.from(0, depth.start), product.right.from(depth.start, 0));
        let addend = if depth.start == 0 { product.addend } else { Some(out) };
        // SAFETY: each tile lies within the product, and the copies live to the end of the block.
        unsafe {
            let (left, _left_copy) = along_rows(kernels, left, rows, depth.len(), Purpose::Left);
            let (right, _right_copy) = along_rows(kernels, right.transposed(), columns, depth.len(), Purpose::Right);
            for columns in pieces(columns, DOT_COLUMNS) {
                for rows in pieces(rows, kernels.inner.len()) {
                    kernels.inner[rows.len() - 1](&Tile {
                        depth: depth.len(),
                        columns: columns.len(),
                        left: left.from(rows.start, 0),
                        right: right.transposed().from(0, columns.start),
                        addend: addend.map(|addend| addend.from(rows.start, columns.start)),
                        out: out.from(rows.start, columns.start),
                    });
                }
            }
        }
    }
}
