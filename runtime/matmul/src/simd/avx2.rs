//! AVX2 with FMA: 16 registers of 8 floats.

use std::arch::x86_64::*;

use super::Vector;

super::kernels!("AVX2", "avx2,fma", __m256, vectors 1 2, dot rows 1 2, block depth 384, block bytes 192 << 10);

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
