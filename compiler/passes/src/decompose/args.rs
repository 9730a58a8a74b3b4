//! An ATen call's arguments, by name, with eager's type promotion.

use stoker_ir::graph::{Arg, Graph, Node, Value};
use stoker_ir::loops::wrap_int;
use stoker_ir::operators::Parameter;
use stoker_ir::{DType, Operator, Real, Size, TensorType};

use crate::Options;
use crate::prim::{Builder, Kind, Tensor};
use crate::translate::Operands;

pub struct Args<'a, 'b> {
    pub builder: &'b Builder<'b>,
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub operands: &'a dyn Operands<'b>,
    pub options: &'a Options,
    pub operator: Operator,
    /// The first result that is defined.
    pub result: &'a TensorType,
}

/// Bools, integers, floats.
fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

fn promote(a: DType, b: DType) -> DType {
    match (a.min(b), a.max(b)) {
        (DType::U8, DType::I8) => DType::I16,
        (DType::F16, DType::BF16) => DType::F32,
        (_, wider) => wider,
    }
}

/// Eager raises for a number that a type cannot hold, or does something of its own.
fn holds(dtype: DType, value: f64) -> bool {
    let largest = match dtype {
        DType::Bool | DType::F64 => return true,
        DType::F16 => 65504.0,
        DType::BF16 => 3.389_531_389_251_535_5e38,
        DType::F32 => f64::from(f32::MAX),
        _ => {
            return value.abs() < 9e18
                && wrap_int(dtype, value as i64) == value as i64
                && (dtype != DType::U8 || value >= 0.0);
        }
    };
    !value.is_finite() || value.abs() <= largest
}

