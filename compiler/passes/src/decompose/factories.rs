//! Operators that make a tensor out of numbers, or out of another of a different type.

use stoker_ir::graph::Arg;
use stoker_ir::{DType, Size};

use super::args::Args;
use crate::index::identity;
use crate::prim::{Kind, Tensor};

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (builder, dtype) = (args.builder, args.result.dtype);
    // Pinned memory comes from torch's own allocator. Among these operators only `pin_memory` is a bool after a device.
    let pins = |pair: &[Arg<_>]| matches!(pair, [Arg::Device(_) | Arg::None, Arg::Bool(true)]);
    let made = || Some(()).filter(|()| !args.node.args.windows(2).any(pins));
    let filled = |position| made().and_then(|()| args.exactly_as(position, dtype));
    match args.name {
        "empty.memory_format" | "empty_like" | "empty_strided" | "new_empty" | "new_empty_strided" => {
            made().map(|()| builder.memory(Kind::Empty, args.result))
        }
        "zeros" | "zeros_like" | "new_zeros" | "zero" => made().map(|()| builder.int(&Size::ZERO, dtype)),
        "ones" | "ones_like" | "new_ones" => made().map(|()| builder.int(&Size::ONE, dtype)),
        "scalar_tensor" | "_to_copy" | "lift_fresh_copy" => filled(0),
        "full" | "full_like" | "fill.Scalar" | "copy" => filled(1),
        "fill.Tensor" if args.ty(1)?.sizes.is_empty() => filled(1),
        "new_full" => filled(2),
        "arange" => made().and_then(|()| arange(args, None, None)),
        "arange.start" => made().and_then(|()| arange(args, Some(0), None)),
        "arange.start_step" => made().and_then(|()| arange(args, Some(0), Some(2))),
        "eye" | "eye.m" => {
            let grid = made().map(|()| builder.index(Size::ZERO, args.result.sizes.clone()))?;
            Some(grid.positions(0).equals(grid.positions(1)))
        }
        _ => None,
    }
}

fn arange<'b>(args: &Args<'_, 'b>, start: Option<usize>, step: Option<usize>) -> Option<Tensor<'b>> {
    let (builder, sizes) = (args.builder, &args.result.sizes);
    let position = identity(sizes).pop().filter(|_| args.result.dtype != DType::Bool)?;
    let whole = |at: Option<usize>, default: Size| at.map_or(Some(default), |at| args.size(at).cloned());
    if let (Some(start), Some(step)) = (whole(start, Size::ZERO), whole(step, Size::ONE)) {
        return Some(builder.index(position * step + start, sizes.clone()));
    }
    let real = |at: Option<usize>, default: f64| {
        at.map_or(Some(builder.real(default.into(), DType::F64)), |at| args.exactly_as(at, DType::F64))
    };
    let steps = builder.index(position, sizes.clone()).cast(DType::F64) * real(step, 1.0)?;
    matches!(args.result.dtype, DType::F32 | DType::F64).then_some(real(start, 0.0)? + steps)
}
