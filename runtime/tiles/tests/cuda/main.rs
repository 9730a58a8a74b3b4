//! Compares CUDA C, run on the host under AddressSanitizer, with the interpreter. `make test-cuda` runs this.

mod emulated;
mod forms;
#[allow(dead_code, reason = "it also serves the tests of vector C")]
#[path = "../back_ends/harness.rs"]
mod harness;
#[path = "../back_ends/programs.rs"]
mod programs;

use stoker_ir::DType::{BF16, F32, I8, I64};

use crate::emulated::{run_source, source};
use crate::harness::{Case, float_bytes, int_bytes};
use crate::programs::{difference, random_case, seeds};

fn first_difference(source: &str, cases: &[Case]) -> Option<String> {
    let outcomes = match run_source(source, cases) {
        Ok(outcomes) => outcomes,
        Err(complaint) => return Some(complaint),
    };
    cases.iter().zip(outcomes).find_map(|(case, all)| {
        let wanted = case.interpret();
        let difference = all.iter().find_map(|found| difference(case, found, &wanted))?;
        Some(format!("{difference}, with ints {:?} in\n{}", case.ints, case.kernel))
    })
}

fn check(cases: &[Case]) {
    if let Some(difference) = first_difference(&source(cases), cases) {
        panic!("{difference}");
    }
}

/// Small whole numbers, whose sums are exact in any order.
fn data(count: i64) -> impl Iterator<Item = f64> {
    (0..count).map(|position| (position * 7919 % 13 - 6) as f64)
}

/// Each row goes through scratch, and is read back reversed, so threads need what others wrote.
fn reversed_rows(rows: i64, length: i64, symbolic: bool) -> Case {
    let n = if symbolic { "s1".to_owned() } else { length.to_string() };
    let text = format!(
        "kernel buffers(bfloat16, float32, float32) ints 2 reals 0
        scratch float32[{n}]
        grid s2 < s0
        vector s3 < {n}, x0: float32 = sum, x1: float32 = max {{
          x2: bfloat16 = load b0[{n}*s2 + s3]
          x3: float32 = cast x2
          store t0[s3] = x3
          accumulate x0, x3
          accumulate x1, x3
        }}
        store b2[s2] = x0
        vector s3 < {n} {{
          x4: float32 = load t0[{n} + -1*s3 + -1]
          x5: float32 = load b2[s2]
          x6: float32 = mul x4, x1
          x7: float32 = add x6, x5
          store b1[{n}*s2 + s3] = x7
        }}"
    );
    let buffers = [(BF16, rows * length), (F32, rows * length), (F32, rows)];
    Case::new(&text, &[rows, length], buffers.map(|(dtype, count)| float_bytes(dtype, data(count))).to_vec())
}

#[test]
fn emulated_cuda_agrees_with_the_interpreter() {
    let cases: Vec<Case> = seeds().map(random_case).collect();
    assert!(cases.iter().filter_map(Case::interpret).count() * 4 > cases.len() * 3, "most should run to their end");
    check(&cases);
}

#[test]
fn teams_of_every_size_share_rows() {
    let fixed = [1, 2, 3, 7, 16, 31, 33, 128, 250, 1024, 3001, 12_000].map(|length| reversed_rows(5, length, false));
    // The last has more rows than the workspace has room for, so a block does several.
    let symbolic = [(3, 0), (0, 3), (70, 5), (3, 1001), (260, 33_000)].map(|(rows, n)| reversed_rows(rows, n, true));
    let narrow_counts = "kernel buffers(int64, int8) ints 0 reals 0
        vector s0 < 300 {
          x0: int64 = load b0[s0]
          bind s1 < 3 = x0
          x1: int8 = int 1
          store b1[s1] += x1
        }";
    let counts = |bound: i64| vec![int_bytes(I64, (0..300).map(|at| at % bound)), int_bytes(I8, [0; 3])];
    let counted = [3, 4].map(|bound| Case::new(narrow_counts, &[], counts(bound)));
    // Its indices pass 2^32, though it touches little memory.
    let far = "kernel buffers(int64) ints 0 reals 0
        grid s0 < 5
        vector s1 < 40 {
          x0: int64 = index 1000000000*s0 + 100000000*s1 + div(1000000000*s0 + s1, 3)
          store b0[40*s0 + s1] = x0
        }";
    check(&[&fixed[..], &symbolic, &counted, &[Case::new(far, &[], vec![int_bytes(I64, [0; 200])])]].concat());
}

#[test]
fn the_emulation_notices_faults() {
    let cases = [reversed_rows(2, 250, false)];
    for (right, wrong, complaint) in [
        ("team::sync();", "", ", not "),
        ("start = head + packet", "start = packet", "misaligned"),
        (">= length) continue;", "> length) continue;", "heap-buffer-overflow"),
    ] {
        let found = first_difference(&source(&cases).replace(right, wrong), &cases);
        assert!(found.as_ref().is_some_and(|found| found.contains(complaint)), "without `{right}`: {found:?}");
    }
}
