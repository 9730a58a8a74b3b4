//! Softmax, and layer, RMS, batch and group normalisation.

use stoker_ir::Operator::*;
use stoker_ir::loops::Reduce;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use super::Results;
use super::args::Args;
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let along = |parameter| args.dim(parameter, args.result.sizes.len()).map(|dim| [dim]);
    Some(match args.operator {
        Softmax => {
            let (x, dims) = (args.float(SELF)?, along(DIM)?);
            let grown = (x - x.reduce(Reduce::Max, &dims)).exp();
            grown * (1.0 / grown.sum(&dims))
        }
        // A row that is masked out altogether gives zeros.
        SafeSoftmax if args.is_none(DTYPE) => {
            let (x, dims) = (args.float(SELF)?, along(DIM)?);
            let peak = x.reduce(Reduce::Max, &dims);
            let masked_out = peak.equals(f64::NEG_INFINITY);
            let grown = (x - peak.masked(masked_out, 0.0)).exp();
            grown * (1.0 / grown.sum(&dims)).masked(masked_out, 0.0)
        }
        LogSoftmax => {
            let (x, dims) = (args.float(SELF)?, along(DIM)?);
            let shifted = x - x.reduce(Reduce::Max, &dims);
            shifted - shifted.exp().sum(&dims).log()
        }
        SoftmaxBackwardData => {
            let (grad, y) = (args.float(GRAD_OUTPUT)?, args.float(OUTPUT)?);
            (grad - (grad * y).sum(&along(DIM)?)) * y
        }
        LogSoftmaxBackwardData => {
            args.float(GRAD_OUTPUT)? - args.float(OUTPUT)?.exp() * args.float(GRAD_OUTPUT)?.sum(&along(DIM)?)
        }
        _ => return None,
    })
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    match args.operator {
        LayerNorm => layer_norm(args),
        LayerNormBackward => layer_norm_backward(args),
        RmsNorm => rms_norm(args),
        RmsNormBackward => rms_norm_backward(args),
        BatchNorm | BatchNormLegit => batch_norm(args, args.flag(TRAINING)?),
        BatchNormEvaluating => batch_norm(args, false),
        BatchNormBackward => batch_norm_backward(args),
        GroupNorm => group_norm(args),
        GroupNormBackward => group_norm_backward(args),
        _ => None,
    }
}

/// The mean, and the variance about it.
fn moments<'b>(x: Tensor<'b>, mean: Tensor<'b>, dims: &[usize]) -> (Tensor<'b>, Tensor<'b>) {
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

/// The dims that count rows, and those that a row spans.
fn rows_and_normalised(args: &Args<'_, '_>, x: Tensor<'_>) -> Option<[Vec<usize>; 2]> {
    let first = x.rank().checked_sub(args.list(NORMALIZED_SHAPE)?.len())?;
    Some([(0..first).collect(), (first..x.rank()).collect()])
}

fn layer_norm<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let x = args.float(INPUT)?;
    let [_, dims] = rows_and_normalised(args, x)?;
    let (mean, variance) = moments(x, x.centre(&dims), &dims);
    let scale = (variance + args.beside(EPS, x)?).rsqrt();
    let y = affine((x - mean) * scale, args.optional_float(WEIGHT)?, args.optional_float(BIAS)?);
    Some(vec![Some(y), Some(mean), Some(scale)])
}

fn layer_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (grad, x, scale) = (args.float(GRAD_OUT)?, args.float(INPUT)?, args.float(RSTD)?);
    let [rows, dims] = &rows_and_normalised(args, x)?;
    let normal = (x - args.float(MEAN)?) * scale;
    let grad_x = through_normal(affine(grad, args.optional_float(WEIGHT)?, None), normal, scale, dims);
    Some(vec![Some(grad_x), as_result(args, 1, (grad * normal).sum(rows)), as_result(args, 2, grad.sum(rows))])
}

fn rms_norm<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let x = args.float(INPUT)?;
    let [_, dims] = rows_and_normalised(args, x)?;
    let squares = (x * x).mean(&dims);
    let scale = match x.dtype() {
        _ if !args.is_none(EPS) => squares + args.beside(EPS, x)?,
        DType::F64 => squares + f64::EPSILON,
        _ => squares + f64::from(f32::EPSILON),
    }
    .rsqrt();
    Some(vec![Some(affine(x * scale, args.optional_float(WEIGHT)?, None)), Some(scale)])
}

fn rms_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (grad, x, scale) = (args.float(GRAD_OUT)?, args.float(INPUT)?, args.float(RSTD)?);
    let [rows, dims] = &rows_and_normalised(args, x)?;
    let (normal, weighted) = (x * scale, affine(grad, args.optional_float(WEIGHT)?, None));
    let grad_x = (weighted - normal * (weighted * normal).mean(dims)) * scale;
    Some(vec![Some(grad_x), as_result(args, 1, (grad * normal).sum(rows))])
}

