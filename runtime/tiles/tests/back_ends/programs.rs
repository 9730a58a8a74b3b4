//! Random kernels, on which every back end must give exactly what the interpreter does.
//!
//! They leave out what may rightly differ: inexact functions, the order of an inexact sum, which zero a
//! minimum picks, and a float that is too large for its integer.

use fastrand::Rng;
use stoker_ir::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8};
use stoker_ir::{Size, Sym};

use crate::harness::{Case, Outcome, float_bytes, floats, int_bytes};

const NARROW: [DType; 10] = [Bool, Bool, U8, I8, I16, I32, F16, BF16, F32, F32];
const WIDE: [DType; 3] = [I64, I64, F64];
/// The parameters: the grid's rows, an extent, and a stride.
const PARAMETERS: usize = 3;

#[derive(Clone, Default)]
struct Scope {
    regs: Vec<(usize, DType)>,
    /// Each with its extent, the innermost last.
    variables: Vec<(Sym, i64)>,
    reductions: Vec<(usize, DType, &'static str)>,
    in_vector: bool,
}

struct Generator {
    rng: Rng,
    wide: bool,
    ints: Vec<i64>,
    buffers: Vec<(DType, Vec<u8>)>,
    text: String,
    scope: Scope,
    next_reg: usize,
    next_symbol: usize,
}

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn dtype(&mut self) -> DType {
        if self.wide && self.rng.bool() { self.pick(&WIDE) } else { self.pick(&NARROW) }
    }

    fn computable(&mut self) -> DType {
        Some(self.dtype()).filter(|dtype| ![F16, BF16].contains(dtype)).unwrap_or(F32)
    }

