//! Warnings. They arise on any thread, and are raised on a caller's, where the user's filters can act on them.

use std::ffi::CString;
use std::sync::LazyLock;

use crossbeam::queue::ArrayQueue;
use pyo3::prelude::*;
use stoker_actors::counters;

use crate::StokerWarning;

/// Past this many unread warnings, more would tell the user nothing.
const CAPACITY: usize = 64;

static UNREAD: LazyLock<ArrayQueue<String>> = LazyLock::new(|| ArrayQueue::new(CAPACITY));

pub fn warn(text: String) {
    let _ = UNREAD.push(text);
}

/// Reports a bug of ours, which running eagerly hides.
pub fn fault(function: &str, fault: &str) {
    counters::FAILURES.add(1);
    warn(format!("stoker failed on {function}, which runs eagerly instead. This is a bug in stoker: {fault}"));
}

pub fn deliver(py: Python<'_>) -> PyResult<()> {
    while !UNREAD.is_empty()
        && !stoker_actors::on_actor_thread()
        && let Some(text) = UNREAD.pop()
    {
        PyErr::warn(py, &py.get_type::<StokerWarning>(), &CString::new(text.replace('\0', "\\0"))?, 1)?;
    }
    Ok(())
}
