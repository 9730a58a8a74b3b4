//! Operators whose results have their operands' sizes.

use stoker_ir::Operator;
use stoker_ir::TensorType;
use stoker_ir::graph::Arg;
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::*;

use super::Dtypes::{Ruled, Sampled};
use super::call::wrap_dim;
use super::{Call, Table, Types, one};
use crate::arguments::category;
use crate::layout;
use crate::numbers::ge;

pub const RULES: Table = &[
    // Pointwise, though not tagged so in every version of torch.
    (Shape::Pointwise, Sampled, pointwise),
    (Shape::ThresholdBackward, Sampled, |call| follows(call, &[call.tensor(SELF)?, call.tensor(GRAD_OUTPUT)?], false)),
    // It multiplies by a contiguous tensor of powers, unless it can add to a float's exponent.
    (Shape::Ldexp, Sampled, |call| {
        let (base, exponent) = (call.tensor(SELF)?, call.tensor(OTHER)?);
        let powers = layout::contiguous(exponent, exponent.sizes.clone());
        follows(
            call,
            &[base, if base.dtype.is_float() && category(exponent.dtype) < 2 { exponent } else { &powers }],
            false,
        )
    }),
    (Shape::Power, Sampled, power),
    (Shape::LogSigmoidBackward, Sampled, |call| call.each(call.like(call.tensor(GRAD_OUTPUT)?))),
    (Shape::LikeFirst, Sampled, like_first),
    (Shape::ContiguousFirst, Sampled, contiguous_first),
    (Shape::SoftmaxBackward, Sampled, |call| {
        call.same(&call.first()?.sizes, &call.tensor(OUTPUT)?.sizes)?;
        contiguous_first(call)
    }),
    (Shape::Roll, Sampled, roll),
    (Shape::MaskedFill, Sampled, |call| {
        let tensor = call.first()?;
        call.each(layout::contiguous(tensor, call.broadcast(&tensor.sizes, &call.tensor(MASK)?.sizes)?))
    }),
    (Shape::Clone, Ruled, |call| one(call.in_asked_format(call.first()?)?)),
    (Shape::Copy, Ruled, |call| {
        let target = call.tensor(SELF)?;
        call.tensor(SRC).map_or(Some(()), |source| call.broadcasts_to(&source.sizes, &target.sizes))?;
        one(call.like(target))
    }),
    (Shape::RandomFill, Sampled, |_| Some(Vec::new())),
    (Shape::Bernoulli, Sampled, |call| {
        call.broadcasts_to(&call.tensor(P)?.sizes, &call.first()?.sizes).map(|()| Vec::new())
    }),
    (Shape::Normal, Sampled, |call| {
        let sizes = call.tensors().iter().try_fold(Vec::new(), |sizes, ty| call.broadcast(&sizes, &ty.sizes))?;
        call.each(layout::contiguous(call.first()?, sizes))
    }),
    (Shape::Dropout, Ruled, |call| {
        call.uniform_floats()?;
        let output = call.like(call.first()?);
        Some(vec![Some(output.clone()), Some(TensorType { dtype: stoker_ir::DType::Bool, ..output })])
    }),
];

pub fn pointwise(call: &Call<'_>) -> Option<Types> {
    let is_number = |arg: &Arg<_>| matches!(arg, Arg::Bool(_) | Arg::Int(_) | Arg::Real(_) | Arg::Complex(..));
    let mut parameters = call.operator.parameters.iter().zip(call.args);
    let with_numbers = parameters.any(|(own, arg)| is_number(arg) && (own.is_tensor() || OTHER.is(&own.name)));
    let mut operands = call.tensors();
    if call.is(&[Operator::RsubTensor, Operator::RsubScalar]) {
        operands.reverse();
    }
    follows(call, &operands, with_numbers)
}

fn follows(call: &Call<'_>, operands: &[&TensorType], with_numbers: bool) -> Option<Types> {
    let (first, others) = operands.split_first()?;
    let sizes = others.iter().try_fold(first.sizes.clone(), |sizes, ty| call.broadcast(&sizes, &ty.sizes))?;
    call.each(layout::elementwise(call.symbols, sizes, operands, with_numbers))
}

fn power(call: &Call<'_>) -> Option<Types> {
    if let Some(exponent) = call.size(EXPONENT).filter(|_| call.first().is_some_and(|ty| !ty.dtype.is_float())) {
        call.expect(ge(exponent, 0))?;
    }
    pointwise(call)
}

fn like_first(call: &Call<'_>) -> Option<Types> {
    call.each(call.like(call.first()?))
}

pub fn contiguous_first(call: &Call<'_>) -> Option<Types> {
    let first = call.first()?;
    call.each(layout::contiguous(first, first.sizes.clone()))
}

/// Eager joins two pieces for each dim. A whole turn makes one of them empty, and the result contiguous.
fn roll(call: &Call<'_>) -> Option<Types> {
    let (sizes, shifts) = (call.symbols.hints(&call.first()?.sizes), call.symbols.hints(&call.sizes(SHIFTS)?));
    let dims = call.ints(DIMS)?;
    let turns_fully = |(dim, shift): (&i64, &i64)| {
        wrap_dim(*dim, sizes.len()).and_then(|dim| shift.checked_rem(sizes[dim])) == Some(0)
    };
    if dims.is_empty() || dims.iter().zip(&shifts).any(turns_fully) {
        contiguous_first(call)
    } else {
        in_own_format(call)
    }
}

fn in_own_format(call: &Call<'_>) -> Option<Types> {
    let first = call.first()?;
    call.each(call.in_format_of(first, first.sizes.clone()))
}
