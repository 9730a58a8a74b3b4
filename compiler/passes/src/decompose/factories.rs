//! Operators that make a tensor out of numbers, or out of another of a different type.

use stoker_ir::Operator::*;
use stoker_ir::graph::Arg;
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use super::args::Args;
use crate::index::identity;
use crate::prim::{Kind, Tensor};

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (builder, dtype) = (args.builder, args.result.dtype);
    // Pinned memory comes from torch's own allocator.
    let made = || Some(()).filter(|()| args.node.arg(PIN_MEMORY) != Some(&Arg::Bool(true)));
    let filled = |parameter| made().and_then(|()| args.exactly_as(parameter, dtype));
    match args.operator {
        Empty | EmptyLike | EmptyStrided | NewEmpty | NewEmptyStrided => {
            made().map(|()| builder.memory(Kind::Empty, args.result))
        }
        Zeros | ZerosLike | NewZeros | Zero => made().map(|()| builder.int(&Size::ZERO, dtype)),
        Ones | OnesLike | NewOnes => made().map(|()| builder.int(&Size::ONE, dtype)),
        ScalarTensor => filled(S),
        ToCopy | LiftFreshCopy => filled(SELF),
        CopyFrom => filled(SRC),
        Full | FullLike | NewFull => filled(FILL_VALUE),
        FillScalar => filled(VALUE),
        FillTensor if args.ty(VALUE)?.sizes.is_empty() => filled(VALUE),
        Arange => made().and_then(|()| arange(args, None, None)),
        ArangeStart => made().and_then(|()| arange(args, Some(START), None)),
        ArangeStartStep => made().and_then(|()| arange(args, Some(START), Some(STEP))),
        Eye | EyeM => {
            let grid = made().map(|()| builder.index(Size::ZERO, args.result.sizes.clone()))?;
            Some(grid.positions(0).equals(grid.positions(1)))
        }
        _ => None,
    }
}

fn arange<'b>(args: &Args<'_, 'b>, start: Option<Parameter>, step: Option<Parameter>) -> Option<Tensor<'b>> {
    let (builder, sizes) = (args.builder, &args.result.sizes);
    let position = identity(sizes).pop().filter(|_| args.result.dtype != DType::Bool)?;
    let whole = |at: Option<Parameter>, default: Size| at.map_or(Some(default), |at| args.size(at).cloned());
    if let (Some(start), Some(step)) = (whole(start, Size::ZERO), whole(step, Size::ONE)) {
        return Some(builder.index(position * step + start, sizes.clone()));
    }
    let real = |at: Option<Parameter>, default: f64| {
        at.map_or(Some(builder.real(default.into(), DType::F64)), |at| args.exactly_as(at, DType::F64))
    };
    let steps = builder.index(position, sizes.clone()).cast(DType::F64) * real(step, 1.0)?;
    matches!(args.result.dtype, DType::F32 | DType::F64).then_some(real(start, 0.0)? + steps)
}
