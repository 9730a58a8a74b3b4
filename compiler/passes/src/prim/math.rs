//! Elementwise arithmetic on [`Tensor`]s. Operands broadcast; a number takes the type of the tensor beside it.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Sub};

use stoker_ir::loops::{Binary, Unary, wrap_int};
use stoker_ir::{Compare, DType, Real, Size};

use super::{Builder, Kind, Map, Scalar, Tensor};

/// A tensor, or a number that can stand beside one.
pub trait Operand<'b> {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b>;
}

impl<'b> Operand<'b> for Tensor<'b> {
    fn beside(self, _: Tensor<'b>) -> Tensor<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.builder.real(self.into(), other.dtype())
    }
}

impl<'b> Operand<'b> for &Size {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.builder.int(self, other.dtype())
    }
}

impl<'b> Builder<'b> {
    pub fn filled(&'b self, scalar: Scalar, dtype: DType, sizes: Vec<Size>) -> Tensor<'b> {
        let pace = vec![0; sizes.len()];
        self.computed(Kind::Scalar(scalar), dtype, sizes, pace)
    }

    pub fn int(&'b self, value: &Size, dtype: DType) -> Tensor<'b> {
        match value.as_const() {
            Some(value) if !dtype.is_float() => self.filled(Scalar::Int(wrap_int(dtype, value)), dtype, Vec::new()),
            Some(value) if value.unsigned_abs() < 1 << f64::MANTISSA_DIGITS => self.real((value as f64).into(), dtype),
            Some(value) => self.filled(Scalar::Int(value), DType::I64, Vec::new()).map(Map::Cast, dtype, &[]),
            None => self.index(value.clone(), Vec::new()).cast(dtype),
        }
    }

    pub fn real(&'b self, value: Real, dtype: DType) -> Tensor<'b> {
        match (&value, dtype) {
            (Real::Const(known), DType::F32) => {
                self.filled(Scalar::Real(f64::from(known.get() as f32).into()), dtype, Vec::new())
            }
            (_, DType::F32 | DType::F64) => self.filled(Scalar::Real(value), dtype, Vec::new()),
            (_, DType::F16 | DType::BF16) => self.real(value, DType::F32).map(Map::Cast, dtype, &[]),
            (Real::Const(known), _) if known.get().fract() == 0.0 && known.get().abs() < f64::from(i32::MAX) => {
                self.int(&Size::Const(known.get() as i64), dtype)
            }
            _ => self.real(value, DType::F64).map(Map::Cast, dtype, &[]),
        }
    }
}

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {$(
        pub fn $method(self) -> Tensor<'b> {
            self.unary(Unary::$op)
        }
    )*};
}

macro_rules! methods_of_two {
    ($through:ident $family:ident: $($method:ident $op:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'b>) -> Tensor<'b> {
            self.$through($family::$op, other.beside(self))
        }
    )*};
}

impl<'b> Tensor<'b> {
    fn map(self, op: Map, dtype: DType, others: &[Tensor<'b>]) -> Tensor<'b> {
        let operands = [&[self], others].concat();
        let rank = operands.iter().map(|operand| operand.rank()).max().unwrap_or(0);
        let mut sizes = vec![Size::ONE; rank];
        for operand in &operands {
            for (size, own) in sizes.iter_mut().rev().zip(operand.sizes().into_iter().rev()) {
                if *size == Size::ONE {
                    *size = own;
                }
            }
        }
        let operands: Vec<Tensor<'b>> = operands.iter().map(|operand| operand.expand(&sizes)).collect();
        let pace = self.builder.dense_pace(&sizes, &super::layout::leading_pace(operands.iter().copied()));
        self.builder.computed(Kind::Map(op, operands.iter().map(|operand| operand.id).collect()), dtype, sizes, pace)
    }

    /// The value of all its elements, if it is a float that is known now.
    pub fn constant(self) -> Option<f64> {
        match &self.node().kind {
            Kind::Scalar(Scalar::Real(Real::Const(value))) => Some(value.get()),
            _ => None,
        }
    }

    pub fn cast(self, dtype: DType) -> Tensor<'b> {
        match self.kind() {
            _ if self.dtype() == dtype => self,
            Kind::Scalar(Scalar::Int(value)) => self.builder.int(&value.into(), dtype).expand(&self.sizes()),
            Kind::Scalar(Scalar::Real(value @ Real::Const(_))) => self.builder.real(value, dtype).expand(&self.sizes()),
            _ => match self.cast_from() {
                Some(source) if source.dtype() == DType::Bool => source.cast(dtype),
                Some(source) if source.dtype() == dtype && self.dtype() == dtype.computed_as() => source,
                _ => self.map(Map::Cast, dtype, &[]),
            },
        }
    }

    fn cast_from(self) -> Option<Tensor<'b>> {
        match &self.node().kind {
            Kind::Map(Map::Cast, operands) => Some(self.builder.tensor(operands[0])),
            _ => None,
        }
    }

