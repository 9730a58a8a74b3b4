//! What differs between targets: detection, register width and compiler flags.

use stoker_ir::loops::Target;

/// The widest target that this processor runs.
#[cfg(target_arch = "x86_64")]
pub fn host_target() -> Target {
    use std::arch::is_x86_feature_detected as has;
    if !(has!("avx2") && has!("fma") && has!("f16c") && has!("bmi1") && has!("bmi2")) {
        Target::Sse2
    } else if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
        Target::Avx512
    } else {
        Target::Avx2
    }
}

/// The widest target that this processor runs.
#[cfg(target_arch = "aarch64")]
pub fn host_target() -> Target {
    Target::Neon
}

/// All that `cc` needs to make a shared library of a rendered file, except the file names. NVRTC has
/// [`crate::cuda::options`] instead.
pub fn flags(target: Target) -> Vec<&'static str> {
    // Eager rounds after each operator and wraps integers. The code is vectorised already.
    // These follow the user's own flags, and so undo any that would change a result.
    let semantics = [
        "-std=gnu11",
        "-fno-fast-math",
        "-fno-unsafe-math-optimizations",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fwrapv",
        "-fno-strict-aliasing",
    ];
    let effort = [
        "-O2",
        "-fno-tree-vectorize",
        "-fno-asynchronous-unwind-tables",
        "-fno-stack-protector",
        "-pipe",
        "-Wno-tautological-compare",
    ];
    // With no libm to link to, its functions get no version, and come from whichever one the process has loaded.
    let linking = ["-ffreestanding", "-fPIC", "-shared", "-nostdlib"];
    let machine: &[&str] = match target {
        Target::Cuda(_) => return Vec::new(),
        Target::Sse2 | Target::Neon => &[],
        // The generic tuning of older compilers splits unaligned loads.
        Target::Avx2 => &["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mtune=skylake"],
        Target::Avx512 => {
            &["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
        }
    };
    [&semantics[..], &effort, &linking, machine].concat()
}

pub fn register_bits(target: Target) -> usize {
    match target {
        Target::Sse2 | Target::Neon => 128,
        Target::Avx2 => 256,
        Target::Avx512 => 512,
        Target::Cuda(_) => unreachable!("a GPU gets no vector C"),
    }
}
