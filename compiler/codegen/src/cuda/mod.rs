//! Renders loop IR as CUDA C.
//!
//! A *team* of threads does each point of the grid. All of them run the statements outside vector loops, and they
//! share out the iterations of each vector loop. A kernel has several [`Forms`], each of which is the function
//!
//! ```c
//! extern "C" __global__ void name(buffers..., ints..., reals..., [i64 reals_at,] u8 *workspace);
//! ```
//!
//! unless it takes a [`List`] of such arguments. A kernel with reals has `reals_at`. If that is not zero, it is the
//! address of the reals that count, which so can change between the replays of a CUDA graph.

mod accesses;
mod forms;
mod function;
mod geometry;
mod homes;
mod indices;
mod lists;
mod loops;
mod multiples;
mod packets;
mod squares;

use std::collections::BTreeMap;

pub use forms::{Forms, Grid};
pub use geometry::sums_columns;
pub use lists::List;
use stoker_ir::loops::{Gpu, Kernel};

use crate::symbol;

const PRELUDE: &str = include_str!("prelude.cu");

/// The name of the function for one form of the kernel that has this [`symbol`].
pub fn function_name(symbol: &str, form: usize) -> String {
    format!("{symbol}_{form}")
}

/// One source that defines every form of each kernel. The kernels must pass [`Kernel::verify`].
pub fn render(kernels: &[&Kernel]) -> String {
    render_only(kernels, |_| true)
}

/// As [`render`], for the functions whose names are wanted.
pub fn render_only(kernels: &[&Kernel], is_wanted: impl Fn(&str) -> bool) -> String {
    let by_symbol: BTreeMap<String, &Kernel> = kernels.iter().map(|kernel| (symbol(kernel), *kernel)).collect();
    let mut source = PRELUDE.to_owned();
    for (symbol, kernel) in by_symbol {
        for (number, form) in Forms::of(kernel).all.iter().enumerate() {
            let name = function_name(&symbol, number);
            source.extend(is_wanted(&name).then(|| function::write(form, &name)));
        }
    }
    source
}

/// All that NVRTC needs to make a cubin of a rendered source.
pub fn options(gpu: Gpu) -> Vec<String> {
    // Eager rounds after each operator, so a product may not fuse with a later sum.
    let fixed = ["--std=c++17", "--fmad=false", "--disable-warnings"].map(str::to_owned);
    [format!("--gpu-architecture=sm_{}", gpu.architecture)].into_iter().chain(fixed).collect()
}
