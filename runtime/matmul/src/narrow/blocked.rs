//! The general product of narrow operands. Each block is turned into words in cache, and then goes the way of floats.

use std::ops::Range;

use super::Narrow;
use super::elements::Operand;
use super::words::{Conversion, Format};
use crate::ahead::Ahead;
use crate::blocked::{BAND, KEPT, Span, multiply_strips, spans, turns};
use crate::microkernels::ROWS;
use crate::packing::{Panels, pack_strips};
use crate::remaining::Remaining;
use crate::workspace::{Purpose, Workspace};
use crate::{Finished, Kernels, Matrix, Product, even_length, pieces};

/// With so few rows a row-major `right` is not worth packing.
const STREAMED_ROWS: usize = 2 * ROWS;
/// Its rows are then read this many side by side.
const STREAMS: usize = 16;

/// `rows` rows of `depth` elements as words. They are made in `room`, unless they can be read in place.
unsafe fn words(
    kernels: &Kernels,
    source: Operand,
    [rows, depth]: [usize; 2],
    format: Format,
    room: *mut f32,
) -> Matrix {
    format.in_place(source, depth).unwrap_or_else(|| {
        let target = match source {
            Operand { row: 1, column, .. } if column != 1 => {
                Matrix::dense(room, rows.next_multiple_of(kernels.lanes)).transposed()
            }
            _ => Matrix::dense(room, depth.div_ceil(format.per_word())),
        };
        // SAFETY: the caller's block lies within its operand, and there is room for it.
        unsafe { (kernels.convert)(&Conversion { source, rows, depth, format, target }) };
        target
    })
}

/// # Safety
/// As [`Kernels::multiply_narrow`], for one item whose depth is not zero.
pub unsafe fn multiply(
    kernels: &Kernels,
    product: &Narrow,
    remaining: &Remaining,
    is_streamed: bool,
    finished: Finished<'_>,
) {
    let Narrow { rows, columns, depth, left, out, .. } = *product;
    let (right, format, panel) = (product.right.transposed(), kernels.format, kernels.panel_width());
    let per_word = format.per_word();
    let block_words = even_length(depth.div_ceil(per_word), if is_streamed { STREAMS } else { kernels.block_depth }, 1);
    let block_columns = even_length(columns, (kernels.block_floats / block_words / panel).max(1) * panel, panel);

    let band_floats = BAND * block_words;
    let all_bands = rows.div_ceil(BAND) * depth.div_ceil(block_words * per_word);
    let is_kept = (columns > block_columns || remaining.is_shared) && all_bands * band_floats <= KEPT;
    let mut bands = Workspace::new(Purpose::Left, if is_kept { all_bands } else { 1 } * band_floats);
    let mut staging =
        Workspace::new(Purpose::Staging, block_words * if is_streamed { block_columns } else { panel.max(BAND) });
    let mut packed = Workspace::new(Purpose::Right, block_columns * block_words);

    let (mut ahead, mut bands_done) = ([Ahead::NOTHING, Ahead::NOTHING], 0);
    for (Span { columns, depth: span }, next) in spans(remaining, block_columns, depth, block_words * per_word) {
        let (next, length) = (next.as_ref(), span.len().div_ceil(per_word));
        let turns = |rows| turns(kernels, rows, columns.len(), length);
        if let Some(Span { columns, depth: span }) = next.filter(|_| !is_streamed) {
            ahead[1] = Ahead::of(right.from(columns.start, span.start), columns.len(), span.len(), turns(rows));
        }
        let block = |part: &Range<usize>, room| {
            let source = right.from(columns.start + part.start, span.start);
            // SAFETY: the part lies within the span, and the staging has room for it.
            unsafe { words(kernels, source, [part.len(), span.len()], format.of_right(), room) }.transposed()
        };
        let panels = Panels { data: packed.floats(), rows: length, width: kernels.width_for(columns.len()) };
        let (first_panel, panel_stride) = if is_streamed {
            (block(&(0..columns.len()), staging.floats()), panel)
        } else {
            for (number, part) in pieces(columns.len(), panel).enumerate() {
                let target = Panels { data: panels.panel(number).data.cast_mut(), ..panels };
                // SAFETY: each panel has room for its columns.
                unsafe { (kernels.pack)(block(&part, staging.floats()), part.len(), target) };
            }
            (panels.panel(0), length * panels.width)
        };

        for band in pieces(rows, BAND) {
            let next_band = if band.end < rows { Some((band.end, &span)) } else { next.map(|next| (0, &next.depth)) };
            if let Some((top, span)) = next_band {
                ahead[0] = Ahead::of(left.from(top, span.start), BAND.min(rows - top), span.len(), turns(band.len()));
            }
            let (source, sizes) = (left.from(band.start, span.start), [band.len(), span.len()]);
            let room = bands.floats().wrapping_add(if is_kept { bands_done % all_bands * band_floats } else { 0 });
            let is_ready = is_kept && bands_done >= all_bands;
            bands_done += 1;
            // SAFETY: the band and the span lie within the product, and their words are made or kept.
            unsafe {
                let (left, strip_stride) = if source.row == 1 && source.column != 1 {
                    if !is_ready {
                        let mut turned = Workspace::new(Purpose::Feeder, band_floats);
                        pack_strips(words(kernels, source, sizes, format, turned.floats()), band.len(), length, room);
                    }
                    (Matrix::dense(room, ROWS).transposed(), (ROWS * length) as isize)
                } else {
                    let kept =
                        is_ready.then(|| format.in_place(source, span.len()).unwrap_or(Matrix::dense(room, length)));
                    let left = kept.unwrap_or_else(|| words(kernels, source, sizes, format, room));
                    (left, ROWS as isize * left.row)
                };
                let out = out.from(band.start, columns.start);
                let (rows, addend, right) = (band.len(), (span.start > 0).then_some(out), first_panel);
                let part =
                    Product { batches: 1, rows, columns: columns.len(), depth: length, left, right, addend, out };
                multiply_strips(kernels, &part, strip_stride, panel_stride, &mut ahead);
                if format == Format::I8Quad {
                    take_back_raise(source, sizes, out, columns.len());
                }
            }
            if span.end == depth {
                finished(band, columns.clone());
            }
        }
    }
}

/// Whether `right` is to be read without packing. Whole vectors are read, so it must be a copy, which has room.
pub fn streams(kernels: &Kernels, product: &Narrow) -> bool {
    let is_copied = kernels.format.in_place(product.right.transposed(), product.depth).is_none();
    product.rows <= STREAMED_ROWS && product.right.column == 1 && product.right.row != 1 && is_copied
}

/// Each element of `right` was 128 too large.
unsafe fn take_back_raise(left: Operand, [rows, depth]: [usize; 2], out: Matrix, columns: usize) {
    for row in 0..rows {
        // SAFETY: the caller's band lies within both.
        unsafe {
            let first = left.from(row, 0).data.cast::<i8>();
            let total: i32 = match left.column {
                1 => std::slice::from_raw_parts(first, depth).iter().map(|it| i32::from(*it)).sum(),
                stride => (0..depth as isize).map(|step| i32::from(*first.offset(step * stride))).sum(),
            };
            let sums = std::slice::from_raw_parts_mut(out.from(row, 0).data.cast_mut().cast::<i32>(), columns);
            sums.iter_mut().for_each(|sum| *sum = sum.wrapping_sub(total << 7));
        }
    }
}
