//! The symbolic bytecode interpreter.
//!
//! Its values are real Python objects, of three kinds:
//!
//! - **Outside** objects belong to the program. Each has a path from the call's inputs, is read only through
//!   [`outside`], which turns each read into a guard, and is never changed: writes go to a journal.
//! - **Fresh** objects were made by the traced code. They live in a private heap and hold only interpreter
//!   values, so CPython's own methods may run on them.
//! - **Symbolic** values are the recorder's stand-ins for tensors and for numbers that change.
//!
//! Python functions are always interpreted, never run. Nothing is ever rolled back either: to break the graph,
//! [`trace`] starts again and stops short of the trouble.

mod attempt;
mod breaks;
mod frames;
mod known;
mod natives;
mod outside;
mod protocols;
mod script;
mod tensors;
mod tracer;
mod treatment;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use stoker_ir::plan::{Entry, Sightings};

pub use attempt::trace;
pub use breaks::{BREAK_CODES, BreakCode};
pub use outside::moment::Departure;
pub use outside::sightings::sightings_of_arguments;

type Obj<'py> = Bound<'py, PyAny>;

/// A call to trace.
pub struct Request {
    pub entry: Entry,
    pub inputs: Vec<Py<PyAny>>,
    pub state: stoker_torch::State,
    /// `Some(true)` makes sizes symbols at once, `Some(false)` never, and `None` once they have changed.
    pub dynamic: Option<bool>,
    /// Whether an `autograd.Function`'s backward may join its graph. An FX module would not know of it.
    pub joins_functions: bool,
    /// What the site's earlier plans saw.
    pub sightings: Sightings,
    /// Whether the graphs are to say which source line made each value.
    pub with_lines: bool,
    /// The architectures of the process's GPUs, by which torch chooses operators.
    pub gpus: Vec<u16>,
    /// What the caller's thread got from calls that may answer each thread differently.
    pub answers: Vec<stoker_guards::Answer>,
    /// Begun if the caller goes on before the trace ends.
    pub departure: Arc<Departure>,
    pub cancel: Arc<AtomicBool>,
}

/// A trace that ended with no plan: a bug of ours, or a cancelled request.
#[derive(Debug)]
pub struct Fault(pub String);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fault {}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Fault {
        Fault(error.to_string())
    }
}

/// Imports what tracing needs, so that the tracer's thread does not have to.
pub fn preload(py: Python<'_>) -> PyResult<()> {
    static LOADED: AtomicBool = AtomicBool::new(false);
    if !LOADED.load(Ordering::Relaxed) {
        stoker_record::preload(py)?;
        known::Known::new(py)?;
        LOADED.store(true, Ordering::Relaxed);
    }
    Ok(())
}
