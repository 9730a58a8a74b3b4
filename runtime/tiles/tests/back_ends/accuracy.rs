//! The errors of the elementary functions and of long sums.

use fastrand::Rng;
use stoker_ir::DType;

use crate::harness::{Case, float_bytes, floats, run_everywhere};

#[allow(unsafe_code, reason = "Rust has no erf")]
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

/// An operation on `x0` and `x1`, the most units in the last place by which `f32` may be off, and its value.
type Function = (&'static str, f64, fn(f64, f64) -> f64);

const FUNCTIONS: [Function; 10] = [
    ("exp x0", 1.5, |x, _| x.exp()),
    ("expm1 x0", 2.0, |x, _| x.exp_m1()),
    ("log x0", 1.5, |x, _| x.ln()),
    ("log1p x0", 2.0, |x, _| x.ln_1p()),
    ("tanh x0", 3.0, |x, _| x.tanh()),
    ("erf x0", 2.0, |x, _| erf(x)),
    ("sin x0", 1.0, |x, _| x.sin()),
    ("cos x0", 1.0, |x, _| x.cos()),
    ("rsqrt x0", 1.5, |x, _| 1.0 / x.sqrt()),
    ("pow x0, x1", 1.0, f64::powf),
];

/// Every pair of special values, then any bits at all, then the ranges where models live.
fn operands() -> (Vec<f64>, Vec<f64>) {
    let tiny = [0.0, 1e-45, 1e-40, f32::MIN_POSITIVE, 1e-20, 3e-8];
    let plain = [0.5, 0.875, 1.0, 1.000_000_1, 2.0, 3.0, 4.0, 10.0, 87.5, 88.722_83, 88.722_84, 103.9, 104.1];
    let huge = [4_194_304.0, 16_777_215.0, 1e20, f32::MAX, f32::INFINITY, f32::NAN];
    let special: Vec<f32> = [&tiny[..], &plain, &huge].concat().into_iter().flat_map(|x| [x, -x]).collect();
    let mut pairs: Vec<(f32, f32)> = special.iter().flat_map(|x| special.iter().map(|y| (*x, *y))).collect();
    let mut rng = Rng::with_seed(1);
    pairs.extend((0..30_000).map(|_| (f32::from_bits(rng.u32(..)), 4.0 * rng.f32() - 2.0)));
    for (reach, exponent_reach) in [(0.1, 30.0), (1.5, 300.0), (5.0, 50.0), (110.0, 3.0), (30_000.0, 3.0)] {
        let mut within = |reach: f64| ((2.0 * rng.f64() - 1.0) * reach) as f32;
        pairs.extend((0..15_000).map(|_| (within(reach), within(exponent_reach))));
    }
    pairs.into_iter().map(|(x, y)| (f64::from(x), f64::from(y))).unzip()
}

fn ulps(found: f64, exact: f64) -> f64 {
    let rounded = exact as f32;
    if exact.is_nan() || found.is_nan() {
        return if exact.is_nan() == found.is_nan() { 0.0 } else { f64::INFINITY };
    }
    if exact == 0.0 || rounded.is_infinite() || found.is_sign_negative() != exact.is_sign_negative() {
        return if (found as f32).to_bits() == rounded.to_bits() { 0.0 } else { f64::INFINITY };
    }
    let size = rounded.abs().min(f32::MAX.next_down());
    (found - exact).abs() / f64::from(size.next_up() - size)
}

#[test]
fn elementary_functions_stay_within_their_bounds() {
    let (xs, ys) = operands();
    let bytes = |values: &[f64]| float_bytes(DType::F32, values.iter().copied());
    let case = |(operation, ..): Function| {
        let text = format!(
            "kernel buffers(float32, float32, float32) ints 1 reals 0
            vector s1 < s0 {{
              x0: float32 = load b0[s1]
              x1: float32 = load b1[s1]
              x2: float32 = {operation}
              store b2[s1] = x2
            }}"
        );
        Case::new(&text, &[xs.len() as i64], vec![bytes(&xs), bytes(&ys), bytes(&xs)])
    };
    let mut excesses = Vec::new();
    for (back_end, outcomes) in run_everywhere(&FUNCTIONS.map(case)) {
        for ((operation, bound, exact), outcome) in FUNCTIONS.into_iter().zip(outcomes) {
            let found = floats(DType::F32, &outcome.unwrap()[2]);
            let errors = (0..xs.len()).map(|at| (ulps(found[at], exact(xs[at], ys[at])), at));
            let (error, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            if error > bound {
                excesses.push(format!(
                    "{back_end}: {operation} of {:e}, {:e} is {:e}: {error} ULP",
                    xs[at], ys[at], found[at]
                ));
            }
        }
    }
    assert!(excesses.is_empty(), "{excesses:#?}");
}

#[test]
fn sums_of_millions_do_not_drift() {
    const COUNT: i64 = 6_000_000;
    let nests =
        ["vector s1 < s0, x0: float32 = sum { for s2 < 1", "for s1 < div(s0, 5), x0: float32 = sum { vector s2 < 5"];
    let case = |nest| {
        let text = format!(
            "kernel buffers(float32) ints 1 reals 0
            x1: float32 = load b0[0]
            {nest} {{ accumulate x0, x1 }} }}
            store b0[0] = x0"
        );
        Case::new(&text, &[COUNT], vec![float_bytes(DType::F32, [0.1])])
    };
    for (back_end, outcomes) in run_everywhere(&nests.map(case)) {
        for outcome in outcomes {
            let error = floats(DType::F32, &outcome.unwrap()[0])[0] / (f64::from(0.1_f32) * COUNT as f64) - 1.0;
            // A plain running sum is off by five parts in a hundred.
            assert!(error.abs() < 3e-6, "{back_end}: off by {error:e}");
        }
    }
}
