//! Loop IR as text, and as the jobs that workers take from the queue.

use stoker_ir::loops::{Kernel, Target};
use stoker_ir::plan::Plan;
use stoker_storage::{decode, encode};

/// Encodes as the queue's message does: kernels, and a span's parent.
type Job = (Vec<Kernel>, Option<String>);

const EXAMPLE: &str = "\
kernel buffers(float32, int64, bfloat16) ints 1 reals 1
scratch float32[s0]
grid s1 < div(7 + s0, 8)
x0: int64 = load b1[s1]
bind s2 < 50 = x0
vector s3 < min(8, s0), x1: float32 = sum {
  x2: float32 = load b0[s0*s2 + -1*s3]
  store t0[s3] = x2
  for s4 < 3 {
    accumulate x1, x2
  }
}
x3: bfloat16 = cast x1
store b2[s1] += x3
";

/// Texts and jobs.
pub fn samples(plans: &[Vec<u8>]) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    let lowered = plans.iter().flat_map(|plan| decode::<Plan>(plan).unwrap().lowered);
    let kernels = lowered.flat_map(|lowered| lowered.kernels.to_vec()).chain([EXAMPLE.parse().unwrap()]);
    kernels.map(|kernel| (kernel.to_string().into_bytes(), encode(&(vec![kernel], Some("00-0-0-01"))))).unzip()
}

/// What is read must print as text that reads back the same.
pub fn text(input: &[u8]) -> bool {
    let Ok(kernel) = String::from_utf8_lossy(input).parse::<Kernel>() else { return false };
    let printed = kernel.to_string();
    assert_eq!(printed.parse::<Kernel>().unwrap().to_string(), printed);
    renders(&kernel)
}

pub fn job(input: &[u8]) -> bool {
    stoker_workers::fleet::jobs::decode::<Job>(input).is_some_and(|(kernels, _)| kernels.iter().all(renders))
}

/// What the verifier lets through, the back end must take.
fn renders(kernel: &Kernel) -> bool {
    kernel.verify().is_ok() && !stoker_codegen::render(&[kernel], Target::Avx2).is_empty()
}
