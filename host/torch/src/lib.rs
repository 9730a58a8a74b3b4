//! The door to torch: its C ABI and private entry points.
//!
//! libtorch is never linked. [`Torch::get`] finds the symbols in the copy that Python has loaded, works out the
//! layout of a tensor, and checks both against what Python reports. A torch that fails is an [`UnknownTorch`].

#![allow(unsafe_code, reason = "this crate reads torch's objects and calls its exported functions")]

mod blas;
mod history;
mod layout;
mod products;
mod profiler;
mod random;
mod recycle;
mod state;
mod streams;
mod symbols;
mod tensor;
mod threads;
mod tls;
mod torch;
mod twister;
mod views;

pub use blas::{Blas, Gemm};
pub use history::History;
pub use products::GpuProducts;
pub use random::Bernoulli;
pub use recycle::{Recycling, release_memory};
pub use state::State;
pub use tensor::{Tensor, TensorRef};
pub use tls::Entered;
pub use torch::{Torch, UnknownTorch};
pub use views::{base_of, is_fragile_view, is_leaf, is_spoilt, set_view_maker, view_maker};

/// Any Python object.
pub type Obj<'py> = pyo3::Bound<'py, pyo3::PyAny>;
pub use threads::watch_forks;
