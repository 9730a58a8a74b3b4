//! Runs one kernel, on the calling thread or on torch's pool.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use stoker_ir::program;
use stoker_ir::program::Raises;
use stoker_process::heap::Block;

use crate::KernelCode;
use crate::Kernels;
use crate::Memory;
use crate::halt::{Halt, malformed};
use crate::numbers::{Number, Numbers};
use crate::parameters::Parameters;

/// Waking a thread takes about as long as this many scalar operations do in vector code.
const WORK_PER_THREAD: i64 = 64 << 10;
/// A thread keeps scratch memory up to this size between kernels.
const KEPT_SCRATCH: usize = 1 << 20;

pub(crate) struct Launch {
    code: KernelCode,
    parameters: Parameters,
    pub work: Number,
    label: String,
    raises: Raises,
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
    pub fn link(launch: &program::Launch, kernels: Kernels<'_>, numbers: &mut Numbers) -> Result<Launch, Halt> {
        let (Some(kernel), Some(code)) = (kernels.kernels.get(launch.kernel), kernels.code.get(launch.kernel)) else {
            return Err(malformed("a kernel has no code"));
        };
        Ok(Launch {
            code: code.clone(),
            parameters: Parameters::link(launch, kernel, numbers),
            work: numbers.add(&launch.work),
            raises: launch.raises,
            label: launch.label.clone(),
        })
    }

    fn addresses(&self, data: &[*mut u8], numbers: &[i64]) -> impl Iterator<Item = *mut c_void> {
        self.parameters.addresses(data, numbers).map(<*mut u8>::cast)
    }

    fn running<'a>(&'a self, numbers: &'a [i64]) -> Running<'a> {
        let (ints, scratch_bytes) =
            (&numbers[self.parameters.ints.clone()], numbers[self.parameters.scratch_bytes] as usize);
        Running { launch: self, ints, scratch_bytes, failed: AtomicBool::new(false), starved: AtomicBool::new(false) }
    }

    /// Grid points are independent, so the result is the same however they are shared out.
    #[inline]
    pub fn run(&self, memory: &mut Memory<'_>) -> Result<(), Halt> {
        let Memory { numbers, data, bindings, arguments, threads, host, .. } = memory;
        let points = numbers[self.parameters.points];
        if points == 0 {
            return Ok(());
        }
        arguments.buffers.clear();
        arguments.buffers.extend(self.addresses(data, numbers));
        arguments.reals.clear();
        arguments.reals.extend(self.parameters.reals.iter().map(|real| real.eval(bindings)));

        let (arguments, running) = (&*arguments, self.running(numbers));
        let run = |range| running.run(arguments, range);
        let tasks = (numbers[self.work] / WORK_PER_THREAD).min(points).min(*threads as i64);
        if tasks <= 1 {
            run((0, points));
        } else {
            let boundary = |task: usize| (i128::from(points) * task as i128 / i128::from(tasks)) as i64;
            host.parallel(tasks as usize, &|task| run((boundary(task), boundary(task + 1))));
        }
        running.finish()
    }

    /// For an epilogue, which finds some buffers in another place for each part.
    pub fn in_parts<'a>(&'a self, memory: &'a Memory<'_>) -> Parts<'a> {
        let Memory { numbers, data, bindings, .. } = memory;
        let reals = self.parameters.reals.iter().map(|real| real.eval(bindings)).collect();
        Parts {
            points: numbers[self.parameters.points] as usize,
            running: self.running(numbers),
            arguments: Arguments { buffers: self.addresses(data, numbers).collect(), reals },
            numbers,
        }
    }
}

/// One launch under way, on any number of threads.
struct Running<'a> {
    launch: &'a Launch,
    ints: &'a [i64],
    scratch_bytes: usize,
    failed: AtomicBool,
    starved: AtomicBool,
}

impl Running<'_> {
    #[inline]
    fn run(&self, arguments: &Arguments, points: (i64, i64)) {
        // SAFETY: the passes sized every buffer for these parameters, and the scratch is as the kernel asks.
        let passed = with_scratch(self.scratch_bytes, |scratch| unsafe {
            self.launch.code.run(&arguments.buffers, self.ints, &arguments.reals, points, scratch)
        });
        match passed {
            Some(true) => {}
            Some(false) => self.failed.store(true, Ordering::Relaxed),
            None => self.starved.store(true, Ordering::Relaxed),
        }
    }

    fn finish(&self) -> Result<(), Halt> {
        match (self.starved.load(Ordering::Relaxed), self.failed.load(Ordering::Relaxed)) {
            (true, _) => Err(Halt::OutOfMemory),
            (_, true) => Err(Halt::Check(self.launch.raises, self.launch.label.clone())),
            _ => Ok(()),
        }
    }
}

pub(crate) struct Parts<'a> {
    pub points: usize,
    running: Running<'a>,
    arguments: Arguments,
    numbers: &'a [i64],
}

impl Parts<'_> {
    pub fn address(&self, buffer: usize) -> *mut c_void {
        self.arguments.buffers[buffer]
    }

    /// `moved` has positions among the buffers, each with where that one starts.
    pub fn run(&self, points: Range<usize>, moved: &[(usize, *const f32)]) {
        thread_local!(static OWN: RefCell<Arguments> = RefCell::default());
        OWN.with_borrow_mut(|own| {
            own.buffers.clone_from(&self.arguments.buffers);
            own.reals.clone_from(&self.arguments.reals);
            for &(position, start) in moved {
                let offset = self.numbers[self.running.launch.parameters.buffers[position].1] as isize;
                own.buffers[position] = start.wrapping_byte_offset(offset).cast_mut().cast();
            }
            self.running.run(own, (points.start as i64, points.end as i64));
        });
    }

    pub fn finish(&self) -> Result<(), Halt> {
        self.running.finish()
    }
}
