//! All that differs between CPython versions.

pub mod instr;
