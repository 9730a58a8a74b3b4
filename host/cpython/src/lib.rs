//! All that differs between CPython versions.

#![allow(unsafe_code, reason = "this crate is the edge to CPython's C API and object layouts")]

#[cfg(any(not(Py_3_11), Py_3_16, Py_GIL_DISABLED, PyPy, GraalPy))]
compile_error!("The extension needs CPython 3.11 to 3.15 with the GIL. `pip install .` makes do without it.");

pub mod behaviour;
mod code;
pub mod decode;
mod frame;
mod hash;
pub mod hook;
pub mod instr;
pub mod layout;
mod lazy;
mod liveness;
mod native;
mod resume;
mod snippet;
mod tables;
mod text;
#[cfg(Py_3_13)]
mod watch;

pub use code::{code_hash, decode, live_at, minor_version};
pub use lazy::{finish_lazy_import, is_lazy_import};
pub use liveness::{live_slots, rebound_cells};
pub use native::{is_permanent, native_name, type_name};
pub use resume::Suspended;
pub use snippet::{call_from, run_snippet};
pub use text::copy_text;

/// Any Python object.
pub type Obj<'py> = pyo3::Bound<'py, pyo3::PyAny>;
