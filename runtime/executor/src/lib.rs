//! Runs the native steps of a program on plain memory. It knows nothing of Python, tensors or autograd.
//!
//! [`Steps::link`] works out all that is static. A run walks the steps with a [`Memory`] of its own, so one linked
//! program serves any number of threads. Threads, allocations and calls to ATen come from the caller: see [`Host`].

#![allow(unsafe_code, reason = "this crate hands memory to kernels")]

mod attention;
mod code;
mod convolution;
pub mod cuda;
mod halt;
mod host;
mod launch;
mod layer;
mod link;
mod masks;
mod matmul;
mod memory;
mod narrow;
mod numbers;
mod parameters;
mod tune;

pub use code::{KernelCode, Library, LoadError};
pub use halt::Halt;
pub use host::{Host, Owners};
pub use layer::Slots;
pub use link::{Foreign, Kernels, Label, Linker, Native, Steps, Stretch, Window, aligned_copy};
pub use masks::{Draw, Mask};
pub use matmul::{Matrix, Operands};
pub use memory::Memory;
pub use numbers::Numbers;
pub use tune::{Shape, tune};
