//! Pooling over small windows, written out tap by tap.

use stoker_ir::loops::Reduce;
use stoker_ir::{Size, TensorType};

use super::Results;
use super::args::Args;
use crate::index::{dot, identity};
use crate::prim::Tensor;

/// Larger windows are left to ATen.
const MOST_TAPS: i64 = 9;

/// Windows over the last two dims.
struct Windows {
    size: [i64; 2],
    stride: [i64; 2],
    padding: [i64; 2],
}

impl Windows {
    /// From the arguments `kernel_size, stride, padding` after the first.
    fn of(args: &Args<'_, '_>) -> Option<Windows> {
        let pair = |position| match args.ints(position)?[..] {
            [both] => Some([both, both]),
            [rows, columns] => Some([rows, columns]),
            _ => None,
        };
        let size = pair(1).filter(|size| size.iter().all(|length| (1..=MOST_TAPS).contains(length)))?;
        let stride = if args.ints(2)?.is_empty() { size } else { pair(2)? };
        (size[0] * size[1] <= MOST_TAPS).then_some(Windows { size, stride, padding: pair(3)? })
    }

    /// For each tap, its values and their positions in the plane. `filler` stands in for the padding.
    fn taps<'b>(&self, x: Tensor<'b>, filler: f64, sizes: &[Size]) -> Vec<(Tensor<'b>, Tensor<'b>)> {
        let (rows, padded) = (sizes.len() - 2, self.padded(x, filler));
        let tap = |offset: [i64; 2]| {
            let mut index = identity(sizes);
            (0..2).for_each(|dim| index[rows + dim] = &index[rows + dim] * self.stride[dim] + offset[dim]);
            let position = (&index[rows] - self.padding[0]) * x.size(rows + 1) + &index[rows + 1] - self.padding[1];
            (padded.view(sizes.to_vec(), index), x.builder.index(position, sizes.to_vec()))
        };
        (0..self.size[0]).flat_map(|row| (0..self.size[1]).map(move |column| [row, column])).map(tap).collect()
    }

    fn padded<'b>(&self, x: Tensor<'b>, filler: f64) -> Tensor<'b> {
        if self.padding == [0, 0] {
            return x;
        }
        let (mut sizes, mut corner) = (x.sizes(), vec![Size::ZERO; x.rank()]);
        for (dim, padding) in (x.rank() - 2..).zip(self.padding) {
            (sizes[dim], corner[dim]) = (&sizes[dim] + 2 * padding, padding.into());
        }
        let strides = crate::prim::dense_like(&sizes, &x.pace());
        let border = x.builder.real(filler.into(), x.dtype()).expand(&sizes).piece(strides.clone(), Size::ZERO);
        let pieces = vec![border, x.piece(strides.clone(), dot(&corner, &strides))];
        let device = x.node().device;
        x.builder.assemble(&TensorType { dtype: x.dtype(), device, sizes, strides }, pieces, true)
    }
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let sizes = &args.result.sizes;
    match args.name {
        "avg_pool2d" if !args.flag(4)? && args.is_none(6) => {
            let windows =
                Windows::of(args).filter(|windows| windows.padding == [0, 0] || args.flag(5) == Some(true))?;
            let taps = windows.taps(args.float(0)?, 0.0, sizes);
            Some(taps.iter().map(|tap| tap.0).reduce(|sum, tap| sum + tap)? / taps.len() as f64)
        }
        "_adaptive_avg_pool2d" => {
            let (x, rows) = (args.float(0)?, sizes.len().checked_sub(2)?);
            let window = |dim: usize| crate::index::exact_quotient(&x.size(dim), &sizes[dim]);
            let split = [sizes[rows].clone(), window(rows)?, sizes[rows + 1].clone(), window(rows + 1)?];
            let tiled = x.reshape(&[&sizes[..rows], &split].concat());
            Some((tiled.reduce(Reduce::Sum, &[rows + 1, rows + 3]) / &(&split[1] * &split[3])).reshape(sizes))
        }
        _ => None,
    }
}

pub fn decompose_pair<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if args.name != "max_pool2d_with_indices" || args.ints(4)?.iter().any(|dilation| *dilation != 1) || args.flag(5)? {
        return None;
    }
    let (windows, x) = (Windows::of(args)?, args.float(0)?);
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
