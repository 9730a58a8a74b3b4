//! SSE2, which any x86-64 has: 16 registers of 4 floats, and no fused multiply-add.

use std::arch::x86_64::*;

use super::Vector;

super::kernels!("SSE2", "sse2", __m128, vectors 1 2, block depth 256, block bytes 128 << 10);

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Vector for __m128 {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        _mm_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm_storeu_ps(to, self);
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, lanes: usize) -> Self {
        if lanes == 4 {
            return Self::load(from);
        }
        let values: [f32; 4] = std::array::from_fn(|lane| if lane < lanes { *from.add(lane) } else { 0.0 });
        Self::load(values.as_ptr())
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, lanes: usize) {
        to.copy_from_nonoverlapping((&raw const self).cast(), lanes);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        _mm_add_ps(self, other)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm_add_ps(_mm_mul_ps(self, factor), addend)
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> (Self, Self) {
        (_mm_unpacklo_ps(self, other), _mm_unpackhi_ps(self, other))
    }

    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> Self {
        let ((ac_low, ac_high), (bd_low, bd_high)) = (a.interleave(c), b.interleave(d));
        let (low, high) = ac_low.add(ac_high).interleave(bd_low.add(bd_high));
        low.add(high)
    }
}
