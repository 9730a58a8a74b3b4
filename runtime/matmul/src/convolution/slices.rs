//! The gradient of few weights over many pixels, as a sum over slices of the pixels.
//!
//! Threads that shared out the weights would each gather the same patches, and most would get no share.

use super::{Convolution, dense};
use crate::share::share;
use crate::workspace::{Purpose, Workspace};
use crate::{Kernels, Pool};

const MOST_SLICES: usize = 32;
/// Each slice writes all the weights, and they are read again. That is little beside this many pixels.
const FEWEST_PIXELS: usize = 768;
/// Of all the slices' sums together.
const MOST_FLOATS: usize = 512 << 10;

/// It depends on sizes alone, so the sums are the same on any number of threads. A power of two shares out evenly.
pub fn count(convolution: &Convolution) -> usize {
    let Convolution { images, groups, inputs, outputs, .. } = *convolution;
    let fitting = MOST_FLOATS / (groups * outputs * inputs * convolution.taps());
    1 << (images * convolution.pixels() / FEWEST_PIXELS).min(fitting).clamp(1, MOST_SLICES).ilog2()
}

/// # Safety
/// As [`Kernels::convolve`].
pub unsafe fn weight_gradient(kernels: &Kernels, convolution: &Convolution, slices: usize, pool: Pool<'_>) {
    let Convolution { images, groups, inputs, outputs, axes: [down, across], .. } = *convolution;
    let (taps, threads) = (convolution.taps(), pool.threads.min(slices));
    let (row, floats) = (inputs * taps, groups * outputs * inputs * taps);
    let mut sums = Workspace::new(Purpose::Slices, slices * floats);
    let first = &Convolution {
        weight: sums.floats(),
        weight_strides: [row, taps, across.taps, 1].map(|stride| stride as isize),
        deep_stride: (down.taps * across.taps) as isize,
        ..*convolution
    };
    (pool.run)(threads, &|thread| {
        for slice in share(slices, 1, threads, thread) {
            let own = Convolution { weight: first.weight.wrapping_add(slice * floats), ..*first };
            // SAFETY: the slice lies within the caller's pixels, and has sums of its own.
            unsafe { dense::weight_gradient_of(kernels, &own, share(images * own.pixels(), 1, slices, slice)) };
        }
    });
    (pool.run)(threads, &|thread| {
        for output in share(groups * outputs, 1, threads, thread) {
            // SAFETY: every slice has this row, and no other thread touches it or the weights that it goes to.
            unsafe {
                let total = std::slice::from_raw_parts_mut(first.weight.add(output * row), row);
                for slice in 1..slices {
                    let terms = std::slice::from_raw_parts(first.weight.add(slice * floats + output * row), row);
                    total.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
                }
                for tap in 0..taps {
                    let [source, target] = [first, convolution].map(|it| it.weight_of(0, tap).from(output, 0));
                    source.copy_to(target, 1, inputs);
                }
            }
        }
    });
}
