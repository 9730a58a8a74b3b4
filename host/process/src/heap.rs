//! A heap for large blocks that keeps its pages, so that a steady step faults in none.
//!
//! malloc hands large freed blocks back to the kernel. Here freed ranges merge and are reused best fit first,
//! so the gradients of a backward move into the memory that its saved tensors leave, whatever their sizes.

#![allow(unsafe_code, reason = "it maps and hands out memory")]

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// Smaller blocks are left to malloc, which keeps them anyway.
pub const SMALLEST: usize = 32 << 10;
const ALIGNMENT: usize = 64;
/// Keeps blocks of a round size from all starting in the same cache sets.
const STAGGER: usize = 5 * ALIGNMENT;
/// Idle memory past this share of what the process may use goes back to the kernel.
const IDLE_SHARE: usize = 8;
/// Each time the heap has taken this many new bytes, malloc is asked for the pages that eager calls have left it.
const TRIM_EVERY: usize = 64 << 20;

/// Which parts of an address range are in use.
#[derive(Default)]
struct Ranges {
    free_by_start: BTreeMap<usize, usize>,
    free_by_length: BTreeSet<(usize, usize)>,
    used: BTreeMap<usize, usize>,
    /// Roughly the free bytes that still have pages.
    idle: usize,
    /// Roughly the bytes that have needed new pages since malloc was last trimmed.
    grown: usize,
}

impl Ranges {
    fn insert_free(&mut self, start: usize, length: usize) {
        self.free_by_start.insert(start, length);
        self.free_by_length.insert((length, start));
    }

    fn remove_free(&mut self, start: usize) -> Option<usize> {
        let length = self.free_by_start.remove(&start)?;
        self.free_by_length.remove(&(length, start));
        Some(length)
    }

    fn take(&mut self, length: usize) -> Option<usize> {
        let &(found, start) = self.free_by_length.range((length, 0)..).next()?;
        self.remove_free(start);
        if found > length {
            self.insert_free(start + length, found - length);
        }
        self.used.insert(start, length);
        self.grown += length.saturating_sub(self.idle);
        self.idle = self.idle.saturating_sub(length);
        Some(start)
    }

    fn give_back(&mut self, mut start: usize) {
        let Some(mut length) = self.used.remove(&start) else { return };
        self.idle += length;
        length += self.remove_free(start + length).unwrap_or(0);
        if let Some((&before, &gap)) = self.free_by_start.range(..start).next_back()
            && before + gap == start
        {
            self.remove_free(before);
            (start, length) = (before, gap + length);
        }
        self.insert_free(start, length);
    }
}

pub struct Heap {
    addresses: Range<usize>,
    page: usize,
    most_idle: usize,
    ranges: Mutex<Ranges>,
}

static HEAP: OnceLock<Option<Heap>> = OnceLock::new();

thread_local!(static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, Ranges>>> = const { RefCell::new(None) });

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Heap::existing().map(Heap::lock));
}

extern "C" fn after_fork() {
    HELD_FOR_FORK.take();
}

