//! Runs a layer a band of rows at a time, and hands each band to other work while it is in the nearest cache.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::feeder::{Feeder, Supply};
use crate::layer::{Kind, Layer, Packed};
use crate::microkernels::ROWS;
use crate::share::{WORK_PER_THREAD, share};
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Matrix, Pool, pieces_of};

/// A band should fit the first-level cache beside its operands, but have enough rows to pay for reading the weights.
const BAND_FLOATS: usize = 4 << 10;
const BAND_ROWS: usize = 8 * ROWS;
/// A larger band would not stay even in the second-level cache.
const MOST_BAND_FLOATS: usize = 128 << 10;
/// A smaller output stays in cache anyway.
const FEWEST_FLOATS: usize = 16 << 10;
/// Every thread reads all the weights for each band, so they must stay in its second-level cache.
const MOST_WEIGHTS: usize = 128 << 10;
/// A thread that packs all of some large weights needs this many rows to gain by it.
const ROWS_TO_PACK_FOR: usize = 96;
const SMALL_WEIGHTS: usize = 8 << 10;

/// Work on a layer's output, which is dense, in points that each read their own run of its elements.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub points: usize,
    pub elements_per_point: usize,
    /// Whether the output itself must be left in its place.
    pub kept: bool,
    /// The address of floats that it writes in step with its reading. They are fetched while the band is computed.
    pub target: Option<usize>,
    /// The multiplications of a product that take as long as all of it.
    pub cost: usize,
    /// Takes points, and where the output would start if those points' elements lay in it.
    pub run: &'a (dyn Fn(Range<usize>, *const f32) + Sync),
}

/// How the points are shared out.
struct Cut {
    threads: usize,
    /// Each thread's points start at a multiple of this.
    unit: usize,
    band: usize,
}

/// One thread's points. Others take from them once their own are done, since cores seldom keep the same pace.
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    end: usize,
}

