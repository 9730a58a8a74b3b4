//! Operations on whole tiles, written as plain loops that the compiler vectorises.

use std::cell::Cell;

use half::{bf16, f16};
use stoker_ir::loops::{Binary, Unary, wrap_int};
use stoker_ir::{Compare, DType, size};

use crate::frame::{Class, Frame, Lane, Slot};
use crate::math;

#[derive(Clone, Copy)]
pub enum Primitive {
    /// Integers are computed in 64 bits. A `Cast` wraps them afterwards.
    Unary(Unary),
    Binary(Binary),
    /// Only `Eq`, `Ne`, `Lt` and `Le`.
    Compare(Compare),
    Select,
    /// A half only to or from `F32`.
    Cast,
    FloorDiv,
    Modulo,
    Copy,
    /// One value to every lane.
    Broadcast,
    /// Every lane to one value.
    Fold(Binary),
}

/// A primitive with its registers. Operands that it does not take repeat the first.
pub struct Call {
    pub primitive: Primitive,
    pub out: Slot,
    pub operands: [Slot; 3],
}

/// A call on the first `count` lanes of a frame.
#[derive(Clone, Copy)]
struct Tiles<'a> {
    frame: &'a Frame,
    call: &'a Call,
    count: usize,
}

macro_rules! each_class {
    ($dtype:expr, $tiles:ident.$method:ident($($argument:expr),*)) => {
        match Class::of($dtype) {
            Class::Bool => $tiles.$method::<u8>($($argument),*),
            Class::Int => $tiles.$method::<i64>($($argument),*),
            Class::F32 => $tiles.$method::<f32>($($argument),*),
            Class::F64 => $tiles.$method::<f64>($($argument),*),
        }
    };
}

macro_rules! float_unary {
    ($tiles:ident, $op:ident, $float:ty, $exp:expr, $expm1:expr, $tanh:expr) => {
        match $op {
            Unary::Neg => $tiles.map(|x: $float| -x),
            Unary::Abs => $tiles.map(<$float>::abs),
            Unary::Sqrt => $tiles.map(<$float>::sqrt),
            Unary::Rsqrt => $tiles.map(|x: $float| 1.0 / x.sqrt()),
            Unary::Exp => $tiles.map($exp),
            Unary::Expm1 => $tiles.map($expm1),
            Unary::Tanh => $tiles.map($tanh),
            Unary::Log => $tiles.map(<$float>::ln),
            Unary::Log1p => $tiles.map(|x: $float| f64::from(x).ln_1p() as $float),
            Unary::Erf => $tiles.map(|x: $float| math::erf(x.into()) as $float),
            Unary::Sin => $tiles.map(<$float>::sin),
            Unary::Cos => $tiles.map(<$float>::cos),
            Unary::Floor => $tiles.map(<$float>::floor),
            Unary::Ceil => $tiles.map(<$float>::ceil),
            Unary::Trunc => $tiles.map(<$float>::trunc),
            Unary::Round => $tiles.map(<$float>::round_ties_even),
            Unary::IsNan => $tiles.map(|x: $float| u8::from(x.is_nan())),
            Unary::Not => unsuited(),
        }
    };
}

macro_rules! float_binary {
    ($tiles:ident, $op:ident, $float:ty) => {
        match $op {
            Binary::Add => $tiles.combine(|a: $float, b| a + b),
            Binary::Sub => $tiles.zip(|a: $float, b| a - b),
            Binary::Mul => $tiles.combine(|a: $float, b| a * b),
            Binary::Div => $tiles.zip(|a: $float, b| a / b),
            Binary::Rem => $tiles.zip(|a: $float, b| a % b),
            Binary::Pow => $tiles.zip(<$float>::powf),
            Binary::Min => $tiles.combine(|a: $float, b| if b < a || b.is_nan() { b } else { a }),
            Binary::Max => $tiles.combine(|a: $float, b| if b > a || b.is_nan() { b } else { a }),
            Binary::And | Binary::Or | Binary::Xor | Binary::Philox => unsuited(),
        }
    };
}

#[cold]
fn unsuited() -> ! {
    panic!("an operation does not suit its type, so the kernel was not verified")
}

