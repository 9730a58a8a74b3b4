//! AVX-512: 32 registers of 16 floats, on processors with a second-level cache of 1 MiB or more.

use std::arch::x86_64::*;

use super::Vector;
use crate::narrow::words::{Arithmetic, word_kernels};

super::kernels!("AVX-512", "avx512f", __m512, vectors 1 2 3 4, block depth 512, block bytes 384 << 10);

word_kernels!(BF16_PAIRS, "AVX-512, pairs of bfloat16", "avx512f,avx512bf16", __m512, Bf16Pairs, I8Quads, Bf16Pair,
    vectors 1 2 3 4);
word_kernels!(I8_QUADS, "AVX-512, quads of int8", "avx512f,avx512vnni", __m512, I8Quads, I8Quads, I8Quad,
    vectors 1 2 3 4);

#[derive(Clone, Copy)]
struct Bf16Pairs;

#[derive(Clone, Copy)]
struct I8Quads;

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Arithmetic<__m512> for Bf16Pairs {
    #[inline(always)]
    unsafe fn add(left: __m512, right: __m512) -> __m512 {
        _mm512_add_ps(left, right)
    }

    #[inline(always)]
    unsafe fn mul_add(left: __m512, right: __m512, sums: __m512) -> __m512 {
        let [left, right] = std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([left, right]);
        _mm512_dpbf16_ps(sums, left, right)
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Arithmetic<__m512> for I8Quads {
    #[inline(always)]
    unsafe fn add(left: __m512, right: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(left), _mm512_castps_si512(right)))
    }

    #[inline(always)]
    unsafe fn mul_add(left: __m512, right: __m512, sums: __m512) -> __m512 {
        let (signed, unsigned) = (_mm512_castps_si512(left), _mm512_castps_si512(right));
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sums), unsigned, signed))
    }
}

#[inline(always)]
fn first(lanes: usize) -> __mmask16 {
    ((1_u32 << lanes) - 1) as __mmask16
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is only instructions, under the trait's conditions")]
impl Vector for __m512 {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self);
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, lanes: usize) -> Self {
        // Masked accesses stream from memory at half the speed.
        if lanes == 16 { Self::load(from) } else { _mm512_maskz_loadu_ps(first(lanes), from) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, lanes: usize) {
        if lanes == 16 { self.store(to) } else { _mm512_mask_storeu_ps(to, first(lanes), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        _mm512_add_ps(self, other)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm512_fmadd_ps(self, factor, addend)
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> (Self, Self) {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        (_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Option<Self> {
        Some(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> Self {
        let ac = _mm512_add_ps(_mm512_unpacklo_ps(a, c), _mm512_unpackhi_ps(a, c));
        let bd = _mm512_add_ps(_mm512_unpacklo_ps(b, d), _mm512_unpackhi_ps(b, d));
        let quarters = _mm512_add_ps(_mm512_unpacklo_ps(ac, bd), _mm512_unpackhi_ps(ac, bd));
        let halves = _mm512_add_ps(quarters, _mm512_shuffle_f32x4::<0b01_00_11_10>(quarters, quarters));
        _mm512_add_ps(halves, _mm512_shuffle_f32x4::<0b10_11_00_01>(halves, halves))
    }
}
