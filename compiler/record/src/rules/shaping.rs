//! Operators that copy tensors into larger ones.

use stoker_ir::Operator;
use stoker_ir::graph::Arg;
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::*;
use stoker_ir::{Size, TensorType};

use super::Dtypes::Ruled;
use super::factories::fits;
use super::{Call, Table, Types, one, require};
use crate::layout::{self, Format};
use crate::numbers::{eq, ge, lt};

pub const RULES: Table = &[
    (Shape::Cat, Ruled, cat),
    (Shape::Stack, Ruled, stack),
    (Shape::Repeat, Ruled, |call| {
        let (tensor, mut sizes) = (call.first()?, call.lengths(REPEATS)?);
        require(sizes.len() >= tensor.sizes.len())?;
        sizes.iter_mut().rev().zip(tensor.sizes.iter().rev()).for_each(|(count, size)| *count = &*count * size);
        one(layout::contiguous(tensor, sizes))
    }),
    (Shape::ConstantPad, Ruled, constant_pad),
    (Shape::EdgePad, Ruled, edge_pad),
    (Shape::EdgePadBackward, Ruled, |call| {
        call.tensor(SELF).and_then(|input| one(call.in_format_of(input, input.sizes.clone())))
    }),
    (Shape::ViewBackward, Ruled, |call| one(layout::contiguous(call.first()?, call.lengths(INPUT_SIZES)?))),
    (Shape::ViewScatter, Ruled, |call| {
        let (Arg::Tensor(base), source) = (call.arg(SELF), call.tensor(SRC)?) else { return None };
        let shape = match call.operator.id {
            Operator::SliceScatter => Shape::Slice,
            Operator::SelectScatter => Shape::Select,
            _ => Shape::Diagonal,
        };
        let view = super::find_view(shape)?(call, base)?.pop()?;
        call.same(&view.ty.sizes, &source.sizes)?;
        // Eager keeps even the gaps between the elements.
        one(if layout::overlaps_itself(call.symbols, &base.ty) { call.like(&base.ty) } else { base.ty.clone() })
    }),
    (Shape::DiagEmbed, Ruled, |call| {
        let (tensor, rank) = (call.first()?, call.first()?.sizes.len() + 1);
        let (mut sizes, mut dims) = (tensor.sizes.clone(), [call.dim(DIM1, rank)?, call.dim(DIM2, rank)?]);
        let side = sizes.pop()? + call.int(OFFSET)?.checked_abs()?;
        require(dims[0] != dims[1])?;
        dims.sort_unstable();
        dims.into_iter().for_each(|dim| sizes.insert(dim, side.clone()));
        one(layout::contiguous(tensor, sizes))
    }),
    (Shape::PixelShuffle, Ruled, pixel_shuffle),
    (Shape::Glu, Ruled, |call| {
        let (tensor, two) = (call.uniform_floats().and(call.first())?, Size::Const(2));
        let (dim, mut sizes) = (call.dim(DIM, tensor.sizes.len())?, tensor.sizes.clone());
        call.expect(eq(sizes[dim].modulo(&two), 0))?;
        sizes[dim] = sizes[dim].floor_div(&two);
        one(layout::ordered(tensor, sizes, &layout::loop_order(call.symbols, &tensor.sizes, &[tensor])))
    }),
];

/// The tensor whose dtype the others promote to, for the usual dtypes.
fn promoted<'a>(tensors: &[&'a TensorType]) -> Option<&'a TensorType> {
    use stoker_ir::DType::{BF16, F16, I8, U8};
    let widest = *tensors.iter().max_by_key(|ty| ty.dtype)?;
    let promotes = |ty: &&TensorType| {
        ty.dtype == widest.dtype
            || widest.dtype.fits_kernels() && !matches!((ty.dtype, widest.dtype), (U8, I8) | (F16, BF16))
    };
    tensors.iter().all(promotes).then_some(widest)
}

fn cat(call: &Call<'_>) -> Option<Types> {
    let tensors = call.tensors();
    // For old times' sake, a vector with no elements joins anything.
    let parts: Vec<_> = tensors.iter().filter(|ty| ty.sizes != [Size::ZERO]).collect();
    let mut sizes = parts.first()?.sizes.clone();
    let dim = call.dim(DIM, sizes.len())?;
    for part in &parts[1..] {
        require(part.sizes.len() == sizes.len())?;
        call.same(&part.sizes[..dim], &sizes[..dim])?;
        call.same(&part.sizes[dim + 1..], &sizes[dim + 1..])?;
        sizes[dim] = &sizes[dim] + &part.sizes[dim];
    }
    let channels_last = tensors.iter().all(|ty| layout::suggests(call.symbols, ty, Format::ChannelsLast));
    one(layout::formatted(
        promoted(&tensors)?,
        sizes,
        if channels_last { Format::ChannelsLast } else { Format::Contiguous },
    ))
}

