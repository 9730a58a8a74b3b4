//! Renders loop IR as vector C.

mod target;

use stoker_ir::loops::{Kernel, Target};
pub use target::{flags, host_target};

/// Changes whenever the renderer's source does.
pub const VERSION: &str = env!("SOURCE_HASH");

/// The name of the kernel's function, which depends on its content alone.
pub fn symbol(kernel: &Kernel) -> String {
    format!("kernel_{:032x}", u128::from_be_bytes(*stoker_ir::digest(kernel).first_chunk().expect("32 bytes")))
}

/// One C file that defines each kernel under its [`symbol`].
pub fn render(_kernels: &[&Kernel], _target: Target) -> String {
    unimplemented!("the renderer")
}
