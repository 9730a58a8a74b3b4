//! torch's OpenMP pool. A second pool would fight it for the cores.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Torch;
use crate::symbols::Loaded;

/// libgomp's pool does not survive a fork, and a child that uses it can hang.
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) fn watch_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores to an atomic.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    panicked: AtomicBool,
}

unsafe extern "C" fn run_tasks(begin: i64, end: i64, job: *mut c_void) {
    // SAFETY: `Torch::parallel` passes its job, and waits for every task.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    if catch_unwind(AssertUnwindSafe(|| (begin as usize..end as usize).for_each(job.task))).is_err() {
        job.panicked.store(true, Ordering::Relaxed);
    }
}

impl Torch {
    /// How many threads the calling thread may use.
    #[inline]
    pub fn threads(&self) -> usize {
        // SAFETY: it only reads OpenMP's setting.
        if FORKED.load(Ordering::Relaxed) { 1 } else { unsafe { (self.symbols.threads)() }.max(1) as usize }
    }

    /// Ends the OpenMP threads that the calling thread has started.
    ///
    /// While a process has more of them than cores, libgomp lets none spin, and each parallel step must wake its own.
    pub fn end_own_pool(&self) {
        const SOFT: i32 = 1;
        let Ok(library) = Loaded::open() else { return };
        // SAFETY: this is its signature in OpenMP 5, and the caller is outside any parallel region.
        unsafe {
            if let Some(pause) = library.function::<unsafe extern "C" fn(i32) -> i32>("omp_pause_resource_all") {
                pause(SOFT);
            }
        }
    }

    /// Runs `task(0)` to `task(tasks - 1)`, each thread taking a consecutive share. They may not wait for each other.
    pub fn parallel(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || FORKED.load(Ordering::Relaxed) {
            return (0..tasks).for_each(task);
        }
        let job = Job { task, panicked: AtomicBool::new(false) };
        // SAFETY: the job outlives the call, which returns only when all tasks have.
        let status =
            unsafe { (self.symbols.parallel_for)(0, tasks as i64, 1, run_tasks, (&raw const job).cast_mut().cast()) };
        assert!(status == 0 && !job.panicked.into_inner(), "a task on torch's thread pool failed");
    }
}
