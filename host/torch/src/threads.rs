//! torch's OpenMP pool. A second pool would fight it for the cores.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Torch;
use crate::symbols::Loaded;

/// libgomp's pool does not survive a fork, and a child that uses it can hang.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Call it as soon as torch is loaded.
pub fn watch_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        FORKED.store(has_inherited_torch().unwrap_or(false), Ordering::Relaxed);
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Whether this process was forked, before we were loaded, from one that had loaded torch.
fn has_inherited_torch() -> Option<bool> {
    const FORKED_WITHOUT_EXEC: u32 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let (parent, flags) = (fields.get(1)?, fields.get(6)?.parse::<u32>().ok()?);
    let maps = || std::fs::read_to_string(format!("/proc/{parent}/maps"));
    Some(flags & FORKED_WITHOUT_EXEC != 0 && maps().ok()?.contains("libtorch_cpu"))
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
