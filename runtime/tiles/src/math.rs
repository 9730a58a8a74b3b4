//! Elementary functions that Rust lacks, or whose library form would not vectorise.

use std::f64::consts::{LN_2, LOG2_E};

unsafe extern "C" {
    pub safe fn erf(x: f64) -> f64;
}

/// `(2^n, e^r - 1)` where `x = n ln 2 + r`, far more exactly than an `f32` can show.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    /// Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64 + 1023.0;
    let x = x.clamp(-200.0, 200.0);
    let rounded = x * LOG2_E + ROUNDER;
    let r = x - (rounded - ROUNDER) * LN_2;
    let tail = (((r * (1.0 / 362_880.0) + 1.0 / 40_320.0) * r + 1.0 / 5040.0) * r + 1.0 / 720.0) * r + 1.0 / 120.0;
    let series = ((((tail * r + 1.0 / 24.0) * r + 1.0 / 6.0) * r + 0.5) * r + 1.0) * r;
    (f64::from_bits(rounded.to_bits() << 52), series)
}

#[inline(always)]
fn wide_expm1(x: f64) -> f64 {
    let (scale, series) = split_exp(x);
    (scale * series + (scale - 1.0)).copysign(x)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (scale, series) = split_exp(x.into());
    (scale * series + scale) as f32
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    wide_expm1(x.into()) as f32
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let grown = wide_expm1(2.0 * f64::from(x));
    (grown / (grown + 2.0)) as f32
}

/// See [`stoker_ir::loops::Binary::Philox`].
pub fn philox(key: i64, place: i64) -> i64 {
    let halves = |whole: u64| (whole as u32, (whole >> 32) as u32);
    let ((mut low, mut high), (first, second)) = (halves(key as u64), halves((place as u64) << 2 >> 24));
    let mut words = [first, second, place as u32 & 0x3f_ffff, 0];
    for _ in 0..10 {
        let (left, right) = (halves(u64::from(words[0]) * 0xd251_1f53), halves(u64::from(words[2]) * 0xcd9e_8d57));
        words = [right.1 ^ words[1] ^ low, right.0, left.1 ^ words[3] ^ high, left.0];
        (low, high) = (low.wrapping_add(0x9e37_79b9), high.wrapping_add(0xbb67_ae85));
    }
    words[place as usize >> 62].into()
}

#[cfg(test)]
mod tests {
    /// The first known answer that Philox's authors publish.
    #[test]
    fn philox_of_zeros() {
        assert_eq!(
            [0, 1, 2, 3].map(|word| super::philox(0, word << 62)),
            [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]
        );
    }
}
