//! Kernels that reach each form, and what their source must then look like.

use stoker_ir::DType::{self, BF16, F32};

use crate::emulated::source;
use crate::harness::{Case, float_bytes};
use crate::{check, data};

/// `R` and `N` in the text are the rows and their length.
fn case(text: &str, (rows, length): (i64, i64), symbolic: bool, buffers: &[(DType, i64)]) -> Case {
    let [r, n] = if symbolic { ["s0", "s1"].map(str::to_owned) } else { [rows, length].map(|size| size.to_string()) };
    let buffers = buffers.iter().map(|(dtype, count)| float_bytes(*dtype, data(*count))).collect();
    Case::new(&text.replace('R', &r).replace('N', &n), &[rows, length], buffers)
}

/// The function for aligned buffers.
fn aligned_function(case: &Case) -> String {
    let source = source(std::slice::from_ref(case));
    source.split("extern \"C\"").nth(1).unwrap().to_owned()
}

fn kept_rows(rows: i64, length: i64, symbolic: bool) -> Case {
    let text = "kernel buffers(bfloat16, float32, bfloat16) ints 2 reals 0
        scratch float32[N]
        grid s2 < R
        vector s3 < N, x0: float32 = sum {
          x1: bfloat16 = load b0[N*s2 + s3]
          x2: float32 = cast x1
          x3: float32 = mul x2, x2
          store t0[s3] = x3
          accumulate x0, x2
        }
        vector s3 < N {
          x4: float32 = load t0[s3]
          x5: float32 = load b1[s3]
          x6: float32 = mul x4, x5
          x7: float32 = add x6, x0
          x8: bfloat16 = cast x7
          store b2[N*s2 + s3] = x8
        }";
    case(text, (rows, length), symbolic, &[(BF16, rows * length), (F32, length), (BF16, rows * length)])
}

#[test]
fn rows_stay_in_registers() {
    let fixed = [5, 33, 768, 1001, 16_384].map(|length| kept_rows(9, length, false));
    let symbolic = [1, 7, 8, 250, 256, 1000, 1027, 4096, 9001, 16_384].map(|length| kept_rows(9, length, true));
    for case in fixed.iter().chain(&symbolic) {
        let function = aligned_function(case);
        assert!(function.contains("f32 t0[") && !function.contains("team::sync"), "{function}");
    }
    check(&[&fixed[..], &symbolic, &[kept_rows(2, 16_392, true), kept_rows(2, 50_257, false)]].concat());
}

fn column_sums(rows: i64, length: i64, symbolic: bool) -> Case {
    let text = "kernel buffers(bfloat16, float32, float32) ints 2 reals 0
        scratch float32[N]
        grid s2 < div(7 + R, 8)
        x0: float32 = float 0
        vector s3 < N {
          store t0[s3] = x0
        }
        for s4 < min(8, R + -8*s2) {
          vector s3 < N {
            x1: bfloat16 = load b0[8*N*s2 + N*s4 + s3]
            x2: float32 = cast x1
            store t0[s3] += x2
            store b1[8*N*s2 + N*s4 + s3] = x2
          }
        }
        vector s3 < N {
          x3: float32 = load t0[s3]
          store b2[N*s2 + s3] = x3
        }";
    let buffers = [(BF16, rows * length), (F32, rows * length), (F32, (rows + 7) / 8 * length)];
    case(text, (rows, length), symbolic, &buffers)
}

#[test]
fn columns_add_up_in_registers() {
    let even =
        [(256, false), (2056, false), (64, true), (1032, true)].map(|(n, symbolic)| column_sums(19, n, symbolic));
    for function in even.iter().map(aligned_function) {
        assert!(function.contains("f32 t0[") && !function.contains("team::sync"), "{function}");
    }
    check(&[&even[..], &[column_sums(19, 131, false), column_sums(19, 131, true)]].concat());
}

#[test]
fn halves_of_a_row_share_its_registers() {
    let text = "kernel buffers(float32, float32) ints 2 reals 0
        scratch float32[2*N]
        grid s2 < R
        vector s3 < 2*N {
          x0: float32 = load b0[2*N*s2 + s3]
          store t0[s3] = x0
        }
        vector s3 < N {
          x1: float32 = load t0[s3]
          x2: float32 = load t0[N + s3]
          x3: float32 = mul x1, x2
          store b1[N*s2 + s3] = x3
        }";
    let halves = |(length, symbolic)| case(text, (3, length), symbolic, &[(F32, 6 * length), (F32, 3 * length)]);
    let cases = [(2048, false), (200, false), (200, true), (77, true)].map(halves);
    assert!(aligned_function(&cases[0]).contains("f32 t0["));
    check(&cases);
}

#[test]
fn a_transposed_operand_goes_through_shared_memory() {
    let body = "x0: bfloat16 = load b0[N*s2 + COLUMN]
          x1: float32 = cast x0
          x2: float32 = load b1[s2 + STRIDED]
          x3: float32 = sub x1, x2
          store b2[N*s2 + COLUMN] = x3";
    let transposed = |(rows, length, symbolic): (i64, i64, bool), loops: &str, column: &str, strided: &str| {
        let body = body.replace("COLUMN", column).replace("STRIDED", strided);
        let text =
            format!("kernel buffers(bfloat16, float32, float32) ints 2 reals 0 grid s2 < R {loops} {{ {body} }}");
        case(&text, (rows, length), symbolic, &[BF16, F32, F32].map(|dtype| (dtype, rows * length)))
    };
    let whole = |sizes| transposed(sizes, "vector s3 < N", "s3", "R*s3");
    let in_tiles = "grid s4 < div(127 + N, 128) vector s3 < min(128, N + -128*s4)";
    let tiled = |sizes| transposed(sizes, in_tiles, "128*s4 + s3", "128*R*s4 + R*s3");
    let squares = [whole((192, 384, false)), whole((128, 64, true)), tiled((64, 192, true))];
    squares.iter().for_each(|case| assert!(aligned_function(case).contains("shared0"), "{}", case.kernel));
    check(&[&squares[..], &[whole((70, 64, true)), tiled((64, 200, true))]].concat());
}
