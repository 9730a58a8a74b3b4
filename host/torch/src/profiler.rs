//! Tells torch's memory profiler of the blocks that do not come from its allocator.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicIsize, Ordering};

use stoker_process::heap::{OBSERVER, Observer};

use crate::symbols::Loaded;
use crate::torch::CPU;

/// A `c10::Device`.
#[repr(C)]
struct Device(i8, i8);

struct Functions {
    is_on: unsafe extern "C" fn() -> bool,
    report: unsafe extern "C" fn(*mut u8, i64, usize, usize, Device),
}

static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| {
    let library = Loaded::open().ok()?;
    // SAFETY: the names spell out the parameters.
    unsafe {
        Some(Functions {
            is_on: library.function("_ZN3c1022memoryProfilingEnabledEv")?,
            report: library.function("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")?,
        })
    }
});

pub(crate) fn observe_blocks() {
    OBSERVER.get_or_init(|| Observer { is_watching: watches_memory, report });
}

pub(crate) fn watches_memory() -> bool {
    // SAFETY: it only reads this thread's state.
    FUNCTIONS.as_ref().is_some_and(|functions| unsafe { (functions.is_on)() })
}

fn report(data: *mut u8, bytes: isize) {
    static TOTAL: AtomicIsize = AtomicIsize::new(0);
    let total = TOTAL.fetch_add(bytes, Ordering::Relaxed) + bytes;
    if let Some(functions) = &*FUNCTIONS {
        // SAFETY: it takes the address only as a name for the block.
        unsafe { (functions.report)(data, bytes as i64, total as usize, 0, Device(CPU, -1)) }
    }
}
