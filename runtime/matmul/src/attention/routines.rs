//! Attention's vector loops, which [`routines`] builds for each instruction set.
//!
//! Each needs its instruction set, and all that its arguments describe to be valid.
#![allow(clippy::needless_range_loop, reason = "constant ranges over register arrays unroll reliably")]
#![allow(unsafe_op_in_unsafe_fn, reason = "each loop is only instructions, under the module's conditions")]

use super::lanes::Lanes;
use crate::Matrix;
use crate::ahead::Ahead;
use crate::microkernels::{UNROLL, UNROLLED_ROWS, add_outer};

/// Scores lie in panels of this many keys, each with all of the block's rows.
pub const PANEL: usize = 64;
/// Keys are skipped in multiples of this, which is a whole number of any vectors.
pub const GRAIN: usize = 16;
/// Rows in a full tile.
pub const ROWS: usize = 6;

/// Rows of whole vectors.
#[derive(Clone, Copy)]
pub struct Padded {
    pub data: *mut f32,
    pub pitch: isize,
}

impl Padded {
    pub fn from(self, row: usize, column: usize) -> Padded {
        Padded { data: self.data.wrapping_offset(row as isize * self.pitch + column as isize), ..self }
    }

    pub fn matrix(self) -> Matrix {
        Matrix { data: self.data, batch: 0, row: self.pitch, column: 1 }
    }
}

/// `left @ right`, which is added to `out` or replaces it.
#[derive(Clone, Copy)]
pub struct Small {
    pub rows: usize,
    /// Rounded up to whole vectors.
    pub columns: usize,
    pub depth: usize,
    pub left: Matrix,
    pub right: Padded,
    pub out: Padded,
    pub adds: bool,
}

/// What is known so far about one row of scores.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Row {
    /// By lane: first the largest score, and then the sum of the weights.
    running: [f32; GRAIN],
    /// By lane: the sum of each weight times its gradient.
    running_slope: [f32; GRAIN],
    /// What was taken from the scores before `exp`.
    pub shift: f32,
    pub total: f32,
    /// What the weights are multiplied by.
    pub factor: f32,
    pub slope: f32,
}

/// Part of a mask, by its first element and its row stride.
pub type Mask<T> = Option<(*const T, isize)>;

/// Some rows of one panel.
#[derive(Clone, Copy)]
pub struct Piece {
    pub rows: usize,
    /// A multiple of [`GRAIN`].
    pub columns: usize,
    /// How many of those have a key.
    pub keys: usize,
    /// The first row may see this many columns, and each later row one more.
    pub diagonal: isize,
    pub scores: *mut f32,
    /// The gradients of the weights, and later of the scores.
    pub slopes: *mut f32,
    pub state: *mut Row,
    pub scale: f32,
    pub bias: Mask<f32>,
    pub shown: Mask<u8>,
    pub kept: Mask<u8>,
    pub kept_scale: f32,
}

pub struct Routines {
    pub multiply: unsafe fn(&Small, &mut [Ahead]),
    pub dots: unsafe fn(Matrix, Matrix, [usize; 3], *mut f32),
    pub start_rows: unsafe fn(*mut Row, usize),
    pub apply_masks: unsafe fn(&Piece),
    pub find_shifts: unsafe fn(*mut Row, usize),
    pub weigh: unsafe fn(&Piece),
    pub weigh_slopes: unsafe fn(&Piece),
    pub find_totals: unsafe fn(*mut Row, usize),
    pub differentiate: unsafe fn(&Piece),
    pub write_scaled: unsafe fn(Padded, Matrix, [usize; 2], Factors),
    pub sum_of_squares: unsafe fn(*const f32, usize) -> f32,
}

/// `$vectors` is how many vectors wide a tile may be.
macro_rules! routines {
    ($features:literal, $vector:ty, $vectors:expr) => {
        $crate::attention::routines::routines!(@build $features,
            multiply = multiply<$vector, { $vectors }>(product: &Small, ahead: &mut [$crate::ahead::Ahead]);
            dots = dots<$vector>(queries: Matrix, keys: Matrix, sizes: [usize; 3], out: *mut f32);
            start_rows = start_rows<$vector>(state: *mut Row, rows: usize);
            apply_masks = apply_masks<$vector>(piece: &Piece);
            find_shifts = find_shifts<$vector>(state: *mut Row, rows: usize);
            weigh = weigh<$vector, false>(piece: &Piece);
            weigh_slopes = weigh<$vector, true>(piece: &Piece);
            find_totals = find_totals<$vector>(state: *mut Row, rows: usize);
            differentiate = differentiate<$vector>(piece: &Piece);
            write_scaled = write_scaled<$vector>(source: Padded, target: Matrix, sizes: [usize; 2], factors: Factors);
            sum_of_squares = sum_of_squares<$vector>(data: *const f32, count: usize) -> f32;
        )
    };
    (@build $features:literal,
     $($field:ident = $generic:ident<$vector:ty $(, $constant:tt)?>($($name:ident: $type:ty),+) $(-> $result:ty)?;)+) => {{
        use $crate::attention::routines::{self, Factors, Padded, Piece, Routines, Row, Small};
        $(
            #[target_feature(enable = $features)]
            unsafe fn $field($($name: $type),+) $(-> $result)? {
                // SAFETY: the caller's promises are passed on.
                unsafe { routines::$generic::<$vector $(, $constant)?>($($name),+) }
            }
        )+
        Routines { $($field),+ }
    }};
}
pub(crate) use routines;

