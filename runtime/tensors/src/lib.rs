//! Runs programs on torch's tensors: the executor's steps, and the calls to ATen between them.
//!
//! All of it lies below autograd.

#![allow(unsafe_code, reason = "this crate makes tensors of the executor's memory")]

pub mod aten;
mod cuda;
mod effects;
mod failure;
mod frame;
mod frozen;
mod generators;
mod host;
mod interpret;
mod schedule;
pub mod views;
mod watch;

pub use cuda::{Pools, Results, is_capturing};
pub use effects::{Effects, undo};
pub use failure::{Failure, OutOfMemoryError, RunError, malformed};
pub use frame::Inputs;
pub use frozen::Frozen;
pub use generators::Snapshot;
pub use interpret::Interpreter;
pub use schedule::{Schedule, has_saved_tensor_hooks};
pub use watch::{Times, note_unfolding};
