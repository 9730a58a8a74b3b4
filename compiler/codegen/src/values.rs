//! Values as C expressions, and the operations on them.
//!
//! Registers hold `i32`, `i64`, `f32`, `f64` or masks. Narrower integers are widened, and wrapped after each
//! operation. A scalar bool is an `i32` that is 0 or 1.

use std::cell::Cell;

use stoker_ir::loops::{Binary, Reduce, Unary, wrap_int};
use stoker_ir::{Compare, DType};

use crate::index::int_literal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// The same in all lanes, or outside any vector loop.
    Scalar,
    /// An index that grows by this much in each lane. The code gives the first lane's.
    Ramp(i32),
    Vector,
}

#[derive(Clone)]
pub struct Value {
    /// Binds at least as tightly as a unary operator.
    pub code: String,
    pub dtype: DType,
    pub shape: Shape,
}

impl Value {
    pub fn new(code: impl Into<String>, dtype: DType, vector: bool) -> Value {
        Value { code: code.into(), dtype, shape: if vector { Shape::Vector } else { Shape::Scalar } }
    }

    pub fn int(value: i64, dtype: DType) -> Value {
        Value::new(format!("({}){}", register_elem(dtype), int_literal(wrap_int(dtype, value))), dtype, false)
    }

    pub fn varies(&self) -> bool {
        self.shape != Shape::Scalar
    }
}

pub fn register_elem(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "f32",
        DType::F64 => "f64",
        DType::I64 => "i64",
        _ => "i32",
    }
}

pub fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn wrapped(code: String, dtype: DType) -> String {
    match dtype {
        DType::U8 => format!("({code} & 255)"),
        DType::I8 => format!("({code} << 24 >> 24)"),
        DType::I16 => format!("({code} << 16 >> 16)"),
        _ => code,
    }
}

/// Writes operations for vectors of one length.
pub struct Ops {
    pub lanes: i64,
    /// Set when a vector of 64-bit values is named, which fills a register with half as many lanes.
    pub used_64_bits: Cell<bool>,
}

impl Ops {
    pub fn new(lanes: i64) -> Ops {
        Ops { lanes, used_64_bits: Cell::new(false) }
    }

    pub fn vector_of(&self, elem: &str) -> String {
        self.used_64_bits.set(self.used_64_bits.get() || elem.ends_with("64"));
        format!("{elem}x{}", self.lanes)
    }

    pub fn c_type(&self, dtype: DType, vector: bool) -> String {
        match dtype {
            _ if !vector => register_elem(dtype).to_owned(),
            DType::Bool => self.vector_of("mask"),
            _ => self.vector_of(register_elem(dtype)),
        }
    }

    /// The value's code as a vector, if one is wanted.
    pub fn shaped(&self, value: &Value, vector: bool) -> String {
        let (code, kind) = (&value.code, self.c_type(value.dtype, vector));
        match value.shape {
            Shape::Scalar if vector => format!("splat_{kind}({code})"),
            Shape::Ramp(step) => format!("(ramp_{kind} * {step} + {code})"),
            Shape::Scalar | Shape::Vector => code.clone(),
        }
    }

    /// The value in the lane that the C variable `lane` names.
    pub fn in_lane(&self, value: &Value) -> Value {
        let code = match (value.shape, &value.code) {
            (Shape::Scalar, code) => code.clone(),
            (Shape::Ramp(step), code) => format!("({code} + (i64)lane * {step})"),
            (Shape::Vector, code) if value.dtype == DType::Bool => {
                format!("(bits_maskx{}({code}) >> lane & 1)", self.lanes)
            }
            (Shape::Vector, code) => format!("{code}[lane]"),
        };
        Value::new(code, value.dtype, false)
    }

    /// Calls the helper for the last operand's type.
    fn call(&self, stem: &str, operands: &[&Value], result: DType) -> Value {
        let vector = operands.iter().any(|operand| operand.varies());
        let kind = self.c_type(operands[operands.len() - 1].dtype, vector);
        let arguments: Vec<_> = operands.iter().map(|operand| self.shaped(operand, vector)).collect();
        Value::new(wrapped(format!("{stem}_{kind}({})", arguments.join(", ")), result), result, vector)
    }

    fn prefix(&self, operator: char, a: &Value) -> Value {
        Value::new(wrapped(format!("({operator}{})", self.shaped(a, a.varies())), a.dtype), a.dtype, a.varies())
    }

    fn infix(&self, a: &Value, operator: &str, b: &Value, result: DType) -> Value {
        let vector = a.varies() || b.varies();
        let code = format!("({} {operator} {})", self.shaped(a, vector), self.shaped(b, vector));
        Value::new(wrapped(code, result), result, vector)
    }

