//! The strides that eager gives to new tensors.
//!
//! Whether a layout has a property is guarded. Which dense layout a new tensor gets is chosen from the hints alone,
//! since any choice gives the right values.

use std::cmp::Ordering;

use stoker_ir::{Size, TensorType};

use crate::numbers::{Symbols, eq, gt};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Contiguous,
    /// For four or five dims.
    ChannelsLast,
}

impl Format {
    /// Dims from the innermost out.
    fn order(self, rank: usize) -> Vec<usize> {
        match self {
            Format::ChannelsLast if rank >= 3 => [1].into_iter().chain((2..rank).rev()).chain([0]).collect(),
            _ => (0..rank).rev().collect(),
        }
    }
}

/// A dense tensor like `model` but for its sizes, whose dims lie in this order from the innermost out.
pub fn ordered(model: &TensorType, sizes: Vec<Size>, order: &[usize]) -> TensorType {
    let (mut strides, mut next) = (vec![Size::ONE; sizes.len()], Size::ONE);
    for &dim in order {
        strides[dim] = next.clone();
        if sizes[dim] != Size::ZERO {
            next = next * &sizes[dim];
        }
    }
    TensorType { dtype: model.dtype, device: model.device, sizes, strides }
}

pub fn formatted(model: &TensorType, sizes: Vec<Size>, format: Format) -> TensorType {
    let order = format.order(sizes.len());
    ordered(model, sizes, &order)
}

pub fn contiguous(model: &TensorType, sizes: Vec<Size>) -> TensorType {
    TensorType::contiguous(model.dtype, model.device, sizes)
}

fn is_packed(symbols: &Symbols, ty: &TensorType, order: &[usize]) -> bool {
    let mut expected = Size::ONE;
    order.iter().all(|&dim| {
        let (size, stride) = (&ty.sizes[dim], &ty.strides[dim]);
        let fits = *stride == expected || symbols.holds(eq(size, 1)) || symbols.holds(eq(stride, &expected));
        expected = &expected * size;
        fits
    })
}

pub fn is_in_format(symbols: &Symbols, ty: &TensorType, format: Format) -> bool {
    is_packed(symbols, ty, &format.order(ty.sizes.len()))
        || format == Format::Contiguous && symbols.holds(eq(ty.numel(), 0))
}

/// Whether the elements fill one block of memory, each once.
pub fn is_dense(symbols: &Symbols, ty: &TensorType) -> bool {
    let mut order: Vec<usize> = (0..ty.sizes.len()).rev().collect();
    order.sort_by_key(|&dim| symbols.hint(&ty.strides[dim]));
    is_packed(symbols, ty, &order) || symbols.holds(eq(ty.numel(), 0))
}

/// True unless each dim steps over all those with smaller strides.
pub fn overlaps_itself(symbols: &Symbols, ty: &TensorType) -> bool {
    if is_dense(symbols, ty) {
        return false;
    }
    let mut dims: Vec<usize> = (0..ty.sizes.len()).filter(|&dim| !symbols.holds(eq(&ty.sizes[dim], 1))).collect();
    dims.sort_by_key(|&dim| symbols.hint(&ty.strides[dim]));
    let mut last = Size::ZERO;
    !dims.into_iter().all(|dim| {
        let clears = symbols.expect(gt(&ty.strides[dim], &last)).is_some();
        last = &last + (&ty.sizes[dim] - 1) * &ty.strides[dim];
        clears
    })
}

/// Whether the strides, dense or not, grow in this format's order. Ambiguous ones count as contiguous.
pub fn suggests(symbols: &Symbols, ty: &TensorType, format: Format) -> bool {
    let (sizes, strides) = (symbols.hints(&ty.sizes), symbols.hints(&ty.strides));
    let mut reached = 0;
    let channels_last = matches!(sizes.len(), 4 | 5)
        && strides[1] != 0
        && Format::ChannelsLast.order(sizes.len()).into_iter().all(|dim| {
            let grows = sizes[dim] != 0 && strides[dim] >= reached && !(dim == 0 && reached == strides[1]);
            reached = strides[dim].saturating_mul(sizes[dim]);
            grows
        });
    channels_last == (format == Format::ChannelsLast)
}

pub fn suggested_format(symbols: &Symbols, ty: &TensorType) -> Format {
    if suggests(symbols, ty, Format::ChannelsLast) { Format::ChannelsLast } else { Format::Contiguous }
}

/// The layout of `torch.empty_like`.
pub fn like(symbols: &Symbols, ty: &TensorType) -> TensorType {
    if is_dense(symbols, ty) {
        return ty.clone();
    }
    ordered(ty, ty.sizes.clone(), &loop_order(symbols, &ty.sizes, &[ty]))
}

/// The layout of an elementwise result. It follows the first operand that has an opinion.
pub fn elementwise(symbols: &Symbols, sizes: Vec<Size>, operands: &[&TensorType], with_numbers: bool) -> TensorType {
    let first = operands[0];
    if !with_numbers && operands.iter().all(|ty| ty.sizes == sizes) {
        let all_are = |format| operands.iter().all(|ty| is_in_format(symbols, ty, format));
        if all_are(Format::Contiguous) {
            return contiguous(first, sizes);
        }
        if sizes.len() == 4 && all_are(Format::ChannelsLast) {
            return formatted(first, sizes, Format::ChannelsLast);
        }
        if operands.iter().all(|ty| ty.strides == first.strides) && is_dense(symbols, first) {
            return first.clone();
        }
    }
    let order = loop_order(symbols, &sizes, operands);
    ordered(first, sizes, &order)
}

