//! Runs one kernel, on the calling thread or on torch's pool.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use stoker_ir::{Real, Size, program};
use stoker_torch::Block;

use crate::KernelCode;
use crate::failure::Failure;
use crate::frame::Memory;
use crate::numbers::{Number, Numbers, Span};
use crate::schedule::{Kernels, malformed};

/// Waking a thread takes about as long as this many scalar operations do in vector code.
const WORK_PER_THREAD: i64 = 64 << 10;
/// A thread keeps scratch memory up to this size between kernels.
const KEPT_SCRATCH: usize = 1 << 20;

pub(crate) struct Launch {
    code: KernelCode,
    /// Each with its offset in bytes.
    buffers: Vec<(usize, Number)>,
    ints: Span,
    reals: Vec<Real>,
    points: Number,
    scratch_bytes: Number,
    pub work: Number,
    label: String,
}

/// Reused from one launch to the next.
#[derive(Default)]
pub(crate) struct Arguments {
    buffers: Vec<*mut c_void>,
    reals: Vec<f64>,
}

// SAFETY: tasks only read the addresses, and each writes the elements of its own grid points.
unsafe impl Sync for Arguments {}

/// `None` when memory runs out.
fn with_scratch(bytes: usize, run: impl FnOnce(*mut c_void) -> bool) -> Option<bool> {
    thread_local!(static SCRATCH: RefCell<Option<Block>> = const { RefCell::new(None) });
    if bytes == 0 {
        return Some(run(null_mut()));
    }
    if bytes > KEPT_SCRATCH {
        return Block::new(bytes).map(|block| run(block.data().cast()));
    }
    SCRATCH.with_borrow_mut(|kept| {
        if kept.as_ref().is_none_or(|block| block.bytes() < bytes) {
            *kept = Block::new(bytes.next_power_of_two());
        }
        kept.as_ref().map(|block| run(block.data().cast()))
    })
}

impl Launch {
    pub fn link(launch: &program::Launch, kernels: Kernels<'_>, numbers: &mut Numbers) -> PyResult<Launch> {
        let (Some(kernel), Some(code)) = (kernels.kernels.get(launch.kernel), kernels.code.get(launch.kernel)) else {
            return Err(malformed("a kernel has no code"));
        };
        let given = (launch.buffers.len(), launch.ints.len(), launch.reals.len());
        if given != (kernel.buffers.len(), kernel.ints as usize, kernel.reals as usize) {
            return Err(malformed("a launch has the wrong number of arguments"));
        }
        let length = |size: &Size| size.substitute(&mut |sym| launch.ints[sym.index()].clone()).maximum(&Size::ZERO);
        let points = kernel.grid.iter().fold(Size::ONE, |points, (_, extent)| points * length(extent));
        let scratch_bytes = kernel.scratch.iter().fold(Size::ZERO, |total, (dtype, elements)| {
            total + (length(elements) * dtype.bytes() as i64).ceil_div(&64.into()) * 64
        });
        let buffers = launch.buffers.iter().zip(&kernel.buffers);
        Ok(Launch {
            code: code.clone(),
            buffers: buffers.map(|((id, at), dtype)| (id.index(), numbers.add(&(at * dtype.bytes() as i64)))).collect(),
            ints: numbers.add_all(&launch.ints),
            reals: launch.reals.clone(),
            points: numbers.add(&points),
            scratch_bytes: numbers.add(&scratch_bytes),
            work: numbers.add(&launch.work),
            label: launch.label.clone(),
        })
    }

    /// Grid points are independent, so the result is the same however they are shared out.
    #[inline]
    pub fn run(&self, memory: &mut Memory<'_>) -> Result<(), Failure> {
        let Memory { numbers, data, bindings, arguments, threads, torch, .. } = memory;
        let (points, scratch_bytes) = (numbers[self.points], numbers[self.scratch_bytes] as usize);
        if points == 0 {
            return Ok(());
        }
        let address =
            |&(buffer, offset): &(usize, Number)| data[buffer].wrapping_offset(numbers[offset] as isize).cast();
        arguments.buffers.clear();
        arguments.buffers.extend(self.buffers.iter().map(address));
        arguments.reals.clear();
        arguments.reals.extend(self.reals.iter().map(|real| real.eval(bindings)));

        let (arguments, ints) = (&*arguments, &numbers[self.ints.clone()]);
        let run = |range| {
            // SAFETY: the passes sized every buffer for these parameters, and the scratch is as the kernel asks.
            with_scratch(scratch_bytes, |scratch| unsafe {
                self.code.run(&arguments.buffers, ints, &arguments.reals, range, scratch)
            })
        };
        let tasks = (numbers[self.work] / WORK_PER_THREAD).min(points).min(*threads as i64);
        let passed = if tasks <= 1 {
            run((0, points))
        } else {
            let (failed, starved) = (AtomicBool::new(false), AtomicBool::new(false));
            let boundary = |task: usize| (i128::from(points) * task as i128 / i128::from(tasks)) as i64;
            torch.parallel(tasks as usize, &|task| match run((boundary(task), boundary(task + 1))) {
                Some(true) => {}
                Some(false) => failed.store(true, Ordering::Relaxed),
                None => starved.store(true, Ordering::Relaxed),
            });
            (!starved.into_inner()).then_some(!failed.into_inner())
        };
        if passed.ok_or(Failure::OutOfMemory)? { Ok(()) } else { Err(Failure::Check(self.label.clone())) }
    }
}
