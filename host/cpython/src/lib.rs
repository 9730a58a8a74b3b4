//! All that differs between CPython versions.

#![allow(unsafe_code, reason = "this crate is the edge to CPython's C API and object layouts")]

mod code;
pub mod decode;
mod hash;
pub mod instr;
pub mod layout;
mod liveness;
mod native;
mod tables;

pub use code::{code_hash, decode, minor_version};
pub use liveness::live_slots;
pub use native::{is_permanent, native_name, type_name};

/// Any Python object.
pub type Obj<'py> = pyo3::Bound<'py, pyo3::PyAny>;
