//! Matrix products and attention.

use stoker_ir::graph::Arg;
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::{ATTN_MASK, DROPOUT_P, KEY, QUERY, VALUE};
use stoker_ir::{DType, TensorType};

use super::Dtypes::{Ruled, Sampled};
use super::{Call, Table, Types, require};
use crate::layout;
use crate::numbers::eq;

pub const RULES: Table = &[
    (Shape::Product, Sampled, product),
    (Shape::Attention, Ruled, attention),
    (Shape::AttentionBackward, Ruled, |call| {
        let gradient = |name| call.tensor(name).map(|ty| Some(layout::ordered(ty, ty.sizes.clone(), &[3, 1, 2, 0])));
        [QUERY, KEY, VALUE].into_iter().map(gradient).collect()
    }),
];

/// The sample has checked the ranks.
fn product(call: &Call<'_>) -> Option<Types> {
    let tensors = call.tensors();
    let (addend, [left, right]) = tensors.split_last_chunk()?;
    let (depth, rows) = left.sizes.split_last()?;
    let sizes = match (rows, right.sizes.as_slice()) {
        ([] | [_], [other_depth]) => call.expect(eq(depth, other_depth)).map(|()| rows.to_vec())?,
        ([rows], [other_depth, columns]) => {
            call.expect(eq(depth, other_depth)).map(|()| vec![rows.clone(), columns.clone()])?
        }
        ([batch, rows], [other_batch, other_depth, columns]) => {
            call.expect(eq(batch, other_batch))?;
            call.expect(eq(depth, other_depth))?;
            vec![batch.clone(), rows.clone(), columns.clone()]
        }
        _ => return None,
    };
    addend.iter().try_for_each(|addend| call.broadcasts_to(&addend.sizes, &sizes))?;
    call.each(layout::contiguous(left, sizes))
}

fn attention(call: &Call<'_>) -> Option<Types> {
    let (query, key, value) = (call.tensor(QUERY)?, call.tensor(KEY)?, call.tensor(VALUE)?);
    let ([batch, heads, length, width], [_, key_heads, key_length, _]) = (query.sizes.as_slice(), key.sizes.as_slice())
    else {
        return None;
    };
    require(query.dtype.is_float() && key.dtype == query.dtype && value.dtype == query.dtype)?;
    require(*call.arg(DROPOUT_P) == Arg::Real(0.0.into()))?;
    call.same(&key.sizes, &[batch.clone(), key_heads.clone(), key_length.clone(), width.clone()])?;
    call.same(&value.sizes, &key.sizes)?;
    call.expect(eq(heads.modulo(key_heads), 0))?;
    if let Some(mask) = call.tensor(ATTN_MASK) {
        require(matches!(mask.sizes.len(), 2 | 4) && (mask.dtype == query.dtype || mask.dtype == DType::F32))?;
        call.broadcasts_to(&mask.sizes, &[batch.clone(), heads.clone(), length.clone(), key_length.clone()])?;
    }
    let sums = layout::ordered(query, query.sizes[..3].to_vec(), &[1, 2, 0]);
    let dtype = if query.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    Some(vec![Some(call.like(query)), Some(TensorType { dtype, ..sums })])
}
