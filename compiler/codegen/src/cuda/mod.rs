//! Renders loop IR as CUDA C.
//!
//! A *team* of threads does each point of the grid. All of them run the statements outside vector loops, and they
//! share out the iterations of each vector loop. A kernel is the function
//!
//! ```c
//! extern "C" __global__ void name(buffers..., ints..., reals..., u8 *workspace);
//! ```
//!
//! which must be launched as its [`Geometry`] says.

mod accesses;
mod function;
mod geometry;
mod indices;
mod loops;
mod packets;

use std::collections::BTreeMap;

pub use geometry::{Geometry, Grid};
use stoker_ir::loops::{Gpu, Kernel};

use crate::symbol;

const PRELUDE: &str = include_str!("prelude.cu");

/// One source that defines each kernel under its [`symbol`]. The kernels must pass [`Kernel::verify`].
pub fn render(kernels: &[&Kernel]) -> String {
    let by_symbol: BTreeMap<String, &Kernel> = kernels.iter().map(|kernel| (symbol(kernel), *kernel)).collect();
    by_symbol.iter().fold(PRELUDE.to_owned(), |source, (name, kernel)| source + &function::write(kernel, name))
}

/// All that NVRTC needs to make a cubin of a rendered source.
pub fn options(gpu: Gpu) -> Vec<String> {
    // Eager rounds after each operator, so a product may not fuse with a later sum.
    let fixed = ["--std=c++17", "--fmad=false", "--disable-warnings"].map(str::to_owned);
    [format!("--gpu-architecture=sm_{}", gpu.architecture)].into_iter().chain(fixed).collect()
}
