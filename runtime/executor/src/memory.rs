//! One run of a program's native steps.

use std::borrow::Cow;
use std::ptr::null_mut;

use stoker_ir::{Bindings, DType};
use stoker_process::heap::Block;

use crate::launch::Arguments;
use crate::link::Action;
use crate::numbers::Number;
use crate::{Halt, Host, Native, Owners, Slots, Steps, Window};

/// Keeps slots of a round size from all starting in the same cache sets.
const SLOT_GAP: usize = 192;
const GPU_ALIGNMENT: usize = 256;

pub struct Memory<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) threads: usize,
    pub numbers: Cow<'a, [i64]>,
    pub bindings: &'a mut Bindings,
    pub committed: &'a mut bool,
    /// By buffer: its first byte. The caller fills in those of inputs, and of what its own steps return.
    pub data: Vec<*mut u8>,
    /// Unless it is zero, where on the GPU its kernels will find [`Steps::gpu_reals`].
    pub gpu_reals: u64,
    pub(crate) arguments: Arguments,
    /// Empty unless weights are frozen.
    pub(crate) packed: &'a Slots,
    _arena: Option<Block>,
}

// SAFETY: the addresses are only those of memory that outlives the run.
unsafe impl Send for Memory<'_> {}

impl<Call> Steps<Call> {
    /// The arena is one block of the process's heap, taken for the length of a run.
    #[inline]
    pub fn start<'a>(
        &'a self,
        host: &'a dyn Host,
        packed: &'a Slots,
        bindings: &'a mut Bindings,
        committed: &'a mut bool,
    ) -> Result<Memory<'a>, Halt> {
        let (numbers, mut data) = (self.numbers.evaluate(&bindings.ints), vec![null_mut(); self.input_of.len()]);
        let room = |bytes: i64| (bytes.max(0) as usize).next_multiple_of(64) + if bytes >= 4096 { SLOT_GAP } else { 0 };
        let total = self.slots.iter().fold(0usize, |total, (bytes, _)| total.saturating_add(room(numbers[*bytes])));
        let arena = (!self.slots.is_empty()).then(|| Block::new(total).ok_or(Halt::OutOfMemory)).transpose()?;
        let mut next = arena.as_ref().map_or(null_mut(), Block::data);
        for (bytes, buffers) in &self.slots {
            buffers.iter().for_each(|buffer| data[*buffer] = next);
            next = next.wrapping_add(room(numbers[*bytes]));
        }
        self.constants.iter().for_each(|(buffer, block)| data[*buffer] = block.data());
        let (threads, arguments) = (host.threads(), Arguments::default());
        Ok(Memory { host, threads, numbers, bindings, committed, data, gpu_reals: 0, arguments, packed, _arena: arena })
    }
}

impl Memory<'_> {
    #[inline]
    pub fn sizes(&self, window: &Window) -> &[i64] {
        &self.numbers[window.sizes.clone()]
    }

    #[inline]
    pub fn strides(&self, window: &Window) -> &[i64] {
        &self.numbers[window.strides.clone()]
    }

    #[inline]
    pub fn address(&self, window: &Window) -> *mut u8 {
        self.data[window.buffer].wrapping_offset(self.numbers[window.offset] as isize * window.dtype.bytes() as isize)
    }

    #[inline]
    pub fn total(&self, work: &[Number]) -> i64 {
        work.iter().fold(0, |sum: i64, work| sum.saturating_add(self.numbers[*work]))
    }

    /// `owners` must have room for two buffers past the program's: a kernel's workspace, and a GPU's arena.
    pub fn run(&mut self, steps: &[Native], owners: &mut dyn Owners) -> Result<(), Halt> {
        let mut steps = steps.iter();
        while let Some(Native(step)) = steps.next() {
            match step {
                Action::Kernel(launch) => launch.run(self)?,
                Action::Layer(layer) => match steps.as_slice() {
                    [Native(Action::Layer(next)), ..] if layer.feed(next, self)? => _ = steps.next(),
                    _ => layer.run(self)?,
                },
                Action::Attention(attention) => crate::attention::run(attention, self),
                Action::Cuda(launch) => launch.run(self, owners)?,
                Action::Mask(mask) => mask.run(self)?,
                Action::Allocate(whole) => {
                    let Window { buffer, dtype, device, .. } = *whole;
                    let data = owners.allocate(buffer, dtype, device, self.sizes(whole), self.strides(whole));
                    self.data[buffer] = data.ok_or(Halt::no_room_on(device))?;
                }
                Action::Arena(device, slots) => {
                    let room = |bytes: &Number| (self.numbers[*bytes].max(1) as usize).next_multiple_of(GPU_ALIGNMENT);
                    let total = slots.iter().map(|(bytes, _)| room(bytes) as i64).sum();
                    let arena = owners.allocate(self.data.len() + 1, DType::U8, *device, &[total], &[1]);
                    let mut next = arena.ok_or(Halt::no_room_on(*device))?;
                    for (bytes, buffers) in slots {
                        buffers.iter().for_each(|buffer| self.data[*buffer] = next);
                        next = next.wrapping_add(room(bytes));
                    }
                }
                Action::Release(buffer) => owners.release(*buffer),
                Action::Assert(cond) if cond.eval(self.bindings) => {}
                Action::Assert(_) => return Err(Halt::Assert),
                Action::Commit => *self.committed = true,
            }
        }
        Ok(())
    }
}
