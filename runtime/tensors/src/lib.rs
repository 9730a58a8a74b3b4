//! Runs a plan's graphs on real tensors.
//!
//! [`Executable::link`] turns each program into a schedule with all that is static worked out. A run walks it
//! in a frame of its own, so one executable serves any number of threads.

#![allow(unsafe_code, reason = "this crate hands tensors' memory to kernels")]

mod aten;
mod attention;
mod autograd;
mod code;
mod convolution;
mod cuda;
mod executable;
mod failure;
mod frame;
mod frozen;
mod fx;
mod generators;
mod interpret;
mod launch;
mod layer;
mod masks;
mod matmul;
mod narrow;
mod numbers;
mod parameters;
mod schedule;
mod tune;
mod verify;
mod views;
mod watch;

pub use autograd::preload;
pub use code::{KernelCode, Library, LoadError};
pub use executable::Executable;
pub use failure::RunError;
pub use stoker_matmul::{Kernels, has_amx};
pub use tune::tune;
pub use watch::Times;