/// Each of `ahead` takes a turn for each tile.
#[inline(always)]
pub unsafe fn multiply<V: Lanes, const WIDEST: usize>(product: &Small, ahead: &mut [Ahead]) {
    let (mut done, vectors) = (0, product.columns.div_ceil(V::LANES));
    while done < vectors {
        // One vector alone has too few sums to hide their latency.
        let width = if vectors - done == WIDEST + 1 && WIDEST > 2 { WIDEST - 1 } else { WIDEST.min(vectors - done) };
        let column = done * V::LANES;
        let strip = Small { right: product.right.from(0, column), out: product.out.from(0, column), ..*product };
        match width {
            4 if WIDEST >= 4 => tiles::<V, 4>(strip, ahead),
            3 if WIDEST >= 3 => tiles::<V, 3>(strip, ahead),
            2 => tiles::<V, 2>(strip, ahead),
            _ => tiles::<V, 1>(strip, ahead),
        }
        done += width;
    }
}

#[inline(always)]
unsafe fn tiles<V: Lanes, const W: usize>(mut strip: Small, ahead: &mut [Ahead]) {
    while strip.rows > 0 {
        ahead.iter_mut().for_each(Ahead::turn);
        // Likewise one row or two.
        let rows = if (ROWS + 1..ROWS + 3).contains(&strip.rows) { 4 } else { ROWS.min(strip.rows) };
        match rows {
            6 => tile::<V, 6, W>(&strip),
            5 => tile::<V, 5, W>(&strip),
            4 => tile::<V, 4, W>(&strip),
            3 => tile::<V, 3, W>(&strip),
            2 => tile::<V, 2, W>(&strip),
            _ => tile::<V, 1, W>(&strip),
        }
        strip =
            Small { rows: strip.rows - rows, left: strip.left.from(rows, 0), out: strip.out.from(rows, 0), ..strip };
    }
}

#[inline(always)]
unsafe fn tile<V: Lanes, const R: usize, const W: usize>(tile: &Small) {
    let Small { depth, mut left, right, out, adds, .. } = *tile;
    let (mut sums, mut right) = ([[V::splat(0.0); W]; R], right.matrix());
    let mut rest = depth;
    if R >= UNROLLED_ROWS && left.column == 1 {
        for _ in 0..depth / UNROLL {
            add_outer::<V, R, W, UNROLL>(&mut sums, &mut left, &mut right);
        }
        rest %= UNROLL;
    } else if R >= UNROLLED_ROWS && (left.row, left.column) == (1, PANEL as isize) {
        left = Matrix::dense(left.data, PANEL).transposed();
        for _ in 0..depth / UNROLL {
            add_outer::<V, R, W, UNROLL>(&mut sums, &mut left, &mut right);
        }
        rest %= UNROLL;
    }
    for _ in 0..rest {
        add_outer::<V, R, W, 1>(&mut sums, &mut left, &mut right);
    }
    for row in 0..R {
        for vector in 0..W {
            let (place, sum) = (out.from(row, vector * V::LANES).data, sums[row][vector]);
            if adds { sum.add(V::load(place)) } else { sum }.store(place);
        }
    }
}

/// One panel of scores from operands with unit column stride, read where they lie.
#[inline(always)]
pub unsafe fn dots<V: Lanes>(queries: Matrix, keys: Matrix, [rows, columns, depth]: [usize; 3], out: *mut f32) {
    const TOGETHER: usize = 4;
    let whole = depth - depth % V::LANES;
    for first in (0..columns).step_by(TOGETHER) {
        let mut starts = [keys.data; TOGETHER];
        for key in 0..TOGETHER {
            starts[key] = keys.from((first + key).min(columns - 1), 0).data;
        }
        for row in 0..rows {
            let (query, mut sums) = (queries.from(row, 0).data, [V::splat(0.0); TOGETHER]);
            for vector in 0..depth / V::LANES {
                let part = V::load(query.add(vector * V::LANES));
                for key in 0..TOGETHER {
                    sums[key] = part.mul_add(V::load(starts[key].add(vector * V::LANES)), sums[key]);
                }
            }
            if whole < depth {
                let part = V::load_first(query.add(whole), depth - whole);
                for key in 0..TOGETHER {
                    sums[key] = part.mul_add(V::load_first(starts[key].add(whole), depth - whole), sums[key]);
                }
            }
            V::sum_each(sums).store_first(out.add(row * PANEL + first), TOGETHER);
        }
    }
}

