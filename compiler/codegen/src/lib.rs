//! Renders loop IR as vector C, and as CUDA C in [`cuda`].
//!
//! The C includes no headers, since parsing them costs more than the kernels do. It uses the vector extensions
//! that GCC and Clang share, and single instructions of inline assembly where those have no good spelling.

pub mod cuda;
mod function;
mod index;
mod interleave;
mod library;
mod loops;
mod memory;
mod target;
mod values;

use std::collections::BTreeMap;

use stoker_ir::loops::{Kernel, Target};
pub use target::{flags, host_target};

/// Changes whenever the renderer's source does.
pub const VERSION: &str = env!("SOURCE_HASH");

/// The name of the kernel's function, which depends on its content alone.
pub fn symbol(kernel: &Kernel) -> String {
    format!("kernel_{:032x}", u128::from_be_bytes(*stoker_ir::digest(kernel).first_chunk().expect("32 bytes")))
}

/// One file that defines each kernel under its [`symbol`]. The kernels must pass [`Kernel::verify`].
pub fn render(kernels: &[&Kernel], target: Target) -> String {
    if let Target::Cuda(_) = target {
        return cuda::render(kernels);
    }
    let by_symbol: BTreeMap<String, &Kernel> = kernels.iter().map(|kernel| (symbol(kernel), *kernel)).collect();
    let functions: String = by_symbol.iter().map(|(name, kernel)| function::write(kernel, name, target)).collect();
    library::with_helpers(&functions, target)
}
