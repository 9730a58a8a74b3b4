//! Operators that share their argument's memory.

use stoker_ir::graph::{Arg, View};
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size, TensorType};

use super::{Call, ViewRule, Viewed, require};
use crate::arguments::Operand;
use crate::layout;
use crate::numbers::{eq, ge, gt, le, lt};

/// Python's indexing passes the largest int for a missing end.
const OPEN_END: i64 = 1 << 61;

pub const RULES: &[(Shape, ViewRule)] = &[
    (Shape::Alias, |_, source| in_place(source, View::Reshape, source.ty.clone())),
    (Shape::Reshape, reshape),
    (Shape::Squeeze, squeeze),
    (Shape::Unsqueeze, |call, source| {
        in_place(source, View::Reshape, unsqueezed(&source.ty, call.dim(DIM, source.ty.sizes.len() + 1)?))
    }),
    (Shape::Permute, |call, source| permuted(source, call.dims(DIMS, source.ty.sizes.len())?)),
    (Shape::TransposeMatrix, |_, source| {
        require(source.ty.sizes.len() <= 2).and(permuted(source, (0..source.ty.sizes.len()).rev().collect()))
    }),
    (Shape::Transpose, |call, source| {
        let rank = source.ty.sizes.len();
        let (first, second) = (call.dim(DIM0, rank.max(1))?, call.dim(DIM1, rank.max(1))?);
        permuted(
            source,
            (0..rank)
                .map(|dim| {
                    if dim == first {
                        second
                    } else if dim == second {
                        first
                    } else {
                        dim
                    }
                })
                .collect(),
        )
    }),
    (Shape::Expand, expand),
    (Shape::Slice, slice),
    (Shape::Select, select),
    (Shape::Unbind, |call, source| {
        let dim = call.dim(DIM, source.ty.sizes.len())?;
        Some((0..call.symbols.fix(&source.ty.sizes[dim])?).map(|index| selected(source, dim, index.into())).collect())
    }),
    (Shape::Split, split),
    (Shape::SplitWithSizes, |call, source| pieces(call, source, call.lengths(SPLIT_SIZES)?)),
    (Shape::AsStrided, |call, source| {
        let ty = TensorType { sizes: call.lengths(SIZE)?, strides: call.lengths(STRIDE)?, ..source.ty };
        require(ty.sizes.len() == ty.strides.len())?;
        strided(ty, call.size(STORAGE_OFFSET).unwrap_or(source.offset.clone()))
    }),
    (Shape::Diagonal, diagonal),
    (Shape::Unfold, unfold),
    (Shape::ViewDtype, |call, source| match call.arg(DTYPE) {
        Arg::DType(dtype) => reinterpreted(call, source, *dtype),
        _ => None,
    }),
    (Shape::ViewAsReal, |_, source| {
        let dtype = COMPLEX_PARTS.iter().find(|(complex, _)| *complex == source.ty.dtype)?.1;
        let sizes = source.ty.sizes.iter().cloned().chain([Size::Const(2)]).collect();
        let strides = source.ty.strides.iter().map(|stride| stride * 2).chain([Size::ONE]).collect();
        strided(TensorType { dtype, sizes, strides, ..source.ty }, &source.offset * 2)
    }),
    (Shape::ViewAsComplex, |call, source| {
        let dtype = COMPLEX_PARTS.iter().find(|(_, part)| *part == source.ty.dtype)?.0;
        call.expect(eq(source.ty.sizes.last()?, 2))?;
        let Viewed { mut ty, offset, .. } = reinterpreted(call, source, dtype)?.pop()?;
        ty.sizes.pop();
        ty.strides.pop();
        strided(ty, offset)
    }),
];

const COMPLEX_PARTS: [(DType, DType); 3] =
    [(DType::C32, DType::F16), (DType::C64, DType::F32), (DType::C128, DType::F64)];

/// A view that starts at the same element.
fn in_place(source: &Operand, view: View, ty: TensorType) -> Option<Vec<Viewed>> {
    Some(vec![Viewed { view, ty, offset: source.offset.clone() }])
}

fn strided(ty: TensorType, offset: Size) -> Option<Vec<Viewed>> {
    Some(vec![Viewed { view: View::AsStrided { offset: offset.clone() }, ty, offset }])
}

fn with_dims(ty: &TensorType, dims: &[usize]) -> TensorType {
    let pick = |all: &[Size]| dims.iter().map(|&dim| all[dim].clone()).collect();
    TensorType { sizes: pick(&ty.sizes), strides: pick(&ty.strides), ..*ty }
}

fn without_dims(ty: &TensorType, dims: &[usize]) -> TensorType {
    with_dims(ty, &(0..ty.sizes.len()).filter(|dim| !dims.contains(dim)).collect::<Vec<_>>())
}