/// `then` where a mask's byte is set. Only `keys` bytes from the row's start are read.
#[inline(always)]
unsafe fn flagged<V: Lanes>(row: *const u8, column: usize, keys: usize, then: V, otherwise: V) -> V {
    if column + V::LANES <= keys {
        return then.where_flagged(row.add(column), otherwise);
    }
    // Copies of constant length need no call, around which every register would be spilled.
    let (count, mut flags, mut done) = (keys.saturating_sub(column), 0_u128, 0);
    for length in [8, 4, 2, 1] {
        if count & length != 0 {
            let mut bytes = [0; 8];
            row.add(column + done).copy_to_nonoverlapping(bytes.as_mut_ptr(), length);
            flags |= u128::from(u64::from_le_bytes(bytes)) << (8 * done);
            done += length;
        }
    }
    then.where_flagged(flags.to_le_bytes().as_ptr(), otherwise)
}

#[inline(always)]
fn row_of<T>(mask: Mask<T>, row: usize) -> Option<*const T> {
    mask.map(|(data, stride)| data.wrapping_offset(row as isize * stride))
}

/// Calls a loop with constant bounds where the piece fills its panel, so that it is unrolled and has no tail.
macro_rules! whole_or_part {
    ($piece:ident, $rows:expr) => {
        if $piece.keys == PANEL { $rows(Piece { columns: PANEL, keys: PANEL, ..*$piece }) } else { $rows(*$piece) }
    };
}

#[inline(always)]
pub unsafe fn start_rows<V: Lanes>(state: *mut Row, rows: usize) {
    for row in 0..rows {
        V::splat(f32::NEG_INFINITY).store((*state.add(row)).running.as_mut_ptr());
    }
}

/// Turns products into scores, and notes the largest.
#[inline(always)]
pub unsafe fn apply_masks<V: Lanes>(piece: &Piece) {
    if piece.diagonal < PANEL as isize {
        whole_or_part!(piece, mask_rows::<V, true>)
    } else {
        whole_or_part!(piece, mask_rows::<V, false>)
    }
}

#[inline(always)]
unsafe fn mask_rows<V: Lanes, const DIAGONAL: bool>(piece: Piece) {
    /// From `GRAIN - n` on, the first `n` are set.
    const EDGE: [[u8; GRAIN]; 2] = [[1; GRAIN], [0; GRAIN]];
    let Piece { keys, .. } = piece;
    let (scale, zero) = (V::splat(piece.scale), V::splat(0.0));
    for row in 0..piece.rows {
        let (scores, running) = (piece.scores.add(row * PANEL), (*piece.state.add(row)).running.as_mut_ptr());
        let (bias, shown) = (row_of(piece.bias, row), row_of(piece.shown, row));
        let seen = if DIAGONAL { keys.min((piece.diagonal + row as isize).max(0) as usize) } else { keys };
        let mut peak = V::load(running);
        for vector in 0..piece.columns / V::LANES {
            let column = vector * V::LANES;
            let mut score = V::load(scores.add(column)).times(scale);
            if let Some(shown) = shown {
                score = flagged(shown, column, keys, score, zero);
            }
            if let Some(bias) = bias.filter(|_| column < keys) {
                score = score.add(V::load_first(bias.add(column), V::LANES.min(keys - column)));
            }
            if column + V::LANES > seen {
                let edge = EDGE.as_flattened().as_ptr().add(GRAIN - seen.saturating_sub(column));
                score = score.where_flagged(edge, V::splat(f32::NEG_INFINITY));
            }
            score.store(scores.add(column));
            peak = peak.larger(score);
        }
        peak.store(running);
    }
}

#[inline(always)]
pub unsafe fn find_shifts<V: Lanes>(state: *mut Row, rows: usize) {
    for row in std::slice::from_raw_parts_mut(state, rows) {
        let peak = V::load(row.running.as_ptr()).largest_lane();
        row.shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
        V::splat(0.0).store(row.running.as_mut_ptr());
        V::splat(0.0).store(row.running_slope.as_mut_ptr());
    }
}

/// Turns scores into weights that are not yet divided by their sum. Dropout applies to the slopes if there are any,
/// and otherwise to the weights.
#[inline(always)]
pub unsafe fn weigh<V: Lanes, const SLOPES: bool>(piece: &Piece) {
    whole_or_part!(piece, weigh_rows::<V, SLOPES>)
}

