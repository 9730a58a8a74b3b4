//! One core's speed on the products, convolutions and attention of real models, as a share of its peak.
//!
//! `cargo run --release -p stoker-matmul --example peak [AVX2]`
//!
//! "Cold" takes `right` from main memory, as a model takes its weights. Time is the thread's own, and the best
//! of several runs.
#![allow(unsafe_code, reason = "products take raw pointers")]

#[path = "peak/attention.rs"]
mod attention;

use std::hint::black_box;

use stoker_matmul::{Axis, Convolution, Kernels, Matrix, Pool, Product, Wanted};

/// More than any cache.
const COLD_FLOATS: usize = 48 << 20;

/// The name, then batches, rows, columns and depth, then whether `left` and `right` are transposed.
const SHAPES: &[(&str, [usize; 4], [bool; 2])] = &[
    ("forward", [1, 512, 1536, 384], [false, false]),
    ("input gradient", [1, 512, 384, 1536], [false, true]),
    ("weight gradient", [1, 384, 1536, 512], [true, false]),
    ("vocabulary", [1, 512, 4096, 384], [false, true]),
    ("its gradient", [1, 4096, 384, 512], [true, false]),
    ("narrow", [1, 2048, 512, 128], [false, true]),
    ("its gradient", [1, 512, 128, 2048], [true, false]),
    ("one sentence", [1, 64, 1536, 768], [false, true]),
    ("one sentence", [1, 64, 384, 3072], [false, true]),
    ("prompt", [1, 24, 688, 256], [false, true]),
    ("scores", [24, 128, 128, 64], [false, true]),
    ("small heads", [128, 64, 32, 64], [false, false]),
    ("decoding", [1, 1, 2048, 768], [false, true]),
    ("decoding", [1, 1, 2048, 768], [false, false]),
    ("recurrent", [1, 8, 256, 128], [false, true]),
    ("policy", [1, 64, 64, 64], [false, true]),
    ("tiny", [1, 2, 8, 8], [false, true]),
];

/// Images, groups, the input and output channels in each group, then the input's side, the taps and the stride.
const CONVOLUTIONS: &[[usize; 7]] = &[
    [8, 1, 3, 64, 64, 7, 2],
    [8, 1, 64, 64, 16, 3, 1],
    [8, 1, 64, 128, 16, 3, 2],
    [8, 1, 128, 128, 8, 3, 1],
    [16, 1, 256, 128, 4, 3, 1],
    [16, 1, 512, 256, 2, 3, 1],
    [2, 1, 3, 16, 224, 3, 2],
    [2, 1, 16, 64, 112, 1, 1],
    [2, 1, 72, 24, 56, 1, 1],
    [2, 16, 1, 1, 112, 3, 1],
    [2, 72, 1, 1, 56, 3, 1],
    [2, 120, 1, 1, 28, 5, 1],
    [2, 960, 1, 1, 7, 5, 1],
];

fn thread_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Seconds for one call.
fn best_time(calls: usize, mut call: impl FnMut()) -> f64 {
    let run = |_| {
        let start = thread_seconds();
        (0..calls).for_each(|_| call());
        (thread_seconds() - start) / calls as f64
    };
    (0..9).map(run).fold(f64::INFINITY, f64::min)
}

/// Floating-point operations each second, from chains of multiply-adds that touch no memory.
fn peak(kernels: &Kernels) -> f64 {
    macro_rules! flops {
        ($lanes:literal, $clear:literal, $multiply_add:literal) => {{
            // SAFETY: the processor runs these kernels, and the registers are among those that a call may change.
            let run = || unsafe {
                std::arch::asm!(
                    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12",
                    $clear,
                    ".endr",
                    ".rept 30",
                    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11",
                    $multiply_add,
                    ".endr",
                    ".endr",
                    clobber_abi("C"),
                )
            };
            f64::from(2 * $lanes * 30 * 12) / best_time(10_000, run)
        }};
    }
    match kernels.name {
        #[cfg(target_arch = "x86_64")]
        "AVX-512" => flops!(16, r"vpxor xmm\n, xmm\n, xmm\n", r"vfmadd231ps zmm\n, zmm12, zmm12"),
        #[cfg(target_arch = "x86_64")]
        "AVX2" => flops!(8, r"vpxor xmm\n, xmm\n, xmm\n", r"vfmadd231ps ymm\n, ymm12, ymm12"),
        #[cfg(target_arch = "aarch64")]
        "NEON" => flops!(4, r"movi.4s v\n, 0", r"fmla.4s v\n, v12, v12"),
        other => panic!("{other} has no fused multiply-add to take a peak from"),
    }
}

