//! Operators that fold dims away.

use stoker_ir::Operator;
use stoker_ir::graph::Arg;
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::{DIM, K, KEEPDIM, ORD, P};
use stoker_ir::{Real, Size};

use super::Dtypes::{Ruled, Sampled};
use super::{Call, Table, Types, require};
use crate::layout;
use crate::numbers::{ge, le};

pub const RULES: Table = &[
    (Shape::Reduction, Sampled, reduction),
    (Shape::Norm, Sampled, norm),
    (Shape::Extreme, Sampled, without_identity),
    // A sample would warn about its few degrees of freedom.
    (Shape::Variance, Ruled, |call| call.uniform_floats().and_then(|()| reduction(call))),
    (Shape::Topk, Ruled, topk),
];

fn reduced_dims(call: &Call<'_>) -> Option<Vec<usize>> {
    let rank = call.first()?.sizes.len();
    let dims = if call.has(DIM) { call.dims(DIM, rank)? } else { Vec::new() };
    // Elsewhere an empty list means every dim.
    let means_none = call.is(&[Operator::AnyDims, Operator::AllDims]) && call.has(DIM);
    Some(if dims.is_empty() && !means_none { (0..rank).collect() } else { dims })
}

/// A reduction that has nothing to give for no elements.
fn without_identity(call: &Call<'_>) -> Option<Types> {
    let (tensor, dims) = (call.first()?, reduced_dims(call)?);
    dims.iter().filter_map(|&dim| tensor.sizes.get(dim)).try_for_each(|size| call.expect(ge(size, 1)))?;
    reduction(call)
}

fn norm(call: &Call<'_>) -> Option<Types> {
    let lacks_identity = match call.arg(if call.has(ORD) { ORD } else { P }) {
        Arg::Int(Size::Const(order)) => *order < 0,
        Arg::Real(Real::Const(order)) => !(0.0..f64::INFINITY).contains(&order.get()),
        _ => false,
    };
    if lacks_identity { without_identity(call) } else { reduction(call) }
}

fn reduction(call: &Call<'_>) -> Option<Types> {
    let (tensor, dims, keepdim) = (call.first()?, reduced_dims(call)?, call.flag(KEEPDIM));
    let kept = |(dim, size): (usize, &Size)| {
        if dims.contains(&dim) { keepdim.then_some(Size::ONE) } else { Some(size.clone()) }
    };
    call.each(layout::contiguous(tensor, tensor.sizes.iter().enumerate().filter_map(kept).collect()))
}

fn topk(call: &Call<'_>) -> Option<Types> {
    let (tensor, count) = (call.first()?, call.lengths(K)?.pop()?);
    require(tensor.dtype.fits_kernels() && tensor.dtype != stoker_ir::DType::Bool)?;
    let (dim, mut sizes) = (call.dim(DIM, tensor.sizes.len())?, tensor.sizes.clone());
    call.expect(le(&count, &sizes[dim]))?;
    sizes[dim] = count;
    let values = layout::contiguous(tensor, sizes);
    Some(vec![Some(values.clone()), Some(super::indexing::as_indices(values))])
}
