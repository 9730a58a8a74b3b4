//! Pooling over small windows, written out tap by tap.

use stoker_ir::Operator::*;
use stoker_ir::Size;
use stoker_ir::loops::Reduce;
use stoker_ir::operators::parameters::*;

use super::Results;
use super::args::Args;
use super::shapes::pad;
use crate::index::{exact_quotient, identity};
use crate::prim::Tensor;

/// Larger windows are left to ATen.
const MOST_TAPS: i64 = 9;

/// Windows over the last dims.
struct Windows {
    size: Vec<i64>,
    stride: Vec<i64>,
    padding: Vec<i64>,
}

fn pooled_dims(args: &Args<'_, '_>) -> usize {
    match args.operator {
        AvgPool3d | AvgPool3dBackward | AdaptiveAvgPool3d | AdaptiveAvgPool3dBackward => 3,
        _ => 2,
    }
}

impl Windows {
    fn of(args: &Args<'_, '_>) -> Option<Windows> {
        let dims = pooled_dims(args);
        let per_dim = |parameter| match &args.ints(parameter)?[..] {
            [all] => Some(vec![*all; dims]),
            each => (each.len() == dims).then(|| each.to_vec()),
        };
        // With a plane of unknown size, every tap's index makes a kernel that is slow to build.
        args.ty(SELF)?.sizes.iter().skip(1).try_for_each(|size| size.as_const().map(drop))?;
        let size = per_dim(KERNEL_SIZE).filter(|size| size.iter().all(|length| (1..=MOST_TAPS).contains(length)))?;
        let stride = if args.ints(STRIDE)?.is_empty() { size.clone() } else { per_dim(STRIDE)? };
        (size.iter().product::<i64>() <= MOST_TAPS).then_some(Windows { size, stride, padding: per_dim(PADDING)? })
    }

    fn is_padded(&self) -> bool {
        self.padding.iter().any(|padding| *padding != 0)
    }

    /// For each tap, its values and their positions in the plane. `filler` stands in for the padding.
    fn taps<'b>(&self, x: Tensor<'b>, filler: f64, sizes: &[Size]) -> Vec<(Tensor<'b>, Tensor<'b>)> {
        let (first, padded) = (sizes.len() - self.size.len(), self.padded(x, filler));
        let tap = |number: i64| {
            let (mut index, mut position) = (identity(sizes), Size::ZERO);
            for (dim, length) in self.size.iter().enumerate() {
                let offset = number / self.size[dim + 1..].iter().product::<i64>() % length;
                index[first + dim] = &index[first + dim] * self.stride[dim] + offset;
                position = position * x.size(first + dim) + &index[first + dim] - self.padding[dim];
            }
            (padded.view(sizes.to_vec(), index), x.builder.index(position, sizes.to_vec()))
        };
        (0..self.size.iter().product()).map(tap).collect()
    }

    fn padded<'b>(&self, x: Tensor<'b>, filler: f64) -> Tensor<'b> {
        if !self.is_padded() {
            return x;
        }
        let (mut sizes, mut corner) = (x.sizes(), vec![Size::ZERO; x.rank()]);
        for (dim, &padding) in (x.rank() - self.size.len()..).zip(&self.padding) {
            (sizes[dim], corner[dim]) = (&sizes[dim] + 2 * padding, padding.into());
        }
        pad(&sizes, x, &corner, x.builder.real(filler.into(), x.dtype()))
    }
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let sizes = &args.result.sizes;
    let first = sizes.len().checked_sub(pooled_dims(args))?;
    match args.operator {
        AvgPool2d | AvgPool3d if !args.flag(CEIL_MODE)? && args.is_none(DIVISOR_OVERRIDE) => {
            let windows = Windows::of(args)
                .filter(|windows| !windows.is_padded() || args.flag(COUNT_INCLUDE_PAD) == Some(true))?;
            let taps = windows.taps(args.float(SELF)?, 0.0, sizes);
            Some(taps.iter().map(|tap| tap.0).reduce(|sum, tap| sum + tap)? / taps.len() as f64)
        }
        AdaptiveAvgPool2d | AdaptiveAvgPool3d => {
            let x = args.float(SELF)?;
            let window = tiling(&x.sizes(), sizes, first)?;
            let split = sizes[first..].iter().zip(&window).flat_map(|(count, length)| [count, length]);
            let tiled = x.reshape(&sizes[..first].iter().chain(split).cloned().collect::<Vec<_>>());
            let within: Vec<usize> = (first + 1..tiled.rank()).step_by(2).collect();
            Some((tiled.reduce(Reduce::Sum, &within) / &Size::product(&window)).reshape(sizes))
        }
        AvgPool2dBackward | AvgPool3dBackward if args.is_none(DIVISOR_OVERRIDE) => {
            let windows = Windows::of(args).filter(|it| !it.is_padded() && it.stride == it.size)?;
            let (grad, window) = (args.float(GRAD_OUTPUT)?, windows.size.into_iter().map(Size::Const).collect());
            (tiling(sizes, &grad.sizes(), first) == Some(window)).then(|| spread(grad, sizes, first))?
        }
        AdaptiveAvgPool2dBackward | AdaptiveAvgPool3dBackward => spread(args.float(GRAD_OUTPUT)?, sizes, first),
        MaxPool2dBackward if args.ints(DILATION)?.iter().all(|dilation| *dilation == 1) => {
            max_backward(&Windows::of(args)?, args.float(GRAD_OUTPUT)?, args.tensor(INDICES)?, sizes)
        }
        _ => None,
    }
}

