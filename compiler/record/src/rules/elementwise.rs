//! Operators whose results have their operands' sizes.

use stoker_ir::TensorType;
use stoker_ir::graph::Arg;

use super::Dtypes::{Ruled, Sampled};
use super::call::wrap_dim;
use super::{Call, Table, Types, one};
use crate::arguments::category;
use crate::layout;
use crate::numbers::ge;

pub const RULES: Table = &[
    // Pointwise, though not tagged so in every version of torch.
    (
        "rsub floor_divide __lshift__ __rshift__ complex polar hardswish _prelu_kernel _prelu_kernel_backward _add_relu
         elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
         mish_backward silu_backward softplus_backward softshrink_backward rrelu_with_noise_backward",
        Sampled,
        pointwise,
    ),
    ("threshold_backward", Sampled, |call| follows(call, &[call.tensor("self")?, call.tensor("grad_output")?], false)),
    // It multiplies by a contiguous tensor of powers, unless it can add to a float's exponent.
    ("ldexp", Sampled, |call| {
        let (base, exponent) = (call.tensor("self")?, call.tensor("other")?);
        let powers = layout::contiguous(exponent, exponent.sizes.clone());
        follows(
            call,
            &[base, if base.dtype.is_float() && category(exponent.dtype) < 2 { exponent } else { &powers }],
            false,
        )
    }),
    ("pow.Tensor_Scalar", Sampled, power),
    ("log_sigmoid_backward", Sampled, |call| call.each(call.like(call.tensor("grad_output")?))),
    ("hardtanh nan_to_num frexp deg2rad rad2deg _conj_physical fill zero flip sort bernoulli.p", Sampled, like_first),
    (
        "pow.Scalar log_sigmoid_forward _softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax cummin
         tril triu mvlgamma bernoulli.default",
        Sampled,
        contiguous_first,
    ),
    ("_softmax_backward_data _log_softmax_backward_data", Sampled, |call| {
        call.same(&call.first()?.sizes, &call.tensor("output")?.sizes)?;
        contiguous_first(call)
    }),
    ("roll", Sampled, roll),
    ("masked_fill", Sampled, |call| {
        let tensor = call.first()?;
        call.each(layout::contiguous(tensor, call.broadcast(&tensor.sizes, &call.tensor("mask")?.sizes)?))
    }),
    ("clone", Ruled, |call| one(call.in_asked_format(call.first()?)?)),
    ("copy", Ruled, |call| {
        let target = call.tensor("self")?;
        call.tensor("src").map_or(Some(()), |source| call.broadcasts_to(&source.sizes, &target.sizes))?;
        one(call.like(target))
    }),
    ("bernoulli_.float uniform_ normal_ exponential_ cauchy_ log_normal_ geometric_ random_", Sampled, |_| {
        Some(Vec::new())
    }),
    ("bernoulli_.Tensor", Sampled, |call| {
        call.broadcasts_to(&call.tensor("p")?.sizes, &call.first()?.sizes).map(|()| Vec::new())
    }),
    ("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor", Sampled, |call| {
        let sizes = call.tensors().iter().try_fold(Vec::new(), |sizes, ty| call.broadcast(&sizes, &ty.sizes))?;
        call.each(layout::contiguous(call.first()?, sizes))
    }),
    ("native_dropout", Ruled, |call| {
        call.uniform_floats()?;
        let output = call.like(call.first()?);
        Some(vec![Some(output.clone()), Some(TensorType { dtype: stoker_ir::DType::Bool, ..output })])
    }),
];

pub fn pointwise(call: &Call<'_>) -> Option<Types> {
    let is_number = |arg: &Arg<_>| matches!(arg, Arg::Bool(_) | Arg::Int(_) | Arg::Real(_) | Arg::Complex(..));
    let mut parameters = call.operator.parameters.iter().zip(call.args);
    let with_numbers = parameters.any(|(own, arg)| is_number(arg) && (own.is_tensor() || own.name == "other"));
    let mut operands = call.tensors();
    if call.operator.base == "rsub" {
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
    if let Some(exponent) = call.size("exponent").filter(|_| call.first().is_some_and(|ty| !ty.dtype.is_float())) {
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
    let (sizes, shifts) = (call.symbols.hints(&call.first()?.sizes), call.symbols.hints(&call.sizes("shifts")?));
    let dims = call.ints("dims")?;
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
