//! Operators that pick or place elements by index or by mask.

use stoker_ir::graph::Arg;
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size, TensorType};

use super::Dtypes::{Ruled, Sampled};
use super::elementwise::contiguous_first;
use super::{Call, Table, Types, one, require};
use crate::layout;
use crate::numbers::{eq, ge, le};

pub const RULES: Table = &[
    (Shape::Embedding, Ruled, |call| {
        let (weight, indices) = (call.tensor(WEIGHT)?, call.tensor(INDICES).filter(|ty| is_index(ty))?);
        let [_, width] = weight.sizes.as_slice() else { return None };
        one(layout::contiguous(weight, [indices.sizes.as_slice(), std::slice::from_ref(width)].concat()))
    }),
    (Shape::EmbeddingBackward, Ruled, |call| {
        let gradient = call.first()?;
        one(layout::contiguous(gradient, vec![call.size(NUM_WEIGHTS)?, gradient.sizes.last()?.clone()]))
    }),
    (Shape::IndexSelect, Sampled, |call| call.each(layout::contiguous(call.first()?, along_index(call)?))),
    (Shape::IndexUpdate, Sampled, |call| {
        call.same(&call.tensor(SOURCE)?.sizes, &along_index(call)?)?;
        contiguous_first(call)
    }),
    (Shape::Take, Sampled, |call| call.each(layout::contiguous(call.first()?, call.tensor(INDEX)?.sizes.clone()))),
    (Shape::Gather, Sampled, |call| call.each(layout::contiguous(call.first()?, checked_index(call)?.sizes.clone()))),
    (Shape::Scatter, Sampled, |call| checked_index(call).and_then(|_| contiguous_first(call))),
    (Shape::MaskedScatter, Ruled, |call| {
        let (tensor, mask) = (call.first()?, call.tensor(MASK)?);
        require(mask.dtype == DType::Bool && call.tensor(SOURCE)?.dtype == tensor.dtype)?;
        one(layout::contiguous(tensor, call.broadcast(&tensor.sizes, &mask.sizes)?))
    }),
    (Shape::MaskedScatterBackward, Ruled, |call| one(layout::contiguous(call.first()?, call.lengths(SIZES)?))),
    (Shape::Index, Ruled, |call| one(indexed(call, None)?)),
    (Shape::IndexPut, Ruled, index_put),
    (Shape::Nonzero, Ruled, |call| {
        let tensor = call.first()?;
        let sizes = vec![late_size(call), Size::Const(tensor.sizes.len() as i64)];
        one(as_indices(layout::ordered(tensor, sizes, &[0, 1])))
    }),
    (Shape::MaskedSelect, Ruled, |call| {
        let (tensor, mask) = (call.first()?, call.tensor(MASK).filter(|mask| mask.dtype == DType::Bool)?);
        call.broadcast(&tensor.sizes, &mask.sizes)?;
        one(layout::contiguous(tensor, vec![late_size(call)]))
    }),
    (Shape::Unique, Ruled, unique),
    (Shape::RepeatInterleave, Ruled, |call| {
        let repeats = call.first().filter(|ty| is_index(ty) && ty.sizes.len() == 1)?;
        one(layout::contiguous(repeats, vec![call.size(OUTPUT_SIZE).unwrap_or_else(|| late_size(call))]))
    }),
    (Shape::Bincount, Sampled, |call| {
        let tensor = call.first()?;
        call.tensor(WEIGHTS).map_or(Some(()), |weights| call.same(&weights.sizes, &tensor.sizes))?;
        one(layout::contiguous(tensor, vec![late_size(call)]))
    }),
];

pub fn as_indices(ty: TensorType) -> TensorType {
    TensorType { dtype: DType::I64, ..ty }
}

fn is_index(ty: &TensorType) -> bool {
    matches!(ty.dtype, DType::I32 | DType::I64)
}

fn late_size(call: &Call<'_>) -> Size {
    call.symbols.new_late_size().into()
}

/// The sizes of `self`, with as many along `dim` as `index` has elements.
fn along_index(call: &Call<'_>) -> Option<Vec<Size>> {
    let mut sizes = call.first()?.sizes.clone();
    let (dim, count) = (call.dim(DIM, sizes.len().max(1))?, call.tensor(INDEX)?.numel());
    match sizes.get_mut(dim) {
        Some(size) => *size = count,
        None => call.expect(eq(count, 1))?,
    }
    Some(sizes)
}

/// The index of a gather or a scatter, if it fits the other tensors.
fn checked_index<'a>(call: &Call<'a>) -> Option<&'a TensorType> {
    let (tensor, index) = (call.first()?, call.tensor(INDEX)?);
    let along = call.dim(DIM, tensor.sizes.len())?;
    require(call.tensors().iter().all(|ty| ty.sizes.len() == index.sizes.len()))?;
    for (dim, size) in index.sizes.iter().enumerate() {
        let bounds = call.tensor(SRC).into_iter().chain((dim != along).then_some(tensor));
        bounds.into_iter().try_for_each(|bound| call.expect(le(size, &bound.sizes[dim])))?;
    }
    Some(index)
}

