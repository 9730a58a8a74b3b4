//! Kernels whose right results are known without any back end.

use half::{bf16, f16};
use stoker_ir::DType::{self, BF16, F16, F32, I8, I32, I64};

use crate::harness::{Case, float_bytes, int_bytes, run_everywhere};

/// Each case comes with its last buffer afterwards, or `None` if it must fail.
fn check(examples: Vec<(Case, Option<Vec<u8>>)>) {
    let (cases, wanted): (Vec<_>, Vec<_>) = examples.into_iter().unzip();
    for (back_end, outcomes) in run_everywhere(&cases) {
        for ((case, wanted), outcome) in cases.iter().zip(&wanted).zip(outcomes) {
            let found = outcome.and_then(|mut buffers| buffers.pop());
            assert!(found == *wanted, "{back_end}: found {:.400}\n{}", format!("{found:?}"), case.kernel);
        }
    }
}

fn pointwise(
    operation: &str,
    from: DType,
    operands: [Vec<u8>; 2],
    to: DType,
    wanted: Vec<u8>,
) -> (Case, Option<Vec<u8>>) {
    let (count, from, to) = (wanted.len() / to.bytes(), from.name(), to.name());
    let text = format!(
        "kernel buffers({from}, {from}, {to}) ints 0 reals 0
        vector s0 < {count} {{
          x0: {from} = load b0[s0]
          x1: {from} = load b1[s0]
          x2: {to} = {operation}
          store b2[s0] = x2
        }}"
    );
    (Case::new(&text, &[], [&operands[..], &[vec![0; wanted.len()]]].concat()), Some(wanted))
}

#[test]
fn integers_wrap_and_never_trap() {
    let example = |operation, dtype, a: [i64; 4], b: [i64; 4], wanted: [i64; 4]| {
        pointwise(operation, dtype, [a, b].map(|values| int_bytes(dtype, values)), dtype, int_bytes(dtype, wanted))
    };
    let least = i32::MIN.into();
    check(vec![
        example("div x0, x1", I64, [i64::MIN, 7, -7, 5], [-1, 0, 2, -2], [i64::MIN, 0, -3, -2]),
        example("rem x0, x1", I32, [least, 7, -7, 5], [-1, 0, 2, -2], [0, 0, -1, 1]),
        example("mul x0, x1", I8, [100, -128, 16, 3], [2, -1, 16, -3], [-56, -128, 0, -9]),
        example("abs x0", I32, [least, -1, 0, 9], [0; 4], [least, 1, 0, 9]),
    ]);
}

#[test]
fn halves_round_to_nearest_even() {
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()).collect();
    let exact: Vec<f32> = halves.iter().map(|half| half.to_f32()).collect();
    // Each tie between two halves, and the floats beside it.
    let ties =
        exact.windows(2).map(|pair| pair[0] / 2.0 + pair[1] / 2.0).chain([65_520.0, 1e30, 1.003_906_3, 1.011_718_8]);
    let hard: Vec<f32> = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).collect();
    let singles = |values: &[f32]| float_bytes(F32, values.iter().map(|value| f64::from(*value)));
    let cast = |from, given: Vec<u8>, to, wanted| pointwise("cast x0", from, [given.clone(), given], to, wanted);
    check(vec![
        cast(F16, halves.iter().flat_map(|half| half.to_le_bytes()).collect(), F32, singles(&exact)),
        cast(F32, singles(&hard), F16, hard.iter().flat_map(|x| f16::from_f32(*x).to_le_bytes()).collect()),
        cast(F32, singles(&hard), BF16, hard.iter().flat_map(|x| bf16::from_f32(*x).to_le_bytes()).collect()),
    ]);
}

#[test]
fn indices_from_data_are_checked() {
    let histogram = "kernel buffers(int64, int32) ints 1 reals 0
        vector s1 < 5 {
          x0: int64 = load b0[s1]
          x1: int64 = int -100
          x2: bool = compare x0 != x1
          bind s2 < s0 = x0 if x2
          x3: int32 = cast x2
          store b1[s2] += x3
        }";
    let count = |labels: [i64; 5], bins| {
        Case::new(histogram, &[bins], vec![int_bytes(I64, labels), int_bytes(I32, (0..bins).map(|_| 0))])
    };
    check(vec![
        (count([2, 2, -100, 0, 2], 3), Some(int_bytes(I32, [1, 0, 3]))),
        (count([2, 2, 1, 0, 3], 3), None),
        (count([-1, 2, 1, 0, 0], 3), None),
        (count([1 << 32, 0, 0, 0, 0], 3), None),
        (count([0; 5], 0), None),
    ]);
}

#[test]
fn reductions_start_at_their_identity_and_ignore_lanes_past_the_end() {
    let text = "kernel buffers(float32) ints 1 reals 0
        vector s1 < s0, x0: float32 = max, x1: float32 = product, x2: float32 = sum {
          x3: float32 = float -2.0
          accumulate x0, x3
          accumulate x1, x3
          accumulate x2, x3
        }
        store b0[0] = x0
        store b0[1] = x1
        store b0[2] = x2";
    let example =
        |extent, wanted: [f64; 3]| (Case::new(text, &[extent], vec![vec![0; 12]]), Some(float_bytes(F32, wanted)));
    check(vec![example(-3, [f64::NEG_INFINITY, 1.0, 0.0]), example(19, [-2.0, -524_288.0, -38.0])]);
}
