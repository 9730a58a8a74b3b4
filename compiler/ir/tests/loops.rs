//! The text form and verifier of loop IR.

use stoker_ir::loops::Kernel;

const EVERY_STATEMENT: &str = "\
kernel buffers(float32, int64, bfloat16) ints 1 reals 1
scratch float32[s0]
grid s1 < div(7 + s0, 8)
x0: int64 = load b1[s1]
x1: int64 = int -100
x2: bool = compare x0 != x1
bind s2 < 50 = x0 if x2
check x2
vector s3 < min(8, s0), x3: float32 = sum {
  x4: float32 = load b0[s0*s2 + -1*s3] if x2
  x5: float32 = float -1e-7
  x6: float32 = param 0
  x7: float32 = select x2, x5, x6
  x8: float32 = pow x4, x7
  x9: int64 = index mod(s3, 3)
  store t0[s3] = x8
  for s4 < 3 {
    accumulate x3, x8
  }
}
x10: float32 = exp x3
x11: bfloat16 = cast x10
store b2[s1] += x11
";

#[test]
fn text_reads_back() {
    let kernel: Kernel = EVERY_STATEMENT.parse().unwrap();
    assert_eq!(kernel.verify(), Ok(()));
    assert_eq!(kernel.to_string(), EVERY_STATEMENT);
}

#[test]
fn a_syntax_error_names_its_line() {
    let error = EVERY_STATEMENT.replace("check x2", "check 2").parse::<Kernel>().unwrap_err();
    assert_eq!(error.to_string(), "line 8: expected a register");
}

#[test]
fn the_verifier_names_each_kind_of_fault() {
    let faults = [
        ("exp x3", "exp x8", "x8 is not in scope, in `x10: float32 = exp x8`"),
        ("pow x4, x7", "pow x4, x3", "x3 is not in scope"),
        ("pow x4, x7", "pow x4, x0", "x0 is int64, not float32"),
        ("pow x4, x7", "xor x4, x7", "does not suit"),
        ("x6: float32 = param 0", "x5: float32 = param 0", "x5 is assigned twice"),
        ("param 0", "param 1", "parameter 1 does not exist"),
        ("reals 1", "reals 4294967295", "over 65536 parameters"),
        ("store b2[s1]", "store b3[s1]", "b3 does not exist"),
        ("store b2[s1]", "store b2[s3]", "s3 is not in scope"),
        ("store b2[s1] += x11", "accumulate x3, x10", "no enclosing loop reduces x3"),
        ("for s4 < 3", "vector s4 < 3", "vector loops nest"),
        ("for s4 < 3", "for s4 < s3", "differs between lanes"),
        ("for s4 < 3", "for s1 < 3", "s1 is bound already"),
        ("float32[s0]", "float32[s1]", "s1 is not in scope"),
        ("float32[s0]", "complex64[s0]", "cannot hold complex64"),
        ("x3: float32 = sum", "x3: float16 = sum", "reduces a half type"),
    ];
    for (good, bad, complaint) in faults {
        let error = EVERY_STATEMENT.replace(good, bad).parse::<Kernel>().unwrap().verify().unwrap_err();
        assert!(error.to_string().contains(complaint), "{bad}: {error}");
    }
}
