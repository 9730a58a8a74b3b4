//! A short `left` times a large transposed `right`, as in a linear layer on one sentence.
//!
//! In the transposed product the weights are the operand that is read in place. Only `left` and the result,
//! which are small, get transposed.

use crate::workspace::{Purpose, Workspace};
use crate::{Block, Kernels, Matrix, Product, blocked, even_length, pieces};

pub const MOST_ROWS: usize = 128;
/// The most of the transposed result that is held at once.
pub const RESULT_FLOATS: usize = 128 << 10;

/// # Safety
/// As [`Kernels::multiply`], for one item.
pub unsafe fn multiply(kernels: &Kernels, product: &Product) {
    let (rows, pitch) = (product.rows, product.rows.next_multiple_of(kernels.lanes));
    let block_columns = even_length(product.columns, RESULT_FLOATS / pitch, kernels.lanes);
    let mut workspace = Workspace::new(Purpose::Out, block_columns * pitch);
    let result = Matrix::dense(workspace.floats(), pitch);
    for columns in pieces(product.columns, block_columns) {
        let part = product.part(&Block { item: 0, rows: 0..rows, columns });
        let mut addend = part.addend;
        // SAFETY: the part lies within the product, and the workspace has room for its transposed result.
        unsafe {
            if let Some(strided) = addend.filter(|addend| addend.column != 1) {
                strided.copy_to(part.out, rows, part.columns);
                addend = Some(part.out);
            }
            blocked::multiply(
                kernels,
                &Product { addend: None, out: result, ..part.transposed() },
                false,
                &|done, across| {
                    let (source, target) =
                        (result.transposed().from(across.start, done.start), part.out.from(across.start, done.start));
                    let addend = addend.map(|addend| addend.from(across.start, done.start));
                    (kernels.transpose)(source, target, across.len(), done.len(), addend);
                },
            );
        }
    }
}
