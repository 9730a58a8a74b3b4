//! Sums, extremes and statistics.

use stoker_ir::Operator::*;
use stoker_ir::loops::Reduce;
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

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

fn dims_at(args: &Args<'_, '_>, parameter: Option<Parameter>) -> Option<Vec<usize>> {
    let rank = args.ty(SELF)?.sizes.len();
    parameter.map_or(Some((0..rank).collect()), |parameter| args.dims(parameter, rank))
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let dtype = args.result.dtype;
    let plain = |op: Reduce, dtype: DType, parameter: Option<Parameter>| {
        let dims = dims_at(args, parameter)?;
        Some((args.operand(SELF, dtype)?.reduce(op, &dims), dims))
    };
    let (reduced, dims) = match args.operator {
        Sum => plain(Reduce::Sum, dtype, None)?,
        SumDims => plain(Reduce::Sum, dtype, Some(DIM))?,
        Prod => plain(Reduce::Product, dtype, None)?,
        ProdDimInt => plain(Reduce::Product, dtype, Some(DIM))?,
        Max => plain(Reduce::Max, dtype, None)?,
        Min => plain(Reduce::Min, dtype, None)?,
        Amax => plain(Reduce::Max, dtype, Some(DIM))?,
        Amin => plain(Reduce::Min, dtype, Some(DIM))?,
        Any => plain(Reduce::Max, DType::Bool, None)?,
        All => plain(Reduce::Min, DType::Bool, None)?,
        AnyDim => plain(Reduce::Max, DType::Bool, Some(DIM))?,
        AllDim => plain(Reduce::Min, DType::Bool, Some(DIM))?,
        // With no dims, these two reduce nothing.
        AnyDims if !args.ints(DIM)?.is_empty() => plain(Reduce::Max, DType::Bool, Some(DIM))?,
        AllDims if !args.ints(DIM)?.is_empty() => plain(Reduce::Min, DType::Bool, Some(DIM))?,
        Mean | MeanDim if dtype.is_float() => {
            let dims = dims_at(args, (args.operator == MeanDim).then_some(DIM))?;
            (args.operand(SELF, dtype.computed_as())?.mean(&dims), dims)
        }
        Var => variance_and_mean(args).map(|(variance, _, dims)| (variance, dims))?,
        Std => variance_and_mean(args).map(|(variance, _, dims)| (variance.sqrt(), dims))?,
        Logsumexp if !args.ints(DIM)?.is_empty() => {
            let (x, dims) = (args.float(SELF)?, dims_at(args, Some(DIM))?);
            let peak = x.reduce(Reduce::Max, &dims);
            let peak = peak.masked(peak.abs().equals(f64::INFINITY), 0.0);
            ((x - peak).exp().sum(&dims).log() + peak, dims)
        }
        LinalgVectorNorm if args.is_none(DTYPE) => {
            let (x, dims) = (args.float(SELF)?, dims_at(args, Some(DIM))?);
            let norm = match args.number(ORD)? {
                _ if x.count(&dims) == Size::ONE => return None,
                1.0 => x.abs().sum(&dims),
                2.0 => (x * x).sum(&dims).sqrt(),
                f64::INFINITY => x.abs().reduce(Reduce::Max, &dims),
                _ => return None,
            };
            (norm, dims)
        }
        Argmax | Argmin if !args.is_none(DIM) && args.ty(SELF)?.dtype != DType::Bool => {
            extreme(args).map(|(_, position, dims)| (position, dims))?
        }
        _ => return None,
    };
    Some(shaped(args, reduced, &dims))
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (first, second, dims) = match args.operator {
        MaxDim | MinDim => extreme(args)?,
        VarMean | StdMean => {
            let (variance, mean, dims) = variance_and_mean(args)?;
            (if args.operator == StdMean { variance.sqrt() } else { variance }, mean, dims)
        }
        _ => return None,
    };
    Some(vec![Some(shaped(args, first, &dims)), Some(shaped(args, second, &dims))])
}

fn variance_and_mean<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Tensor<'b>, Vec<usize>)> {
    let (x, dims) = (args.float(SELF)?, dims_at(args, Some(DIM))?);
    let correction =
        if args.is_none(CORRECTION) { 1.0 } else { args.number(CORRECTION).filter(|value| value.fract() == 0.0)? };
    let freedom = x.count(&dims) - correction as i64;
    // Eager warns where none is left.
    args.builder.require_positive(&freedom);
    let mean = x.centre(&dims);
    let mut centred = x - mean;
    // A deviation can fit in float32 where its square does not.
    let ty = args.ty(SELF)?;
    if matches!(args.operator, Std | StdMean) && ty.dtype == DType::F32 && args.options.backend.eager.squares_in_double
    {
        centred = centred.cast(DType::F64);
    }
    Some(((centred * centred).sum(&dims) / &freedom, mean, dims))
}

/// The extreme along one dim, and the first position that holds it. NaN beats every number.
fn extreme<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Tensor<'b>, Vec<usize>)> {
    let x = args.tensor(SELF)?.widened();
    let dims = vec![args.dim(DIM, x.rank())?];
    let value = x.reduce(if matches!(args.operator, MaxDim | Argmax) { Reduce::Max } else { Reduce::Min }, &dims);
    let holds_it = if x.dtype().is_float() { x.equals(value) | x.is_nan() } else { x.equals(value) };
    let position = holds_it.choose(x.positions(dims[0]), &x.size(dims[0])).reduce(Reduce::Min, &dims);
    Some((value, position, dims))
}
