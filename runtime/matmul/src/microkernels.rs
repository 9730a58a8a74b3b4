//! The innermost loops, whose sums stay in registers. `simd` builds them for each instruction set.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]

use crate::Matrix;
use crate::ahead::Ahead;
use crate::simd::{Vector, prefetch};

/// Rows in a full tile.
pub const ROWS: usize = 6;
/// Steps along the depth between prefetches.
pub const TURN: usize = 16;
/// Steps along the depth in one pass of an unrolled loop.
pub const UNROLL: usize = 4;
/// Tiles with fewer rows are too rare to be worth the code.
pub const UNROLLED_ROWS: usize = 4;

/// A product small enough for registers.
pub struct Tile {
    pub depth: usize,
    pub columns: usize,
    pub left: Matrix,
    pub right: Matrix,
    pub addend: Option<Matrix>,
    pub out: Matrix,
}

/// Sums outer products. `right` has whole vectors in each row, and `addend` has unit column stride.
#[inline(always)]
pub unsafe fn outer<V: Vector, const R: usize, const W: usize>(tile: &Tile, ahead: &mut [Ahead; 2]) {
    let Tile { left, right, .. } = *tile;
    let panel = Matrix { row: (W * V::LANES) as isize, ..right };
    let is_packed = R >= UNROLLED_ROWS && right.row == panel.row;
    // Constant strides need no instructions of their own, which counts where another thread shares the core.
    // SAFETY: each call gets the caller's tile.
    unsafe {
        match left {
            Matrix { column: 1, .. } if is_packed => {
                sum_tile::<V, R, W, UNROLL>(&Tile { left: Matrix { column: 1, ..left }, right: panel, ..*tile }, ahead)
            }
            Matrix { row: 1, column, .. } if is_packed && column == ROWS as isize => {
                let left = Matrix::dense(left.data, ROWS).transposed();
                sum_tile::<V, R, W, UNROLL>(&Tile { left, right: panel, ..*tile }, ahead)
            }
            _ => sum_tile::<V, R, W, 1>(tile, ahead),
        }
    }
}

/// Adds `STEPS` outer products, and moves the operands past them.
#[inline(always)]
pub unsafe fn add_outer<V: Vector, const R: usize, const W: usize, const STEPS: usize>(
    sums: &mut [[V; W]; R],
    left: &mut Matrix,
    right: &mut Matrix,
) {
    for step in 0..STEPS {
        // SAFETY: the caller's operands cover these steps.
        unsafe {
            let mut across = [V::splat(0.0); W];
            for vector in 0..W {
                across[vector] = V::load(right.from(step, 0).data.add(vector * V::LANES));
            }
            for row in 0..R {
                let factor = V::splat(*left.from(row, step).data);
                for vector in 0..W {
                    sums[row][vector] = factor.mul_add(across[vector], sums[row][vector]);
                }
            }
        }
    }
    (*left, *right) = (left.from(0, STEPS), right.from(STEPS, 0));
}

#[inline(always)]
unsafe fn sum_tile<V: Vector, const R: usize, const W: usize, const STEPS: usize>(tile: &Tile, ahead: &mut [Ahead; 2]) {
    let Tile { depth, columns, mut left, mut right, addend, out } = *tile;
    // SAFETY: the caller's matrices cover `R` rows, and columns that end in the last of `W` vectors.
    unsafe {
        let mut sums = [[V::splat(0.0); W]; R];
        for turn in 0..depth / TURN {
            ahead[0].turn();
            ahead[1].turn();
            if turn < R {
                for vector in 0..W {
                    prefetch(out.from(turn, 0).data.wrapping_add(vector * V::LANES).cast());
                }
            }
            for _ in 0..TURN / STEPS {
                add_outer::<V, R, W, STEPS>(&mut sums, &mut left, &mut right);
            }
        }
        if !depth.is_multiple_of(TURN) {
            ahead[0].turn();
            ahead[1].turn();
            for _ in 0..depth % TURN {
                add_outer::<V, R, W, 1>(&mut sums, &mut left, &mut right);
            }
        }
        let last_lanes = columns - (W - 1) * V::LANES;
        for row in 0..R {
            for vector in 0..W {
                let lanes = if vector + 1 < W { V::LANES } else { last_lanes };
                let mut sum = sums[row][vector];
                if let Some(addend) = addend {
                    sum = sum.add(V::load_first(addend.from(row, 0).data.add(vector * V::LANES), lanes));
                }
                sum.store_first(out.from(row, 0).data.add(vector * V::LANES).cast_mut(), lanes);
            }
        }
    }
}