    fn float(&mut self) -> f64 {
        match self.rng.u8(..12) {
            0 => self.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1e-40, 3e38, 1e-6]),
            1..5 => f64::from(self.rng.i8(-8..8)) / 2.0,
            _ => self.rng.f64() * 200.0 - 100.0,
        }
    }

    fn int(&mut self) -> i64 {
        match self.rng.u8(..8) {
            0 => self.pick(&[i64::MIN, i64::MAX, i32::MIN.into(), -32768, -128]),
            1 => self.rng.i64(..),
            _ => self.rng.i64(-3..20),
        }
    }

    fn buffer(&mut self, dtype: DType, length: i64) -> String {
        let bytes = match dtype {
            Bool => int_bytes(dtype, (0..length).map(|_| self.rng.i64(0..2))),
            _ if dtype.is_float() => float_bytes(dtype, (0..length).map(|_| self.float())),
            _ => int_bytes(dtype, (0..length).map(|_| self.int())),
        };
        self.buffers.push((dtype, bytes));
        format!("b{}", self.buffers.len() - 1)
    }

    fn line(&mut self, line: String) {
        self.text += &(line + "\n");
    }

    fn define(&mut self, dtype: DType, expr: String) -> String {
        self.next_reg += 1;
        self.line(format!("x{}: {} = {expr}", self.next_reg, dtype.name()));
        self.scope.regs.push((self.next_reg, dtype));
        format!("x{}", self.next_reg)
    }

    fn symbol(&mut self) -> Sym {
        self.next_symbol += 1;
        Sym::new(self.next_symbol - 1)
    }

    fn index(&mut self) -> Size {
        let mut index = Size::ZERO;
        for (var, _) in self.scope.variables.clone() {
            let (var, period) = (Size::from(var), self.pick(&[2, 3, 16, 32].map(Size::Const)));
            index = index
                + match self.rng.u8(..16) {
                    0..3 => Size::ZERO,
                    3..8 => var,
                    8..12 => var * self.pick(&[-1, 2, 3, 4, 7, -2]),
                    12 => var * Sym(2),
                    13 => var.modulo(&period) + var.floor_div(&period) * 40,
                    14 => (var - self.pick(&[16, 5])).floor_div(&self.pick(&[period, Sym(2).into()])),
                    _ => var.minimum(&period),
                };
        }
        index
    }

    /// The least and greatest value, found by trying them all.
    fn range(&self, index: &Size, variables: &[(Sym, i64)], symbols: &mut [i64]) -> (i64, i64) {
        let Some(((var, extent), rest)) = variables.split_first() else {
            return (index.eval(symbols), index.eval(symbols));
        };
        let ranges = (0..*extent).map(|value| {
            symbols[var.index()] = value;
            self.range(index, rest, symbols)
        });
        ranges.fold((i64::MAX, i64::MIN), |all, one| (all.0.min(one.0), all.1.max(one.1)))
    }

    /// The index moved to start at zero, and the length that it then just fits.
    fn fitted(&self, index: Size) -> (Size, i64) {
        let mut symbols = self.ints.clone();
        symbols.resize(self.next_symbol, 0);
        let (least, greatest) = self.range(&index, &self.scope.variables, &mut symbols);
        if least > greatest { (index, 0) } else { (index - least, greatest - least + 1) }
    }

    fn compare_index(&mut self, index: &Size, op: &str, limit: i64) -> String {
        let (index, limit) = (self.define(I64, format!("index {index}")), self.define(I64, format!("int {limit}")));
        self.define(Bool, format!("compare {index} {op} {limit}"))
    }

    fn load(&mut self, dtype: DType) -> String {
        let index = self.index();
        let (mut index, mut length) = self.fitted(index);
        let mask = match self.rng.u8(..6) {
            // Padding: the mask alone keeps the load inside its buffer.
            0 => {
                (index, length) = (index - length / 4, length / 2);
                let (low, high) = (self.compare_index(&index, ">=", 0), self.compare_index(&index, "<", length));
                format!(" if {}", self.define(Bool, format!("and {low}, {high}")))
            }
            1 => format!(" if {}", self.operand(Bool)),
            _ => String::new(),
        };
        let buffer = self.buffer(dtype, length);
        self.define(dtype, format!("load {buffer}[{index}]{mask}"))
    }

    fn operand(&mut self, dtype: DType) -> String {
        let recent: Vec<_> = self.scope.regs.iter().rev().filter(|reg| reg.1 == dtype).take(4).copied().collect();
        if recent.is_empty() || self.rng.u8(..5) == 0 { self.load(dtype) } else { format!("x{}", self.pick(&recent).0) }
    }

    /// A whole number from zero to `most`, so that sums of it are exact in any order.
    fn small(&mut self, dtype: DType, most: i64) -> String {
        let (any, low_bits) = (self.operand(U8), self.define(U8, format!("int {most}")));
        let small = self.define(U8, format!("and {any}, {low_bits}"));
        self.define(dtype, format!("cast {small}"))
    }

    fn without_negative_zero(&mut self, value: String, dtype: DType) -> String {
        let zero = self.define(dtype, "float 0".to_owned());
        let sum = self.define(dtype, format!("add {value}, {zero}"));
        self.scope.regs.retain(|reg| format!("x{}", reg.0) != value);
        sum
    }

    fn cast(&mut self, to: DType) -> String {
        let from = self.dtype();
        let value = self.operand(from);
        if !from.is_float() || to.is_float() || to == Bool {
            return self.define(to, format!("cast {value}"));
        }
        let real = if from == F64 { F64 } else { F32 };
        let (value, limit) = (self.define(real, format!("cast {value}")), self.define(real, "float 1e9".to_owned()));
        let size = self.define(real, format!("abs {value}"));
        let fits = self.define(Bool, format!("compare {size} < {limit}"));
        let value = self.define(real, format!("select {fits}, {value}, {limit}"));
        self.define(to, format!("cast {value}"))
    }

    fn arithmetic(&mut self, dtype: DType) -> String {
        let (unary, binary): (&[&str], &[&str]) = match dtype {
            Bool => (&["not"], &["add", "mul", "min", "max", "and", "or", "xor"]),
            F32 | F64 => (
                &["neg", "abs", "sqrt", "floor", "ceil", "trunc", "round"],
                &["add", "sub", "mul", "div", "rem", "min", "max"],
            ),
            I64 if self.rng.bool() => (&["not"], &["philox"]),
            _ => (&["neg", "abs", "not"], &["add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor"]),
        };
        let (a, is_unary) = (self.operand(dtype), self.rng.u8(..3) == 0);
        let op = self.pick(if is_unary { unary } else { binary });
        let expr = if is_unary { format!("{op} {a}") } else { format!("{op} {a}, {}", self.operand(dtype)) };
        let result = self.define(dtype, expr);
        if dtype.is_float() && ["min", "max"].contains(&op) {
            self.without_negative_zero(result, dtype)
        } else {
            result
        }
    }

    fn value(&mut self) -> (String, DType) {
        let (any, computable) = (self.dtype(), self.computable());
        let (dtype, expr) = match self.rng.u8(..12) {
            0 if any.is_float() => {
                (any, if self.rng.bool() { "param 0".to_owned() } else { format!("float {:?}", self.float()) })
            }
            0 => (any, format!("int {}", self.int())),
            1 if self.wide => (I64, format!("index {}", self.index())),
            1 | 2 => {
                let (index, op, limit) = (self.index(), self.pick(&["==", "<", ">="]), self.int());
                return (self.compare_index(&index, op, limit), Bool);
            }
            3 | 4 => return (self.cast(any), any),
            5 => {
                let op = self.pick(&["==", "!=", "<", "<=", ">", ">="]);
                (Bool, format!("compare {} {op} {}", self.operand(computable), self.operand(computable)))
            }
            6 => (any, format!("select {}, {}, {}", self.operand(Bool), self.operand(any), self.operand(any))),
            7 if computable.is_float() => (Bool, format!("isnan {}", self.operand(computable))),
            _ => return (self.arithmetic(computable), computable),
        };
        (self.define(dtype, expr), dtype)
    }

    /// Stores at a place of its own for each iteration.
    fn observe(&mut self, value: &str, dtype: DType) {
        let mut variables = self.scope.variables.clone();
        if self.rng.u8(..4) == 0 {
            self.rng.shuffle(&mut variables);
        }
        let (index, length) =
            self.fitted(variables.iter().fold(Size::ZERO, |index, (var, extent)| index * *extent + *var));
        let (buffer, operator) = (self.buffer(dtype, length), self.pick(&["=", "=", "+="]));
        self.line(format!("store {buffer}[{index}] {operator} {value}"));
    }

    fn through_data(&mut self) {
        let (position, var, dtype) = (self.small(I64, 7), self.symbol(), self.dtype());
        let mask = if self.rng.bool() { format!(" if {}", self.operand(Bool)) } else { String::new() };
        let bound = if self.rng.u8(..20) == 0 { 7 } else { 8 };
        self.line(format!("bind {var} < {bound} = {position}{mask}"));
        let table = self.buffer(dtype, 2 * bound - 1);
        let value = self.define(dtype, format!("load {table}[2*{var}]"));
        self.observe(&value, dtype);
        let (amount, counts) = (self.operand(I32), self.buffer(I32, bound));
        let index = self.pick(&[var.to_string(), "0".to_owned()]);
        self.line(format!("store {counts}[{index}] += {amount}"));
    }

    fn accumulate(&mut self) {
        for (target, dtype, op) in self.scope.reductions.clone() {
            let value = match op {
                _ if self.rng.u8(..3) == 0 => continue,
                "sum" | "product" if dtype.is_float() => self.small(dtype, if op == "sum" { 15 } else { 1 }),
                _ => self.operand(dtype),
            };
            self.line(format!("accumulate x{target}, {value}"));
        }
    }

    fn write_loop(&mut self, vector: bool) {
        let extents = if vector { [0, 1, 5, 16, 17, 64, 45, 150] } else { [0, 1, 2, 2, 3, 3, 4, 17] };
        let extent = if vector && self.rng.bool() { Sym(1).into() } else { Size::Const(self.pick(&extents)) };
        let (outside, var) = (self.scope.clone(), self.symbol());
        let mut head = format!("{} {var} < {extent}", if vector { "vector" } else { "for" });
        for _ in 0..self.rng.u8(..3) {
            self.next_reg += 1;
            let (dtype, op) = (self.computable(), self.pick(&["sum", "sum", "product", "min", "max"]));
            head += &format!(", x{}: {} = {op}", self.next_reg, dtype.name());
            self.scope.reductions.push((self.next_reg, dtype, op));
        }
        self.line(head + " {");
        self.scope.variables.push((var, extent.eval(&self.ints)));
        self.scope.in_vector |= vector;
        self.block();
        self.line("}".to_owned());
        let inside = std::mem::replace(&mut self.scope, outside);
        for &(reg, dtype, _) in &inside.reductions[self.scope.reductions.len()..] {
            self.scope.regs.push((reg, dtype));
            let name = format!("x{reg}");
            let result = if dtype.is_float() { self.without_negative_zero(name, dtype) } else { name };
            self.observe(&result, dtype);
        }
    }

    fn block(&mut self) {
        let loop_at = self.rng.u8(..if self.scope.in_vector { 8 } else { 2 });
        for position in 0..if self.scope.in_vector { 4 } else { 2 } {
            if position == loop_at && self.scope.variables.len() < 5 {
                let vector = !self.scope.in_vector && (self.scope.variables.len() > 2 || self.rng.u8(..3) > 0);
                self.write_loop(vector);
            } else if self.wide && self.rng.u8(..8) == 0 {
                self.through_data();
            } else {
                let (value, dtype) = self.value();
                self.observe(&value, dtype);
            }
        }
        if self.scope.in_vector && self.rng.u8(..3) == 0 {
            // This makes the loop run several vectors at once. Whether it is NaN is exact, though its value is not.
            let operand = self.operand(F32);
            let inexact = self.define(F32, format!("log {operand}"));
            self.scope.regs.pop();
            let is_nan = self.define(Bool, format!("isnan {inexact}"));
            self.observe(&is_nan, Bool);
        }
        self.accumulate();
    }
}

