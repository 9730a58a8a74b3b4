//! Matrix products, which read their operands where they lie.
//!
//! Half types and bytes are summed in 32 bits. Rounding, a bias and a quantised weight's scales come after, in
//! whichever kernel reads the sums.

use stoker_ir::{DType, Size, TensorType};

use super::args::Args;
use super::narrowed::{Quantised, as_stored};
use crate::prim::{Kind, Tensor};

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (first, rank) = match args.name {
        "mm" | "_int_mm" => (0, 2),
        "bmm" => (0, 3),
        "addmm" if (args.number(3)?, args.number(4)?) == (1.0, 1.0) => (1, 2),
        "baddbmm" if (args.number(3)?, args.number(4)?) == (1.0, 1.0) => (1, 3),
        _ => return None,
    };
    let (TensorType { dtype, sizes, .. }, processor) = (args.result, args.options.processor);
    let given = match args.name {
        "_int_mm" => processor.multiplies_bytes.then_some(DType::I8)?,
        _ => dtype.is_float().then_some(*dtype)?,
    };
    let suits = |position| args.ty(position).is_some_and(|ty| ty.dtype == given && args.options.has_prebuilt(ty));
    let has_rank = |position| args.ty(position).is_some_and(|ty| ty.sizes.len() == rank);
    if !(0..first + 2).all(suits) || !(first..first + 2).all(has_rank) {
        return None;
    }
    let in_memory = |position| Some(args.operands.in_memory(args.value(position)?));
    let operand = |position| as_stored(args.tensor(position)?, given).or_else(|| in_memory(position));
    let sums = match Quantised::of(args.tensor(first + 1)?).filter(|_| given != DType::F64) {
        Some(weights) => times_quantised(args, first, weights)?,
        None if processor.leaves_to_aten(given, args.builder.facts.hint(&sizes[rank - 2])) => return None,
        None => {
            let (left, right) = (operand(first)?, operand(first + 1)?);
            if [left.dtype(), right.dtype()] == [dtype.computed_as(); 2] && *dtype == dtype.computed_as() {
                let addend = if first == 1 { Some(in_memory(0)?.expand(sizes)) } else { None };
                return Some(product(args, left, right, addend, given));
            }
            args.builder.require_positive(&left.size(rank - 1));
            product(args, left, right, None, given)
        }
    };
    Some(if first == 1 { sums + args.float(0)?.expand(sizes) } else { sums })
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
fn times_quantised<'b>(args: &Args<'_, 'b>, position: usize, weights: Quantised<'b>) -> Option<Tensor<'b>> {
    let Quantised { codes, zero, scale, is_by_column } = weights;
    let (given, x) = (args.result.dtype, args.tensor(position)?);
    let (last, sizes) = (x.rank() - 1, &args.result.sizes);
    args.builder.require_positive(&x.size(last));
    let across_rows = |sums: Tensor<'b>| sums.reshape(&[&sizes[..last], &[Size::ONE]].concat()).expand(sizes);
    if is_by_column {
        let left = as_stored(x, given).or_else(|| Some(args.operands.in_memory(args.value(position)?)))?;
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