fn reshape(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let (mut sizes, numel) = (call.sizes(SIZE)?, source.ty.numel());
    let open: Vec<usize> = (0..sizes.len()).filter(|&dim| call.symbols.holds(eq(&sizes[dim], -1))).collect();
    let mut given = sizes.iter().enumerate().filter(|(dim, _)| open.first() != Some(dim)).map(|(_, size)| size);
    let product = given.try_fold(Size::ONE, |product, size| call.expect(ge(size, 0)).map(|()| product * size))?;
    if let Some(&dim) = open.first() {
        call.expect(gt(&product, 0))?;
        call.expect(eq(numel.modulo(&product), 0))?;
        sizes[dim] = numel.floor_div(&product);
    } else {
        call.expect(eq(product, numel))?;
    }
    let (ty, sizes) = (call.symbols.simplify(&source.ty), call.symbols.simplify(&sizes));
    let strides = layout::reshaped_strides(call.symbols, &ty, &sizes)?;
    in_place(source, View::Reshape, TensorType { sizes, strides, ..ty })
}

fn squeeze(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let sizes = &source.ty.sizes;
    let named = if call.has(DIM) { call.dims(DIM, sizes.len())? } else { (0..sizes.len()).collect() };
    let mut dropped = Vec::new();
    for dim in named.into_iter().filter(|&dim| dim < sizes.len()) {
        // The rank cannot wait for the data, so a size that does is expected not to be 1.
        if call.is_one(&sizes[dim]) {
            dropped.push(dim);
        } else {
            call.expect(crate::numbers::ne(&sizes[dim], 1))?;
        }
    }
    in_place(source, View::Reshape, without_dims(&source.ty, &dropped))
}

fn unsqueezed(ty: &TensorType, dim: usize) -> TensorType {
    let mut wider = ty.clone();
    wider.sizes.insert(dim, Size::ONE);
    wider.strides.insert(dim, ty.sizes.get(dim).map_or(Size::ONE, |size| size * &ty.strides[dim]));
    wider
}

fn permuted(source: &Operand, dims: Vec<usize>) -> Option<Vec<Viewed>> {
    require(dims.len() == source.ty.sizes.len())?;
    let ty = with_dims(&source.ty, &dims);
    in_place(source, if dims.is_sorted() { View::Reshape } else { View::Permute(dims) }, ty)
}

fn expand(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let mut sizes = call.sizes(SIZE)?;
    let added = sizes.len().checked_sub(source.ty.sizes.len())?;
    let mut strides = vec![Size::ZERO; sizes.len()];
    for dim in (0..sizes.len()).rev() {
        let (own, own_stride) = match dim.checked_sub(added) {
            Some(own) => (source.ty.sizes[own].clone(), source.ty.strides[own].clone()),
            None if source.ty.sizes.is_empty() => (Size::ONE, Size::ZERO),
            None => (Size::ONE, &sizes[dim + 1] * &strides[dim + 1]),
        };
        let wanted = &sizes[dim];
        if *wanted == own || dim >= added && call.symbols.holds(eq(wanted, -1)) {
            (sizes[dim], strides[dim]) = (own, own_stride);
        } else if own == Size::ONE || call.symbols.hint(wanted) != 1 && call.is_one(&own) {
            call.expect(ge(wanted, 0))?;
        } else {
            call.expect(eq(wanted, &own))?;
            strides[dim] = own_stride;
        }
    }
    in_place(source, View::Expand, TensorType { sizes, strides, ..source.ty })
}

/// A bound that depends on data is expected not to count from the end.
fn from_start(call: &Call<'_>, index: Size, size: &Size) -> Option<Size> {
    if call.symbols.holds(lt(&index, 0)) {
        return Some(index + size);
    }
    call.expect(ge(&index, 0)).map(|()| index)
}

fn clamp(call: &Call<'_>, value: Size, low: &Size, high: &Size) -> Size {
    let raised = match call.symbols.decide(&ge(&value, low)) {
        Some(above) => {
            if above {
                value
            } else {
                low.clone()
            }
        }
        None => value.maximum(low),
    };
    match call.symbols.decide(&le(&raised, high)) {
        Some(below) => {
            if below {
                raised
            } else {
                high.clone()
            }
        }
        None => raised.minimum(high),
    }
}

fn sliced(source: &Operand, dim: usize, start: Size, length: Size, step: Size) -> Viewed {
    let (mut ty, offset) = (source.ty.clone(), &source.offset + &start * &source.ty.strides[dim]);
    ty.sizes[dim] = length;
    ty.strides[dim] = &ty.strides[dim] * &step;
    Viewed { view: View::Slice { dim, start, step }, ty, offset }
}