fn stack(call: &Call<'_>) -> Option<Types> {
    let tensors = call.tensors();
    let mut sizes = tensors.first()?.sizes.clone();
    tensors.iter().try_for_each(|ty| call.same(&ty.sizes, &sizes))?;
    let dim = call.dim(DIM, sizes.len() + 1)?;
    let (count, mut joined) = (Size::Const(tensors.len() as i64), sizes.clone());
    sizes.insert(dim, count.clone());
    let stacked = layout::contiguous(promoted(&tensors)?, sizes);
    if dim == joined.len() || !tensors.iter().all(|ty| layout::suggests(call.symbols, ty, Format::ChannelsLast)) {
        return one(stacked);
    }
    // Eager concatenates along the dim, and views the result.
    joined[dim] = &joined[dim] * count;
    let joined = layout::formatted(&stacked, joined, Format::ChannelsLast);
    one(TensorType { strides: layout::reshaped_strides(call.symbols, &joined, &stacked.sizes)?, ..stacked })
}

fn pixel_shuffle(call: &Call<'_>) -> Option<Types> {
    let (tensor, grows) = (call.first()?, call.has(UPSCALE_FACTOR));
    let factor =
        call.int(if grows { UPSCALE_FACTOR } else { DOWNSCALE_FACTOR }).filter(|n| (1..1 << 15).contains(n))?;
    let (outer, [channels, height, width]) = tensor.sizes.split_last_chunk()?;
    let divided =
        |size: &Size, by: i64| call.expect(eq(size.modulo(&by.into()), 0)).map(|()| size.floor_div(&by.into()));
    let inner = match grows {
        true => [divided(channels, factor * factor)?, height * factor, width * factor],
        false => [channels * (factor * factor), divided(height, factor)?, divided(width, factor)?],
    };
    call.expect(ge(tensor.numel(), 1))?;
    let sizes = [outer, &inner].concat();
    one(if sizes.len() == 4 { call.in_format_of(tensor, sizes) } else { layout::contiguous(tensor, sizes) })
}

/// Pads come in pairs, from the last dim back.
fn padded(tensor: &TensorType, pads: &[Size]) -> Option<Vec<Size>> {
    require(pads.len().is_multiple_of(2) && pads.len() <= 2 * tensor.sizes.len())?;
    let mut sizes = tensor.sizes.clone();
    sizes.iter_mut().rev().zip(pads.chunks(2)).for_each(|(size, pair)| *size = &*size + &pair[0] + &pair[1]);
    Some(sizes)
}

fn constant_pad(call: &Call<'_>) -> Option<Types> {
    let (tensor, pads) = (call.first()?, call.sizes(PAD)?);
    let sizes = padded(tensor, &pads)?;
    fits(call, call.arg(VALUE), tensor.dtype)?;
    for (size, pair) in tensor.sizes.iter().rev().zip(pads.chunks(2)) {
        // A negative pad cuts, and cannot cut more than there is.
        for cut in [pair[0].clone(), pair[1].clone(), &pair[0] + &pair[1]] {
            call.expect(ge(size + cut, 0))?;
        }
    }
    if pads.iter().all(|pad| call.symbols.hint(pad) <= 0) {
        return one(layout::ordered(tensor, sizes, &layout::loop_order(call.symbols, &tensor.sizes, &[tensor])));
    }
    one(call.in_format_of(tensor, sizes))
}

fn edge_pad(call: &Call<'_>) -> Option<Types> {
    let (tensor, pads) = (call.uniform_floats().and(call.first())?, call.lengths(PADDING)?);
    let dims = super::spatial::spatial_dims(call)?;
    require(pads.len() == 2 * dims && (dims + 1..=dims + 2).contains(&tensor.sizes.len()))?;
    tensor.sizes.iter().try_for_each(|size| call.expect(ge(size, 1)))?;
    if call.is(&[Operator::ReflectionPad1d, Operator::ReflectionPad2d, Operator::ReflectionPad3d]) {
        let sizes = tensor.sizes.iter().rev().flat_map(|size| [size, size]);
        pads.iter().zip(sizes).try_for_each(|(pad, size)| call.expect(lt(pad, size)))?;
    }
    one(call.in_format_of(tensor, padded(tensor, &pads)?))
}
