//! Loss functions and their derivatives.

use stoker_ir::DType;
use stoker_ir::Operator::*;
use stoker_ir::operators::parameters::*;

use super::Results;
use super::args::Args;
use super::indexing::{gather, take};
use crate::prim::Tensor;

const NO_REDUCTION: i64 = 0;
const MEAN: i64 = 1;

fn total(losses: Tensor<'_>) -> Tensor<'_> {
    losses.sum(&losses.all_dims()).reshape(&[])
}

fn reduced<'b>(args: &Args<'_, 'b>, losses: Tensor<'b>) -> Option<Tensor<'b>> {
    Some(match args.int(REDUCTION)? {
        NO_REDUCTION => losses,
        MEAN => total(losses) / &losses.numel(),
        _ => total(losses),
    })
}

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let error = || Some((args.float(SELF)? - args.float(TARGET)?).rounded_to(args.result.dtype));
    // The gradient that each element's loss gets.
    let share = || {
        let (grad, count) = (args.float(GRAD_OUTPUT)?, args.ty(SELF)?.numel());
        Some(if args.int(REDUCTION)? == MEAN { grad / &count } else { grad })
    };
    let threshold =
        |parameter| args.beside(parameter, args.float(SELF)?).filter(|_| args.number(parameter) > Some(0.0));
    match args.operator {
        MseLoss => reduced(args, error()? * error()?),
        MseLossBackward => Some(error()? * 2.0 * share()?),
        SmoothL1Loss => {
            let (size, beta) = (error()?.abs(), threshold(BETA)?);
            reduced(args, size.lt(beta).choose(size * size * 0.5 / beta, size - beta * 0.5))
        }
        SmoothL1LossBackward => Some((error()? / threshold(BETA)?).max(-1.0).min(1.0) * share()?),
        HuberLoss => {
            let (size, delta) = (error()?.abs(), threshold(DELTA)?);
            reduced(args, size.lt(delta).choose(size * size * 0.5, (size - delta * 0.5) * delta))
        }
        HuberLossBackward => Some(error()?.max(-threshold(DELTA)?).min(threshold(DELTA)?) * share()?),
        BinaryCrossEntropyWithLogits => {
            let (x, target) = (args.float(SELF)?, args.float(TARGET)?);
            let log_sigmoid = x.min(0.0) - (-x.abs()).exp().log1p();
            let weighted =
                args.optional_float(POS_WEIGHT)?.map_or(log_sigmoid, |p| log_sigmoid * ((p - 1.0) * target + 1.0));
            let losses = (1.0 - target) * x - weighted;
            reduced(args, args.optional_float(WEIGHT)?.map_or(losses, |weight| losses * weight))
        }
        NllLossBackward | NllLoss2dBackward => {
            let targets = Targets::of(args)?;
            let grad = if args.int(REDUCTION)? == MEAN {
                args.float(GRAD_OUTPUT)? / args.float(TOTAL_WEIGHT)?
            } else {
                args.float(GRAD_OUTPUT)?
            };
            let class = args.builder.index(crate::index::axis(1), args.result.sizes.clone());
            let chosen = targets.counted.choose(targets.classes, -1.0).unsqueeze(1);
            let slope = -grad * targets.weights;
            Some(class.equals(chosen).choose(slope.expand(&targets.classes.sizes()).unsqueeze(1), 0.0))
        }
        _ => None,
    }
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if !matches!(args.operator, NllLossForward | NllLoss2dForward) {
        return None;
    }
    let Targets { classes, counted, weights } = Targets::of(args)?;
    let picked = gather(args, args.float(SELF)?, 1, classes.unsqueeze(1))?.select(1, &0.into());
    let (losses, weight) = (counted.choose(-picked * weights, 0.0), total(counted.choose(weights, 0.0)));
    Some(match args.int(REDUCTION)? {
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
    fn of(args: &Args<'_, 'b>) -> Option<Targets<'b>> {
        let (scores, target) = (args.ty(SELF)?, args.tensor(TARGET)?);
        if target.dtype() != DType::I64 || scores.sizes.len() < 2 || scores.sizes.len() != target.rank() + 1 {
            return None;
        }
        let counted = target.differs(args.size(IGNORE_INDEX)?);
        let classes = counted.choose(target, 0.0);
        let weights = match args.optional_float(WEIGHT)? {
            Some(weight) if weight.sizes() == scores.sizes[1..2] => take(args, weight, 0, classes)?,
            Some(_) => return None,
            None => args.builder.int(&1.into(), scores.dtype.computed_as()),
        };
        Some(Targets { classes, counted, weights })
    }
}
