//! Holds Python's signal handlers back while the main thread traces.
//!
//! A handler would otherwise run inside the tracer, which would take its exception for one of the traced code's.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Obj;

/// Runs `work`, and then the handlers of the signals that came meanwhile.
pub fn deferring<T>(py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let threading = py.import("threading")?;
    if !threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)? {
        return work();
    }
    // Unlike `signal`, this module is all C, so no handler can run between a swap and our note of it.
    let signal = py.import("_signal")?;
    let (arrived, mut handlers) = (PyDict::new(py), Vec::new());
    let mut result = hold(&signal, &arrived, &mut handlers).and_then(|()| work());
    for (number, handler) in &handlers {
        // A swap first runs the handlers that are due, and does not happen if one raises.
        while let Err(interrupt) = signal.call_method1("signal", (number, handler)) {
            result = Err(interrupt);
        }
    }
    for (number, handler) in &handlers {
        if let Some(frame) = arrived.get_item(number)?
            && let Err(interrupt) = handler.call1((number, frame))
        {
            result = Err(interrupt);
        }
    }
    result
}

fn hold<'py>(signal: &Obj<'py>, arrived: &Obj<'py>, handlers: &mut Vec<(Obj<'py>, Obj<'py>)>) -> PyResult<()> {
    let note = arrived.getattr("__setitem__")?;
    for number in signal.call_method0("valid_signals")?.try_iter()? {
        let number = number?;
        if signal.call_method1("getsignal", (&number,))?.is_callable() {
            let handler = signal.call_method1("signal", (&number, &note))?;
            handlers.push((number, handler));
        }
    }
    Ok(())
}
