//! Reads at indices that come from data. Every index is checked.

use stoker_ir::Operator::*;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use super::args::Args;
use crate::index::axis;
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let sizes = &args.result.sizes;
    match args.operator {
        Embedding if args.ty(WEIGHT)?.sizes.len() == 2 => take(args, args.tensor(WEIGHT)?, 0, args.tensor(INDICES)?),
        IndexSelect if args.ty(INDEX)?.sizes.len() == 1 => {
            take(args, args.tensor(SELF)?, args.dim(DIM, sizes.len())?, args.tensor(INDEX)?)
        }
        Gather => {
            let (x, dim) = (args.tensor(SELF)?, args.dim(DIM, sizes.len())?);
            let fits =
                |other: usize| other == dim || args.builder.facts.never_negative(&(x.size(other) - &sizes[other]));
            (x.rank() == sizes.len() && (0..x.rank()).all(fits)).then(|| gather(args, x, dim, args.tensor(INDEX)?))?
        }
        IndexFillIntScalar => index_fill(args),
        IndexTensor | UnsafeIndexTensor => index(args),
        _ => None,
    }
}

/// Indices that eager would accept below this bound. The check holds even if only some are then used.
fn checked<'b>(args: &Args<'_, 'b>, indices: Tensor<'b>, bound: Size) -> Option<(Tensor<'b>, Size)> {
    let indices = matches!(indices.dtype(), DType::I32 | DType::I64).then(|| indices.cast(DType::I64))?;
    args.check(indices.ge(0.0) & indices.lt(&bound));
    Some((indices, bound))
}

/// The result has the sizes of `indices`, which replace its position along `dim`.
pub fn gather<'b>(args: &Args<'_, 'b>, x: Tensor<'b>, dim: usize, indices: Tensor<'b>) -> Option<Tensor<'b>> {
    let mut index = crate::index::identity(&indices.sizes());
    index[dim] = axis(index.len());
    Some(x.gather(indices.sizes(), index, &[checked(args, indices, x.size(dim))?]))
}

/// The dims of `indices` take the place of `dim`.
pub fn take<'b>(args: &Args<'_, 'b>, x: Tensor<'b>, dim: usize, indices: Tensor<'b>) -> Option<Tensor<'b>> {
    let (indices, bound) = checked(args, indices, x.size(dim))?;
    let sizes = [&x.sizes()[..dim], &indices.sizes(), &x.sizes()[dim + 1..]].concat();
    let after = dim + indices.rank()..sizes.len();
    let index = (0..dim).chain([sizes.len()]).chain(after.clone()).map(axis).collect();
    let indices = after.fold(indices, |indices, _| indices.unsqueeze(indices.rank()));
    Some(x.gather(sizes, index, &[(indices, bound)]))
}

/// Each position is compared with every index, so those must be few.
fn index_fill<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    const MOST_INDICES: i64 = 16;
    let (x, indices) = (args.tensor(SELF)?, args.tensor(INDEX)?);
    let count = args.ty(INDEX).filter(|ty| ty.dtype == DType::I64 && ty.sizes.len() == 1)?.sizes[0].as_const()?;
    let dim = args.dim(DIM, x.rank()).filter(|_| x.rank() > 0 && (1..=MOST_INDICES).contains(&count))?;
    let value = args.exactly_as(VALUE, x.dtype())?;
    let (indices, _) = checked(args, indices.lt(0.0).choose(indices + &x.size(dim), indices), x.size(dim))?;
    let positions = args.builder.index(Size::ZERO, x.sizes()).positions(dim);
    let is_at = |at: i64| positions.equals(indices.select(0, &at.into()).expand(&x.sizes()));
    Some(x.masked((1..count).fold(is_at(0), |any, at| any | is_at(at)), value))
}

fn index<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (x, listed, sizes) = (args.tensor(SELF)?, args.list(INDICES)?, &args.result.sizes);
    let indexed: Vec<usize> = (0..listed.len()).filter(|dim| listed[*dim] != Arg::None).collect();
    let (first, last) = (*indexed.first()?, *indexed.last().filter(|last| **last < x.rank())?);
    // The indices' dims stand where the indexed ones did if those are adjacent, and otherwise come first.
    let start = if last - first + 1 == indexed.len() { first } else { 0 };
    let end = start + (sizes.len() + indexed.len()).checked_sub(x.rank())?;
    let mut others = (0..start).chain(end..sizes.len());
    let (mut index, mut lookups) = (Vec::new(), Vec::new());
    for dim in 0..x.rank() {
        let Some(values) = listed.get(dim).filter(|values| **values != Arg::None) else {
            index.push(axis(others.next()?));
            continue;
        };
        let values = args.tensor_of(values).filter(|values| matches!(values.dtype(), DType::I32 | DType::I64))?;
        let (values, bound) = (values.cast(DType::I64), x.size(dim));
        let (values, bound) = checked(args, values.lt(0.0).choose(values + &bound, values), bound)?;
        index.push(axis(sizes.len() + lookups.len()));
        lookups.push(((end..sizes.len()).fold(values, |values, _| values.unsqueeze(values.rank())), bound));
    }
    Some(x.gather(sizes.clone(), index, &lookups))
}
