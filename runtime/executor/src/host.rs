//! What the executor borrows from the library that it runs beside.

use stoker_ir::{DType, Device};

use crate::Operands;

pub trait Host: Sync {
    /// How many threads the calling thread may use.
    fn threads(&self) -> usize;

    /// Runs `task(0)` to `task(tasks - 1)`, which may not wait for each other.
    fn parallel(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));

    /// Multiplies the first item of a batch of doubles. Where there is an addend, `out` holds it already.
    /// `None` if memory ran out.
    ///
    /// # Safety
    /// Each matrix must lie in live memory.
    unsafe fn multiply_doubles(&self, operands: &Operands, threads: usize) -> Option<()>;

    /// The stream on which eager would run.
    fn cuda_stream(&self, device: u8) -> Option<usize>;
}

/// Holds the memory of a run's buffers.
pub trait Owners {
    /// Gives the buffer's first byte, or `None` if there is no room.
    fn allocate(
        &mut self,
        buffer: usize,
        dtype: DType,
        device: Device,
        sizes: &[i64],
        strides: &[i64],
    ) -> Option<*mut u8>;

    fn release(&mut self, buffer: usize);
}
