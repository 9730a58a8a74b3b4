//! Cuts a product into parts for threads.

use std::ops::Range;

use crate::microkernels::ROWS;
use crate::remaining::Remaining;
use crate::{Block, Pool};

/// Multiplications that pay for waking a thread.
pub const WORK_PER_THREAD: usize = 400 << 10;
/// A thread with fewer than this is done before help would pay.
const WORK_TO_HELP_WITH: usize = 4 << 20;
/// How many neighbours a thread that is done looks at.
const MOST_HELPED: usize = 4;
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

    /// For work that gains nothing from being cut further.
    pub fn share(&self, pool: Pool<'_>, work: &(dyn Fn(Block) + Sync)) {
        self.share_columns(pool, None, &|block, _| work(block));
    }

    /// `work` takes the block's columns, counted from its first, from the second argument. With a `panel`, other
    /// threads may take some in multiples of that.
    pub fn share_columns(&self, pool: Pool<'_>, panel: Option<usize>, work: &(dyn Fn(Block, &Remaining) + Sync)) {
        let Work { batches, rows, columns, units, row_weight, depth } = *self;
        if rows == 0 || columns == 0 {
            return;
        }
        let alone = |block: Block| {
            let columns = Remaining::all(block.columns.len());
            (!block.rows.is_empty() && !block.columns.is_empty()).then(|| work(block, &columns));
        };
        // With few rows the time goes on reading `right`.
        let effort = (batches * (rows * row_weight).max(ROWS) * columns).saturating_mul(depth.max(ROWS));
        let threads = pool.threads.min(effort / WORK_PER_THREAD);
        if threads <= 1 {
            return (0..batches).for_each(|item| alone(Block { item, rows: 0..rows, columns: 0..columns }));
        }
        let (down, across) = self.best_cut(threads);
        let parts = batches * down * across;
        let block = |part: usize| Block {
            item: part / (down * across),
            rows: share(rows, units[0], down, part / across % down),
            columns: share(columns, units[1], across, part % across),
        };
        let own = |thread| share(parts, 1, threads, thread);
        let others = |thread: usize| (thread + 1..threads).chain(0..thread).take(MOST_HELPED);
        if effort / threads < WORK_TO_HELP_WITH {
            (pool.run)(threads, &|thread| own(thread).map(block).for_each(alone));
        } else if let Some(panel) = panel.filter(|_| parts <= threads) {
            let queue = |part| {
                Remaining::shared(if block(part).rows.is_empty() { 0 } else { block(part).columns.len() }, panel)
            };
            let queues: Vec<Remaining> = (0..parts).map(queue).collect();
            (pool.run)(threads, &|thread| {
                own(thread)
                    .filter(|part| queues[*part].peek(1).is_some())
                    .for_each(|part| work(block(part), &queues[part]));
                for part in others(thread).flat_map(own) {
                    while let Some(Range { start, end }) = queues[part].steal() {
                        let first = block(part).columns.start;
                        alone(Block { columns: first + start..first + end, ..block(part) });
                    }
                }
            });
        } else {
            let queues: Vec<Remaining> = (0..threads).map(|thread| Remaining::shared(own(thread).len(), 1)).collect();
            (pool.run)(threads, &|thread| {
                for owner in [thread].into_iter().chain(others(thread)) {
                    while let Some(taken) = queues[owner].take(1) {
                        alone(block(own(owner).start + taken.start));
                    }
                }
            });
        }
    }
}
