//! NEON: 32 registers of 4 floats.

use std::arch::aarch64::*;

use super::Vector;

super::kernels!("NEON", "neon", float32x4_t, vectors 1 2 3 4, block depth 384, block bytes 192 << 10);

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Vector for float32x4_t {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        vld1q_f32(from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self);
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
        if lanes == 4 {
            return self.store(to);
        }
        vst1q_lane_f32::<0>(to, self);
        if lanes > 1 {
            vst1q_lane_f32::<1>(to.add(1), self);
        }
        if lanes > 2 {
            vst1q_lane_f32::<2>(to.add(2), self);
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        vaddq_f32(self, other)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        vfmaq_f32(addend, self, factor)
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> (Self, Self) {
        (vzip1q_f32(self, other), vzip2q_f32(self, other))
    }

    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> Self {
        vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))
    }
}
