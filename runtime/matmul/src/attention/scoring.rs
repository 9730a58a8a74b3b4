//! What the forward and the backward share: a thread's packed operands, and the scores of one block.
#![allow(unsafe_op_in_unsafe_fn, reason = "all is under the conditions of `Kernels::attend`, in memory sized here")]

use std::cell::RefCell;
use std::ops::Range;

use super::bands::{Band, Bands, MODEST};
use super::routines::{Factors, Mask, PANEL, Padded, Piece, ROWS, Row, Small};
use super::{Attention, Gradient, Head, PerHead, Softmax};
use crate::ahead::Ahead;
use crate::packing::Panels;
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Matrix};

/// Products of operands whose squares add up to less than this cannot overflow.
const FINITE: f32 = 1e30;
/// The most floats of the next head to prefetch. They share the second-level cache with the current head's, and larger
/// heads do much more work for each float that they read.
const MOST_AHEAD: usize = 80 << 10;

/// A thread's memory, cut into parts of these lengths. Each starts on a cache line.
pub fn carve<const N: usize>(purpose: Purpose, floats: [usize; N]) -> (Workspace, [*mut f32; N]) {
    let floats = floats.map(|floats| floats.next_multiple_of(16));
    let mut workspace = Workspace::new(purpose, floats.iter().sum());
    let mut next = workspace.floats();
    let take = |floats| {
        let start = next;
        next = next.wrapping_add(floats);
        start
    };
    (workspace, floats.map(take))
}

/// A copy of a matrix in rows of whole vectors. It is made once for heads that share the matrix.
pub struct Packed {
    data: *mut f32,
    /// Where the matrix starts, and its rows.
    holds: (*const f32, usize),
    floats: usize,
    squares: Option<f32>,
}

impl Packed {
    pub fn new(data: *mut f32) -> Packed {
        Packed { data, holds: (std::ptr::null(), 0), floats: 0, squares: None }
    }

    fn is_stale(&mut self, source: Matrix, rows: usize, floats: usize) -> bool {
        let stale = std::mem::replace(&mut self.holds, (source.data, rows)) != (source.data, rows);
        if stale {
            (self.floats, self.squares) = (floats, None);
        }
        stale && floats > 0
    }

    pub unsafe fn rows(&mut self, kernels: &Kernels, source: Matrix, rows: usize, columns: usize) -> Padded {
        let width = columns.next_multiple_of(kernels.lanes);
        let copy = Padded { data: self.data, pitch: width as isize };
        if !self.is_stale(source, rows, rows * width) {
            return copy;
        }
        if source.column == 1 && width == columns {
            let source = Padded { data: source.data.cast_mut(), pitch: source.row };
            (kernels.attention.write_scaled)(source, copy.matrix(), [rows, columns], Factors::All(1.0));
        } else {
            (kernels.pack)(source, columns, Panels { data: self.data, rows, width });
        }
        copy
    }

    /// A panel for each [`PANEL`] rows, which become its columns.
    pub unsafe fn transposed(&mut self, kernels: &Kernels, source: Matrix, rows: usize, columns: usize) {
        if self.is_stale(source, rows, rows.next_multiple_of(PANEL) * columns) {
            if !rows.is_multiple_of(PANEL) {
                self.data.add(self.floats - PANEL * columns).write_bytes(0, PANEL * columns);
            }
            (kernels.pack)(source.transposed(), rows, Panels { data: self.data, rows: columns, width: PANEL });
        }
    }

    pub fn panel(&self, first: usize, depth: usize) -> Padded {
        Padded { data: self.data.wrapping_add(first * depth), pitch: PANEL as isize }
    }

    unsafe fn sum_of_squares(&mut self, kernels: &Kernels) -> f32 {
        *self.squares.get_or_insert_with(|| (kernels.attention.sum_of_squares)(self.data, self.floats))
    }
}

pub struct Scorer<'a> {
    pub kernels: &'a Kernels,
    pub job: &'a Attention,
    pub bands: Bands,
    /// The current block.
    head: Head,
    rows: Range<usize>,
    block_rows: usize,
    pub queries: Padded,
    packed_queries: Packed,
    /// `None` where queries and keys are read in place.
    packed_keys: Option<Packed>,
    scores: *mut f32,
    slopes: *mut f32,
    pub state: *mut Row,
    ahead: RefCell<Vec<Ahead>>,
    _memory: Workspace,
}

