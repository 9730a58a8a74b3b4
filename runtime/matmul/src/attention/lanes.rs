//! What a softmax needs from each instruction set, beyond what products do.
#![allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]

use crate::simd::Vector;

/// Every method needs its instruction set.
pub trait Lanes: Vector {
    unsafe fn minus(self, other: Self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    /// NaN where `other` is.
    unsafe fn larger(self, other: Self) -> Self;
    /// Moves each lane's lowest bits to its exponent.
    unsafe fn low_bits_as_exponent(self) -> Self;
    /// This where the lane's byte is not zero. `flags` must point to a byte for each lane.
    unsafe fn where_flagged(self, flags: *const u8, otherwise: Self) -> Self;
    /// May overlook NaN.
    unsafe fn largest_lane(self) -> f32;
    unsafe fn lane_total(self) -> f32;

    /// For lanes that are not positive. Below -87.7 it gives zero.
    #[inline(always)]
    unsafe fn decay(self) -> Self {
        /// Adding this rounds to a whole number, and leaves that with the exponent's bias in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        /// The first part has so few bits that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        /// Fitted to `exp` within half of `ln 2` from zero, from the sixth power down.
        const POLYNOMIAL: [f32; 7] = [0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994, 1.0, 1.0];
        let x = Self::splat(-88.0).larger(self);
        let rounded = x.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let power = rounded.minus(Self::splat(ROUNDER));
        let rest = power.mul_add(Self::splat(-LN_2[1]), power.mul_add(Self::splat(-LN_2[0]), x));
        let mut sum = Self::splat(POLYNOMIAL[0]);
        for coefficient in &POLYNOMIAL[1..] {
            sum = sum.mul_add(rest, Self::splat(*coefficient));
        }
        sum.times(rounded.low_bits_as_exponent())
    }
}

/// Defines methods that are each one expression.
macro_rules! methods {
    ($($name:ident($($parameters:tt)*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) -> $result $body
    )+};
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Lanes;

    impl Lanes for __m512 {
        methods! {
            minus(self, other: Self) -> Self { _mm512_sub_ps(self, other) }
            times(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
            larger(self, other: Self) -> Self { _mm512_max_ps(self, other) }
            low_bits_as_exponent(self) -> Self { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self))) }
            where_flagged(self, flags: *const u8, otherwise: Self) -> Self {
                let flags = _mm512_cvtepu8_epi32(_mm_loadu_si128(flags.cast()));
                _mm512_mask_blend_ps(_mm512_test_epi32_mask(flags, flags), otherwise, self)
            }
            largest_lane(self) -> f32 { _mm512_reduce_max_ps(self) }
            lane_total(self) -> f32 { _mm512_reduce_add_ps(self) }
        }
    }

    impl Lanes for __m256 {
        methods! {
            minus(self, other: Self) -> Self { _mm256_sub_ps(self, other) }
            times(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
            larger(self, other: Self) -> Self { _mm256_max_ps(self, other) }
            low_bits_as_exponent(self) -> Self { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self))) }
            where_flagged(self, flags: *const u8, otherwise: Self) -> Self {
                let flags = _mm256_cvtepu8_epi32(_mm_loadl_epi64(flags.cast()));
                _mm256_blendv_ps(self, otherwise, _mm256_castsi256_ps(_mm256_cmpeq_epi32(flags, _mm256_setzero_si256())))
            }
            largest_lane(self) -> f32 {
                _mm_max_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self)).largest_lane()
            }
            lane_total(self) -> f32 {
                _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self)).lane_total()
            }
        }
    }

    impl Lanes for __m128 {
        methods! {
            minus(self, other: Self) -> Self { _mm_sub_ps(self, other) }
            times(self, other: Self) -> Self { _mm_mul_ps(self, other) }
            larger(self, other: Self) -> Self { _mm_max_ps(self, other) }
            low_bits_as_exponent(self) -> Self { _mm_castsi128_ps(_mm_slli_epi32::<23>(_mm_castps_si128(self))) }
            where_flagged(self, flags: *const u8, otherwise: Self) -> Self {
                let bytes = _mm_cmpeq_epi8(_mm_loadu_si32(flags), _mm_setzero_si128());
                let pairs = _mm_unpacklo_epi8(bytes, bytes);
                let clear = _mm_castsi128_ps(_mm_unpacklo_epi16(pairs, pairs));
                _mm_or_ps(_mm_and_ps(clear, otherwise), _mm_andnot_ps(clear, self))
            }
            largest_lane(self) -> f32 {
                let halves = _mm_max_ps(self, _mm_movehl_ps(self, self));
                _mm_cvtss_f32(_mm_max_ss(halves, _mm_shuffle_ps::<1>(halves, halves)))
            }
            lane_total(self) -> f32 {
                let halves = _mm_add_ps(self, _mm_movehl_ps(self, self));
                _mm_cvtss_f32(_mm_add_ss(halves, _mm_shuffle_ps::<1>(halves, halves)))
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use super::Lanes;

    impl Lanes for float32x4_t {
        methods! {
            minus(self, other: Self) -> Self { vsubq_f32(self, other) }
            times(self, other: Self) -> Self { vmulq_f32(self, other) }
            larger(self, other: Self) -> Self { vmaxq_f32(self, other) }
            low_bits_as_exponent(self) -> Self { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self))) }
            where_flagged(self, flags: *const u8, otherwise: Self) -> Self {
                let bytes = vcreate_u8(flags.cast::<u32>().read_unaligned().into());
                let flags = vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
                vbslq_f32(vtstq_u32(flags, flags), self, otherwise)
            }
            largest_lane(self) -> f32 { vmaxvq_f32(self) }
            lane_total(self) -> f32 { vaddvq_f32(self) }
        }
    }
}
