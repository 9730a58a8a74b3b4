//! Records the ATen operators that torch runs on stand-in tensors.
//!
//! The interpreter calls torch's real functions through a [`Recorder`]. torch parses the arguments, expands
//! composites, applies autocast and records autograd; what reaches the dispatcher is typed here and appended to a
//! pure graph. Calling autograd's nodes on the same stand-ins then gives the backward.

mod arguments;
mod builtins;
mod changing;
mod checkpoints;
mod copies;
mod custom;
mod dispatch;
mod finish;
mod gpu;
mod history;
mod infer;
mod layout;
mod lines;
mod mutation;
mod nested;
mod numbers;
mod recorder;
mod renumber;
mod roles;
mod rules;
mod schema;
mod segments;
mod session;
mod tape;
mod torch;
mod unseen;
mod wrappers;

use std::fmt;

use pyo3::prelude::*;
use stoker_ir::graph::Graph;
use stoker_ir::{Bindings, Cond, Real, Size, Sym, TensorType};

pub use numbers::Scope;
pub use recorder::{Applied, Recorder};
pub use wrappers::is_torchs_own;

type Obj<'py> = Bound<'py, PyAny>;

stoker_ir::index_type!(
    /// One stand-in object.
    TensorId, "t"
);

/// Does the recorder's imports, and builds its tables.
pub fn preload(py: Python<'_>) -> PyResult<()> {
    torch::Torch::get(py)?;
    roles::Roles::get(py).map(drop)
}

/// Why a call was not recorded. After any but `Raised`, the recorder may hold part of that call.
#[derive(Debug)]
pub enum Failure {
    Unsupported(String),
    /// It needs a value that exists only while the graph runs.
    DataDependent(String),
    /// A custom operator on tensors that require grad. Its formula must run late, so the call must be a real one
    /// between two segments. Nothing was recorded.
    NeedsCallOut,
    /// Eager would raise this too.
    Raised(PyErr),
    /// A bug of ours.
    Fault(String),
}

impl Failure {
    fn needs_value() -> Failure {
        Failure::DataDependent("this needs a value that is computed from a tensor's data".into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Failure::Unsupported(reason) | Failure::DataDependent(reason) | Failure::Fault(reason) => reason.fmt(f),
            Failure::NeedsCallOut => "a custom operator on tensors that require grad".fmt(f),
            // torch may append its C++ stack.
            Failure::Raised(error) => error.to_string().lines().next().unwrap_or_default().fmt(f),
        }
    }
}

/// For the recorder's own use of Python, which should never raise.
impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Fault(error.to_string())
    }
}

fn unsupported<T>(reason: impl Into<String>) -> Result<T, Failure> {
    Err(Failure::Unsupported(reason.into()))
}

/// What an object of the trace stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum Symbolic {
    Tensor(TensorId),
    Int(Size),
    Real(Real),
    Bool(Cond),
}

/// What one of torch's C callables does. All kinds go through [`Recorder::call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes or makes tensors.
    Operator,
    /// Is pure, or reads only what `State::key` covers.
    Query,
    /// Changes this thread's state, so a plan must repeat the call.
    Setter,
    /// Enters or leaves a `torch.func` transform, or wraps or unwraps a tensor for one. A plan repeats none of it.
    Transform,
}

pub struct Recording {
    /// In order. The recorder may cut by itself, so several can lie between two calls of `cut`. A graph may be empty.
    pub segments: Vec<Segment>,
    pub conditions: Vec<Cond>,
    /// See [`stoker_ir::guard::Guards::derived`].
    pub derived: Vec<(Sym, Real)>,
    /// The caller's tensors that must share memory with no other, mostly because some segment writes them.
    pub written: Vec<TensorId>,
    /// The caller's tensors that must keep their storage offset, each with it.
    pub offsets: Vec<(TensorId, i64)>,
    /// See [`stoker_ir::guard::Guards::ignores_inference`].
    pub ignores_inference: bool,
    /// One entry for each symbol.
    pub hints: Bindings,
}

pub struct Segment {
    pub graph: Graph,
    /// By [`Graph::inputs`].
    pub inputs: Vec<TensorId>,
    /// What the graph's `Arg::Object`s refer to.
    pub objects: Vec<Py<PyAny>>,
    /// By [`Graph::outputs`]. The script has none of them before.
    pub outputs: Vec<TensorId>,
    /// Tensors from outside the graph that must then get these sizes and strides, by `as_strided_`.
    pub restrided: Vec<(TensorId, TensorType)>,
    /// Those whose versions must move first, as the graph changes the sizes of a view of them in place.
    pub touched: Vec<TensorId>,
    /// Written inputs that must be no views. A view gets a new node at each write, and some of eager's gradients would
    /// go round the last one, straight to the base.
    pub bypassed: Vec<TensorId>,
}
