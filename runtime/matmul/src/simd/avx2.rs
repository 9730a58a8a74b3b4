//! AVX2 with FMA: 16 registers of 8 floats.

use std::arch::x86_64::*;

use super::Vector;
use crate::narrow::words::{Arithmetic, word_kernels};

super::kernels!("AVX2", "avx2,fma,f16c", __m256, vectors 1 2, block depth 384, block bytes 192 << 10);

word_kernels!(I16_PAIRS, "AVX2, pairs of int16", "avx2,fma,f16c", __m256, I16Pairs, I16Pairs, I16Pair,
    vectors 1 2);

pub fn is_present() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[derive(Clone, Copy)]
struct I16Pairs;

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Arithmetic<__m256> for I16Pairs {
    #[inline(always)]
    unsafe fn add(left: __m256, right: __m256) -> __m256 {
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(left), _mm256_castps_si256(right)))
    }

    /// Given intrinsics, the compiler regroups the additions of an unrolled loop, and runs out of registers.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn mul_add(left: __m256, right: __m256, mut sums: __m256) -> __m256 {
        std::arch::asm!(
            "vpmaddwd {products}, {left}, {right}",
            "vpaddd {sums}, {sums}, {products}",
            left = in(ymm_reg) left,
            right = in(ymm_reg) right,
            sums = inout(ymm_reg) sums,
            products = out(ymm_reg) _,
            options(pure, nomem, nostack, preserves_flags),
        );
        sums
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn first(lanes: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Vector for __m256 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        _mm256_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self);
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, lanes: usize) -> Self {
        if lanes == 8 { Self::load(from) } else { _mm256_maskload_ps(from, first(lanes)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, lanes: usize) {
        // Masked stores are very slow on AMD.
        if lanes == 8 {
            return self.store(to);
        }
        let (mut rest, mut to) = (_mm256_castps256_ps128(self), to);
        if lanes & 4 != 0 {
            _mm_storeu_ps(to, rest);
            (rest, to) = (_mm256_extractf128_ps::<1>(self), to.add(4));
        }
        if lanes & 2 != 0 {
            _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
            (rest, to) = (_mm_movehl_ps(rest, rest), to.add(2));
        }
        if lanes & 1 != 0 {
            _mm_store_ss(to, rest);
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        _mm256_add_ps(self, other)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm256_fmadd_ps(self, factor, addend)
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> (Self, Self) {
        let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
        (_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Option<Self> {
        Some(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())))
    }

    /// Shuffles that cross the halves of a register are slow, so only the last round has them.
    #[inline(always)]
    unsafe fn transpose<const N: usize>(square: &mut [Self; N]) {
        for _ in 0..2 {
            let before = *square;
            for (target, source) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                square[target] = _mm256_unpacklo_ps(before[source], before[source + 2]);
                square[target + 1] = _mm256_unpackhi_ps(before[source], before[source + 2]);
            }
        }
        let before = *square;
        for row in 0..4 {
            square[row] = _mm256_permute2f128_ps::<0x20>(before[row], before[row + 4]);
            square[row + 4] = _mm256_permute2f128_ps::<0x31>(before[row], before[row + 4]);
        }
    }

    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> Self {
        let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
        _mm256_add_ps(halves, _mm256_permute2f128_ps::<1>(halves, halves))
    }
}

/// The instructions that few machines have, one lane at a time, so that tests anywhere can run the code around them.
#[cfg(feature = "emulation")]
pub mod emulated {
    use super::*;

    word_kernels!(BF16_PAIRS, "emulated pairs of bfloat16", "avx2,fma,f16c", __m256, Bf16Pairs, I16Pairs, Bf16Pair,
        vectors 1 2);
    word_kernels!(I8_QUADS, "emulated quads of int8", "avx2,fma,f16c", __m256, I8Quads, I16Pairs, I8Quad,
        vectors 1 2);

    #[derive(Clone, Copy)]
    struct Bf16Pairs;

    #[derive(Clone, Copy)]
    struct I8Quads;

    fn by_lane(vectors: [__m256; 3], lane: impl Fn([u32; 3]) -> u32) -> __m256 {
        // SAFETY: any 32 bytes are valid as either type.
        let [left, right, sums] = unsafe { std::mem::transmute::<[__m256; 3], [[u32; 8]; 3]>(vectors) };
        let lanes: [u32; 8] = std::array::from_fn(|at| lane([left[at], right[at], sums[at]]));
        // SAFETY: as above.
        unsafe { std::mem::transmute(lanes) }
    }

    impl Arithmetic<__m256> for Bf16Pairs {
        unsafe fn add(left: __m256, right: __m256) -> __m256 {
            by_lane([left, right, left], |[left, right, _]| (f32::from_bits(left) + f32::from_bits(right)).to_bits())
        }

        unsafe fn mul_add(left: __m256, right: __m256, sums: __m256) -> __m256 {
            by_lane([left, right, sums], |[left, right, sum]| {
                let product = |shift: u32| f32::from_bits(left >> shift << 16) * f32::from_bits(right >> shift << 16);
                (f32::from_bits(sum) + product(16) + product(0)).to_bits()
            })
        }
    }

    impl Arithmetic<__m256> for I8Quads {
        unsafe fn add(left: __m256, right: __m256) -> __m256 {
            by_lane([left, right, left], |[left, right, _]| left.wrapping_add(right))
        }

        unsafe fn mul_add(left: __m256, right: __m256, sums: __m256) -> __m256 {
            by_lane([left, right, sums], |[left, right, sum]| {
                let parts = left.to_le_bytes().into_iter().zip(right.to_le_bytes());
                sum.wrapping_add_signed(parts.map(|(left, right)| i32::from(left as i8) * i32::from(right)).sum())
            })
        }
    }
}