#[inline(always)]
unsafe fn weigh_rows<V: Lanes, const SLOPES: bool>(piece: Piece) {
    let (kept_scale, zero) = (V::splat(piece.kept_scale), V::splat(0.0));
    for row in 0..piece.rows {
        let (state, kept) = (&mut *piece.state.add(row), row_of(piece.kept, row));
        let shift = V::splat(state.shift);
        let (mut total, mut total_slope) = (zero, zero);
        for vector in 0..piece.columns / V::LANES {
            let (column, at) = (vector * V::LANES, row * PANEL + vector * V::LANES);
            let weight = V::load(piece.scores.add(at)).minus(shift).decay();
            total = total.add(weight);
            let mut dropped = if SLOPES { V::load(piece.slopes.add(at)) } else { weight };
            if let Some(kept) = kept {
                dropped = dropped.times(flagged(kept, column, piece.keys, kept_scale, zero));
            }
            if SLOPES {
                total_slope = weight.mul_add(dropped, total_slope);
                weight.store(piece.scores.add(at));
                dropped.store(piece.slopes.add(at));
            } else {
                dropped.store(piece.scores.add(at));
            }
        }
        total.add(V::load(state.running.as_ptr())).store(state.running.as_mut_ptr());
        if SLOPES {
            total_slope.add(V::load(state.running_slope.as_ptr())).store(state.running_slope.as_mut_ptr());
        }
    }
}

#[inline(always)]
pub unsafe fn find_totals<V: Lanes>(state: *mut Row, rows: usize) {
    for row in std::slice::from_raw_parts_mut(state, rows) {
        row.total = V::load(row.running.as_ptr()).lane_total();
        row.slope = V::load(row.running_slope.as_ptr()).lane_total();
    }
}

/// Leaves the weights as they meet the values, and the gradients of the scores.
#[inline(always)]
pub unsafe fn differentiate<V: Lanes>(piece: &Piece) {
    whole_or_part!(piece, differentiate_rows::<V>)
}

#[inline(always)]
unsafe fn differentiate_rows<V: Lanes>(piece: Piece) {
    let (kept_scale, zero) = (V::splat(piece.kept_scale), V::splat(0.0));
    for row in 0..piece.rows {
        let (state, kept, shown) = (&*piece.state.add(row), row_of(piece.kept, row), row_of(piece.shown, row));
        let (factor, mean_slope) = (V::splat(state.factor), V::splat(state.slope));
        for vector in 0..piece.columns / V::LANES {
            let (column, at) = (vector * V::LANES, row * PANEL + vector * V::LANES);
            let mut weight = V::load(piece.scores.add(at)).times(factor);
            let mut slope = V::load(piece.slopes.add(at)).minus(mean_slope).times(weight);
            if let Some(shown) = shown {
                slope = flagged(shown, column, piece.keys, slope, zero);
            }
            if let Some(kept) = kept {
                weight = weight.times(flagged(kept, column, piece.keys, kept_scale, zero));
            }
            weight.store(piece.scores.add(at));
            slope.store(piece.slopes.add(at));
        }
    }
}

#[derive(Clone, Copy)]
pub enum Factors {
    All(f32),
    ByRow(*const Row),
}

/// The target has unit column stride.
#[inline(always)]
pub unsafe fn write_scaled<V: Lanes>(source: Padded, target: Matrix, [rows, columns]: [usize; 2], factors: Factors) {
    let whole = columns - columns % V::LANES;
    for row in 0..rows {
        let factor = V::splat(match factors {
            Factors::All(factor) => factor,
            Factors::ByRow(state) => (*state.add(row)).factor,
        });
        let (from, to) = (source.from(row, 0).data, target.from(row, 0).data.cast_mut());
        for vector in 0..columns / V::LANES {
            V::load(from.add(vector * V::LANES)).times(factor).store(to.add(vector * V::LANES));
        }
        if whole < columns {
            V::load(from.add(whole)).times(factor).store_first(to.add(whole), columns - whole);
        }
    }
}

/// `count` is a whole number of vectors.
#[inline(always)]
pub unsafe fn sum_of_squares<V: Lanes>(data: *const f32, count: usize) -> f32 {
    const CHAINS: usize = 8;
    let (vectors, mut sums) = (count / V::LANES, [V::splat(0.0); CHAINS]);
    for turn in 0..vectors / CHAINS {
        for chain in 0..CHAINS {
            let values = V::load(data.add((turn * CHAINS + chain) * V::LANES));
            sums[chain] = values.mul_add(values, sums[chain]);
        }
    }
    for vector in vectors - vectors % CHAINS..vectors {
        let values = V::load(data.add(vector * V::LANES));
        sums[0] = values.mul_add(values, sums[0]);
    }
    for chain in 1..CHAINS {
        sums[0] = sums[0].add(sums[chain]);
    }
    sums[0].lane_total()
}
