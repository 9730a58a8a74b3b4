//! Compares the interpreter with known values, and with built C on every target that this machine can run.
//!
//! NEON runs under `qemu-aarch64` if that and `aarch64-linux-gnu-gcc` are installed. `CC` names the compiler
//! for the other targets.

mod accuracy;
mod generated;
mod harness;
mod meaning;
mod programs;
