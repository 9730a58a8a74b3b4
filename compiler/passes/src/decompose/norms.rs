//! Softmax, and layer, batch and group normalisation.

use stoker_ir::Size;
use stoker_ir::loops::Reduce;

use super::Results;
use super::args::Args;
use crate::prim::Tensor;

/// Whether the arguments that this operator writes are running statistics.
pub fn updates_statistics(name: &str) -> bool {
    matches!(name, "native_batch_norm.default" | "_native_batch_norm_legit.default")
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let along = |position| args.dim(position, args.result.sizes.len()).map(|dim| [dim]);
    Some(match args.name {
        "_softmax" => {
            let (x, dims) = (args.float(0)?, along(1)?);
            let grown = (x - x.reduce(Reduce::Max, &dims)).exp();
            grown * (1.0 / grown.sum(&dims))
        }
        // A row that is masked out altogether gives zeros.
        "_safe_softmax" if args.is_none(2) => {
            let (x, dims) = (args.float(0)?, along(1)?);
            let peak = x.reduce(Reduce::Max, &dims);
            let masked_out = peak.equals(f64::NEG_INFINITY);
            let grown = (x - peak.masked(masked_out, 0.0)).exp();
            grown * (1.0 / grown.sum(&dims)).masked(masked_out, 0.0)
        }
        "_log_softmax" => {
            let (x, dims) = (args.float(0)?, along(1)?);
            let shifted = x - x.reduce(Reduce::Max, &dims);
            shifted - shifted.exp().sum(&dims).log()
        }
        "_softmax_backward_data" => {
            let (grad, y) = (args.float(0)?, args.float(1)?);
            (grad - (grad * y).sum(&along(2)?)) * y
        }
        "_log_softmax_backward_data" => args.float(0)? - args.float(1)?.exp() * args.float(0)?.sum(&along(2)?),
        _ => return None,
    })
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    match args.name {
        "native_layer_norm" => layer_norm(args),
        "native_layer_norm_backward" => layer_norm_backward(args),
        "native_batch_norm" | "_native_batch_norm_legit" => batch_norm(args, args.flag(5)?, 7),
        "_native_batch_norm_legit_no_training" => batch_norm(args, false, 6),
        "native_batch_norm_backward" => batch_norm_backward(args),
        "native_group_norm" => group_norm(args),
        "native_group_norm_backward" => group_norm_backward(args),
        _ => None,
    }
}

/// The mean, and the variance about it.
fn moments<'b>(x: Tensor<'b>, dims: &[usize]) -> (Tensor<'b>, Tensor<'b>) {
    let mean = x.mean(dims);
    (mean, ((x - mean) * (x - mean)).mean(dims))
}

fn affine<'b>(x: Tensor<'b>, weight: Option<Tensor<'b>>, bias: Option<Tensor<'b>>) -> Tensor<'b> {
    let scaled = weight.map_or(x, |weight| x * weight);
    bias.map_or(scaled, |bias| scaled + bias)
}

/// The gradient through `normal`, which is the input less its mean over `dims`, times `scale`.
fn through_normal<'b>(grad: Tensor<'b>, normal: Tensor<'b>, scale: Tensor<'b>, dims: &[usize]) -> Tensor<'b> {
    (grad - grad.mean(dims) - normal * (grad * normal).mean(dims)) * scale
}

/// Gives a result the sizes that it was traced with.
fn as_result<'b>(args: &Args<'_, 'b>, position: usize, tensor: Tensor<'b>) -> Option<Tensor<'b>> {
    let sizes = &args.graph.ty((*args.node.results.get(position)?)?).sizes;
    (!sizes.contains(&Size::ZERO)).then(|| tensor.reshape(sizes))
}

fn layer_norm<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let x = args.float(0)?;
    let dims: Vec<usize> = (x.rank().checked_sub(args.list(1)?.len())?..x.rank()).collect();
    let (mean, variance) = moments(x, &dims);
    let scale = (variance + args.beside(4, x)?).rsqrt();
    let y = affine((x - mean) * scale, args.optional_float(2)?, args.optional_float(3)?);
    Some(vec![Some(y), Some(mean), Some(scale)])
}

fn layer_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (grad, x, scale) = (args.float(0)?, args.float(1)?, args.float(4)?);
    let all = x.all_dims();
    let (rows, dims) = all.split_at(x.rank().checked_sub(args.list(2)?.len())?);
    let normal = (x - args.float(3)?) * scale;
    let grad_x = through_normal(affine(grad, args.optional_float(5)?, None), normal, scale, dims);
    Some(vec![Some(grad_x), as_result(args, 1, (grad * normal).sum(rows)), as_result(args, 2, grad.sum(rows))])
}