pub fn random_case(seed: u64) -> Case {
    let mut rng = Rng::with_seed(seed);
    let ints = vec![rng.i64(1..3), rng.i64(0..70), rng.i64(-3..6)];
    let scope = Scope { variables: vec![(Sym(3), ints[0]), (Sym(4), 2)], ..Scope::default() };
    let (wide, text, buffers) = (rng.bool(), String::new(), Vec::new());
    let mut generator = Generator { rng, wide, ints, buffers, text, scope, next_reg: 0, next_symbol: PARAMETERS + 2 };
    generator.block();
    let (names, buffers): (Vec<_>, Vec<_>) =
        generator.buffers.into_iter().map(|(dtype, bytes)| (dtype.name(), bytes)).unzip();
    let header = format!("kernel buffers({}) ints {PARAMETERS} reals 1\ngrid s3 < s0\ngrid s4 < 2\n", names.join(", "));
    Case { reals: vec![0.3], ..Case::new(&(header + &generator.text), &generator.ints, buffers) }
}

pub fn difference(case: &Case, found: &Outcome, wanted: &Outcome) -> Option<String> {
    let (Some(found), Some(wanted)) = (found, wanted) else {
        return (found.is_some() != wanted.is_some()).then(|| "only one of them failed".to_owned());
    };
    case.kernel.buffers.iter().enumerate().find_map(|(buffer, &dtype)| {
        let is_nan = |bytes: &[u8]| dtype.is_float() && floats(dtype, bytes)[0].is_nan();
        let mut pairs = found[buffer].chunks(dtype.bytes()).zip(wanted[buffer].chunks(dtype.bytes())).enumerate();
        let (at, (found, wanted)) = pairs.find(|(_, (a, b))| a != b && !(is_nan(a) && is_nan(b)))?;
        Some(format!("b{buffer}[{at}] is {found:x?}, not {wanted:x?}"))
    })
}

/// `KERNEL_SEEDS=100..900` tries others.
pub fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("KERNEL_SEEDS").unwrap_or("0..40".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}
