//! Moves pixels between an image and a matrix that has a row for each patch of it.

use std::ops::Range;

use super::Convolution;
use crate::Matrix;
use crate::simd::{Vector, prefetch};

pub struct Patches<'a> {
    pub convolution: &'a Convolution,
    /// The input from its first wanted channel on, with a row for each pixel.
    pub input: Matrix,
    pub channels: usize,
    /// Pixels of the output, counted through all images.
    pub pixels: Range<usize>,
    /// Its columns run by tap, then channel.
    pub matrix: Matrix,
}

impl Patches<'_> {
    /// Fills the matrix from the input, or with `SCATTER` adds the matrix into the input.
    #[inline(always)]
    pub unsafe fn run<V: Vector, const SCATTER: bool>(&self) {
        let ([down, across], channels) = (self.convolution.axes, self.channels);
        let taps_adjoin = across.dilation == 1 && self.input.row == channels as isize;
        let (deep, first, plane_pixels) = (self.convolution.deep, self.pixels.start, down.output * across.output);
        // Planes are counted through all images.
        let (mut plane, mut y, mut x) =
            (first / plane_pixels, first % plane_pixels / across.output, first % across.output);
        let (mut image, mut z) = (plane / deep.output, plane % deep.output);
        let inner = across.positions_of(0).start..across.positions_of(across.taps - 1).end;
        let (mut done, step) = (0, self.input.row * across.stride as isize);
        while done < self.pixels.len() {
            let (planes, rows, columns) = (deep.taps_at(z), down.taps_at(y), across.taps_at(x));
            // Neighbours with the same taps are gathered together. Scattering keeps its order, on which sums depend.
            let count = if !SCATTER && inner.contains(&x) { (inner.end - x).min(self.pixels.len() - done) } else { 1 };
            let patches = self.matrix.from(done, 0);
            let (runs, length) =
                if taps_adjoin { (columns.len().min(1), columns.len() * channels) } else { (columns.len(), channels) };
            // SAFETY: the taps are those inside the input, and the matrix has room for all.
            unsafe {
                if !SCATTER && planes.len() * rows.len() * columns.len() < self.convolution.taps() {
                    for patch in 0..count {
                        patches.from(patch, 0).data.cast_mut().write_bytes(0, self.convolution.taps() * channels);
                    }
                }
                for layer in planes {
                    let top = (image * deep.input + deep.source(z, layer) as usize) * down.input;
                    for row in rows.clone() {
                        let row_start = (top + down.source(y, row) as usize) * across.input;
                        let first_tap = (layer * down.taps + row) * across.taps;
                        for column in columns.start..columns.start + runs {
                            let pixels =
                                self.input.from(row_start + across.source(x, column) as usize, 0).data.cast_mut();
                            for patch in 0..count {
                                let place = patches.from(patch, 0).data.add((first_tap + column) * channels);
                                move_run::<V, SCATTER>(pixels.offset(patch as isize * step), place.cast_mut(), length);
                            }
                        }
                    }
                }
            }
            (done, x) = (done + count, x + count);
            if x == across.output {
                (y, x) = (y + 1, 0);
            }
            if y == down.output {
                (plane, y) = (plane + 1, 0);
                (image, z) = (plane / deep.output, plane % deep.output);
            }
        }
    }
}

#[inline(always)]
unsafe fn move_run<V: Vector, const SCATTER: bool>(pixel: *mut f32, patch: *mut f32, length: usize) {
    let whole = length - length % V::LANES;
    // SAFETY: both cover `length` floats.
    unsafe {
        for first in (0..whole).step_by(V::LANES) {
            move_lanes::<V, SCATTER>(pixel.add(first), patch.add(first), V::LANES);
        }
        if whole < length {
            // The processor does not look ahead of masked accesses.
            prefetch(pixel.wrapping_add(length + 128).cast());
            move_lanes::<V, SCATTER>(pixel.add(whole), patch.add(whole), length - whole);
        }
    }
}

#[inline(always)]
unsafe fn move_lanes<V: Vector, const SCATTER: bool>(pixel: *mut f32, patch: *mut f32, lanes: usize) {
    // SAFETY: both cover `lanes` floats.
    unsafe {
        // A loop that only copies would become a call to `memcpy`, which is slow for so few bytes.
        let values = V::load_first(pixel, lanes).add(if SCATTER { V::load_first(patch, lanes) } else { V::splat(0.0) });
        values.store_first(if SCATTER { pixel } else { patch }, lanes);
    }
}
