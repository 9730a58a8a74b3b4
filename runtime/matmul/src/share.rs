//! Cuts a product into parts for threads.

use std::ops::Range;

use crate::microkernels::ROWS;
use crate::{Block, Pool, Product};

/// Multiplications that pay for waking a thread.
const WORK_PER_THREAD: usize = 400 << 10;
/// Each part fetches and packs its own columns of `right`, at about the cost of this many more rows.
const ROWS_OF_OVERHEAD: usize = 16;
/// Likewise it fetches its own rows of `left`.
const COLUMNS_OF_OVERHEAD: usize = 8;

/// One of `parts` nearly equal ranges of `0..total`, which start at multiples of `unit`.
fn share(total: usize, unit: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| total.min(total.div_ceil(unit) * part / parts * unit);
    edge(part)..edge(part + 1)
}

/// The parts down and across each item that leave the busiest thread with least to do.
fn best_cut(product: &Product, lanes: usize, threads: usize) -> (usize, usize) {
    let busiest = |&(down, across): &(usize, usize)| {
        let rows = product.rows.div_ceil(ROWS).div_ceil(down) * ROWS + ROWS_OF_OVERHEAD;
        let columns = product.columns.div_ceil(lanes).div_ceil(across) * lanes + COLUMNS_OF_OVERHEAD;
        (product.batches * down * across).div_ceil(threads) * rows * columns
    };
    let cuts = (1..=threads).flat_map(|down| (1..=threads / down).map(move |across| (down, across)));
    cuts.min_by_key(busiest).unwrap_or((1, 1))
}

pub fn among_threads(product: &Product, lanes: usize, pool: Pool<'_>, work: &(dyn Fn(Block) + Sync)) {
    let Product { batches, rows, columns, depth, .. } = *product;
    // With few rows the time goes on reading `right`.
    let effort = (batches * rows.max(ROWS) * columns).saturating_mul(depth.max(ROWS));
    let threads = pool.threads.min(effort / WORK_PER_THREAD);
    if threads <= 1 {
        return (0..batches).for_each(|item| work(Block { item, rows: 0..rows, columns: 0..columns }));
    }
    let (down, across) = best_cut(product, lanes, threads);
    (pool.run)(threads, &|thread| {
        for part in share(batches * down * across, 1, threads, thread) {
            let rows = share(rows, ROWS, down, part / across % down);
            let columns = share(columns, lanes, across, part % across);
            if !rows.is_empty() && !columns.is_empty() {
                work(Block { item: part / (down * across), rows, columns });
            }
        }
    });
}
