//! Matrix products, which read their operands where they lie.
//!
//! Half types and bytes are summed in 32 bits. Rounding, a bias and a quantised weight's scales come after, in
//! whichever kernel reads the sums.

use stoker_ir::Operator::*;
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size, TensorType};

use super::args::Args;
use super::narrowed::{Quantised, as_stored};
use crate::prim::{Kind, Tensor};

/// The parameters of the two factors, and of the addend.
fn factors(args: &Args<'_, '_>) -> Option<([Parameter; 2], Option<Parameter>)> {
    let is_unscaled = || args.number(BETA) == Some(1.0) && args.number(ALPHA) == Some(1.0);
    match args.operator {
        Mm | MmDtype | IntMm | Bmm => Some(([SELF, MAT2], None)),
        Addmm | AddmmDtype if is_unscaled() => Some(([MAT1, MAT2], Some(SELF))),
        Baddbmm if is_unscaled() => Some(([BATCH1, BATCH2], Some(SELF))),
        _ => None,
    }
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let ([left, right], addend) = factors(args)?;
    let (TensorType { dtype, sizes, .. }, processor) = (args.result, args.options.backend.processor);
    let given = match args.operator {
        IntMm => processor.multiplies_bytes.then_some(DType::I8)?,
        MmDtype | AddmmDtype => args.ty(left)?.dtype,
        _ => dtype.is_float().then_some(*dtype)?,
    };
    let suits = |parameter, dtype| args.ty(parameter).filter(|ty| ty.dtype == dtype && args.options.has_prebuilt(ty));
    let is_factor = |parameter| suits(parameter, given).is_some_and(|ty| ty.sizes.len() == sizes.len());
    if !is_factor(left) || !is_factor(right) || addend.is_some_and(|addend| suits(addend, *dtype).is_none()) {
        return None;
    }
    let in_memory = |parameter| Some(args.operands.in_memory(args.value(parameter)?));
    let operand = |parameter| as_stored(args.tensor(parameter)?, given).or_else(|| in_memory(parameter));
    let sums = match Quantised::of(args.tensor(right)?).filter(|_| given != DType::F64) {
        Some(weights) => times_quantised(args, left, weights)?,
        None if processor.leaves_to_aten(given, args.builder.facts.hint(&sizes[sizes.len() - 2])) => return None,
        None => {
            let (left, right) = (operand(left)?, operand(right)?);
            if [left.dtype(), right.dtype()] == [dtype.computed_as(); 2] && given == dtype.computed_as() {
                let addend = addend.and_then(in_memory).map(|addend| addend.expand(sizes));
                return Some(product(args, left, right, addend, given));
            }
            args.builder.require_positive(&left.size(sizes.len() - 1));
            product(args, left, right, None, given)
        }
    };
    let total = addend.map_or(Some(sums), |addend| Some(sums + args.float(addend)?.expand(sizes)))?;
    // A running sum is added up now, so that its terms do not all stay alive.
    Some(if args.operator == AddmmDtype { total.stored_contiguously() } else { total })
}

fn product<'b>(
    args: &Args<'_, 'b>,
    left: Tensor<'b>,
    right: Tensor<'b>,
    addend: Option<Tensor<'b>>,
    precision: DType,
) -> Tensor<'b> {
    let TensorType { dtype, device, sizes, .. } = args.result;
    let kind = Kind::MatMul { left: left.id, right: right.id, addend: addend.map(|addend| addend.id), precision };
    let out = TensorType::contiguous(dtype.computed_as(), *device, sizes.clone());
    args.builder.shared(args.builder.laid_out(kind, &out)).whole()
}

/// `x @ ((codes - zero) * scale)`, where the last two vary only across the columns, or only along the depth.
fn times_quantised<'b>(args: &Args<'_, 'b>, left: Parameter, weights: Quantised<'b>) -> Option<Tensor<'b>> {
    let Quantised { codes, zero, scale, is_by_column } = weights;
    let (given, x) = (args.ty(left)?.dtype, args.tensor(left)?);
    let (last, sizes) = (x.rank() - 1, &args.result.sizes);
    args.builder.require_positive(&x.size(last));
    let across_rows = |sums: Tensor<'b>| sums.reshape(&[&sizes[..last], &[Size::ONE]].concat()).expand(sizes);
    if is_by_column {
        let left = as_stored(x, given).or_else(|| Some(args.operands.in_memory(args.value(left)?)))?;
        let sums = product(args, left, codes, None, given);
        let shift = zero.map(|zero| across_rows(x.widened().sum(&[last])) * zero.expand(sizes));
        return Some(shift.map_or(sums, |shift| sums - shift) * scale.expand(sizes));
    }
    let mut swapped: Vec<usize> = (0..=last).collect();
    swapped.swap(last - 1, last);
    let along_depth = |numbers: Tensor<'b>| numbers.permute(&swapped).expand(&x.sizes());
    let scaled = x.widened() * along_depth(scale);
    let sums = product(args, scaled.stored_contiguously(), codes, None, DType::F32);
    Some(zero.map_or(sums, |zero| sums - across_rows((scaled * along_depth(zero)).sum(&[last]))))
}
