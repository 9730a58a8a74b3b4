//! The expensive half of a compile. It lowers graphs and turns kernels into machine code, on a fleet of workers or
//! on local pools.

mod builder;
mod compiler;
pub mod fleet;
mod found;
mod lowerer;
mod nvrtc;
mod pool;
mod process;
mod target;

use std::sync::Arc;
use std::time::Duration;

pub use builder::Builder;
pub use compiler::Compiler;
pub use lowerer::Lowerer;
use stoker_ir::Digest;
use stoker_ir::loops::{Gpu, Kernel, Target};
pub use target::{runs_own_kernels, target_of};

/// Machine code for a list of kernels.
#[derive(Clone, Debug, Default)]
pub struct Built {
    /// Shared objects, or cubins.
    pub libraries: Vec<Arc<[u8]>>,
    /// One for each kernel that was asked for, in order.
    pub kernels: Vec<KernelLocation>,
    /// The three counts are of distinct kernels.
    pub cached: usize,
    pub local_builds: usize,
    pub remote_builds: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelLocation {
    /// By position in [`Built::libraries`].
    pub library: usize,
    pub symbol: String,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum BuildError {
    #[error("the C compiler `{compiler}` does not work: {cause}")]
    NoCompiler { compiler: String, cause: String },
    #[error("the C compiler `{compiler}` was stopped after {limit:?}, which is the build_timeout")]
    TimedOut { compiler: String, limit: Duration },
    /// Our own fault: the compiler builds other code.
    #[error("the compiler `{compiler}` refused a kernel: {output}")]
    Rejected { compiler: String, output: String },
    #[error("cannot write to the temporary folder {0}")]
    NoScratch(String),
    #[error("cannot build kernels: {0}")]
    Io(String),
    #[error("the process is exiting")]
    Stopped,
    #[error("cannot build for {gpu:?}: {cause}")]
    NoNvrtc { gpu: Gpu, cause: String },
}

impl BuildError {
    /// What the user can do about it.
    pub fn advice(&self) -> &'static str {
        match self {
            BuildError::NoScratch(_) => "Set TMPDIR to a folder that you can write to",
            BuildError::Io(_) => "Raise the process's limits",
            _ => "Install gcc or clang, or set CC",
        }
    }
}

/// All that decides a kernel's machine code, except for the compiler.
pub fn kernel_key(kernel: &Kernel, target: Target) -> Digest {
    stoker_ir::digest(&(kernel, recipe(target)))
}

/// Two programs with the same recipe turn a kernel into the same source and flags.
fn recipe(target: Target) -> (Target, &'static str, Vec<&'static str>) {
    (target, stoker_codegen::VERSION, stoker_codegen::flags(target))
}
