//! Work that its owner takes from the front, and that others take from the back once their own is done.
//!
//! Cores seldom keep the same pace: one may share its units with another guest, or be running a loader.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// Each piece of a product's columns reads `left` again, so so few are not cut.
const LEAST_CUT: usize = 128;

/// Some of `0..total`, which is taken in multiples of a unit.
#[repr(align(128))]
pub struct Remaining {
    /// The first unit that is left, and in the upper half the one after the last.
    ends: AtomicU64,
    total: usize,
    unit: usize,
    pub is_shared: bool,
}

fn halves(ends: u64) -> (usize, usize) {
    (ends as u32 as usize, (ends >> 32) as usize)
}

impl Remaining {
    /// For one thread alone.
    pub fn all(total: usize) -> Remaining {
        Remaining { is_shared: false, ..Remaining::shared(total, total.div_ceil(1 << 31).max(1)) }
    }

    pub fn shared(total: usize, unit: usize) -> Remaining {
        Remaining { ends: AtomicU64::new((total.div_ceil(unit) as u64) << 32), total, unit, is_shared: true }
    }

    fn range(&self, units: Range<usize>) -> Option<Range<usize>> {
        (!units.is_empty()).then(|| units.start * self.unit..self.total.min(units.end * self.unit))
    }

    /// Towards the end the owner takes less at a time, so that there is something left to help with.
    fn front(&self, ends: u64, most: usize) -> Range<usize> {
        let (first, end) = halves(ends);
        let (left, most) = (end - first, (most / self.unit).max(1));
        let is_last_piece = left * self.unit <= LEAST_CUT;
        let share = if self.is_shared && !is_last_piece { (left * 2).div_ceil(3) } else { left };
        first..first + share.min(most)
    }

    /// What [`Remaining::take`] would give now.
    pub fn peek(&self, most: usize) -> Option<Range<usize>> {
        self.range(self.front(self.ends.load(Ordering::Relaxed), most))
    }

    pub fn take(&self, most: usize) -> Option<Range<usize>> {
        let advance = |ends| ends + self.front(ends, most).len() as u64;
        let before = match self.is_shared {
            true => self.ends.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |ends| Some(advance(ends))).ok()?,
            false => {
                let before = self.ends.load(Ordering::Relaxed);
                self.ends.store(advance(before), Ordering::Relaxed);
                before
            }
        };
        self.range(self.front(before, most))
    }

    /// Takes the last two thirds, since the owner is the slower and has more in hand.
    pub fn steal(&self) -> Option<Range<usize>> {
        let back = |ends| {
            let (first, end) = halves(ends);
            first + (end - first) / 3..end
        };
        let retreat = |ends| (!back(ends).is_empty()).then(|| ends - ((back(ends).len() as u64) << 32));
        self.range(back(self.ends.fetch_update(Ordering::Relaxed, Ordering::Relaxed, retreat).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_is_taken_once_from_one_end_or_the_other() {
        let remaining = Remaining::shared(1003, 4);
        let mut taken: Vec<usize> = std::thread::scope(|scope| {
            let steal = || std::iter::from_fn(|| remaining.steal()).flatten().collect::<Vec<_>>();
            let own: Vec<_> = remaining.take(40).into_iter().flatten().collect();
            let thieves = [scope.spawn(steal), scope.spawn(steal)];
            let rest: Vec<_> = std::iter::from_fn(|| remaining.take(40)).flatten().collect();
            thieves.into_iter().flat_map(|thief| thief.join().unwrap()).chain(own).chain(rest).collect()
        });
        taken.sort_unstable();
        assert!(taken.into_iter().eq(0..1003));
    }
}
