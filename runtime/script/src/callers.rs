//! Real frames that stand for the suspended callers of a broken frame, since `stacklevel` and logging count frames.

use std::cell::Cell;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use scoped_tls_hkt::scoped_thread_local;

use crate::frame::Frame;

/// Each costs a Python call at every break, and a `stacklevel` rarely reaches further.
const MOST_CALLERS: usize = 3;

scoped_thread_local!(static NEXT: for<'a> &'a (dyn Fn() + 'a));

#[pyfunction]
fn go_on() {
    NEXT.with(|next| next());
}

/// Runs `act` as if the innermost of `callers` had called it. Its own error passes through none of them.
pub(crate) fn under_callers<T>(callers: &[Frame<'_>], act: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    static GO_ON: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let [outermost, rest @ ..] = &callers[callers.len().saturating_sub(MOST_CALLERS)..] else { return act() };
    let py = outermost.py();
    let go_on = GO_ON.get_or_try_init(py, || wrap_pyfunction!(go_on, py).map(|made| made.into_any().unbind()))?;
    let (act, outcome) = (Cell::new(Some(act)), Cell::new(None));
    let next = || outcome.set(act.take().map(|act| under_callers(rest, act)));
    NEXT.set(&next, || outermost.call(go_on.bind(py), &[]))?;
    outcome.take().expect("the frame has called `go_on` once")
}