fn all_but_channels(x: Tensor<'_>) -> Option<Vec<usize>> {
    (x.rank() >= 2).then(|| (0..x.rank()).filter(|dim| *dim != 1).collect())
}

fn batch_norm<'b>(args: &Args<'_, 'b>, training: bool, epsilon: usize) -> Option<Results<'b>> {
    let x = args.float(0)?;
    let dims = all_but_channels(x)?;
    let per_channel = |position| Some(args.optional_float(position)?.map(|tensor| tensor.along(1, x.rank())));
    let (mean, variance) = if training { moments(x, &dims) } else { (per_channel(3)??, per_channel(4)??) };
    let scale = (variance + args.beside(epsilon, x)?).rsqrt();
    let y = affine(x - mean, Some(affine(scale, per_channel(1)?, None)), per_channel(2)?);

    let mut results = Vec::new();
    let count = x.count(&dims);
    let unbiased = variance * &count / &(&count - 1);
    let stoker_ir::graph::Op::Aten(aten) = &args.node.op else { return None };
    for position in aten.mutated.iter().copied().filter(|position| !args.is_none(*position)) {
        let (old, momentum) = (per_channel(position)??, args.beside(6, x)?);
        let observed = if position == 3 { mean } else { unbiased };
        let new = if training { observed * momentum + old * (1.0 - momentum) } else { old };
        results.push(as_result(args, results.len(), new));
    }
    // Outside training the CPU returns no statistics, and a GPU the running ones.
    let (first, is_kept) = (results.len(), training || args.builder.facts.on_gpu());
    let saved = |offset, tensor| as_result(args, first + offset, tensor).filter(|_| is_kept);
    results.extend([Some(y), saved(1, mean), saved(2, scale)]);
    Some(results)
}

fn batch_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (grad, x, training) = (args.float(0)?, args.float(1)?, args.flag(7)?);
    let dims = all_but_channels(x)?;
    let per_channel = |position| Some(args.optional_float(position)?.map(|tensor| tensor.along(1, x.rank())));
    let (mean, scale) = match training {
        true => (per_channel(5)??, per_channel(6)??),
        false => (per_channel(3)??, (per_channel(4)?? + args.beside(8, x)?).rsqrt()),
    };
    let (normal, slope) = ((x - mean) * scale, affine(scale, per_channel(2)?, None));
    let grad_x = if training { through_normal(grad, normal, slope, &dims) } else { grad * slope };
    Some(vec![Some(grad_x), as_result(args, 1, (grad * normal).sum(&dims)), as_result(args, 2, grad.sum(&dims))])
}

/// Batch, group, channel within the group, and the rest, from the arguments `N, C, HxW, group` at this position.
fn grouped_sizes(args: &Args<'_, '_>, first: usize) -> Option<Vec<Size>> {
    let groups = args.size(first + 3)?.clone();
    let channels = crate::index::exact_quotient(args.size(first + 1)?, &groups)?;
    Some(vec![args.size(first)?.clone(), groups, channels, args.size(first + 2)?.clone()])
}

fn group_norm<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let sizes = grouped_sizes(args, 3)?;
    let x = args.float(0)?.reshape(&sizes);
    let channels = [sizes[1].clone(), sizes[2].clone(), Size::ONE];
    let per_channel = |position| Some(args.optional_float(position)?.map(|tensor| tensor.reshape(&channels)));
    let (mean, variance) = moments(x, &[2, 3]);
    let scale = (variance + args.beside(7, x)?).rsqrt();
    let y = affine((x - mean) * scale, per_channel(1)?, per_channel(2)?);
    Some(vec![as_result(args, 0, y), as_result(args, 1, mean), as_result(args, 2, scale)])
}

fn group_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let sizes = grouped_sizes(args, 5)?;
    let (grad, x) = (args.float(0)?.reshape(&sizes), args.float(1)?.reshape(&sizes));
    let per_group = |position| Some(args.float(position)?.reshape(&[&sizes[..2], &[Size::ONE, Size::ONE]].concat()));
    let weight = args.optional_float(4)?.map(|weight| weight.reshape(&[&sizes[1..3], &[Size::ONE]].concat()));
    let (mean, scale) = (per_group(2)?, per_group(3)?);
    let normal = (x - mean) * scale;
    let grad_x = through_normal(affine(grad, weight, None), normal, scale, &[2, 3]);
    let sums = [(grad * normal).sum(&[0, 3]), grad.sum(&[0, 3])];
    Some(vec![as_result(args, 0, grad_x), as_result(args, 1, sums[0]), as_result(args, 2, sums[1])])
}
