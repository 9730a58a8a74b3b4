//! The Mersenne Twister behind torch's CPU generator, advanced a whole state at a time in vector code.

const WORDS: usize = 624;
const SHIFT: usize = 397;

/// An `at::mt19937_engine`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Twister {
    seed: u64,
    /// One more than the words that are left in the state.
    left: i32,
    seeded: u8,
    next: u32,
    state: [u32; WORDS],
}

#[inline(always)]
fn mix(word: u32, following: u32, distant: u32) -> u32 {
    let joined = word & 0x8000_0000 | following & 0x7fff_ffff;
    distant ^ (joined >> 1) ^ ((joined & 1).wrapping_neg() & 0x9908_b0df)
}

#[inline(always)]
fn temper(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c_5680;
    word ^= (word << 15) & 0xefc6_0000;
    word ^ (word >> 18)
}

/// The 53 bits of two words from which torch makes a double below one.
#[inline(always)]
fn fraction(high: u32, low: u32) -> i64 {
    i64::from(high & 0x1f_ffff) << 32 | i64::from(low)
}

/// One, in the units of [`fraction`].
pub(crate) const WHOLE: f64 = (1u64 << 53) as f64;

impl Twister {
    pub fn is_sound(&self) -> bool {
        self.seeded == 1 && self.left >= 1 && self.left as usize - 1 + self.next as usize <= WORDS
    }

    #[inline(always)]
    fn twist(&mut self) {
        let state = &mut self.state;
        for at in 0..WORDS - SHIFT {
            state[at] = mix(state[at], state[at + 1], state[at + SHIFT]);
        }
        for at in WORDS - SHIFT..WORDS - 1 {
            state[at] = mix(state[at], state[at + 1], state[at - (WORDS - SHIFT)]);
        }
        state[WORDS - 1] = mix(state[WORDS - 1], state[0], state[SHIFT - 1]);
        (self.left, self.next) = (WORDS as i32 + 1, 0);
    }

    #[inline(always)]
    fn fill(&mut self, mut words: &mut [u32]) {
        while !words.is_empty() {
            if self.left == 1 {
                self.twist();
            }
            let (now, later) = words.split_at_mut(words.len().min(self.left as usize - 1));
            now.iter_mut().zip(&self.state[self.next as usize..]).for_each(|(word, raw)| *word = temper(*raw));
            self.left -= now.len() as i32;
            self.next += now.len() as u32;
            words = later;
        }
    }

    pub fn next_fraction(&mut self) -> i64 {
        let mut words = [0; 2];
        self.fill(&mut words);
        fraction(words[0], words[1])
    }

    #[inline(always)]
    fn bernoulli_in_any_width<T: Copy + Default>(&mut self, out: &mut [T], probability: f64, one: T) {
        const DRAWS: usize = 1024;
        let bound = (probability * WHOLE).ceil() as i64;
        let mut words = [0; 2 * DRAWS];
        for out in out.chunks_mut(DRAWS) {
            self.fill(&mut words[..2 * out.len()]);
            for (element, [high, low]) in out.iter_mut().zip(words.as_chunks().0) {
                *element = if fraction(*high, *low) < bound { one } else { T::default() };
            }
        }
    }

    /// Sets each element to `one` with this probability, and otherwise to zero.
    pub fn bernoulli<T: Copy + Default>(&mut self, out: &mut [T], probability: f64, one: T) {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
            fn avx512<T: Copy + Default>(twister: &mut Twister, out: &mut [T], probability: f64, one: T) {
                twister.bernoulli_in_any_width(out, probability, one);
            }
            #[target_feature(enable = "avx2")]
            fn avx2<T: Copy + Default>(twister: &mut Twister, out: &mut [T], probability: f64, one: T) {
                twister.bernoulli_in_any_width(out, probability, one);
            }
            if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
                // SAFETY: the processor has these features.
                return unsafe { avx512(self, out, probability, one) };
            }
            if is_x86_feature_detected!("avx2") {
                // SAFETY: as above.
                return unsafe { avx2(self, out, probability, one) };
            }
        }
        self.bernoulli_in_any_width(out, probability, one);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeded(seed: u32) -> Twister {
        let mut state = [seed; WORDS];
        for at in 1..WORDS {
            state[at] = (state[at - 1] ^ (state[at - 1] >> 30)).wrapping_mul(1_812_433_253).wrapping_add(at as u32);
        }
        Twister { seed: seed.into(), left: 1, seeded: 1, next: 0, state }
    }

    #[test]
    fn the_ten_thousandth_word_is_the_one_that_the_cpp_standard_names() {
        let mut words = vec![0; 10_000];
        seeded(5489).fill(&mut words);
        assert_eq!(words[9999], 4_123_659_995);
    }

    #[test]
    fn draws_in_bulk_equal_draws_one_by_one_from_an_odd_position() {
        let mut bulk = seeded(7);
        bulk.fill(&mut [0; 3]);
        let (mut single, mut mask) = (bulk, vec![0u8; 3001]);
        bulk.bernoulli(&mut mask, 0.3, 1);
        assert!(mask.iter().all(|drawn| *drawn == u8::from((single.next_fraction() as f64) / WHOLE < 0.3)));
        assert!(bulk == single && bulk.is_sound());
    }
}
