//! Lets a fork happen only while our threads hold no process-wide lock.
//!
//! A child gets its parent's locks but not the threads that would release them. Ours may be inside:
//!
//! - a `Once`, `LazyLock` or `PyOnceLock`, whether stoker's, tokio's or a C++ static of torch's;
//! - the dynamic loader, Python's lock for a module, or pyo3's list of objects to release;
//! - `tracing`'s list of dispatchers, the thread numbers of its registry, or `parking_lot`'s table;
//! - standard error, the panic hook, or the queue of warnings.
//!
//! No such list stays whole. So a thread with work to do is [`busy`], except where it says that it is [`resting`],
//! and a fork waits until none is busy. This uses only atomics, which cannot be left half changed.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_micros(100);

static BUSY_THREADS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);
/// A fork gave up on a thread that may still be busy, so the next need not wait for it again.
static STUCK: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// How many [`Busy`] values this thread holds.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// This thread is between [`before`] and the end of its fork, where other handlers may call us.
    static FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Holds forks back until it is dropped, on the thread that made it.
#[must_use]
pub struct Busy(());

/// Waits for a fork that is under way. That needs the GIL, so do not hold it here.
pub fn busy() -> Busy {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        enter();
    }
    Busy(())
}

/// Call it first in a short-lived thread. It then covers the destructors of other thread-locals, which run before.
pub fn busy_until_exit() {
    thread_local!(static LAST: Busy = busy());
    LAST.with(|_| ());
}

impl Drop for Busy {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            leave();
        }
    }
}

/// Allows forks during `wait`, which must take no process-wide lock. Do not hold the GIL here either.
pub fn resting<T>(wait: impl FnOnce() -> T) -> T {
    struct Resume(usize);

    impl Drop for Resume {
        fn drop(&mut self) {
            enter();
            DEPTH.set(self.0);
        }
    }

    let depth = DEPTH.replace(0);
    let _resume = (depth > 0).then(|| {
        leave();
        Resume(depth)
    });
    wait()
}

/// Whether a fork is waiting, so that long work should rest for a moment.
pub fn is_wanted() -> bool {
    FORKS.load(SeqCst) > 0 && !FORKING.get()
}

/// Whether this thread is in the handlers around a fork, for which our threads are standing still.
pub fn is_forking() -> bool {
    FORKING.get()
}

fn enter() {
    loop {
        BUSY_THREADS.fetch_add(1, SeqCst);
        if !is_wanted() {
            return;
        }
        leave();
        while is_wanted() {
            sleep(POLL);
        }
    }
}

fn leave() {
    if BUSY_THREADS.fetch_sub(1, SeqCst) == 1 {
        STUCK.store(false, SeqCst);
    }
}

fn own_share() -> usize {
    usize::from(DEPTH.get() > 0)
}

/// Waits until no other thread is busy, and keeps it so. False if one still is: the child must not rely on any lock.
pub fn before(patience: Duration) -> bool {
    FORKING.set(true);
    FORKS.fetch_add(1, SeqCst);
    let start = Instant::now();
    while BUSY_THREADS.load(SeqCst) > own_share() {
        if start.elapsed() > if STUCK.load(SeqCst) { patience / 100 } else { patience } {
            STUCK.store(true, SeqCst);
            return false;
        }
        sleep(POLL);
    }
    true
}

pub fn after_in_parent() {
    // A handler that was registered during a fork sees only its end.
    if FORKING.replace(false) {
        FORKS.fetch_sub(1, SeqCst);
    }
}

pub fn after_in_child() {
    FORKING.set(false);
    FORKS.store(0, SeqCst);
    BUSY_THREADS.store(own_share(), SeqCst);
    STUCK.store(false, SeqCst);
    crate::pace::forget_other_threads();
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// The state is the process's, so this is one test.
    #[test]
    fn a_fork_finds_every_lock_free_or_says_that_it_may_not() {
        let (lock, done) = (Mutex::new(()), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    busy_until_exit();
                    while !done.load(SeqCst) {
                        let _nested = busy();
                        drop((lock.lock(), sleep(POLL)));
                        resting(|| sleep(POLL));
                    }
                });
            }
            let found_free = |_: &usize| {
                sleep(POLL);
                let _own = busy();
                let is_free = before(Duration::MAX) && lock.try_lock().is_ok();
                after_in_parent();
                is_free
            };
            let free = (0..100).filter(found_free).count();
            done.store(true, SeqCst);
            assert_eq!(free, 100);
        });

        let _stuck = busy();
        assert!(!std::thread::spawn(|| (before(POLL), after_in_parent()).0).join().unwrap());
    }
}
