//! Finds the narrow memory behind a product's operand, so that no widened copy of it need be made.

use stoker_ir::loops::Binary;
use stoker_ir::{DType, Size};

use crate::index::axis_number;
use crate::prim::{Kind, Map, Tensor};

/// The operation that gives each element, with its operands seen through any view of its result.
fn elementwise(tensor: Tensor<'_>) -> Option<(Map, Vec<Tensor<'_>>)> {
    let builder = tensor.builder;
    match tensor.kind() {
        _ if tensor.position().is_some() => None,
        Kind::Map(op, operands) => Some((op, operands.into_iter().map(|id| builder.tensor(id)).collect())),
        Kind::View { source, index, lookups } if lookups.is_empty() => {
            let (op, operands) = elementwise(builder.tensor(source))?;
            Some((op, operands.into_iter().map(|operand| operand.view(tensor.sizes(), index.clone())).collect()))
        }
        _ => None,
    }
}

/// Goes back through the casts that `allows`, which is given the types from and to.
fn before_casts(mut tensor: Tensor<'_>, allows: impl Fn(DType, DType) -> bool) -> Tensor<'_> {
    while let Some((Map::Cast, operands)) = elementwise(tensor)
        && allows(operands[0].dtype(), tensor.dtype())
    {
        tensor = operands[0];
    }
    tensor
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// A window that gives this tensor once its elements are cast to `precision`, which is the tensor's type.
pub fn as_stored(tensor: Tensor<'_>, precision: DType) -> Option<Tensor<'_>> {
    let is_read_so = |from: DType| match precision {
        DType::F32 => is_byte(from) || matches!(from, DType::BF16 | DType::F16),
        DType::BF16 => is_byte(from) || from == DType::F32,
        DType::F16 => is_byte(from),
        _ => false,
    };
    // Each step is the cast that the product makes, or changes no value.
    let source =
        before_casts(tensor, |from, to| (to == precision && is_read_so(from)) || (is_byte(from) && to == DType::F32));
    let is_stored = is_read_so(source.dtype()) && source.position().is_some();
    is_stored.then(|| source.stored_anyhow())
}

/// `(codes - zero) * scale`, with a window of bytes for `codes`. The other two are `F32`, and have size one along the
/// depth if `is_by_column`, and otherwise across the columns.
pub struct Quantised<'b> {
    pub codes: Tensor<'b>,
    pub zero: Option<Tensor<'b>>,
    pub scale: Tensor<'b>,
    pub is_by_column: bool,
}

impl<'b> Quantised<'b> {
    /// Roundings on the way to a half type are left out, which only brings the result nearer the exact one.
    pub fn of(weights: Tensor<'b>) -> Option<Quantised<'b>> {
        let is_wide = |dtype: DType| dtype.is_float() || matches!(dtype, DType::I32 | DType::I64);
        let uncast = |tensor| before_casts(tensor, |from, to| is_wide(to) && (to.is_float() || !from.is_float()));
        let product = uncast(weights);
        let (Map::Binary(Binary::Mul), factors) = elementwise(product).filter(|_| product.dtype().is_float())? else {
            return None;
        };
        [(factors[0], factors[1]), (factors[1], factors[0])].into_iter().find_map(|(whole, scale)| {
            let whole = uncast(whole);
            let (codes, zero) = match elementwise(whole) {
                Some((Map::Binary(Binary::Sub), terms)) if is_wide(whole.dtype()) => (uncast(terms[0]), Some(terms[1])),
                _ => (whole, None),
            };
            let is_fixed_along = |dim: &usize| !zero.into_iter().chain([scale]).any(|it| varies(it, *dim));
            let fixed = [weights.rank() - 2, weights.rank() - 1].into_iter().find(is_fixed_along)?;
            let once = |numbers: Tensor<'b>| numbers.slice(fixed, &Size::ZERO, &Size::ONE, &Size::ONE).cast(DType::F32);
            (is_byte(codes.dtype()) && codes.position().is_some()).then(|| Quantised {
                codes: codes.stored_anyhow(),
                zero: zero.map(once),
                scale: once(scale),
                is_by_column: fixed == weights.rank() - 2,
            })
        })
    }
}

/// False only if the form proves it. Broadcasts are views of what is computed, so no deep search is needed.
fn varies(tensor: Tensor<'_>, dim: usize) -> bool {
    let mentions = |size: &Size| size.symbols().into_iter().any(|symbol| axis_number(symbol) == Some(dim));
    match (tensor.position(), tensor.kind()) {
        _ if tensor.size(dim) == Size::ONE => false,
        (Some(at), _) => at.strides[dim] != Size::ZERO,
        (_, Kind::Scalar(_)) => false,
        (_, Kind::View { index, lookups, .. }) if lookups.is_empty() && !index.iter().any(mentions) => false,
        _ => match elementwise(tensor) {
            Some((Map::Cast, operands)) => varies(operands[0], dim),
            _ => true,
        },
    }
}
