//! Finds the keys at the end of each row that a mask hides, so that their work can be skipped.
//!
//! The mask's values decide, so a causal or padding mask counts however it was made.

use std::ops::Range;

use super::routines::{GRAIN, PANEL};
use super::{Attention, Head};

/// A bias up to this hides its key from a query that sees another key.
const HIDDEN: f32 = -1e8;
/// That holds while no scaled product, nor the other key's bias, is larger in size than this.
pub const MODEST: f32 = 1e7;

/// Rows of a block that need the same keys of a panel.
#[derive(Clone)]
pub struct Band {
    pub rows: Range<usize>,
    /// From the panel's start. A multiple of [`GRAIN`].
    pub columns: usize,
}

/// How far each row of a block reaches. A later row reaches at least as far as an earlier one.
#[derive(Default)]
pub struct Bands {
    /// Each run of rows, with its reach from the first key.
    runs: Vec<Band>,
    /// By block, the runs under the bias that starts at `scanned`, which heads often share. Empty until known.
    known: Vec<Vec<Band>>,
    scanned: Option<*mut f32>,
}

/// The keys up to the last one that counts.
fn needed(bias: &[f32]) -> usize {
    let is_hidden = |chunk: &&[f32]| chunk.iter().fold(true, |all, bias| all & (*bias <= HIDDEN));
    let rest = bias.len().saturating_sub(bias.rchunks(GRAIN).take_while(is_hidden).count() * GRAIN);
    match bias[..rest].iter().rposition(|bias| *bias > HIDDEN || bias.is_nan()) {
        Some(last) if bias[last] >= -MODEST => last + 1,
        _ => bias.len(),
    }
}

impl Bands {
    pub fn skip_nothing(&mut self, rows: usize, keys: usize) {
        self.runs.clear();
        self.runs.push(Band { rows: 0..rows, columns: keys.next_multiple_of(GRAIN) });
    }

    /// # Safety
    /// The bias must be valid, and the rows must exist.
    pub unsafe fn follow_masks(&mut self, job: &Attention, head: Head, rows: Range<usize>) {
        if job.keys <= GRAIN || !job.causal && job.bias.is_none() {
            return self.skip_nothing(rows.len(), job.keys);
        }
        let start = job.bias.map(|bias| bias.at(head, 0, 0));
        if std::mem::replace(&mut self.scanned, start) != start {
            self.known.iter_mut().for_each(Vec::clear);
        }
        self.known.resize(job.block_count(), Vec::new());
        let runs = &mut self.known[rows.start / job.block_rows()];
        if runs.is_empty() {
            let rows_differ = job.causal || job.bias.is_some_and(|bias| bias.row != 0);
            let mut reach = 0;
            for (row, query) in rows.enumerate() {
                if row == 0 || rows_differ {
                    let keys = if job.causal { job.keys.min(query + 1) } else { job.keys };
                    // SAFETY: the row has unit stride, and at least this many keys.
                    let bias =
                        job.bias.map(|bias| unsafe { std::slice::from_raw_parts(bias.at(head, query, 0), keys) });
                    reach = bias.map_or(keys, needed);
                }
                match runs.last_mut() {
                    Some(run) if run.columns >= reach => run.rows.end += 1,
                    _ => runs.push(Band { rows: row..row + 1, columns: reach.next_multiple_of(GRAIN) }),
                }
            }
        }
        self.runs.clone_from(runs);
    }

    pub fn skips(&self, keys: usize) -> bool {
        self.runs[0].columns < keys
    }

    /// The first key of each panel that some row reaches.
    pub fn panels(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.runs[self.runs.len() - 1].columns).step_by(PANEL)
    }

    /// In order, up to the block's last row.
    pub fn within(&self, panel: usize) -> impl Iterator<Item = Band> {
        let end = self.runs[self.runs.len() - 1].rows.end;
        let mut runs = self.runs.iter().skip_while(move |run| run.columns <= panel);
        let mut finished = false;
        std::iter::from_fn(move || {
            let run = runs.next().filter(|_| !finished)?;
            finished = run.columns >= panel + PANEL;
            let rows = run.rows.start..if finished { end } else { run.rows.end };
            Some(Band { rows, columns: PANEL.min(run.columns - panel) })
        })
    }
}
