//! Operators that fold dims away.

use stoker_ir::graph::Arg;
use stoker_ir::{Real, Size};

use super::Dtypes::{Ruled, Sampled};
use super::{Call, Table, Types, require};
use crate::layout;
use crate::numbers::{ge, le};

pub const RULES: Table = &[
    ("sum nansum mean prod any all logsumexp count_nonzero", Sampled, reduction),
    ("linalg_vector_norm norm", Sampled, norm),
    (
        "max.default max.dim min.default min.dim amax amin aminmax argmax argmin median.dim nanmedian.dim mode",
        Sampled,
        without_identity,
    ),
    // A sample would warn about its few degrees of freedom.
    ("var std var_mean std_mean", Ruled, |call| call.uniform_floats().and_then(|()| reduction(call))),
    ("median.default nanmedian.default", Sampled, reduction),
    ("topk", Ruled, topk),
];

fn reduced_dims(call: &Call<'_>) -> Option<Vec<usize>> {
    let rank = call.first()?.sizes.len();
    let dims = if call.has("dim") { call.dims("dim", rank)? } else { Vec::new() };
    // Elsewhere an empty list means every dim.
    let means_none = matches!(call.operator.base.as_str(), "any" | "all") && call.has("dim");
    Some(if dims.is_empty() && !means_none { (0..rank).collect() } else { dims })
}

/// A reduction that has nothing to give for no elements.
fn without_identity(call: &Call<'_>) -> Option<Types> {
    let (tensor, dims) = (call.first()?, reduced_dims(call)?);
    dims.iter().filter_map(|&dim| tensor.sizes.get(dim)).try_for_each(|size| call.expect(ge(size, 1)))?;
    reduction(call)
}

fn norm(call: &Call<'_>) -> Option<Types> {
    let lacks_identity = match call.arg(if call.has("ord") { "ord" } else { "p" }) {
        Arg::Int(Size::Const(order)) => *order < 0,
        Arg::Real(Real::Const(order)) => !(0.0..f64::INFINITY).contains(&order.get()),
        _ => false,
    };
    if lacks_identity { without_identity(call) } else { reduction(call) }
}

fn reduction(call: &Call<'_>) -> Option<Types> {
    let (tensor, dims, keepdim) = (call.first()?, reduced_dims(call)?, call.flag("keepdim"));
    let kept = |(dim, size): (usize, &Size)| {
        if dims.contains(&dim) { keepdim.then_some(Size::ONE) } else { Some(size.clone()) }
    };
    call.each(layout::contiguous(tensor, tensor.sizes.iter().enumerate().filter_map(kept).collect()))
}

fn topk(call: &Call<'_>) -> Option<Types> {
    let (tensor, count) = (call.first()?, call.lengths("k")?.pop()?);
    require(tensor.dtype.fits_kernels() && tensor.dtype != stoker_ir::DType::Bool)?;
    let (dim, mut sizes) = (call.dim("dim", tensor.sizes.len())?, tensor.sizes.clone());
    call.expect(le(&count, &sizes[dim]))?;
    sizes[dim] = count;
    let values = layout::contiguous(tensor, sizes);
    Some(vec![Some(values.clone()), Some(super::indexing::as_indices(values))])
}