fn slice(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let (dim, step) = (call.dim(DIM, source.ty.sizes.len())?, call.size(STEP)?);
    call.expect(gt(&step, 0))?;
    let size = &source.ty.sizes[dim];
    let bound = |name, default: &Size, low: &Size| match call.size(name) {
        None => Some(default.clone()),
        Some(Size::Const(OPEN_END..)) => Some(size.clone()),
        Some(index) => from_start(call, index, size).map(|index| clamp(call, index, low, size)),
    };
    let start = bound(START, &Size::ZERO, &Size::ZERO)?;
    let length = (bound(END, size, &start)? - &start).ceil_div(&step);
    Some(vec![sliced(source, dim, start, length, step)])
}

fn selected(source: &Operand, dim: usize, index: Size) -> Viewed {
    let offset = &source.offset + &index * &source.ty.strides[dim];
    Viewed { view: View::Select { dim, index }, ty: without_dims(&source.ty, &[dim]), offset }
}

fn select(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let (dim, index) = (call.dim(DIM, source.ty.sizes.len())?, call.size(INDEX)?);
    let size = &source.ty.sizes[dim];
    call.expect(ge(&index, -size))?;
    call.expect(lt(&index, size))?;
    let index = match call.symbols.decide(&lt(&index, 0)) {
        Some(from_end) => {
            if from_end {
                index + size
            } else {
                index
            }
        }
        None => index.modulo(size),
    };
    Some(vec![selected(source, dim, index)])
}

fn pieces(call: &Call<'_>, source: &Operand, lengths: Vec<Size>) -> Option<Vec<Viewed>> {
    let dim = call.dim(DIM, source.ty.sizes.len())?;
    let (mut start, mut views) = (Size::ZERO, Vec::new());
    for length in lengths {
        views.push(sliced(source, dim, start.clone(), length.clone(), Size::ONE));
        start = start + length;
    }
    call.expect(eq(start, &source.ty.sizes[dim]))?;
    Some(views)
}

fn split(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let (size, length) = (&source.ty.sizes[call.dim(DIM, source.ty.sizes.len())?], call.size(SPLIT_SIZE)?);
    call.expect(gt(&length, 0))?;
    let full = (call.symbols.hint(size) - 1).max(0) / call.symbols.hint(&length).max(1);
    let last = size - &length * full;
    require(call.symbols.holds(le(&last, &length)) && (full == 0 || call.symbols.holds(gt(&last, 0))))?;
    pieces(call, source, std::iter::repeat_n(length, full as usize).chain([last]).collect())
}

fn diagonal(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let TensorType { sizes, strides, .. } = &source.ty;
    let (rows, columns, shift) = (call.dim(DIM1, sizes.len())?, call.dim(DIM2, sizes.len())?, call.int(OFFSET)?);
    require(rows != columns)?;
    let (shifted, other) = if shift >= 0 { (columns, rows) } else { (rows, columns) };
    let length = clamp(call, &sizes[shifted] - shift.abs(), &Size::ZERO, &sizes[other]);
    let skipped = if length == Size::ZERO { Size::ZERO } else { &strides[shifted] * shift.abs() };
    let mut ty = without_dims(&source.ty, &[rows, columns]);
    ty.sizes.push(length);
    ty.strides.push(&strides[rows] + &strides[columns]);
    strided(ty, &source.offset + skipped)
}

fn unfold(call: &Call<'_>, source: &Operand) -> Option<Vec<Viewed>> {
    let mut ty = source.ty.clone();
    let (dim, length, step) = (call.dim(DIMENSION, ty.sizes.len())?, call.lengths(SIZE)?.pop()?, call.size(STEP)?);
    call.expect(gt(&step, 0))?;
    call.expect(le(&length, &ty.sizes[dim]))?;
    ty.sizes[dim] = (&ty.sizes[dim] - &length).floor_div(&step) + 1;
    ty.sizes.push(length);
    ty.strides.push(ty.strides[dim].clone());
    ty.strides[dim] = &ty.strides[dim] * step;
    strided(ty, source.offset.clone())
}

/// The last dim absorbs the change in the size of an element.
fn reinterpreted(call: &Call<'_>, source: &Operand, dtype: DType) -> Option<Vec<Viewed>> {
    let (old, new) = (source.ty.dtype.bytes() as i64, Size::Const(dtype.bytes() as i64));
    let mut ty = TensorType { dtype, ..source.ty.clone() };
    let rescaled = |count: &Size| {
        let bytes = count * old;
        call.expect(eq(bytes.modulo(&new), 0)).map(|()| bytes.floor_div(&new))
    };
    if new != Size::Const(old) {
        let (last, outer) = ty.strides.split_last_mut()?;
        call.expect(eq(&*last, 1))?;
        outer.iter_mut().try_for_each(|stride| rescaled(stride).map(|new| *stride = new))?;
        let size = ty.sizes.last_mut()?;
        *size = rescaled(size)?;
    }
    strided(ty, rescaled(&source.offset)?)
}