fn is_address_space_rationed() -> bool {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it only fills in `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    limit.rlim_cur != libc::RLIM_INFINITY
}

impl Heap {
    /// `None` where address space is rationed: the reservation would use up the user's share.
    pub fn get() -> Option<&'static Heap> {
        HEAP.get_or_init(Heap::reserve).as_ref()
    }

    pub fn existing() -> Option<&'static Heap> {
        HEAP.get()?.as_ref()
    }

    fn reserve() -> Option<Heap> {
        if is_address_space_rationed() {
            return None;
        }
        // SAFETY: the calls get valid arguments, and the new mapping is ours alone.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let length = page * libc::sysconf(libc::_SC_PHYS_PAGES) as usize;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let start = libc::mmap(null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return None;
            }
            libc::madvise(start, length, libc::MADV_HUGEPAGE);
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork));
            let mut ranges = Ranges::default();
            ranges.insert_free(start as usize, length);
            let most_idle = crate::limits::memory_of_cgroup().map_or(length, |limit| limit.min(length)) / IDLE_SHARE;
            Some(Heap {
                addresses: start as usize..start as usize + length,
                page,
                most_idle,
                ranges: Mutex::new(ranges),
            })
        }
    }

    fn lock(&self) -> MutexGuard<'_, Ranges> {
        self.ranges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn holds(&self, data: *mut u8) -> bool {
        self.addresses.contains(&(data as usize))
    }

    pub fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        let length = bytes.checked_next_multiple_of(ALIGNMENT)?.checked_add(STAGGER)?;
        let mut ranges = self.lock();
        // A limit that is set after the reservation must hold too.
        if length > ranges.idle && is_address_space_rationed() {
            return None;
        }
        let start = ranges.take(length)?;
        if ranges.grown >= TRIM_EVERY {
            ranges.grown = 0;
            drop(ranges);
            // SAFETY: it only hands free pages back to the kernel.
            unsafe { libc::malloc_trim(0) };
        }
        NonNull::new(start as *mut u8)
    }

    pub fn free(&self, data: *mut u8) {
        let mut ranges = self.lock();
        ranges.give_back(data as usize);
        if ranges.idle > self.most_idle {
            self.release(&mut ranges);
        }
    }

    pub fn release_idle(&self) {
        self.release(&mut self.lock());
    }

    fn release(&self, ranges: &mut Ranges) {
        for (&start, &length) in &ranges.free_by_start {
            let (first, end) = (start.next_multiple_of(self.page), (start + length) / self.page * self.page);
            if first < end {
                // SAFETY: these whole pages are free, and stay so while the lock is held.
                unsafe { libc::madvise(first as *mut _, end - first, libc::MADV_DONTNEED) };
            }
        }
        ranges.idle = 0;
    }
}

/// Hears of the blocks that are made while it watches, as a memory profiler does.
pub struct Observer {
    pub is_watching: fn() -> bool,
    /// Takes a block's bytes, which are negative when it is freed.
    pub report: fn(*mut u8, isize),
}

pub static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Uninitialised memory, aligned to 64 bytes.
pub struct Block {
    data: NonNull<u8>,
    layout: Layout,
    observer: Option<&'static Observer>,
}

// SAFETY: a block is only an owned address.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// `None` when memory runs out.
    pub fn new(bytes: usize) -> Option<Block> {
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?;
        let recycled = if bytes >= SMALLEST { Heap::get().and_then(|heap| heap.allocate(bytes)) } else { None };
        // SAFETY: the layout is not empty.
        let data = recycled.or_else(|| NonNull::new(unsafe { std::alloc::alloc(layout) }))?;
        let observer = OBSERVER.get().filter(|observer| (observer.is_watching)());
        observer.inspect(|observer| (observer.report)(data.as_ptr(), layout.size() as isize));
        Some(Block { data, layout, observer })
    }

    pub fn data(&self) -> *mut u8 {
        self.data.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(observer) = self.observer {
            (observer.report)(self.data(), -(self.bytes() as isize));
        }
        match Heap::existing().filter(|heap| heap.holds(self.data())) {
            Some(heap) => heap.free(self.data()),
            // SAFETY: `new` allocated it with this layout.
            None => unsafe { std::alloc::dealloc(self.data(), self.layout) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(length: usize) -> Ranges {
        let mut ranges = Ranges::default();
        ranges.insert_free(0, length);
        ranges
    }

    #[test]
    fn freed_neighbours_serve_a_larger_block() {
        let mut ranges = ranges(1000);
        let starts = [100, 200, 300, 50].map(|length| ranges.take(length).unwrap());
        [0, 2, 1].into_iter().for_each(|index| ranges.give_back(starts[index]));
        assert_eq!(ranges.take(600), Some(0));
        assert_eq!(ranges.take(351), None);
    }

    #[test]
    fn blocks_never_overlap_and_all_space_comes_back() {
        let (mut ranges, mut live, mut seed) = (ranges(1 << 20), Vec::<Range<usize>>::new(), 1usize);
        for _ in 0..5000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            let draw = seed >> 40;
            if draw % 2 == 0 && !live.is_empty() {
                ranges.give_back(live.swap_remove(draw / 2 % live.len()).start);
            } else if let Some(start) = ranges.take(1 + draw % 9000) {
                let block = start..start + 1 + draw % 9000;
                assert!(live.iter().all(|other| other.end <= block.start || block.end <= other.start));
                live.push(block);
            }
        }
        live.into_iter().for_each(|block| ranges.give_back(block.start));
        assert_eq!(ranges.take(1 << 20), Some(0));
    }
}