    pub fn float(&self, value: f64, dtype: DType) -> Value {
        let code = match value {
            f64::INFINITY => "(f64)INF".to_owned(),
            f64::NEG_INFINITY => "(f64)-INF".to_owned(),
            _ if value.is_nan() => "(f64)NAN".to_owned(),
            _ => format!("({value:e})"),
        };
        self.cast(&Value::new(code, DType::F64, false), dtype)
    }

    pub fn constant(&self, value: i8, dtype: DType) -> Value {
        if dtype.is_float() { self.float(value.into(), dtype) } else { Value::int(value.into(), dtype) }
    }

    pub fn unary(&self, op: Unary, a: &Value) -> Value {
        match op {
            Unary::Neg | Unary::Abs if a.dtype == DType::Bool => a.clone(),
            Unary::Neg => self.prefix('-', a),
            Unary::Not => self.prefix(if a.dtype == DType::Bool && !a.varies() { '!' } else { '~' }, a),
            Unary::IsNan => self.call(op.name(), &[a], DType::Bool),
            _ => self.call(op.name(), &[a], a.dtype),
        }
    }

    pub fn binary(&self, op: Binary, a: &Value, b: &Value) -> Value {
        let logical = a.dtype == DType::Bool;
        let operator = match op {
            Binary::Add | Binary::Max if logical => "|",
            Binary::Mul | Binary::Min if logical => "&",
            Binary::Sub if logical => "^",
            Binary::Add => "+",
            Binary::Sub => "-",
            Binary::Mul => "*",
            Binary::Div if a.dtype.is_float() => "/",
            Binary::And => "&",
            Binary::Or => "|",
            Binary::Xor => "^",
            Binary::Div | Binary::Rem | Binary::Pow | Binary::Min | Binary::Max | Binary::Philox => {
                return self.call(op.name(), &[a, b], a.dtype);
            }
        };
        self.infix(a, operator, b, a.dtype)
    }

    pub fn compare(&self, op: Compare, a: &Value, b: &Value) -> Value {
        let step = |value: &Value| match value.shape {
            Shape::Scalar => Some(0),
            Shape::Ramp(step) => Some(step),
            Shape::Vector => None,
        };
        if !a.varies() && !b.varies() {
            self.infix(a, op.symbol(), b, DType::Bool)
        } else if let (Some(a_step), Some(b_step)) = (step(a), step(b)) {
            // Causal masks, padding and one-hot labels then keep the loop at its full width.
            let gain = Value::new(format!("(ramp_i32x{} * {})", self.lanes, a_step - b_step), DType::I32, true);
            let lead = Value::new(format!("distance_i64({}, {})", a.code, b.code), DType::I32, false);
            self.call(op.name(), &[&gain, &lead], DType::Bool)
        } else if a.dtype == DType::Bool {
            self.compare(op, &self.cast(a, DType::I32), &self.cast(b, DType::I32))
        } else {
            self.call(op.name(), &[a, b], DType::Bool)
        }
    }

    pub fn select(&self, cond: &Value, then: &Value, otherwise: &Value) -> Value {
        if cond.varies() {
            return self.call("select", &[cond, then, otherwise], then.dtype);
        }
        let vector = then.varies() || otherwise.varies();
        let code = format!("({} ? {} : {})", cond.code, self.shaped(then, vector), self.shaped(otherwise, vector));
        Value::new(code, then.dtype, vector)
    }

    pub fn cast(&self, a: &Value, to: DType) -> Value {
        let (from, vector) = (a.dtype, a.varies());
        if from == to {
            a.clone()
        } else if is_half(from) {
            let code = format!("from_{}_{}({})", from.name(), self.c_type(DType::F32, vector), a.code);
            self.cast(&Value::new(code, DType::F32, vector), to)
        } else if is_half(to) {
            self.call(&format!("to_{}", to.name()), &[&self.cast(a, DType::F32)], to)
        } else if to == DType::Bool {
            self.compare(Compare::Ne, a, &self.constant(0, from))
        } else if from == DType::Bool && vector {
            self.select(a, &self.constant(1, to), &self.constant(0, to))
        } else if from == DType::F64 && to == DType::U8 {
            self.cast(&self.cast(a, DType::I64), to)
        } else if vector {
            let code = format!("CONVERT({}, {})", self.shaped(a, true), self.c_type(to, true));
            Value::new(wrapped(code, to), to, true)
        } else if from.is_float() && !to.is_float() {
            self.call(&format!("to_{}", register_elem(to)), &[a], to)
        } else {
            Value::new(wrapped(format!("(({}){})", register_elem(to), a.code), to), to, false)
        }
    }

    /// Combines a vector's lanes.
    pub fn fold(&self, op: Reduce, a: &Value) -> Value {
        Value { shape: Shape::Scalar, ..self.call(&format!("fold_{}", op.combine().name()), &[a], a.dtype) }
    }

    /// Whether a bool is true in any lane, as C.
    pub fn any(&self, mask: &Value) -> String {
        if mask.varies() { self.fold(Reduce::Max, mask).code } else { mask.code.clone() }
    }
}
