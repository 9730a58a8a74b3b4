//! The output of attention. Each row is computed alone, so threads may share the blocks out in any way.
#![allow(unsafe_op_in_unsafe_fn, reason = "all is under the conditions of `Kernels::attend`, in memory sized here")]

use std::ops::Range;

use super::routines::{Factors, Padded, Small};
use super::scoring::{Packed, Scorer, carve, in_panel};
use super::{Attention, HEAD_DIMS, PerHead, share};
use crate::workspace::Purpose;
use crate::{Kernels, Pool};

/// Up to this many queries, as in decoding, packing the keys and values costs more than it saves.
const FEW_QUERIES: usize = 8;
/// With this many heads for each thread, an uneven share costs less than packing a head twice.
const AMPLE_HEADS: usize = 4;

pub unsafe fn run(kernels: &Kernels, job: &Attention, pool: Pool<'_>) {
    let threads = job.threads(pool);
    let job = &heads_as_rows(job, threads).unwrap_or(*job);
    let heads = job.head_count();
    let is_even = |parts: &usize| (heads * parts).is_multiple_of(threads) || heads * parts >= AMPLE_HEADS * threads;
    let parts = (1..=threads).find(is_even).unwrap_or(threads).min(job.block_count());
    share(pool, threads, heads * parts, &|tasks| attend(kernels, job, tasks, parts));
}

/// Where heads of one query each share their keys and values, these are read once for all of them.
fn heads_as_rows(job: &Attention, threads: usize) -> Option<Attention> {
    fn along<T>(tensor: PerHead<T>, dim: usize) -> PerHead<T> {
        PerHead { row: tensor.heads[dim], ..tensor }
    }
    let shares = |dim: &usize| job.heads[*dim] > 1 && job.key.heads[*dim] == 0 && job.value.heads[*dim] == 0;
    let dim = (0..HEAD_DIMS).rfind(shares).filter(|_| job.queries == 1 && !job.causal)?;
    let mut heads = job.heads;
    let queries = std::mem::replace(&mut heads[dim], 1);
    // More rows would be summed in another order, which must not depend on the threads.
    (queries <= FEW_QUERIES && job.head_count() >= threads * queries).then(|| Attention {
        heads,
        queries,
        query: along(job.query, dim),
        output: along(job.output, dim),
        bias: job.bias.map(|mask| along(mask, dim)),
        shown: job.shown.map(|mask| along(mask, dim)),
        kept: job.kept.map(|mask| along(mask, dim)),
        ..*job
    })
}

unsafe fn attend(kernels: &Kernels, job: &Attention, tasks: Range<usize>, parts: usize) {
    let (routines, pitch) = (kernels.attention, job.value_width.next_multiple_of(kernels.lanes));
    let packs_keys = job.queries > FEW_QUERIES || job.query.column != 1 || job.key.column != 1;
    let packs_values = packs_keys || job.value.column != 1 || pitch != job.value_width;
    let mut scorer = Scorer::new(kernels, job, packs_keys, false);
    let (_memory, [packed_values, sums]) =
        carve(Purpose::Right, [if packs_values { job.keys * pitch } else { 0 }, job.block_rows() * pitch]);
    let (mut packed_values, sums) = (Packed::new(packed_values), Padded { data: sums, pitch: pitch as isize });
    if job.keys == 0 {
        sums.data.write_bytes(0, job.block_rows() * pitch);
    }
    for task in tasks.clone() {
        let head = job.head(task / parts);
        let next = (task + 1 < tasks.end).then(|| job.head((task + 1) / parts));
        scorer.look_ahead(head, next.filter(|_| packs_keys), &[]);
        let values = match packs_values {
            true => packed_values.rows(kernels, job.value.matrix(head, 0), job.keys, job.value_width),
            false => Padded { data: job.value.at(head, 0, 0), pitch: job.value.row },
        };
        for rows in job.blocks(task % parts, parts) {
            scorer.start_block(head, rows.clone(), &mut [&mut packed_values]);
            scorer.score();
            for panel in scorer.bands.panels() {
                for band in scorer.bands.within(panel) {
                    let piece = scorer.piece(panel, &band);
                    (routines.weigh)(&piece);
                    scorer.multiply(&Small {
                        rows: piece.rows,
                        columns: pitch,
                        depth: piece.keys,
                        left: in_panel(piece.scores).matrix(),
                        right: values.from(panel, 0),
                        out: sums.from(band.rows.start, 0),
                        adds: panel > 0,
                    });
                }
            }
            let (factors, sizes) = (Factors::ByRow(scorer.normalise().as_ptr()), [rows.len(), job.value_width]);
            (routines.write_scaled)(sums, job.output.matrix(head, rows.start), sizes, factors);
        }
    }
}