/// Dims from the innermost out, as eager's loops visit them. Operands broadcast to `sizes`.
pub fn loop_order(symbols: &Symbols, sizes: &[Size], operands: &[&TensorType]) -> Vec<usize> {
    // A dim of one element may have any stride, so its place says nothing about calls in which it is longer.
    sizes.iter().filter(|size| symbols.hint(size) == 1).for_each(|size| _ = symbols.holds(eq(size, 1)));
    let sizes = symbols.hints(sizes);
    let broadcast_strides = |ty: &&TensorType| -> Vec<i64> {
        let missing = sizes.len() - ty.sizes.len();
        let stride = |dim: usize| match dim.checked_sub(missing) {
            Some(own) if symbols.hint(&ty.sizes[own]) == sizes[dim] => symbols.hint(&ty.strides[own]),
            _ => 0,
        };
        (0..sizes.len()).map(stride).collect()
    };
    let strides: Vec<Vec<i64>> = operands.iter().map(broadcast_strides).collect();
    let compare = |inner: usize, outer: usize| {
        let tie = if sizes[inner] > sizes[outer] { Ordering::Greater } else { Ordering::Equal };
        let moving = strides.iter().filter(|strides| strides[inner] != 0 && strides[outer] != 0);
        moving.map(|strides| strides[inner].cmp(&strides[outer]).then(tie)).find(|order| order.is_ne())
    };
    // The comparison is not transitive, so eager's answer depends on its sort being by insertion.
    let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
    for next in 1..order.len() {
        let mut place = next;
        for earlier in (0..next).rev() {
            match compare(order[earlier], order[place]) {
                Some(Ordering::Greater) => {
                    order.swap(earlier, place);
                    place = earlier;
                }
                Some(_) => break,
                None => {}
            }
        }
    }
    order
}

/// One past the last element that the layout reaches, counted from its first. Only for tensors with elements.
pub fn span(ty: &TensorType) -> Size {
    ty.sizes.iter().zip(&ty.strides).fold(Size::ONE, |span, (size, stride)| span + (size - 1) * stride)
}

/// The strides under which `sizes` address the same elements in row-major order, if there are any.
pub fn reshaped_strides(symbols: &Symbols, ty: &TensorType, sizes: &[Size]) -> Option<Vec<Size>> {
    if ty.sizes == sizes && sizes.contains(&Size::ZERO) {
        return Some(ty.strides.clone());
    }
    if ty.sizes.is_empty() || ty.sizes.contains(&Size::ZERO) {
        return Some(stoker_ir::types::contiguous_strides(sizes));
    }
    let mut strides = vec![Size::ZERO; sizes.len()];
    let mut unplaced = sizes.len();
    // A run is a stretch of old dims that lie back to back. New dims may split or merge only within one.
    let (mut run_stride, mut run_length) = (ty.strides.last()?.clone(), Size::ONE);
    for dim in (0..ty.sizes.len()).rev() {
        run_length = run_length * &ty.sizes[dim];
        let joins = |outer: usize| {
            let end = &run_length * &run_stride;
            ty.strides[outer] == end
                || symbols.holds(eq(&ty.sizes[outer], 1))
                || symbols.holds(eq(&ty.strides[outer], end))
        };
        if dim > 0 && joins(dim - 1) {
            continue;
        }
        let mut covered = Size::ONE;
        while unplaced > 0
            && (dim == 0 || sizes[unplaced - 1] == Size::ONE || !symbols.holds(eq(&covered, &run_length)))
        {
            unplaced -= 1;
            strides[unplaced] = &covered * &run_stride;
            covered = covered * &sizes[unplaced];
        }
        if dim > 0 {
            symbols.holds(eq(covered, &run_length)).then_some(())?;
            (run_stride, run_length) = (ty.strides[dim - 1].clone(), Size::ONE);
        }
    }
    Some(strides)
}

/// An input's sizes and strides, with symbols for the sizes that change and the strides that may follow them.
pub fn symbolic(symbols: &Symbols, sizes: &[i64], strides: &[i64], changing: &[bool]) -> (Vec<Size>, Vec<Size>) {
    let symbol =
        |value: i64, wanted: bool| if wanted && value > 1 { symbols.new_size(value).into() } else { value.into() };
    let sizes: Vec<Size> =
        sizes.iter().enumerate().map(|(dim, size)| symbol(*size, changing.get(dim) == Some(&true))).collect();
    let any_changes = sizes.iter().any(|size| size.as_const().is_none());
    let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
    order.sort_by_key(|&dim| strides[dim]);
    let mut found = vec![Size::ZERO; sizes.len()];
    let mut ends: Vec<Size> = Vec::new();
    for dim in order.into_iter().filter(|&dim| strides[dim] != 0) {
        let end = ends.iter().rev().find(|end| symbols.hint(end) == strides[dim]);
        found[dim] = end.cloned().unwrap_or_else(|| symbol(strides[dim], any_changes));
        ends.push(&found[dim] * &sizes[dim]);
    }
    (sizes, found)
}