fn matrix(data: &[f32], rows: usize, columns: usize, transposed: bool) -> Matrix {
    let aligned = &data[data.as_ptr().align_offset(64)..];
    let (row, column) = if transposed { (1, rows) } else { (columns, 1) };
    Matrix { data: aligned.as_ptr(), batch: (rows * columns) as isize, row: row as isize, column: column as isize }
}

fn main() {
    let wanted = std::env::args().nth(1);
    let named = |kernels: &&Kernels| wanted.as_ref().is_none_or(|name| name == kernels.name);
    let kernels = Kernels::available().into_iter().find(named).expect("kernels that this processor runs");
    let peak = peak(kernels);
    println!("{}: {:.0} GFLOP/s at peak", kernels.name, peak / 1e9);
    let weights: Vec<f32> = (0..COLD_FLOATS).map(|position| (position % 251) as f32 / 251.0 - 0.5).collect();
    time_products(kernels, peak, &weights);
    time_convolutions(kernels, peak, &weights);
    attention::time(kernels, peak, &weights);
}

fn time_convolutions(kernels: &Kernels, peak: f64, values: &[f32]) {
    for sizes @ &[images, groups, inputs, outputs, side, taps, stride] in CONVOLUTIONS {
        let axis = Axis { input: side, output: side.div_ceil(stride), taps, stride, padding: taps / 2, dilation: 1 };
        let (pixels, patch) = (images * axis.output * axis.output, inputs * taps * taps);
        let timing = |wanted| {
            let lengths = [images * side * side * inputs, pixels * outputs, outputs * patch];
            let mut tensors = lengths.map(|length| values[..length * groups + 16].to_vec());
            let [input, output, weight] = tensors.each_mut().map(|tensor| aligned(tensor));
            let weight_strides = [patch, taps * taps, taps, 1].map(|stride| stride as isize);
            let convolution = Convolution {
                images,
                groups,
                inputs,
                outputs,
                axes: [axis; 2],
                input,
                output,
                weight,
                weight_strides,
                deep: Axis::FLAT,
                deep_stride: 0,
                bias: None,
            };
            // SAFETY: each tensor lies within its own vector.
            let seconds = best_time(1, || unsafe { kernels.convolve(&convolution, wanted, Pool::SERIAL) });
            format!("  {wanted:?} {}", share(2 * pixels * groups * outputs * patch, seconds, peak))
        };
        println!("{:30}{}", format!("{sizes:?}"), [Wanted::Output, Wanted::Input, Wanted::Weight].map(timing).concat());
    }
}

fn aligned(data: &mut [f32]) -> *mut f32 {
    data.as_mut_ptr().wrapping_add(data.as_ptr().align_offset(64))
}

fn share(flops: usize, seconds: f64, peak: f64) -> String {
    format!("{:9.2} us {:3.0}%", seconds * 1e6, 100.0 * flops as f64 / seconds / peak)
}

fn time_products(kernels: &Kernels, peak: f64, weights: &[f32]) {
    let mut next_cold = 0;
    for &(name, sizes @ [batches, rows, columns, depth], transposed) in SHAPES {
        let (left, mut out) =
            (weights[..batches * rows * depth + 16].to_vec(), vec![0.0_f32; batches * rows * columns + 16]);
        let out = Matrix { data: aligned(&mut out), ..matrix(&out, rows, columns, false) };
        let (left, right_floats) = (matrix(&left, rows, depth, transposed[0]), batches * depth * columns + 16);
        let flops = 2 * batches * rows * columns * depth;
        let [warm, cold] = [0, right_floats].map(|advance| {
            best_time((20_000_000 / flops).clamp(1, 1000), || {
                next_cold = (next_cold + advance) % (COLD_FLOATS - (4 << 20));
                let right = matrix(&weights[next_cold..][..right_floats], depth, columns, transposed[1]);
                let product = Product { batches, rows, columns, depth, left, right, addend: None, out };
                // SAFETY: each matrix lies within its own vector.
                unsafe { kernels.multiply(black_box(&product), Pool::SERIAL, None) };
            })
        });
        let layout: String = transposed.iter().map(|transposed| if *transposed { 'T' } else { 'N' }).collect();
        let share = |seconds: f64| share(flops, seconds, peak);
        println!("{name:16} {:21} {layout}  warm {}  cold {}", format!("{sizes:?}"), share(warm), share(cold));
    }
}