impl<'a> Scorer<'a> {
    pub fn new(kernels: &'a Kernels, job: &'a Attention, packs: bool, has_slopes: bool) -> Scorer<'a> {
        let (block_rows, keys) = (job.block_rows(), job.keys.next_multiple_of(PANEL));
        let (_memory, [queries, packed_keys, scores, slopes, state]) = carve(
            Purpose::Left,
            [
                block_rows * job.width.next_multiple_of(kernels.lanes),
                if packs { keys * job.width } else { 0 },
                block_rows * keys,
                if has_slopes { block_rows * keys } else { 0 },
                block_rows * size_of::<Row>() / size_of::<f32>(),
            ],
        );
        Scorer {
            kernels,
            job,
            bands: Bands::default(),
            head: Head::default(),
            rows: 0..0,
            block_rows,
            queries: Padded { data: queries, pitch: 0 },
            packed_queries: Packed::new(queries),
            packed_keys: packs.then(|| Packed::new(packed_keys)),
            scores,
            slopes,
            state: state.cast(),
            ahead: RefCell::default(),
            _memory,
        }
    }

    /// Has the products for `head` prefetch what the next one reads and writes. Rows of a head lie too far apart
    /// for the processor to do so.
    pub fn look_ahead(&mut self, head: Head, next: Option<Head>, gradients: &[Option<Gradient>]) {
        let (job, ahead) = (self.job, self.ahead.get_mut());
        ahead.clear();
        let Attention { queries, keys, width, value_width, .. } = *job;
        let floats = (queries + keys) * (width + value_width) * if gradients.is_empty() { 1 } else { 2 };
        let Some(next) = next.filter(|next| *next != head && floats <= MOST_AHEAD) else { return };
        // About half of the tiles, since masks may leave out as many.
        let turns = queries.div_ceil(ROWS) * keys.div_ceil(PANEL) * if gradients.is_empty() { 1 } else { 2 };
        let sizes = [(queries, width), (keys, width), (keys, value_width), (queries, value_width)];
        let written =
            gradients.iter().zip(sizes).filter_map(|(gradient, sizes)| Some((gradient.as_ref()?.target, sizes)));
        for (tensor, (rows, columns)) in
            [job.query, job.key, job.value, job.output].into_iter().zip(sizes).chain(written)
        {
            if tensor.at(next, 0, 0) != tensor.at(head, 0, 0) {
                ahead.push(Ahead::new(tensor.matrix(next, 0), rows, columns, turns));
            }
        }
    }

    pub unsafe fn multiply(&self, product: &Small) {
        (self.kernels.attention.multiply)(product, &mut self.ahead.borrow_mut());
    }

    /// Hidden keys are skipped only if that changes nothing. In eager a NaN or an infinity there, or in the `others`
    /// that meet their zero weights, spreads.
    pub unsafe fn start_block(&mut self, head: Head, rows: Range<usize>, others: &mut [&mut Packed]) {
        let Scorer { kernels, job, .. } = *self;
        (self.head, self.rows) = (head, rows.clone());
        let Some(keys) = &mut self.packed_keys else { return self.bands.skip_nothing(rows.len(), job.keys) };
        self.queries = self.packed_queries.rows(kernels, job.query.matrix(head, rows.start), rows.len(), job.width);
        keys.transposed(kernels, job.key.matrix(head, 0), job.keys, job.width);
        self.bands.follow_masks(job, head, rows.clone());
        if self.bands.skips(job.keys) {
            let squares = self.packed_queries.sum_of_squares(kernels) * keys.sum_of_squares(kernels);
            let is_modest = squares.sqrt() * job.scale.abs() < MODEST;
            if !(is_modest && others.iter_mut().all(|other| other.sum_of_squares(kernels) < FINITE)) {
                self.bands.skip_nothing(rows.len(), job.keys);
            }
        }
    }

    pub fn piece(&self, panel: usize, band: &Band) -> Piece {
        let (job, query) = (self.job, self.rows.start + band.rows.start);
        let start = panel * self.block_rows + band.rows.start * PANEL;
        Piece {
            rows: band.rows.len(),
            columns: band.columns,
            keys: band.columns.min(job.keys - panel),
            diagonal: if job.causal { query as isize + 1 - panel as isize } else { PANEL as isize },
            scores: self.scores.wrapping_add(start),
            slopes: self.slopes.wrapping_add(start),
            state: self.state.wrapping_add(band.rows.start),
            scale: job.scale,
            bias: self.mask(&job.bias, query, panel),
            shown: self.mask(&job.shown, query, panel),
            kept: self.mask(&job.kept, query, panel),
            kept_scale: job.kept_scale,
        }
    }

    fn mask<T>(&self, mask: &Option<PerHead<T>>, query: usize, key: usize) -> Mask<T> {
        mask.as_ref().map(|mask| (mask.at(self.head, query, key).cast_const(), mask.row))
    }

    /// Leaves the masked scores in their panels, and each row's shift.
    pub unsafe fn score(&self) {
        let (job, routines) = (self.job, self.kernels.attention);
        (routines.start_rows)(self.state, self.rows.len());
        for panel in self.bands.panels() {
            for band in self.bands.within(panel) {
                let piece = self.piece(panel, &band);
                match &self.packed_keys {
                    Some(keys) => self.multiply(&Small {
                        rows: piece.rows,
                        columns: piece.columns,
                        depth: job.width,
                        left: self.queries.from(band.rows.start, 0).matrix(),
                        right: keys.panel(panel, job.width),
                        out: in_panel(piece.scores),
                        adds: false,
                    }),
                    None => {
                        let queries = job.query.matrix(self.head, self.rows.start);
                        let sizes = [piece.rows, piece.keys, job.width];
                        (routines.dots)(queries, job.key.matrix(self.head, panel), sizes, piece.scores);
                    }
                }
                (routines.apply_masks)(&piece);
            }
        }
        (routines.find_shifts)(self.state, self.rows.len());
    }

    /// Once all the panels are weighed.
    pub unsafe fn normalise(&mut self) -> &mut [Row] {
        (self.kernels.attention.find_totals)(self.state, self.rows.len());
        let for_empty = if self.job.softmax == Softmax::Plain && self.job.keys > 0 { f32::NAN } else { 0.0 };
        let rows = std::slice::from_raw_parts_mut(self.state, self.rows.len());
        rows.iter_mut().for_each(|row| row.factor = if row.total == 0.0 { for_empty } else { 1.0 / row.total });
        rows
    }
}

pub fn in_panel(data: *mut f32) -> Padded {
    Padded { data, pitch: PANEL as isize }
}