impl Queue {
    fn take(&self, count: usize) -> Option<Range<usize>> {
        let start = self.next.fetch_add(count, Ordering::Relaxed);
        (start < self.end).then(|| start..self.end.min(start + count))
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// The `unit` and the `band` of a [`Cut`].
pub(crate) fn bands(layer: &Layer<'_>, elements_per_point: usize, kept: bool) -> (usize, usize) {
    let columns = layer.columns;
    let (strip, band_rows) = match layer.kind {
        Kind::Depthwise(convolution) => (convolution.axes[1].output, 1),
        Kind::Product(_) | Kind::Dense(_) => (ROWS, BAND_ROWS),
    };
    let band = (BAND_FLOATS.max(band_rows.max(strip) * columns) / elements_per_point).max(1);
    let points_to_end_with = |rows: usize| rows * columns / common_divisor(rows * columns, elements_per_point);
    // A row that two bands share is computed twice, which is safe only in memory of their own.
    let fitting = [points_to_end_with(strip), points_to_end_with(1)].into_iter().find(|unit| *unit <= band);
    let unit = fitting.unwrap_or(if kept { points_to_end_with(1) } else { 1 });
    (unit, (band / unit).max(1) * unit)
}

/// The rows that hold these points' elements.
pub(crate) fn rows_of(layer: &Layer<'_>, points: &Range<usize>, elements_per_point: usize) -> Range<usize> {
    let Layer { rows, columns, .. } = *layer;
    rows.min(points.start * elements_per_point / columns)..rows.min((points.end * elements_per_point).div_ceil(columns))
}

fn cut(layer: &Layer<'_>, epilogue: &Epilogue<'_>, threads: usize) -> Option<Cut> {
    let Epilogue { points, elements_per_point, kept, .. } = *epilogue;
    let (unit, band) = bands(layer, elements_per_point, kept);
    let cost = (layer.rows * layer.columns).saturating_mul(layer.cost()).saturating_add(epilogue.cost);
    let (threads, units) = (threads.min(cost / WORK_PER_THREAD).max(1), points.div_ceil(unit));
    let is_even = units.next_multiple_of(threads) * 7 <= units * 8;
    (is_even && band * elements_per_point <= MOST_BAND_FLOATS).then_some(Cut { threads, unit, band })
}

impl Kernels {
    /// Does nothing and returns false if the parts would be as fast one after the other. With a feeder, the layer's
    /// input is neither read nor written.
    ///
    /// # Safety
    /// As [`Kernels::run_packed`].
    pub unsafe fn run_with_epilogue(
        &self,
        layer: &Layer<'_>,
        packed: Option<&Packed>,
        pool: Pool<'_>,
        epilogue: &Epilogue<'_>,
        feeder: Option<&Feeder<'_>>,
    ) -> bool {
        let (Layer { rows, columns, out, .. }, weights) = (*layer, layer.packed_floats());
        let covers = epilogue.points.saturating_mul(epilogue.elements_per_point) >= rows * columns;
        if !layer.sums_alike(self, packed) || !covers || rows * columns < FEWEST_FLOATS || weights > MOST_WEIGHTS {
            return false;
        }
        let pays = |cut: &Cut| packed.is_some() || weights <= SMALL_WEIGHTS || rows >= cut.threads * ROWS_TO_PACK_FOR;
        let Some(Cut { threads, unit, band }) = cut(layer, epilogue, pool.threads).filter(pays) else { return false };

        let Epilogue { points, elements_per_point, kept, target, run, .. } = *epilogue;
        let Some(stretch) = feeder.map_or(Some(0), |feeder| feeder.stretch(self, layer, threads)) else { return false };
        let stretch = (stretch / elements_per_point).max(1).next_multiple_of(band);
        debug_assert!(out.row == columns as isize);
        let queue = |own: Range<usize>| Queue { next: own.start.into(), end: own.end };
        let queues: Vec<Queue> = (0..threads).map(|thread| queue(share(points, unit, threads, thread))).collect();
        (pool.run)(threads, &|thread| {
            let (own_copy, feeders_copy) = (OnceCell::new(), OnceCell::new());
            // SAFETY: the caller vouches for the weights, and the workspace has room.
            let pack = |layer: &Layer<'_>, purpose| unsafe {
                self.pack_into(layer, Workspace::new(purpose, layer.packed_floats()))
            };
            let packed = packed.unwrap_or_else(|| own_copy.get_or_init(|| pack(layer, Purpose::Right)));
            let mut supply = match (feeder, layer.kind) {
                (Some(feeder), Kind::Depthwise(convolution)) => {
                    let own_copy = || feeders_copy.get_or_init(|| pack(feeder.layer, Purpose::Feeder));
                    Some(Supply::new(self, feeder, feeder.packed.unwrap_or_else(own_copy), convolution))
                }
                _ => None,
            };
            let mut scratch =
                Workspace::new(Purpose::Out, if kept { 0 } else { band * elements_per_point + 2 * columns });
            let own_first = queues[thread..].iter().chain(&queues[..thread]);
            let stretches = own_first.flat_map(|queue| std::iter::from_fn(|| queue.take(stretch)));
            for points in stretches.flat_map(|stretch| pieces_of(&stretch, band)) {
                let band = rows_of(layer, &points, elements_per_point);
                let first = band.start;
                let start = if kept { layer.out.data } else { scratch.floats().wrapping_sub(first * columns) };
                let at_band = |start| Matrix::dense(start, columns).from(first, 0);
                let target = target.map(std::ptr::without_provenance).map(at_band);
                // SAFETY: the band goes to this thread's scratch, or to whole rows that no other band has.
                unsafe {
                    match &mut supply {
                        Some(supply) => supply.compute(layer, packed, band, at_band(start), target),
                        None => self.compute(layer, packed, band, 0..columns, at_band(start), target),
                    }
                }
                run(points, start);
            }
        });
        true
    }
}
