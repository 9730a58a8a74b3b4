//! Interprets loop IR over tiles, with no C compiler.
#![allow(unsafe_code, reason = "kernels read and write tensors through raw pointers")]

use std::ffi::c_void;

use stoker_ir::loops::Kernel;

/// A kernel made ready to interpret.
pub struct Prepared {}

impl Prepared {
    pub fn new(_kernel: &Kernel) -> Prepared {
        Prepared {}
    }

    /// Runs the points `begin..end` of the grid, and returns non-zero if the kernel failed.
    ///
    /// # Safety
    /// The arguments must be as the C function of [`Kernel`] needs them.
    pub unsafe fn run(
        &self,
        _buffers: *const *mut c_void,
        _ints: *const i64,
        _reals: *const f64,
        _begin: i64,
        _end: i64,
        _scratch: *mut c_void,
    ) -> i32 {
        unimplemented!("the interpreter")
    }
}