    /// In the type that arithmetic on it is done in.
    pub fn widened(self) -> Tensor<'b> {
        self.cast(self.dtype().computed_as())
    }

    /// Rounded to `dtype`, as eager rounds a result that it stores, and ready for more arithmetic.
    pub fn rounded_to(self, dtype: DType) -> Tensor<'b> {
        self.cast(dtype).widened()
    }

    /// Kernels have no arithmetic on half types, and only logic on bools.
    fn require(self, supported: bool, others: &[Tensor<'b>]) {
        let dtype = self.dtype();
        if !supported || dtype != dtype.computed_as() || others.iter().any(|other| other.dtype() != dtype) {
            self.builder.refuse();
        }
    }

    pub fn unary(self, op: Unary) -> Tensor<'b> {
        let dtype = self.dtype();
        let supported = match op {
            Unary::Neg | Unary::Abs => dtype != DType::Bool,
            Unary::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        };
        self.require(supported, &[]);
        self.map(Map::Unary(op), if op == Unary::IsNan { DType::Bool } else { dtype }, &[])
    }

    pub fn binary(self, op: Binary, other: Tensor<'b>) -> Tensor<'b> {
        let dtype = self.dtype();
        let op = match (op, dtype) {
            (Binary::Add | Binary::Max, DType::Bool) => Binary::Or,
            (Binary::Mul | Binary::Min, DType::Bool) => Binary::And,
            _ => op,
        };
        let supported = match op {
            Binary::And | Binary::Or | Binary::Xor => !dtype.is_float(),
            Binary::Pow => dtype.is_float(),
            _ => dtype != DType::Bool,
        };
        self.require(supported, &[other]);
        let plain = || self.map(Map::Binary(op), dtype, &[other]);
        match (op, other.constant().filter(|_| other.rank() == 0)) {
            (Binary::Mul | Binary::Div, Some(1.0)) => self,
            (Binary::Div, Some(divisor)) => self.exactly_divided(divisor).unwrap_or_else(plain),
            _ => plain(),
        }
    }

    /// The same bits as a division gives, without one.
    fn exactly_divided(self, divisor: f64) -> Option<Tensor<'b>> {
        if !(1e-30..1e30).contains(&divisor) {
            return None;
        }
        if let Some(mask) = self.cast_from().filter(|source| source.dtype() == DType::Bool) {
            let scale = if self.dtype() == DType::F32 { f64::from(1.0 / divisor as f32) } else { 1.0 / divisor };
            return Some(mask.choose(scale.beside(self), 0.0));
        }
        let is_power_of_two = divisor.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1;
        is_power_of_two.then(|| self * (1.0 / divisor))
    }

    pub fn compare(self, op: Compare, other: Tensor<'b>) -> Tensor<'b> {
        self.require(true, &[other]);
        self.map(Map::Compare(op), DType::Bool, &[other])
    }

    /// `then` where this is true.
    pub fn choose(self, then: Tensor<'b>, otherwise: impl Operand<'b>) -> Tensor<'b> {
        let (dtype, otherwise) = (then.dtype(), otherwise.beside(then));
        let (then, otherwise) = (then.widened(), otherwise.widened());
        then.require(self.dtype() == DType::Bool, &[otherwise]);
        self.map(Map::Select, then.dtype(), &[then, otherwise]).cast(dtype)
    }

    /// This, with `value` wherever `mask` is true.
    pub fn masked(self, mask: Tensor<'b>, value: impl Operand<'b>) -> Tensor<'b> {
        mask.choose(value.beside(self), self)
    }

    pub fn is_nan(self) -> Tensor<'b> {
        self.unary(Unary::IsNan)
    }

    unary_methods!(abs Abs, sqrt Sqrt, rsqrt Rsqrt, exp Exp, expm1 Expm1, log Log, log1p Log1p, tanh Tanh, erf Erf);
    unary_methods!(floor Floor);
    methods_of_two!(binary Binary: min Min, max Max, fmod Rem, pow Pow);
    methods_of_two!(compare Compare: equals Eq, differs Ne, lt Lt, le Le, gt Gt, ge Ge);
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: Operand<'b>> $name<T> for Tensor<'b> {
            type Output = Tensor<'b>;
            fn $method(self, other: T) -> Tensor<'b> {
                self.binary(Binary::$op, other.beside(self))
            }
        }

        impl<'b> $name<Tensor<'b>> for f64 {
            type Output = Tensor<'b>;
            fn $method(self, other: Tensor<'b>) -> Tensor<'b> {
                self.beside(other).binary(Binary::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl<'b> Neg for Tensor<'b> {
    type Output = Tensor<'b>;
    fn neg(self) -> Tensor<'b> {
        self.unary(Unary::Neg)
    }
}

impl<'b> Not for Tensor<'b> {
    type Output = Tensor<'b>;
    fn not(self) -> Tensor<'b> {
        self.unary(Unary::Not)
    }
}
