//! `max-autotune`: times each way to do each matrix product of fixed sizes, and writes the winner into the plan.

use std::time::Duration;

use stoker_ir::DType;
use stoker_ir::program::{Lowered, MatMul, Step, Tuning, Window};
use stoker_matmul::{Kernels, Matrix, Pool, Product};

/// In a real step `right` comes from main memory, so each run takes it from another part of this many floats.
const COLD_FLOATS: usize = 16 << 20;
/// Beyond this many multiplications every method runs near the peak, and timing them would take seconds.
const MOST_WORK: usize = 4 << 30;
/// Each timing repeats a product until it has done about this many.
const WORK_PER_TIMING: usize = 4 << 20;
const ROUNDS: usize = 5;

/// A product's batches, rows, columns and depth, and the strides of `left`, `right` and `out`.
pub type Shape = ([usize; 4], [[usize; 3]; 3]);

/// `threads` is how many will share each product. `keep_going` is asked between timings.
///
/// `remember` gives a shape's winner. It is handed the timing, to run if it does not know one, which gives `None` if
/// it was stopped.
pub fn tune(
    lowered: &mut Lowered,
    threads: usize,
    keep_going: &dyn Fn() -> bool,
    mut remember: impl FnMut(Shape, &mut dyn FnMut() -> Option<Option<Tuning>>) -> Option<Tuning>,
) {
    let (backwards, mut cold) = (lowered.parts.iter_mut().flat_map(|part| &mut part.programs), Vec::new());
    // Packed weights beat every method that starts from unpacked ones.
    let forward = Some(&mut lowered.forward).filter(|program| program.constant_inputs.is_empty());
    for step in forward.into_iter().chain(backwards).flat_map(|program| &mut program.steps) {
        let Step::MatMul(product) = step else { continue };
        let Some(shape) = shape_of(product) else { continue };
        product.tuning = remember(shape, &mut || {
            cold.resize(COLD_FLOATS, 0.5);
            Some(fastest(shape, &cold, threads, keep_going)).filter(|_| keep_going())
        });
    }
}

fn shape_of(product: &MatMul) -> Option<Shape> {
    let three = |numbers: &[stoker_ir::Size], batch: usize| {
        let known: Vec<usize> = numbers.iter().map(|size| size.as_const()?.try_into().ok()).collect::<Option<_>>()?;
        if let [rows, columns] = known[..] { Some([batch, rows, columns]) } else { known.try_into().ok() }
    };
    let strides = |window: &Window| three(&window.strides, 0);
    let ([batches, rows, columns], [.., depth]) = (three(&product.out.sizes, 1)?, three(&product.left.sizes, 1)?);
    let work = batches.saturating_mul(rows).saturating_mul(columns).saturating_mul(depth);
    let strides = [strides(&product.left)?, strides(&product.right)?, strides(&product.out)?];
    (product.out.dtype == DType::F32 && !product.is_narrow() && (1..=MOST_WORK).contains(&work))
        .then_some(([batches, rows, columns, depth], strides))
}

/// Unlike the time of day, it leaves out the training that goes on meanwhile.
fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// `None` unless something is a twentieth faster than the rules' choice.
fn fastest(shape: Shape, cold: &[f32], threads: usize, keep_going: &dyn Fn() -> bool) -> Option<Tuning> {
    let ([batches, rows, columns, depth], strides) = shape;
    let sizes = [[batches, rows, depth], [batches, depth, columns], [batches, rows, columns]];
    let span =
        |of: usize| 1 + sizes[of].iter().zip(strides[of]).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
    if (0..3).any(|of| span(of) > cold.len() / 2) {
        return None;
    }
    let matrix = |of: usize, floats: *const f32| {
        let [batch, row, column] = strides[of].map(|stride| stride as isize);
        Matrix { data: floats.wrapping_add(floats.align_offset(64)), batch, row, column }
    };
    let mut out = vec![0.0_f32; span(2) + 16];
    let [left, right, out] = [matrix(0, cold.as_ptr()), matrix(1, cold.as_ptr()), matrix(2, out.as_mut_ptr())];
    let product = Product { batches, rows, columns, depth, left, right, addend: None, out };
    // One thread's part stands for all, which leaves the other cores to the training.
    let pool = Pool { threads, run: &|_, task| task(0) };
    let (repeats, mut start) = ((WORK_PER_TIMING / (batches * rows * columns * depth)).clamp(1, 256), 0);
    let mut times: Vec<_> =
        [None].into_iter().chain(product.tunings().map(Some)).map(|it| (Duration::MAX, it)).collect();
    for _ in 0..ROUNDS {
        for (best, tuning) in &mut times {
            keep_going().then_some(())?;
            let begun = thread_time();
            for _ in 0..repeats {
                start = (start + span(1)) % (cold.len() - span(1) - 16);
                let right = matrix(1, cold[start..].as_ptr());
                // SAFETY: each span lies within its vector, and only `out` is written.
                unsafe { Kernels::best().multiply(&Product { right, ..product }, pool, *tuning) };
            }
            *best = (thread_time() - begun).min(*best);
        }
    }
    let (time, tuning) = *times.iter().min()?;
    tuning.filter(|_| time * 20 < times[0].0 * 19).map(Tuning)
}