impl<'a, 'b> Args<'a, 'b> {
    pub fn get(&self, parameter: Parameter) -> Option<&'a Arg<Value>> {
        let position = self.operator.position(parameter);
        self.node.args.get(position.unwrap_or_else(|| panic!("{} has no {parameter:?}", self.operator)))
    }

    /// Whether the operator has this parameter, and the call passes something other than `None`.
    pub fn is_given(&self, parameter: Parameter) -> bool {
        self.node.arg(parameter).is_some_and(|arg| *arg != Arg::None)
    }

    pub fn is_none(&self, parameter: Parameter) -> bool {
        matches!(self.get(parameter), Some(Arg::None))
    }

    pub fn value(&self, parameter: Parameter) -> Option<Value> {
        let Arg::Tensor(value) = self.get(parameter)? else { return None };
        Some(*value)
    }

    pub fn ty(&self, parameter: Parameter) -> Option<&'a TensorType> {
        Some(self.graph.ty(self.value(parameter)?))
    }

    pub fn tensor_of(&self, arg: &Arg<Value>) -> Option<Tensor<'b>> {
        let Arg::Tensor(value) = arg else { return None };
        self.options.fuses(self.graph.ty(*value)).then(|| self.operands.tensor(*value))
    }

    pub fn tensor(&self, parameter: Parameter) -> Option<Tensor<'b>> {
        self.tensor_of(self.get(parameter)?)
    }

    /// A tensor of floats, ready for arithmetic.
    pub fn float(&self, parameter: Parameter) -> Option<Tensor<'b>> {
        Some(self.tensor(parameter).filter(|tensor| tensor.dtype().is_float())?.widened())
    }

    pub fn optional_float(&self, parameter: Parameter) -> Option<Option<Tensor<'b>>> {
        if self.is_none(parameter) { Some(None) } else { self.float(parameter).map(Some) }
    }

    /// A number, or a tensor without rounding it, in `dtype`.
    pub fn exactly_as(&self, parameter: Parameter, dtype: DType) -> Option<Tensor<'b>> {
        match self.get(parameter)? {
            Arg::Bool(value) => Some(self.builder.int(&i64::from(*value).into(), dtype)),
            Arg::Int(Size::Const(value)) if dtype != DType::I64 && !holds(dtype, *value as f64) => None,
            Arg::Int(value) => Some(self.builder.int(value, dtype)),
            Arg::Real(Real::Const(value)) if !holds(dtype, value.get()) => None,
            Arg::Real(value) => Some(self.builder.real(value.clone(), dtype)),
            other => Some(self.tensor_of(other)?.cast(dtype)),
        }
    }

    /// A number or a tensor, rounded to `dtype` and ready for arithmetic.
    pub fn operand(&self, parameter: Parameter, dtype: DType) -> Option<Tensor<'b>> {
        Some(self.exactly_as(parameter, dtype)?.widened())
    }

    /// A number that a formula takes, in the type of this tensor.
    pub fn beside(&self, parameter: Parameter, tensor: Tensor<'b>) -> Option<Tensor<'b>> {
        self.exactly_as(parameter, tensor.dtype())
    }

    /// A number that is known now.
    pub fn number(&self, parameter: Parameter) -> Option<f64> {
        match self.get(parameter)? {
            Arg::Bool(value) => Some(f64::from(u8::from(*value))),
            Arg::Int(value) => Some(value.as_const()? as f64),
            Arg::Real(Real::Const(value)) => Some(value.get()),
            _ => None,
        }
    }

    pub fn flag(&self, parameter: Parameter) -> Option<bool> {
        Some(self.number(parameter)? != 0.0)
    }

    pub fn size(&self, parameter: Parameter) -> Option<&'a Size> {
        let Arg::Int(size) = self.get(parameter)? else { return None };
        Some(size)
    }

    pub fn int(&self, parameter: Parameter) -> Option<i64> {
        self.size(parameter)?.as_const()
    }

    pub fn text(&self, parameter: Parameter) -> Option<&'a str> {
        let Arg::Str(text) = self.get(parameter)? else { return None };
        Some(text)
    }

    pub fn list(&self, parameter: Parameter) -> Option<&'a [Arg<Value>]> {
        let Arg::List(items) = self.get(parameter)? else { return None };
        Some(items)
    }

    pub fn sizes(&self, parameter: Parameter) -> Option<Vec<Size>> {
        let size = |arg: &Arg<Value>| if let Arg::Int(size) = arg { Some(size.clone()) } else { None };
        self.list(parameter).unwrap_or(std::slice::from_ref(self.get(parameter)?)).iter().map(size).collect()
    }

    pub fn ints(&self, parameter: Parameter) -> Option<Vec<i64>> {
        self.sizes(parameter)?.iter().map(Size::as_const).collect()
    }

    pub fn dim(&self, parameter: Parameter, rank: usize) -> Option<usize> {
        wrap_dim(self.int(parameter)?, rank)
    }

    /// Distinct dims, in order. None at all means every dim.
    pub fn dims(&self, parameter: Parameter, rank: usize) -> Option<Vec<usize>> {
        let listed = if self.is_none(parameter) { Vec::new() } else { self.ints(parameter)? };
        let mut dims: Vec<usize> = listed.iter().map(|dim| wrap_dim(*dim, rank.max(1))).collect::<Option<_>>()?;
        dims.sort_unstable();
        dims.dedup();
        let every = dims.is_empty() || rank == 0;
        (dims.len() == listed.len()).then(|| if every { (0..rank).collect() } else { dims })
    }

    /// The type in which eager combines these arguments. Tensors with dims decide it, unless one without, or a
    /// number, is of a higher category.
    pub fn common(&self, parameters: &[Parameter]) -> Option<DType> {
        let mut by_weight: [Option<DType>; 3] = [None; 3];
        for parameter in parameters {
            let (weight, dtype) = match self.get(*parameter)? {
                Arg::Tensor(value) => {
                    (usize::from(self.graph.ty(*value).sizes.is_empty()), self.graph.ty(*value).dtype)
                }
                Arg::Bool(_) => (2, DType::Bool),
                Arg::Int(_) => (2, DType::I64),
                Arg::Real(_) => (2, self.default_float(*parameter)?),
                Arg::None => continue,
                _ => return None,
            };
            by_weight[weight] = Some(by_weight[weight].map_or(dtype, |other| promote(other, dtype)));
        }
        let lighter = |heavy: DType, light: DType| if category(light) > category(heavy) { light } else { heavy };
        by_weight.into_iter().flatten().reduce(lighter).filter(|dtype| dtype.fits_kernels())
    }

    /// What a Python float makes of integers. Only the result tells, unless every float type would agree.
    fn default_float(&self, parameter: Parameter) -> Option<DType> {
        let has_floats = self.node.operands().iter().any(|value| self.graph.ty(*value).dtype.is_float());
        let plain = self.number(parameter).is_some_and(|value| value.abs() < 64.0 && (value * 2.0).fract() == 0.0);
        if self.result.dtype.is_float() { Some(self.result.dtype) } else { (has_floats || plain).then_some(DType::F32) }
    }

    /// As [`Args::common`], for an operator that turns integers into floats.
    pub fn common_float(&self, parameters: &[Parameter]) -> Option<DType> {
        [self.common(parameters)?, self.result.dtype].into_iter().find(|dtype| dtype.is_float())
    }

    /// Fails the run unless all of `holds` is true, whether or not the operator's result is used.
    pub fn check(&self, holds: Tensor<'b>) {
        self.builder.keep(self.builder.computed(Kind::Check(holds.id), DType::Bool, Vec::new(), Vec::new()).id);
    }
}

pub fn wrap_dim(dim: i64, rank: usize) -> Option<usize> {
    usize::try_from(if dim < 0 { dim + rank as i64 } else { dim }).ok().filter(|dim| *dim < rank)
}