/// The size of windows that tile the dims from `first` on, if any do.
fn tiling(whole: &[Size], pooled: &[Size], first: usize) -> Option<Vec<Size>> {
    (first..whole.len()).map(|dim| exact_quotient(&whole[dim], &pooled[dim])).collect()
}

/// Shares each gradient out over its window, if the windows are a [`tiling`].
fn spread<'b>(grad: Tensor<'b>, sizes: &[Size], first: usize) -> Option<Tensor<'b>> {
    let (window, mut index) = (tiling(sizes, &grad.sizes(), first)?, identity(sizes));
    for (index, length) in index[first..].iter_mut().zip(&window) {
        *index = grad.builder.ranges(sizes).div(index, length);
    }
    Some((grad / &Size::product(&window)).view(sizes.to_vec(), index))
}

/// Each element asks the few windows that could cover it whether it won them. That is quick only with channels
/// in the lanes, so other layouts are left to ATen's scatter.
fn max_backward<'b>(windows: &Windows, grad: Tensor<'b>, winners: Tensor<'b>, sizes: &[Size]) -> Option<Tensor<'b>> {
    let builder = grad.builder;
    if sizes.len() != 4 || grad.pace()[1] != 1 || windows.stride.iter().any(|stride| *stride < 1) {
        return None;
    }
    // More windows make a kernel that is slow to build and to run.
    let overlaps_little = (0..2).all(|dim| windows.size[dim] <= 2 * windows.stride[dim]);
    if !overlaps_little {
        return None;
    }
    let own = identity(sizes);
    let position = builder.index(&own[2] * &sizes[3] + &own[3], sizes.to_vec());
    // Along one dim: the windows' numbers, brought into range, and whether they were in range.
    let covering = |dim: usize| {
        let (stride, count) = (windows.stride[dim], grad.size(dim + 2));
        let last = builder.ranges(sizes).div(&(&own[dim + 2] + windows.padding[dim]), &stride.into());
        let window = move |back: i64| {
            let number = builder.index(&last - back, sizes.to_vec());
            ((&last - back).maximum(&Size::ZERO).minimum(&(&count - 1)), number.ge(0.0) & number.lt(&count))
        };
        (0..(windows.size[dim] + stride - 1) / stride).rev().map(window).collect::<Vec<_>>()
    };
    let mut shares = Vec::new();
    for (row, row_exists) in covering(0) {
        for (column, column_exists) in covering(1) {
            let at = |tensor: Tensor<'b>| {
                tensor.view(sizes.to_vec(), vec![own[0].clone(), own[1].clone(), row.clone(), column.clone()])
            };
            let wanted = (row_exists & column_exists).choose(position, -1.0);
            shares.push(at(winners).equals(wanted).choose(at(grad), 0.0));
        }
    }
    let total = shares.into_iter().reduce(|total, share| total + share)?;
    Some(total.stored(&super::channels_last(sizes)))
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if args.operator != MaxPool2d
        || args.ints(DILATION)?.iter().any(|dilation| *dilation != 1)
        || args.flag(CEIL_MODE)?
    {
        return None;
    }
    let (windows, x) = (Windows::of(args)?, args.float(SELF)?);
    let (sizes, rows) = (&args.result.sizes, x.rank().checked_sub(2)?);
    // The position starts at the window's first real element. A later one wins if it is greater, or NaN.
    let start = |dim: usize| {
        let corner = &identity(sizes)[rows + dim] * windows.stride[dim] - windows.padding[dim];
        args.builder.index(corner, sizes.clone()).max(0.0)
    };
    let first = (args.builder.real(f64::NEG_INFINITY.into(), x.dtype()), start(0) * &x.size(rows + 1) + start(1));
    let taps = windows.taps(x, f64::NEG_INFINITY, sizes);
    let (value, position) = taps.into_iter().fold(first, |(best, best_at), (value, at)| {
        let wins = value.gt(best) | value.is_nan();
        (wins.choose(value, best), wins.choose(at, best_at))
    });
    Some(vec![Some(value), Some(position)])
}
