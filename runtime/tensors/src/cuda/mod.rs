//! What running on a GPU adds: launches on torch's stream, constants in its memory, and CUDA graphs.
//!
//! Linking, which happens in the background, calls neither the driver nor torch's allocator. Nothing here waits for
//! the GPU, except a constant's one upload.

mod capturable;
mod constant;
mod graphs;
mod launch;
mod recording;

pub(crate) use constant::Constant;
pub(crate) use graphs::Graphs;
pub(crate) use launch::{Code, Launch};
use stoker_cuda::{Current, Driver, Stream};
use stoker_torch::Torch;

use crate::failure::Failure;

impl From<stoker_cuda::Error> for Failure {
    fn from(error: stoker_cuda::Error) -> Failure {
        let stoker_cuda::Error::Call { code, .. } = &error else { return Failure::Fault(error.to_string()) };
        match code.as_str() {
            "CUDA_ERROR_OUT_OF_MEMORY" => Failure::OutOfGpuMemory,
            // Some earlier kernel has failed, and every call from now on says so.
            "CUDA_ERROR_ASSERT" => {
                Failure::Python(pyo3::exceptions::PyRuntimeError::new_err("CUDA error: device-side assert triggered"))
            }
            _ => Failure::Fault(error.to_string()),
        }
    }
}

/// Makes the device's context current, and gives the stream on which eager would run.
fn enter(torch: &Torch, device: u8) -> Result<(Current, Stream), Failure> {
    let stream =
        torch.cuda_stream(device).ok_or_else(|| Failure::Fault(format!("torch has no stream on cuda:{device}")))?;
    Ok((Driver::get()?.enter(device)?, Stream(stream)))
}

/// Whether the caller is recording a CUDA graph, during which nothing may read a tensor or a generator's state.
pub(crate) fn is_capturing(torch: &Torch, device: u8) -> bool {
    enter(torch, device).is_ok_and(|(current, stream)| current.is_capturing(stream) == Ok(true))
}
