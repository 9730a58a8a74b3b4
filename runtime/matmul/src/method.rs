//! Chooses how to multiply: by rules, or as timing has found best.

use crate::narrow::words::Format;
use crate::{Kernels, Product, dots, microkernels, swapped};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Packs panels of `right`, and multiplies them by strips of `left`.
    Blocked,
    /// The same without packing, where `right` is used too few times to pay for it.
    Streamed,
    /// Dot products along the depth, for few rows or few columns.
    Dots,
    /// The transposed product, which packs a small `left` rather than a large transposed `right`.
    Swapped,
}

/// A method, with the depth and the size of its blocks in quarters of the usual ones.
const CANDIDATES: [(Method, usize, usize); 10] = [
    (Method::Blocked, 4, 4),
    (Method::Blocked, 2, 4),
    (Method::Blocked, 8, 4),
    (Method::Blocked, 2, 2),
    (Method::Blocked, 4, 1),
    (Method::Blocked, 4, 6),
    (Method::Streamed, 4, 4),
    (Method::Dots, 4, 4),
    (Method::Swapped, 4, 4),
    (Method::Swapped, 8, 4),
];

impl Product {
    /// One column is one row of the transposed product, and the vectors run along rows.
    pub(crate) fn oriented(&self) -> Product {
        if self.columns == 1 && self.out.row == 1 { self.transposed() } else { *self }
    }

    pub(crate) fn method(&self, kernels: &Kernels) -> Method {
        let Product { rows, columns, depth, left, right, .. } = *self;
        let fills_vectors = rows.next_multiple_of(kernels.lanes) * 7 <= rows * 8;
        if depth == 0 || kernels.format != Format::Float {
            Method::Blocked
        } else if right.row == 1 && (rows <= 2 || rows <= dots::FEW && depth >= 4 * kernels.lanes)
            || left.column == 1 && columns <= kernels.lanes / 4 && depth >= kernels.lanes
        {
            Method::Dots
        } else if right.column == 1 && rows <= 2 * microkernels::ROWS {
            Method::Streamed
        } else if right.row == 1 && rows <= swapped::MOST_ROWS && fills_vectors && columns.min(depth) >= 4 * rows {
            Method::Swapped
        } else {
            Method::Blocked
        }
    }

    fn allows(&self, method: Method) -> bool {
        let Product { rows, columns, depth, right, .. } = *self;
        match method {
            Method::Blocked => true,
            Method::Streamed => depth > 0 && right.column == 1 && rows <= 8 * microkernels::ROWS,
            Method::Dots => depth > 0 && rows.min(columns) <= 4 * dots::FEW,
            Method::Swapped => depth > 0 && rows <= 4 * swapped::MOST_ROWS,
        }
    }

    /// What [`Kernels::multiply`] can be told to use in place of its rules.
    pub fn tunings(&self) -> impl Iterator<Item = u8> + use<> {
        let product = self.oriented();
        (0..CANDIDATES.len() as u8).filter(move |tuning| product.allows(CANDIDATES[usize::from(*tuning)].0))
    }
}

impl Kernels {
    /// `None` if the tuning does not suit the product.
    pub(crate) fn tuned(&self, product: &Product, tuning: u8) -> Option<(Kernels, Method)> {
        let &(method, depth, floats) = CANDIDATES.get(usize::from(tuning)).filter(|it| product.allows(it.0))?;
        let (block_depth, block_floats) = (self.block_depth * depth / 4, self.block_floats * floats / 4);
        Some((Kernels { block_depth, block_floats, ..*self }, method))
    }
}