fn all_but_channels(x: Tensor<'_>) -> Option<Vec<usize>> {
    (x.rank() >= 2).then(|| (0..x.rank()).filter(|dim| *dim != 1).collect())
}

fn batch_norm<'b>(args: &Args<'_, 'b>, training: bool) -> Option<Results<'b>> {
    let x = args.float(INPUT)?;
    let dims = all_but_channels(x)?;
    let per_channel = |parameter| Some(args.optional_float(parameter)?.map(|tensor| tensor.along(1, x.rank())));
    // Eager's own batch norm of equal values is not 0, so the cheaper mean does.
    let (mean, variance) = if training {
        moments(x, x.mean(&dims), &dims)
    } else {
        (per_channel(RUNNING_MEAN)??, per_channel(RUNNING_VAR)??)
    };
    let scale = (variance + args.beside(EPS, x)?).rsqrt();
    let y = affine(x - mean, Some(affine(scale, per_channel(WEIGHT)?, None)), per_channel(BIAS)?);

    let mut results = Vec::new();
    let count = x.count(&dims);
    let unbiased = variance * &count / &(&count - 1);
    let stoker_ir::graph::Op::Aten(aten) = &args.node.op else { return None };
    for parameter in aten.mutated.iter().map(|at| args.operator.parameters()[*at]).filter(|it| args.is_given(*it)) {
        let (old, momentum) = (per_channel(parameter)??, args.beside(MOMENTUM, x)?);
        let observed = if parameter == RUNNING_MEAN { mean } else { unbiased };
        let new = if training { observed * momentum + old * (1.0 - momentum) } else { old };
        results.push(as_result(args, results.len(), new));
    }
    let (first, is_kept) = (results.len(), training || args.options.backend.eager.returns_running_statistics);
    let saved = |offset, tensor| as_result(args, first + offset, tensor).filter(|_| is_kept);
    results.extend([Some(y), saved(1, mean), saved(2, scale)]);
    Some(results)
}

fn batch_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let (grad, x, training) = (args.float(GRAD_OUT)?, args.float(INPUT)?, args.flag(TRAIN)?);
    let dims = all_but_channels(x)?;
    let per_channel = |parameter| Some(args.optional_float(parameter)?.map(|tensor| tensor.along(1, x.rank())));
    let (mean, scale) = match training {
        true => (per_channel(SAVE_MEAN)??, per_channel(SAVE_INVSTD)??),
        false => (per_channel(RUNNING_MEAN)??, (per_channel(RUNNING_VAR)?? + args.beside(EPS, x)?).rsqrt()),
    };
    let (normal, slope) = ((x - mean) * scale, affine(scale, per_channel(WEIGHT)?, None));
    let grad_x = if training { through_normal(grad, normal, slope, &dims) } else { grad * slope };
    Some(vec![Some(grad_x), as_result(args, 1, (grad * normal).sum(&dims)), as_result(args, 2, grad.sum(&dims))])
}

/// Batch, group, channel within the group, and the rest.
fn grouped_sizes(args: &Args<'_, '_>) -> Option<Vec<Size>> {
    let groups = args.size(GROUP)?.clone();
    let channels = crate::index::exact_quotient(args.size(C)?, &groups)?;
    Some(vec![args.size(N)?.clone(), groups, channels, args.size(HXW)?.clone()])
}

fn group_norm<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let sizes = grouped_sizes(args)?;
    let x = args.float(INPUT)?.reshape(&sizes);
    let channels = [sizes[1].clone(), sizes[2].clone(), Size::ONE];
    let per_channel = |parameter| Some(args.optional_float(parameter)?.map(|tensor| tensor.reshape(&channels)));
    let (mean, variance) = moments(x, x.centre(&[2, 3]), &[2, 3]);
    let scale = (variance + args.beside(EPS, x)?).rsqrt();
    let y = affine((x - mean) * scale, per_channel(WEIGHT)?, per_channel(BIAS)?);
    Some(vec![as_result(args, 0, y), as_result(args, 1, mean), as_result(args, 2, scale)])
}

fn group_norm_backward<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let sizes = grouped_sizes(args)?;
    let (grad, x) = (args.float(GRAD_OUT)?.reshape(&sizes), args.float(INPUT)?.reshape(&sizes));
    let per_group = |parameter| Some(args.float(parameter)?.reshape(&[&sizes[..2], &[Size::ONE, Size::ONE]].concat()));
    let weight = args.optional_float(WEIGHT)?.map(|weight| weight.reshape(&[&sizes[1..3], &[Size::ONE]].concat()));
    let (mean, scale) = (per_group(MEAN)?, per_group(RSTD)?);
    let normal = (x - mean) * scale;
    let grad_x = through_normal(affine(grad, weight, None), normal, scale, &[2, 3]);
    let sums = [(grad * normal).sum(&[0, 3]), grad.sum(&[0, 3])];
    Some(vec![as_result(args, 0, grad_x), as_result(args, 1, sums[0]), as_result(args, 2, sums[1])])
}
