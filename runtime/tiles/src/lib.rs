//! Interprets loop IR over tiles, with no C compiler.
//!
//! A vector loop runs a tile of iterations at a time, each operation as one prebuilt loop over the tile.
//! This defines what kernels mean, so where accuracy and speed conflict it takes accuracy.
#![allow(unsafe_code, reason = "kernels read and write tensors through raw pointers")]

mod frame;
mod lower;
mod machine;
mod math;
mod memory;
mod primitives;

use std::ffi::c_void;

use stoker_ir::loops::Kernel;

use crate::lower::Program;
use crate::machine::Machine;

/// A kernel's tiles should fit in this much of the first-level cache.
const CACHE_BYTES: usize = 24 << 10;
const SHORTEST_TILE: usize = 64;
const LONGEST_TILE: usize = 1024;

/// A kernel made ready to interpret.
pub struct Prepared {
    kernel: Kernel,
    program: Program,
}

impl Prepared {
    /// The kernel must pass [`Kernel::verify`].
    pub fn new(kernel: &Kernel) -> Prepared {
        let smallest_frame = Program::new(kernel, SHORTEST_TILE).frame_bytes;
        let tile = SHORTEST_TILE * (CACHE_BYTES / smallest_frame.max(1));
        let program = Program::new(kernel, tile.clamp(SHORTEST_TILE, LONGEST_TILE));
        Prepared { kernel: Kernel { body: Vec::new(), ..kernel.clone() }, program }
    }

    /// Runs the points `begin..end` of the grid, and returns non-zero if the kernel failed.
    ///
    /// # Safety
    /// The arguments must be as the C function of [`Kernel`] needs them.
    pub unsafe fn run(
        &self,
        buffers: *const *mut c_void,
        ints: *const i64,
        reals: *const f64,
        begin: i64,
        end: i64,
        scratch: *mut c_void,
    ) -> i32 {
        let kernel = &self.kernel;
        // SAFETY: the caller gives as many of each as the kernel declares.
        let (mut memories, mut symbols, reals) = unsafe {
            (
                copied(buffers, kernel.buffers.len()),
                copied(ints, kernel.ints as usize),
                copied(reals, kernel.reals as usize),
            )
        };
        symbols.resize(kernel.symbols as usize, 0);
        let mut next_array = scratch;
        for (dtype, length) in &kernel.scratch {
            memories.push(next_array);
            let bytes = dtype.bytes() * length.eval(&symbols).max(0) as usize;
            next_array = next_array.wrapping_byte_add(bytes.next_multiple_of(64));
        }
        let mut machine = Machine::new(&self.program, memories, symbols, reals);
        // SAFETY: the caller vouches that the kernel's indices lie inside these memories.
        unsafe { machine.run_grid(&kernel.grid, begin..end) }.is_err().into()
    }
}

/// Unlike a slice, this allows a null pointer to nothing.
unsafe fn copied<T: Copy>(first: *const T, count: usize) -> Vec<T> {
    // SAFETY: the caller gives `count` values.
    (0..count).map(|position| unsafe { first.add(position).read() }).collect()
}
