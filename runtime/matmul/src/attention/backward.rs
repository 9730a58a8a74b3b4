//! The gradients of attention.
//!
//! Those of keys and values are sums over a head's blocks. So a head is cut into parts by its sizes alone, and the
//! parts are added up in order.
#![allow(unsafe_op_in_unsafe_fn, reason = "all is under the conditions of `Kernels::attend`, in memory sized here")]

use std::ops::Range;

use super::routines::{Factors, Padded, Row, Small};
use super::scoring::{Packed, Scorer, carve, in_panel};
use super::{Attention, Gradient, Head, Softmax, share};
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Pool};

/// Heads are cut until there are this many tasks.
const TASKS: usize = 16;
/// A part with fewer blocks would spend much of its time on packing and on its own sums.
const BLOCKS_IN_PART: usize = 4;
/// While the largest score is below this, a flash kernel's logsumexp rounds away nothing that matters.
const SMALL_SHIFT: f32 = 16.0;

#[derive(Clone, Copy)]
struct Backward<'a> {
    kernels: &'a Kernels,
    job: &'a Attention,
    gradients: &'a [Option<Gradient>; 3],
    /// Of keys and of values, in whole vectors.
    pitches: [usize; 2],
    parts: usize,
    /// With several parts, each task's sums.
    partial: *mut f32,
}

// SAFETY: each task has its own stretch of `partial`.
unsafe impl Sync for Backward<'_> {}

pub unsafe fn run(kernels: &Kernels, job: &Attention, gradients: &[Option<Gradient>; 3], pool: Pool<'_>) {
    let (heads, threads) = (job.head_count(), job.threads(pool));
    let parts = (job.block_count() / BLOCKS_IN_PART).min(TASKS.div_ceil(heads.max(1))).max(1);
    let pitches = [job.width, job.value_width].map(|width| width.next_multiple_of(kernels.lanes));
    let mut backward = Backward { kernels, job, gradients, pitches, parts, partial: std::ptr::null_mut() };
    let mut partial = (parts > 1).then(|| Workspace::new(Purpose::Out, heads * parts * backward.sum_floats()));
    partial.iter_mut().for_each(|partial| backward.partial = partial.floats());
    let backward = &backward;
    share(pool, threads, heads * parts, &|tasks| backward.run(tasks));
    if parts > 1 {
        share(pool, threads, heads, &|heads| heads.for_each(|head| backward.add_parts(head)));
    }
}

/// One thread's operands and sums.
struct Block<'a> {
    scorer: Scorer<'a>,
    keys: Packed,
    values: Packed,
    upstream: Packed,
    query_sums: Padded,
}

