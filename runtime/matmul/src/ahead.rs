//! Prefetches the next block of an operand, a few lines at a time, while the current one is multiplied.
//!
//! Weights are cold in a real step. Without this a thread would take turns at waiting for memory and at working.

use crate::simd::prefetch;
use crate::{Matrix, Operand};

const LINE: usize = 64;

pub struct Ahead {
    /// The start of the current run of consecutive elements.
    run: *const u8,
    run_stride: isize,
    run_bytes: usize,
    offset: usize,
    lines_left: usize,
    lines_per_turn: usize,
}

impl Ahead {
    pub const NOTHING: Ahead =
        Ahead { run: std::ptr::null(), run_stride: 0, run_bytes: 0, offset: 0, lines_left: 0, lines_per_turn: 0 };

    /// Covers the block in about `turns` calls of [`Ahead::turn`].
    pub fn new(block: Matrix, rows: usize, columns: usize, turns: usize) -> Ahead {
        Ahead::of(Operand::floats(block), rows, columns, turns)
    }

    #[inline]
    pub fn of(block: Operand, rows: usize, columns: usize, turns: usize) -> Ahead {
        let (runs, run_stride, length) = match block {
            Operand { column: 1, row, .. } if row == columns as isize => (1, 0, rows * columns),
            Operand { column: 1, .. } => (rows, block.row, columns),
            Operand { row: 1, .. } => (columns, block.column, rows),
            _ => return Ahead::NOTHING,
        };
        let run_bytes = block.data.addr() % LINE + length * block.element.bytes();
        let lines_left = runs * run_bytes.div_ceil(LINE);
        Ahead {
            run: block.data.wrapping_sub(block.data.addr() % LINE),
            run_stride: run_stride.wrapping_mul(block.element.bytes() as isize),
            run_bytes,
            offset: 0,
            lines_left,
            lines_per_turn: lines_left.div_ceil(turns.max(1)),
        }
    }

    #[inline(always)]
    pub fn turn(&mut self) {
        if self.lines_left == 0 {
            return;
        }
        let lines = self.lines_per_turn.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            prefetch(self.run.wrapping_add(self.offset));
            self.offset += LINE;
            if self.offset >= self.run_bytes {
                (self.run, self.offset) = (self.run.wrapping_offset(self.run_stride), 0);
            }
        }
    }
}
