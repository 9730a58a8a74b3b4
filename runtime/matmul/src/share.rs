//! Cuts a product into parts for threads.

use std::ops::Range;

use crate::microkernels::ROWS;
use crate::{Block, Pool};

/// Multiplications that pay for waking a thread.
pub const WORK_PER_THREAD: usize = 400 << 10;
/// Each part fetches and packs its own columns of `right`, at about the cost of this many more rows.
const ROWS_OF_OVERHEAD: usize = 16;
/// Likewise it fetches its own rows of `left`. That costs more, as they were mostly just written by other cores.
const COLUMNS_OF_OVERHEAD: usize = 48;

/// One of `parts` nearly equal ranges of `0..total`, which start at multiples of `unit`.
pub fn share(total: usize, unit: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| total.min(total.div_ceil(unit) * part / parts * unit);
    edge(part)..edge(part + 1)
}

/// An output to be shared out.
#[derive(Clone, Copy)]
pub struct Work {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    /// Parts start at multiples of these rows and columns.
    pub units: [usize; 2],
    /// The rows of a product that each row stands for.
    pub row_weight: usize,
    /// Multiplications for each element of that product.
    pub depth: usize,
}

impl Work {
    /// The same as dot products. With few rows those wait for memory, which each further core fetches faster.
    pub fn of_dots(self) -> Work {
        const ROWS_OF_READING: usize = 16;
        match self.rows {
            1..=ROWS_OF_READING => {
                Work { units: [self.rows, self.units[1]], row_weight: ROWS_OF_READING / self.rows, ..self }
            }
            _ => self,
        }
    }

    /// The parts down and across each item that leave the busiest thread with least to do.
    fn best_cut(&self, threads: usize) -> (usize, usize) {
        let [row_unit, column_unit] = self.units;
        let busiest = |&(down, across): &(usize, usize)| {
            let rows = self.rows.div_ceil(row_unit).div_ceil(down) * row_unit * self.row_weight + ROWS_OF_OVERHEAD;
            let columns = self.columns.div_ceil(column_unit).div_ceil(across) * column_unit + COLUMNS_OF_OVERHEAD;
            (self.batches * down * across).div_ceil(threads) * rows * columns
        };
        let cuts = (1..=threads).flat_map(|down| (1..=threads / down).map(move |across| (down, across)));
        cuts.min_by_key(busiest).unwrap_or((1, 1))
    }

    pub fn share(&self, pool: Pool<'_>, work: &(dyn Fn(Block) + Sync)) {
        let Work { batches, rows, columns, units, row_weight, depth } = *self;
        if rows == 0 || columns == 0 {
            return;
        }
        // With few rows the time goes on reading `right`.
        let effort = (batches * (rows * row_weight).max(ROWS) * columns).saturating_mul(depth.max(ROWS));
        let threads = pool.threads.min(effort / WORK_PER_THREAD);
        if threads <= 1 {
            return (0..batches).for_each(|item| work(Block { item, rows: 0..rows, columns: 0..columns }));
        }
        let (down, across) = self.best_cut(threads);
        (pool.run)(threads, &|thread| {
            for part in share(batches * down * across, 1, threads, thread) {
                let rows = share(rows, units[0], down, part / across % down);
                let columns = share(columns, units[1], across, part % across);
                if !rows.is_empty() && !columns.is_empty() {
                    work(Block { item: part / (down * across), rows, columns });
                }
            }
        });
    }
}
