//! Loss functions and their derivatives.

use stoker_ir::DType;

use super::Results;
use super::args::Args;
use super::indexing::{gather, take};
use crate::prim::Tensor;

const NO_REDUCTION: i64 = 0;
const MEAN: i64 = 1;

fn total(losses: Tensor<'_>) -> Tensor<'_> {
    losses.sum(&losses.all_dims()).reshape(&[])
}

fn reduced<'b>(args: &Args<'_, 'b>, position: usize, losses: Tensor<'b>) -> Option<Tensor<'b>> {
    Some(match args.int(position)? {
        NO_REDUCTION => losses,
        MEAN => total(losses) / &losses.numel(),
        _ => total(losses),
    })
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let error = |first: usize| Some((args.float(first)? - args.float(first + 1)?).rounded_to(args.result.dtype));
    // The gradient that each element's loss gets.
    let share = || {
        let (grad, count) = (args.float(0)?, args.ty(1)?.numel());
        Some(if args.int(3)? == MEAN { grad / &count } else { grad })
    };
    let threshold = |position| args.beside(position, args.float(0)?).filter(|_| args.number(position) > Some(0.0));
    match args.name {
        "mse_loss" => reduced(args, 2, error(0)? * error(0)?),
        "mse_loss_backward" => Some(error(1)? * 2.0 * share()?),
        "smooth_l1_loss" => {
            let (size, beta) = (error(0)?.abs(), threshold(3)?);
            reduced(args, 2, size.lt(beta).choose(size * size * 0.5 / beta, size - beta * 0.5))
        }
        "smooth_l1_loss_backward" => Some((error(1)? / threshold(4)?).max(-1.0).min(1.0) * share()?),
        "huber_loss" => {
            let (size, delta) = (error(0)?.abs(), threshold(3)?);
            reduced(args, 2, size.lt(delta).choose(size * size * 0.5, (size - delta * 0.5) * delta))
        }
        "huber_loss_backward" => Some(error(1)?.max(-threshold(4)?).min(threshold(4)?) * share()?),
        "binary_cross_entropy_with_logits" => {
            let (x, target) = (args.float(0)?, args.float(1)?);
            let log_sigmoid = x.min(0.0) - (-x.abs()).exp().log1p();
            let weighted = args.optional_float(3)?.map_or(log_sigmoid, |p| log_sigmoid * ((p - 1.0) * target + 1.0));
            let losses = (1.0 - target) * x - weighted;
            reduced(args, 4, args.optional_float(2)?.map_or(losses, |weight| losses * weight))
        }
        "nll_loss_backward" | "nll_loss2d_backward" => {
            let targets = Targets::of(args, 1)?;
            let grad = if args.int(4)? == MEAN { args.float(0)? / args.float(6)? } else { args.float(0)? };
            let class = args.builder.index(crate::index::axis(1), args.result.sizes.clone());
            let chosen = targets.counted.choose(targets.classes, -1.0).unsqueeze(1);
            let slope = -grad * targets.weights;
            Some(class.equals(chosen).choose(slope.expand(&targets.classes.sizes()).unsqueeze(1), 0.0))
        }
        _ => None,
    }
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if !matches!(args.name, "nll_loss_forward" | "nll_loss2d_forward") {
        return None;
    }
    let Targets { classes, counted, weights } = Targets::of(args, 0)?;
    let picked = gather(args, args.float(0)?, 1, classes.unsqueeze(1))?.select(1, &0.into());
    let (losses, weight) = (counted.choose(-picked * weights, 0.0), total(counted.choose(weights, 0.0)));
    Some(match args.int(3)? {
        NO_REDUCTION => vec![Some(losses), Some(args.builder.int(&0.into(), weight.dtype()))],
        MEAN => vec![Some(total(losses) / weight), Some(weight)],
        _ => vec![Some(total(losses)), Some(weight)],
    })
}

struct Targets<'b> {
    /// Zero where the target is ignored.
    classes: Tensor<'b>,
    counted: Tensor<'b>,
    weights: Tensor<'b>,
}

impl<'b> Targets<'b> {
    /// From the arguments `self, target, weight, reduction, ignore_index` at this position.
    fn of(args: &Args<'_, 'b>, first: usize) -> Option<Targets<'b>> {
        let (scores, target) = (args.ty(first)?, args.tensor(first + 1)?);
        if target.dtype() != DType::I64 || scores.sizes.len() < 2 || scores.sizes.len() != target.rank() + 1 {
            return None;
        }
        let counted = target.differs(args.size(first + 4)?);
        let classes = counted.choose(target, 0.0);
        let weights = match args.optional_float(first + 2)? {
            Some(weight) if weight.sizes() == scores.sizes[1..2] => take(args, weight, 0, classes)?,
            Some(_) => return None,
            None => args.builder.int(&1.into(), scores.dtype.computed_as()),
        };
        Some(Targets { classes, counted, weights })
    }
}
