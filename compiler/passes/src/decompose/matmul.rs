//! Matrix products, which read their operands where they lie.

use stoker_ir::{DType, TensorType};

use super::args::Args;
use crate::prim::{Kind, Tensor};

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (first, rank) = match args.name {
        "mm" => (0, 2),
        "bmm" => (0, 3),
        "addmm" if (args.number(3)?, args.number(4)?) == (1.0, 1.0) => (1, 2),
        "baddbmm" if (args.number(3)?, args.number(4)?) == (1.0, 1.0) => (1, 3),
        _ => return None,
    };
    let TensorType { dtype, device, sizes, .. } = args.result;
    let suits = |position| args.ty(position).is_some_and(|ty| ty.dtype == *dtype && args.options.has_prebuilt(ty));
    let has_rank = |position| args.ty(position).is_some_and(|ty| ty.sizes.len() == rank);
    if !matches!(dtype, DType::F32 | DType::F64) || !(0..first + 2).all(suits) || !(first..first + 2).all(has_rank) {
        return None;
    }
    let operand = |position| Some(args.operands.in_memory(args.value(position)?));
    let addend = if first == 1 { Some(operand(0)?.expand(sizes).id) } else { None };
    let product = Kind::MatMul { left: operand(first)?.id, right: operand(first + 1)?.id, addend };
    let out = TensorType::contiguous(*dtype, *device, sizes.clone());
    Some(args.builder.shared(args.builder.laid_out(product, &out)).whole())
}
