//! Keeps Python's garbage collector out of a caller's stall budget.
//!
//! A trace makes many objects, so it tends to set off the full collection that large imports leave due. That takes
//! longer than most traces. The threshold is raised, since the collector's switch is the program's to set.

use pyo3::prelude::*;

/// Objects that may pile up meanwhile. An odd number tells it from one that the program has set.
const THRESHOLD: i64 = 250_007;

pub fn postponing<T>(py: Python<'_>, wait: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let gc = py.import("gc")?;
    let threshold = || gc.call_method0("get_threshold")?.get_item(0)?.extract::<i64>();
    let before = threshold()?;
    if !(1..THRESHOLD).contains(&before) {
        return wait();
    }
    gc.call_method1("set_threshold", (THRESHOLD,))?;
    let result = wait();
    if threshold()? == THRESHOLD {
        gc.call_method1("set_threshold", (before,))?;
    }
    result
}
