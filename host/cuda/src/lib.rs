//! The door to NVIDIA's driver and to NVRTC.
//!
//! Neither is linked. All calls go through a [`Driver`] or an [`Nvrtc`], which exist only once theirs has been found.

#![allow(unsafe_code, reason = "this crate calls the driver and NVRTC")]

mod driver;
mod library;
mod module;
mod nvrtc;

pub use driver::{ASSERT, Current, Driver, OUT_OF_MEMORY, Relaxed, Stream};
pub use module::{Function, Module};
pub use nvrtc::{Cubin, Nvrtc};
use stoker_ir::loops::Gpu;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("NVIDIA's driver (libcuda.so.1) is not installed")]
    NoDriver,
    #[error("NVRTC (libnvrtc.so.13 or .12) was not found; the CUDA builds of torch bring it")]
    NoNvrtc,
    #[error("{call} failed with error {code}")]
    Call { call: &'static str, code: i32 },
    #[error("{log}")]
    Rejected { log: String },
}

fn checked(call: &'static str, code: i32) -> Result<(), Error> {
    if code == 0 { Ok(()) } else { Err(Error::Call { call, code }) }
}

/// What to build for, so that the code runs on this device.
pub fn gpu(device: u8) -> Result<Gpu, Error> {
    let driver = Driver::get()?;
    // A newer driver runs an older toolkit's code. With no NVRTC here, a worker may still have one.
    let toolkit = Nvrtc::get().map_or_else(|_| driver.version(), |nvrtc| Ok(nvrtc.version()))?.0;
    Ok(Gpu { architecture: driver.architecture(device)?, toolkit })
}
