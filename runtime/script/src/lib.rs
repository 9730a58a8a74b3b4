//! Runs a plan's script: side effects, results and resumption.

#![allow(unsafe_code, reason = "scripts call through CPython's C API")]

mod actions;
mod callees;
mod callers;
mod drive;
mod frame;
mod installed;
mod step;

use pyo3::PyErr;
use stoker_cpython::Obj;
use stoker_ir::plan::Entry;

pub use callees::compiling_callees;
pub use drive::{Continuation, drive};
pub use installed::Installed;
pub use stoker_guards::Match;

/// How a plan's part of a call ended.
pub enum Outcome<'py> {
    Return(Obj<'py>),
    /// It stopped at a graph break. [`drive`] runs the rest.
    Resume(Continuation<'py>),
    /// Nothing has happened: run the entry eagerly.
    Eager,
    /// The same, but since the entry cannot be captured, its callees should be: see [`compiling_callees`].
    Uncaptured,
    Raise(PyErr),
    /// A bug of ours. Unless the plan had committed, nothing has happened and the entry can be run eagerly.
    Fault {
        message: String,
        committed: bool,
    },
}

/// Finds and runs a plan for the rest of a frame, given the inputs that [`Entry::Resume`] describes.
pub type Resume<'a, 'py> = &'a dyn Fn(&Entry, &[Obj<'py>]) -> Outcome<'py>;