impl Backward<'_> {
    fn sum_floats(&self) -> usize {
        self.job.keys * (self.pitches[0] + self.pitches[1])
    }

    /// The sums for keys and for values.
    fn sums_at(&self, data: *mut f32) -> [Padded; 2] {
        let [keys, values] = self.pitches;
        let second = data.wrapping_add(self.job.keys * keys);
        [Padded { data, pitch: keys as isize }, Padded { data: second, pitch: values as isize }]
    }

    unsafe fn run(&self, tasks: Range<usize>) {
        let Backward { kernels, job, parts, pitches: [pitch, value_pitch], .. } = *self;
        let (rows, across) = (job.block_rows(), job.keys.next_multiple_of(super::routines::PANEL) * job.value_width);
        let own_floats = if parts == 1 { self.sum_floats() } else { 0 };
        let (_memory, [keys, values, upstream, query_sums, own]) =
            carve(Purpose::Right, [job.keys * pitch, across, rows * value_pitch, rows * pitch, own_floats]);
        query_sums.write_bytes(0, if job.keys == 0 { rows * pitch } else { 0 });
        let mut block = Block {
            scorer: Scorer::new(kernels, job, true, true),
            keys: Packed::new(keys),
            values: Packed::new(values),
            upstream: Packed::new(upstream),
            query_sums: Padded { data: query_sums, pitch: pitch as isize },
        };
        for task in tasks.clone() {
            let head = job.head(task / parts);
            let next = (task + 1 < tasks.end).then(|| job.head((task + 1) / parts));
            block.scorer.look_ahead(head, next, self.gradients);
            let sums = if parts == 1 { own } else { self.partial.add(task * self.sum_floats()) };
            sums.write_bytes(0, self.sum_floats());
            for rows in job.blocks(task % parts, parts) {
                self.add_block(&mut block, head, rows, self.sums_at(sums));
            }
            if parts == 1 {
                self.write_sums(head, sums);
            }
        }
    }

    unsafe fn add_block(&self, block: &mut Block<'_>, head: Head, rows: Range<usize>, sums: [Padded; 2]) {
        let Backward { kernels, job, gradients, pitches, .. } = *self;
        let (scorer, routines, count) = (&mut block.scorer, kernels.attention, rows.len());
        let keys = block.keys.rows(kernels, job.key.matrix(head, 0), job.keys, job.width);
        let upstream = block.upstream.rows(kernels, job.output.matrix(head, rows.start), count, job.value_width);
        block.values.transposed(kernels, job.value.matrix(head, 0), job.keys, job.value_width);
        scorer.start_block(head, rows.clone(), &mut [&mut block.values, &mut block.upstream]);
        if !self.weigh(scorer, upstream, &block.values) && scorer.bands.skips(job.keys) {
            scorer.bands.skip_nothing(count, job.keys);
            self.weigh(scorer, upstream, &block.values);
        }

        for panel in scorer.bands.panels() {
            for band in scorer.bands.within(panel) {
                let piece = scorer.piece(panel, &band);
                (routines.differentiate)(&piece);
                if gradients[0].is_some() {
                    scorer.multiply(&Small {
                        rows: piece.rows,
                        columns: pitches[0],
                        depth: piece.keys,
                        left: in_panel(piece.slopes).matrix(),
                        right: keys.from(panel, 0),
                        out: block.query_sums.from(band.rows.start, 0),
                        adds: panel > 0,
                    });
                }
            }
            for which in (0..2).filter(|which| gradients[1 + which].is_some()) {
                // The keys that a band is the first to reach are seen by all the rows from there on.
                let mut done = 0;
                for band in scorer.bands.within(panel) {
                    let piece = scorer.piece(panel, &band);
                    let (left, right) = [(piece.slopes, scorer.queries), (piece.scores, upstream)][which];
                    scorer.multiply(&Small {
                        rows: piece.keys - done,
                        columns: pitches[which],
                        depth: count - band.rows.start,
                        left: in_panel(left).from(0, done).matrix().transposed(),
                        right: right.from(band.rows.start, 0),
                        out: sums[which].from(panel + done, 0),
                        adds: true,
                    });
                    done = piece.keys;
                }
            }
        }
        if let Some(Gradient { target, scale }) = gradients[0] {
            let target = target.matrix(head, rows.start);
            (routines.write_scaled)(block.query_sums, target, [count, job.width], Factors::All(scale));
        }
    }

    /// Finds the weights and their gradients. Answers false if a row is NaN, which then reaches every key.
    unsafe fn weigh(&self, scorer: &mut Scorer<'_>, upstream: Padded, values: &Packed) -> bool {
        let (job, routines) = (self.job, self.kernels.attention);
        scorer.score();
        for panel in scorer.bands.panels() {
            for band in scorer.bands.within(panel) {
                let piece = scorer.piece(panel, &band);
                scorer.multiply(&Small {
                    rows: piece.rows,
                    columns: piece.columns,
                    depth: job.value_width,
                    left: upstream.from(band.rows.start, 0).matrix(),
                    right: values.panel(panel, job.value_width),
                    out: in_panel(piece.slopes),
                    adds: false,
                });
                (routines.weigh_slopes)(&piece);
            }
        }
        let finish = |finite: bool, row: &mut Row| {
            row.slope *= row.factor;
            if job.softmax == Softmax::Flash && row.shift.abs() > SMALL_SHIFT {
                row.factor = (row.shift - (row.shift + row.total.ln())).exp();
            }
            finite & row.slope.is_finite()
        };
        scorer.normalise().iter_mut().fold(true, finish)
    }

    unsafe fn add_parts(&self, head: usize) {
        let floats = self.sum_floats();
        let all = std::slice::from_raw_parts_mut(self.partial.add(head * self.parts * floats), self.parts * floats);
        let (total, others) = all.split_at_mut(floats);
        for part in others.chunks(floats.max(1)) {
            total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        }
        self.write_sums(self.job.head(head), total.as_mut_ptr());
    }

    unsafe fn write_sums(&self, head: Head, sums: *mut f32) {
        let widths = [self.job.width, self.job.value_width];
        for ((gradient, sums), width) in self.gradients[1..].iter().zip(self.sums_at(sums)).zip(widths) {
            if let Some(Gradient { target, scale }) = gradient {
                let (target, sizes) = (target.matrix(head, 0), [self.job.keys, width]);
                (self.kernels.attention.write_scaled)(sums, target, sizes, Factors::All(*scale));
            }
        }
    }
}
