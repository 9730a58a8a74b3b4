//! The door to NVIDIA's driver and to NVRTC.
//!
//! Neither is linked. cudarc panics if it is called without its library, so all calls go through a [`Driver`] or an
//! [`Nvrtc`], which exist only once theirs has been found.

#![allow(unsafe_code, reason = "this crate calls the driver and NVRTC")]

mod driver;
mod module;
mod nvrtc;

pub use driver::{Current, Driver, Relaxed, Stream};
pub use module::{Function, Module};
pub use nvrtc::{Cubin, Nvrtc};
use stoker_ir::loops::Gpu;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("NVIDIA's driver (libcuda.so.1) is not installed")]
    NoDriver,
    #[error("NVRTC (libnvrtc.so.13 or .12) was not found; the CUDA builds of torch bring it")]
    NoNvrtc,
    #[error("{call} failed with {code}")]
    Call { call: &'static str, code: String },
    #[error("{log}")]
    Rejected { log: String },
}

/// What to build for, so that the code runs on this device.
pub fn gpu(device: u8) -> Result<Gpu, Error> {
    let driver = Driver::get()?;
    // A newer driver runs an older toolkit's code. With no NVRTC here, a worker may still have one.
    let toolkit = Nvrtc::get().map_or_else(|_| driver.version(), |nvrtc| Ok(nvrtc.version()))?.0;
    Ok(Gpu { architecture: driver.architecture(device)?, toolkit })
}