/// What advanced indexing selects. A mask selects `selected` elements, or a number that the call binds.
fn indexed(call: &Call<'_>, selected: Option<&Size>) -> Option<TensorType> {
    let tensor = call.first()?;
    let (mut dims, mut indices, mut has_mask, mut next) = (Vec::new(), Vec::new(), false, 0);
    for index in call.list(INDICES)? {
        let Arg::Tensor(index) = index else {
            next += 1;
            continue;
        };
        let covered = if index.ty.dtype == DType::Bool { index.ty.sizes.len() } else { 1 };
        let sizes = tensor.sizes.get(next..next + covered).filter(|sizes| !sizes.is_empty())?;
        if index.ty.dtype == DType::Bool {
            call.same(&index.ty.sizes, sizes)?;
            has_mask = true;
        } else {
            require(is_index(&index.ty))?;
            call.expect(ge(&sizes[0], 1))?;
            indices.push(&index.ty);
        }
        dims.extend(next..next + covered);
        next += covered;
    }
    require(next <= tensor.sizes.len())?;
    let mut picked = indices.iter().try_fold(Vec::new(), |sizes, index| call.broadcast(&sizes, &index.sizes))?;
    if has_mask {
        picked.pop();
        picked.push(selected.cloned().unwrap_or_else(|| late_size(call)));
    }
    // The picked dims stay in place if they are adjacent, and otherwise go first.
    let at = if dims.last()? - dims[0] < dims.len() { dims[0] } else { 0 };
    let splice = |all: &[Size], new: Vec<Size>| {
        let mut kept: Vec<Size> =
            (0..all.len()).filter(|dim| !dims.contains(dim)).map(|dim| all[dim].clone()).collect();
        kept.splice(at..at, new);
        kept
    };
    let (sizes, strides) =
        (splice(&tensor.sizes, picked.clone()), splice(&tensor.strides, vec![Size::ZERO; picked.len()]));
    let after = sizes.len() - at - picked.len();
    // Eager reshapes each index to the result's rank, and the strides that this gives to dims of size 1 count too.
    let aligned = indices.iter().map(|&index| {
        let hinted = |sizes: &[Size]| call.symbols.hints(sizes).into_iter().map(Size::from).collect::<Vec<_>>();
        let index = TensorType { sizes: hinted(&index.sizes), strides: hinted(&index.strides), ..*index };
        let before = sizes.len() - after - index.sizes.len();
        let sizes = [vec![Size::ONE; before], index.sizes.clone(), vec![Size::ONE; after]].concat();
        let strides = layout::reshaped_strides(call.symbols, &index, &sizes)?;
        Some(TensorType { sizes, strides, ..index })
    });
    let aligned = aligned.collect::<Option<Vec<_>>>()?;
    let operands: Vec<_> =
        [TensorType { sizes: sizes.clone(), strides, ..*tensor }].into_iter().chain(aligned).collect();
    let order = layout::loop_order(call.symbols, &sizes, &operands.iter().collect::<Vec<_>>());
    Some(layout::ordered(tensor, sizes, &order))
}

fn index_put(call: &Call<'_>) -> Option<Types> {
    let (tensor, values) = (call.first()?, call.tensor(VALUES)?);
    require(values.dtype == tensor.dtype)?;
    // How many a mask selects is left for the call to check.
    let unknown = Size::Const(i64::from(i32::MAX));
    let target = indexed(call, Some(&unknown))?;
    require(values.sizes.len() <= target.sizes.len())?;
    for (size, wanted) in values.sizes.iter().rev().zip(target.sizes.iter().rev()) {
        if *wanted != unknown && (size == wanted || !call.is_one(size)) {
            call.expect(eq(size, wanted))?;
        }
    }
    one(call.like(tensor))
}

fn unique(call: &Call<'_>) -> Option<Types> {
    let tensor = call.first().filter(|ty| ty.dtype.fits_kernels())?;
    let dim = if call.has(DIM) { Some(call.dim(DIM, tensor.sizes.len())?) } else { None };
    let count = late_size(call);
    let (values, inverse) = match dim {
        Some(dim) => {
            call.expect(ge(tensor.numel(), 1))?;
            let mut sizes = tensor.sizes.clone();
            sizes[dim] = count.clone();
            // Eager moves the dim to the front, and back again as a view.
            let order: Vec<usize> = (0..sizes.len()).rev().filter(|other| *other != dim).chain([dim]).collect();
            (layout::ordered(tensor, sizes, &order), vec![tensor.sizes[dim].clone()])
        }
        None => (layout::contiguous(tensor, vec![count.clone()]), tensor.sizes.clone()),
    };
    let optional = |wanted: bool, sizes| {
        Some(as_indices(layout::contiguous(tensor, if wanted { sizes } else { vec![Size::ZERO] })))
    };
    let mut types = vec![
        Some(values),
        optional(dim.is_some() || call.flag(RETURN_INVERSE), inverse),
        optional(dim.is_some() || call.flag(RETURN_COUNTS), vec![count]),
    ];
    types.truncate(call.operator.returns.len());
    Some(types)
}
