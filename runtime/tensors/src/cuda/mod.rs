//! What running on a GPU adds: constants in its memory and CUDA graphs.
//!
//! Linking, which happens in the background, calls neither the driver nor torch's allocator. Nothing here waits for
//! the GPU, except a constant's one upload.

mod capturable;
mod constant;
mod graphs;
mod halves;
mod recording;

pub(crate) use constant::Constant;
pub(crate) use graphs::Graphs;
pub(crate) use halves::Halves;
use stoker_executor::cuda::enter;
use stoker_torch::Torch;

use crate::host::Libtorch;

/// Whether the caller is recording a CUDA graph, during which nothing may read a tensor or a generator's state.
pub fn is_capturing(torch: &'static Torch, device: u8) -> bool {
    enter(&Libtorch(torch), device).is_ok_and(|(current, stream)| current.is_capturing(stream) == Ok(true))
}