/// Out of range, eager gives what the processor does: the least integer on x86, the nearest on Arm.
fn float_to_int(x: f64, to: DType) -> i64 {
    let (nearest, least) = match to {
        DType::I64 | DType::U8 => (x as i64, i64::MIN),
        _ => (i64::from(x as i32), i64::from(i32::MIN)),
    };
    let fits = x.abs() < -(least as f64);
    wrap_int(to, if fits || cfg!(target_arch = "aarch64") { nearest } else { least })
}

impl<'a> Tiles<'a> {
    #[inline(always)]
    fn operand<T: Lane>(self, position: usize) -> &'a [Cell<T>] {
        self.frame.lanes(self.call.operands[position], self.count)
    }

    #[inline(always)]
    fn out<T: Lane>(self) -> &'a [Cell<T>] {
        self.frame.lanes(self.call.out, self.count)
    }

    #[inline(always)]
    fn map<A: Lane, R: Lane>(self, op: impl Fn(A) -> R) {
        for (out, a) in self.out().iter().zip(self.operand(0)) {
            out.set(op(a.get()));
        }
    }

    #[inline(always)]
    fn zip<A: Lane, R: Lane>(self, op: impl Fn(A, A) -> R) {
        for (out, (a, b)) in self.out().iter().zip(self.operand(0).iter().zip(self.operand(1))) {
            out.set(op(a.get(), b.get()));
        }
    }

    /// An operation that may also fold a tile.
    #[inline(always)]
    fn combine<T: Lane>(self, op: impl Fn(T, T) -> T) {
        if !matches!(self.call.primitive, Primitive::Fold(_)) {
            return self.zip(op);
        }
        let (mut rows, rest) = self.operand::<T>(0).as_chunks::<8>();
        let mut columns = None;
        if let Some(first) = rows.split_off_first() {
            let next = |sums: [T; 8], row: &[Cell<T>; 8]| std::array::from_fn(|lane| op(sums[lane], row[lane].get()));
            columns = Some(rows.iter().fold(first.each_ref().map(Cell::get), next));
        }
        let all = columns.into_iter().flatten().chain(rest.iter().map(Cell::get));
        self.frame.lanes(self.call.out, 1)[0].set(all.reduce(op).unwrap_or_default());
    }

    #[inline(always)]
    fn compare<T: Lane>(self, op: Compare) {
        match op {
            Compare::Eq => self.zip(|a: T, b| u8::from(a == b)),
            Compare::Ne => self.zip(|a: T, b| u8::from(a != b)),
            Compare::Lt => self.zip(|a: T, b| u8::from(a < b)),
            Compare::Le => self.zip(|a: T, b| u8::from(a <= b)),
            Compare::Gt | Compare::Ge => unreachable!("lowered with the operands swapped"),
        }
    }

    #[inline(always)]
    fn select<T: Lane>(self) {
        let choices = self.operand::<T>(1).iter().zip(self.operand::<T>(2));
        for ((out, cond), (then, otherwise)) in self.out().iter().zip(self.operand::<u8>(0)).zip(choices) {
            let (then, otherwise) = (then.get(), otherwise.get());
            out.set(if cond.get() != 0 { then } else { otherwise });
        }
    }

    #[inline(always)]
    fn copy<T: Lane>(self) {
        self.map(|x: T| x);
    }

    #[inline(always)]
    fn broadcast<T: Lane>(self) {
        let value = self.frame.lanes::<T>(self.call.operands[0], 1)[0].get();
        for out in self.out() {
            out.set(value);
        }
    }

    #[inline(always)]
    fn nonzero<T: Lane>(self) {
        self.map(|x: T| u8::from(x != T::default()));
    }

    #[inline(always)]
    fn cast(self, from: DType, to: DType) {
        match (from, to) {
            (DType::F16, _) => self.map(|bits: i64| f16::from_bits(bits as u16).to_f32()),
            (DType::BF16, _) => self.map(|bits: i64| f32::from_bits((bits as u32) << 16)),
            (_, DType::F16) => self.map(|x: f32| i64::from(f16::from_f32(x).to_bits())),
            (_, DType::BF16) => self.map(|x: f32| i64::from(bf16::from_f32(x).to_bits())),
            _ => match (Class::of(from), Class::of(to)) {
                (_, Class::Bool) => each_class!(from, self.nonzero()),
                (Class::Bool, Class::Int) => self.map(|x: u8| i64::from(x)),
                (Class::Bool, Class::F32) => self.map(|x: u8| f32::from(x)),
                (Class::Bool, Class::F64) => self.map(|x: u8| f64::from(x)),
                (Class::Int, Class::Int) => self.map(|x: i64| wrap_int(to, x)),
                (Class::Int, Class::F32) => self.map(|x: i64| x as f32),
                (Class::Int, Class::F64) => self.map(|x: i64| x as f64),
                (Class::F32, Class::Int) => self.map(|x: f32| float_to_int(x.into(), to)),
                (Class::F64, Class::Int) => self.map(|x: f64| float_to_int(x, to)),
                (Class::F32, Class::F64) => self.map(|x: f32| f64::from(x)),
                (Class::F64, Class::F32) => self.map(|x: f64| x as f32),
                (Class::F32, Class::F32) | (Class::F64, Class::F64) => unsuited(),
            },
        }
    }

    #[inline(always)]
    fn unary(self, op: Unary, class: Class) {
        match (class, op) {
            (Class::F32, _) => float_unary!(self, op, f32, math::exp, math::expm1, math::tanh),
            (Class::F64, _) => float_unary!(self, op, f64, f64::exp, f64::exp_m1, f64::tanh),
            (Class::Bool, Unary::Not) => self.map(|x: u8| x ^ 1),
            (Class::Bool, Unary::Neg | Unary::Abs) => self.copy::<u8>(),
            (Class::Int, Unary::Not) => self.map(|x: i64| !x),
            (Class::Int, Unary::Neg) => self.map(i64::wrapping_neg),
            (Class::Int, Unary::Abs) => self.map(i64::wrapping_abs),
            (Class::Bool | Class::Int, _) => unsuited(),
        }
    }

    #[inline(always)]
    fn binary(self, op: Binary, class: Class) {
        match (class, op) {
            (Class::F32, _) => float_binary!(self, op, f32),
            (Class::F64, _) => float_binary!(self, op, f64),
            (Class::Bool, Binary::Add | Binary::Max | Binary::Or) => self.combine(|a: u8, b| a | b),
            (Class::Bool, Binary::Mul | Binary::Min | Binary::And) => self.combine(|a: u8, b| a & b),
            (Class::Bool, Binary::Sub | Binary::Xor) => self.zip(|a: u8, b| a ^ b),
            (Class::Int, Binary::Add) => self.combine(i64::wrapping_add),
            (Class::Int, Binary::Sub) => self.zip(i64::wrapping_sub),
            (Class::Int, Binary::Mul) => self.combine(i64::wrapping_mul),
            (Class::Int, Binary::Div) => self.zip(|a: i64, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            (Class::Int, Binary::Rem) => self.zip(|a: i64, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
            (Class::Int, Binary::Min) => self.combine(i64::min),
            (Class::Int, Binary::Max) => self.combine(i64::max),
            (Class::Int, Binary::And) => self.zip(|a: i64, b| a & b),
            (Class::Int, Binary::Or) => self.zip(|a: i64, b| a | b),
            (Class::Int, Binary::Xor) => self.zip(|a: i64, b| a ^ b),
            (Class::Int, Binary::Philox) => self.zip(crate::math::philox),
            (Class::Bool, Binary::Div | Binary::Rem | Binary::Philox) | (_, Binary::Pow) => unsuited(),
        }
    }

    #[inline(always)]
    fn apply(self) {
        let (from, to) = (self.call.operands[0].dtype, self.call.out.dtype);
        match self.call.primitive {
            Primitive::Unary(op) => self.unary(op, Class::of(from)),
            Primitive::Binary(op) | Primitive::Fold(op) => self.binary(op, Class::of(from)),
            Primitive::Compare(op) => each_class!(from, self.compare(op)),
            Primitive::Select => each_class!(to, self.select()),
            Primitive::Cast => self.cast(from, to),
            Primitive::FloorDiv => self.zip(size::floor_div),
            Primitive::Modulo => self.zip(size::modulo),
            Primitive::Copy => each_class!(to, self.copy()),
            Primitive::Broadcast => each_class!(to, self.broadcast()),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn apply_with_avx2(self) {
        self.apply();
    }
}

impl Call {
    /// `lanes` is the length of the current tile.
    pub fn run(&self, frame: &Frame, lanes: usize) {
        let tiles = Tiles { frame, call: self, count: if self.out.wide || self.operands[0].wide { lanes } else { 1 } };
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { tiles.apply_with_avx2() };
        }
        tiles.apply();
    }
}
