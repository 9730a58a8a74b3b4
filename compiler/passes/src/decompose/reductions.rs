//! Sums, extremes and statistics.

use stoker_ir::loops::Reduce;
use stoker_ir::{DType, Device, Size};

use super::Results;
use super::args::Args;
use crate::prim::Tensor;

/// Drops the reduced dims, unless the traced result has them.
fn shaped<'b>(args: &Args<'_, 'b>, reduced: Tensor<'b>, dims: &[usize]) -> Tensor<'b> {
    if reduced.rank() == args.result.sizes.len() {
        return reduced;
    }
    dims.iter().rev().fold(reduced, |tensor, dim| tensor.select(*dim, &Size::ZERO))
}

fn dims_at(args: &Args<'_, '_>, position: Option<usize>) -> Option<Vec<usize>> {
    let rank = args.ty(0)?.sizes.len();
    position.map_or(Some((0..rank).collect()), |position| args.dims(position, rank))
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let dtype = args.result.dtype;
    let plain = |op: Reduce, dtype: DType, position: Option<usize>| {
        let dims = dims_at(args, position)?;
        Some((args.operand(0, dtype)?.reduce(op, &dims), dims))
    };
    let (reduced, dims) = match args.name {
        "sum" => plain(Reduce::Sum, dtype, None)?,
        "sum.dim_IntList" => plain(Reduce::Sum, dtype, Some(1))?,
        "prod" => plain(Reduce::Product, dtype, None)?,
        "prod.dim_int" => plain(Reduce::Product, dtype, Some(1))?,
        "max" => plain(Reduce::Max, dtype, None)?,
        "min" => plain(Reduce::Min, dtype, None)?,
        "amax" => plain(Reduce::Max, dtype, Some(1))?,
        "amin" => plain(Reduce::Min, dtype, Some(1))?,
        "any" => plain(Reduce::Max, DType::Bool, None)?,
        "all" => plain(Reduce::Min, DType::Bool, None)?,
        "any.dim" => plain(Reduce::Max, DType::Bool, Some(1))?,
        "all.dim" => plain(Reduce::Min, DType::Bool, Some(1))?,
        "mean" | "mean.dim" if dtype.is_float() => {
            let dims = dims_at(args, (args.name == "mean.dim").then_some(1))?;
            (args.operand(0, dtype.computed_as())?.mean(&dims), dims)
        }
        "var.correction" => variance(args)?,
        "std.correction" => variance(args).map(|(variance, dims)| (variance.sqrt(), dims))?,
        "logsumexp" if !args.ints(1)?.is_empty() => {
            let (x, dims) = (args.float(0)?, dims_at(args, Some(1))?);
            let peak = x.reduce(Reduce::Max, &dims);
            let peak = peak.masked(peak.abs().equals(f64::INFINITY), 0.0);
            ((x - peak).exp().sum(&dims).log() + peak, dims)
        }
        "linalg_vector_norm" if args.is_none(4) => {
            let (x, dims) = (args.float(0)?, dims_at(args, Some(2))?);
            let norm = match args.number(1)? {
                _ if x.count(&dims) == Size::ONE => return None,
                1.0 => x.abs().sum(&dims),
                2.0 => (x * x).sum(&dims).sqrt(),
                f64::INFINITY => x.abs().reduce(Reduce::Max, &dims),
                _ => return None,
            };
            (norm, dims)
        }
        "argmax" | "argmin" if !args.is_none(1) && args.ty(0)?.dtype != DType::Bool => {
            extreme(args).map(|(_, position, dims)| (position, dims))?
        }
        _ => return None,
    };
    Some(shaped(args, reduced, &dims))
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (first, second, dims) = match args.name {
        "max.dim" | "min.dim" => extreme(args)?,
        "var_mean.correction" | "std_mean.correction" => {
            let (variance, dims) = variance(args)?;
            (if args.name.starts_with("std") { variance.sqrt() } else { variance }, args.float(0)?.mean(&dims), dims)
        }
        _ => return None,
    };
    Some(vec![Some(shaped(args, first, &dims)), Some(shaped(args, second, &dims))])
}

fn variance<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Vec<usize>)> {
    let (x, dims) = (args.float(0)?, dims_at(args, Some(1))?);
    let correction = if args.is_none(2) { 1.0 } else { args.number(2).filter(|value| value.fract() == 0.0)? };
    let freedom = x.count(&dims) - correction as i64;
    // Eager warns where none is left.
    args.builder.require_positive(&freedom);
    let mut centred = x - x.mean(&dims);
    // A deviation can fit in float32 where its square does not. On the CPU eager squares it in float64.
    let ty = args.ty(0)?;
    if args.name.starts_with("std") && ty.dtype == DType::F32 && ty.device == Device::Cpu {
        centred = centred.cast(DType::F64);
    }
    Some(((centred * centred).sum(&dims) / &freedom, dims))
}

/// The extreme along one dim, and the first position that holds it. NaN beats every number.
fn extreme<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Tensor<'b>, Vec<usize>)> {
    let x = args.tensor(0)?.widened();
    let dims = vec![args.dim(1, x.rank())?];
    let value = x.reduce(if args.name.contains("max") { Reduce::Max } else { Reduce::Min }, &dims);
    let holds_it = if x.dtype().is_float() { x.equals(value) | x.is_nan() } else { x.equals(value) };
    let position = holds_it.choose(x.positions(dims[0]), &x.size(dims[0])).reduce(Reduce::Min, &dims);
    Some((value, position, dims))
}
