//! Keeps Python's garbage collector out of a caller's stall budget, and out of the steps beside a trace.
//!
//! A trace and the imports before it make many objects, so they tend to set off the full collection that large
//! libraries leave due. That takes longer than most traces. The threshold is raised, since the collector's switch is
//! the program's to set.

use pyo3::prelude::*;

/// Objects that may pile up meanwhile. An odd number tells it from one that the program has set.
const THRESHOLD: i64 = 250_007;

/// Puts the threshold back when it is dropped.
pub struct Postponed<'py> {
    gc: Bound<'py, PyModule>,
    before: i64,
}

fn threshold(gc: &Bound<'_, PyModule>) -> PyResult<i64> {
    gc.call_method0("get_threshold")?.get_item(0)?.extract()
}

/// `None` if collections are off, or rare already.
pub fn postpone(py: Python<'_>) -> PyResult<Option<Postponed<'_>>> {
    let gc = py.import("gc")?;
    let before = threshold(&gc)?;
    if !(1..THRESHOLD).contains(&before) {
        return Ok(None);
    }
    gc.call_method1("set_threshold", (THRESHOLD,))?;
    Ok(Some(Postponed { gc, before }))
}

impl Postponed<'_> {
    fn end(&self) -> PyResult<()> {
        let Postponed { gc, before } = self;
        if threshold(gc)? != THRESHOLD {
            return Ok(());
        }
        let piled_up: i64 = gc.call_method0("get_count")?.get_item(0)?.extract()?;
        // Left to itself, the collector would take these objects as its cue for whichever generation is due.
        if piled_up > before / 2 && gc.call_method0("isenabled")?.is_truthy()? {
            gc.call_method1("collect", (0,))?;
        }
        gc.call_method1("set_threshold", (before,)).map(drop)
    }
}

impl Drop for Postponed<'_> {
    fn drop(&mut self) {
        self.end().ok();
    }
}

/// Young collections that may pass before an older one. It is odd for the same reason.
const SECOND_THRESHOLD: i64 = 10_007;

/// Runs a trace whose objects do not age. Those that did would count towards a full collection, even once freed.
pub fn without_ageing<T>(py: Python<'_>, trace: impl FnOnce() -> T) -> PyResult<T> {
    let gc = py.import("gc")?;
    let replace_second = |new: i64, if_it_is: Option<i64>| {
        let (first, old, _): (i64, i64, i64) = gc.call_method0("get_threshold")?.extract()?;
        if if_it_is.map_or(old < new, |expected| old == expected) {
            gc.call_method1("set_threshold", (first, new))?;
        }
        PyResult::Ok(old)
    };
    let before = replace_second(SECOND_THRESHOLD, None)?;
    let result = trace();
    replace_second(before, Some(SECOND_THRESHOLD)).map(|_| result)
}
