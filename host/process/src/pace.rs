//! How much of the interpreter's time a trace may take.
//!
//! Eager torch lets go of the GIL in every operator, and gets it back only when the tracer next lets go. Taking turns
//! would thus cost the program a whole turn for each operator. So beside a running program the tracer works for one
//! short slice and then stays away, which bounds its share. While a caller waits for it, it runs at full speed.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::forks;

/// The longest that the program waits for the tracer at a time.
const SLICE: Duration = Duration::from_micros(400);
/// At first the tracer rests this many times as long as it worked, so it slows the program by one part in as many.
const FIRST_REST_RATIO: u32 = 7;
/// From this age on it rests only as long as it worked, so that a long trace takes at most twice its own time.
const HURRY_AFTER: Duration = Duration::from_millis(500);
/// Work that could not be cut into slices is not made up for beyond this.
const LONGEST_REST: Duration = Duration::from_millis(30);
/// While a caller waits, other threads still get a turn this often.
const AWAITED_SLICE: Duration = Duration::from_millis(5);
/// Long enough for a thread that wants the GIL to wake and take it. Just letting go would not be.
const HANDOVER: Duration = Duration::from_micros(20);
/// How often a resting tracer looks for a caller that has begun to wait.
const NAP: Duration = Duration::from_millis(1);

static WAITING_CALLERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// When this thread's slice began, and its processor time then.
    static SLICE_START: Cell<(Instant, Duration)> = Cell::new(now());
    static TRACE_START: Cell<Instant> = Cell::new(Instant::now());
    static OWN_WAITS: Cell<usize> = const { Cell::new(0) };
}

/// Traces run at full speed during `wait`.
pub fn awaiting<T>(wait: impl FnOnce() -> T) -> T {
    struct Leave;

    impl Drop for Leave {
        fn drop(&mut self) {
            OWN_WAITS.set(OWN_WAITS.get() - 1);
            WAITING_CALLERS.fetch_sub(1, Relaxed);
        }
    }

    OWN_WAITS.set(OWN_WAITS.get() + 1);
    WAITING_CALLERS.fetch_add(1, Relaxed);
    let _leave = Leave;
    wait()
}

pub(crate) fn forget_other_threads() {
    WAITING_CALLERS.store(OWN_WAITS.get(), Relaxed);
}

/// Whether any caller is waiting for a compile.
pub fn is_awaited() -> bool {
    WAITING_CALLERS.load(Relaxed) > 0
}

pub fn start_trace() {
    TRACE_START.set(Instant::now());
    start_slice();
}

fn start_slice() {
    SLICE_START.set(now());
}

/// Call it often, with the GIL and no process-wide lock. `detached` runs its argument without the GIL.
pub fn give_way(detached: impl FnOnce(fn())) {
    let slice = if is_awaited() { AWAITED_SLICE } else { SLICE };
    if SLICE_START.get().0.elapsed() > slice || forks::is_wanted() {
        detached(rest);
        start_slice();
    }
}

fn rest() {
    // Processor time leaves out what the tracer itself spent waiting for the GIL.
    let (start, processor_time) = now();
    let ratio = if TRACE_START.get().elapsed() < HURRY_AFTER { FIRST_REST_RATIO } else { 1 };
    let owed = (processor_time.saturating_sub(SLICE_START.get().1) * ratio).min(LONGEST_REST);
    forks::resting(|| {
        sleep(HANDOVER);
        while let Some(left) = owed.checked_sub(start.elapsed()).filter(|_| !is_awaited()) {
            sleep(left.min(NAP));
        }
    });
}

#[allow(unsafe_code, reason = "std has no clock for one thread's processor time")]
fn now() -> (Instant, Duration) {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only fills in `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    (Instant::now(), Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
