//! Activation functions and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use stoker_ir::Operator::*;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use super::Results;
use super::args::Args;
use crate::prim::Tensor;

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    forward(args).or_else(|| backward(args))
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if args.operator != PreluKernelBackward {
        return None;
    }
    // The slope's gradient has the input's sizes here. Autograd sums it afterwards.
    let (grad, x, slope) = (args.float(GRAD_OUTPUT)?, args.float(SELF)?, args.float(WEIGHT)?);
    Some(vec![Some(x.gt(0.0).choose(grad, grad * slope)), Some((x * grad).masked(x.gt(0.0), 0.0))])
}

pub fn sigmoid(x: Tensor<'_>) -> Tensor<'_> {
    1.0 / ((-x).exp() + 1.0)
}

fn gelu_tanh(x: Tensor<'_>) -> Tensor<'_> {
    ((x + x * x * x * GELU_CUBIC) * SQRT_2_OVER_PI).tanh()
}

fn relu6_of_shifted(x: Tensor<'_>) -> Tensor<'_> {
    (x + 3.0).max(0.0).min(6.0)
}

fn forward<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let float = || args.float(SELF);
    let number = |parameter| args.beside(parameter, float()?);
    Some(match args.operator {
        Relu => args.tensor(SELF).filter(|x| x.dtype() != DType::Bool)?.widened().max(0.0),
        Sigmoid => sigmoid(args.operand(SELF, args.common_float(&[SELF])?)?),
        Silu => float().map(|x| x * sigmoid(x))?,
        Mish => float().map(|x| x * x.exp().log1p().tanh())?,
        Gelu => match (float()?, args.text(APPROXIMATE)?) {
            (x, "none") => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0),
            (x, "tanh") => x * 0.5 * (gelu_tanh(x) + 1.0),
            _ => return None,
        },
        Threshold => float()?.masked(float()?.le(number(THRESHOLD)?), number(VALUE)?),
        LeakyRelu => float()?.gt(0.0).choose(float()?, float()? * number(NEGATIVE_SLOPE)?),
        PreluKernel => float()?.gt(0.0).choose(float()?, float()? * args.float(WEIGHT)?),
        Hardtanh if args.number(MIN_VAL)? <= args.number(MAX_VAL)? => {
            float()?.max(number(MIN_VAL)?).min(number(MAX_VAL)?)
        }
        Hardsigmoid => relu6_of_shifted(float()?) / 6.0,
        // A division would take longer than all the rest. Six sixths round to exactly one.
        Hardswish => float().map(|x| x * (relu6_of_shifted(x) * (1.0 / 6.0)))?,
        Elu => {
            let (x, scale) = (float()?, number(SCALE)?);
            x.gt(0.0).choose(x * scale, (x * number(INPUT_SCALE)?).expm1() * (number(ALPHA)? * scale))
        }
        Softplus => {
            let (x, beta) = (float()?, number(BETA)?);
            (x * beta).gt(number(THRESHOLD)?).choose(x, (x * beta).exp().log1p() / beta)
        }
        Glu => {
            let (x, dim) = (float()?, args.dim(DIM, args.result.sizes.len())?);
            let length = &args.result.sizes[dim];
            let half = |start: &Size| x.slice(dim, start, &Size::ONE, length);
            (length * 2 == x.size(dim)).then(|| half(&Size::ZERO) * sigmoid(half(length)))?
        }
        _ => return None,
    })
}

fn backward<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let with = |parameter| Some((args.float(GRAD_OUTPUT)?, args.float(parameter)?));
    let operands = || with(SELF);
    let number = |parameter| args.beside(parameter, args.float(SELF)?);
    Some(match args.operator {
        ThresholdBackward => args.float(GRAD_OUTPUT)?.masked(args.float(SELF)?.le(number(THRESHOLD)?), 0.0),
        SigmoidBackward => with(OUTPUT).map(|(grad, y)| grad * (1.0 - y) * y)?,
        TanhBackward => with(OUTPUT).map(|(grad, y)| grad * (1.0 - y * y))?,
        SiluBackward => operands().map(|(grad, x)| grad * sigmoid(x) * (x * (1.0 - sigmoid(x)) + 1.0))?,
        MishBackward => {
            let (grad, x) = operands()?;
            let t = x.exp().log1p().tanh();
            grad * (t + x * sigmoid(x) * (1.0 - t * t))
        }
        GeluBackward => match (operands()?, args.text(APPROXIMATE)?) {
            ((grad, x), "none") => {
                let density = (x * x * -0.5).exp() * (SQRT_2_OVER_PI / 2.0);
                grad * (((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + x * density)
            }
            ((grad, x), "tanh") => {
                let (t, slope) = (gelu_tanh(x), (x * x * (3.0 * GELU_CUBIC) + 1.0) * SQRT_2_OVER_PI);
                grad * ((t + 1.0) * 0.5 + x * 0.5 * (1.0 - t * t) * slope)
            }
            _ => return None,
        },
        LeakyReluBackward if !args.flag(SELF_IS_RESULT)? || args.number(NEGATIVE_SLOPE)? >= 0.0 => {
            let (grad, x) = operands()?;
            x.gt(0.0).choose(grad, grad * number(NEGATIVE_SLOPE)?)
        }
        HardtanhBackward => {
            let (grad, x) = operands()?;
            (x.gt(number(MIN_VAL)?) & x.lt(number(MAX_VAL)?)).choose(grad, 0.0)
        }
        HardsigmoidBackward => operands().map(|(grad, x)| (x.gt(-3.0) & x.lt(3.0)).choose(grad * (1.0 / 6.0), 0.0))?,
        HardswishBackward => {
            let (grad, x) = operands()?;
            x.ge(3.0).choose(grad, grad * (x / 3.0 + 0.5)).masked(x.le(-3.0), 0.0)
        }
        EluBackward if !args.flag(IS_RESULT)? => {
            let (grad, x) = (args.float(GRAD_OUTPUT)?, args.float(SELF_OR_RESULT)?);
            let (alpha, scale, inner) = (args.beside(ALPHA, x)?, args.beside(SCALE, x)?, args.beside(INPUT_SCALE, x)?);
            x.gt(0.0).choose(grad * scale, grad * inner * (alpha * scale) * (x * inner).exp())
        }
        SoftplusBackward => {
            let ((grad, x), beta) = (operands()?, number(BETA)?);
            let grown = (x * beta).exp();
            (x * beta).gt(number(THRESHOLD)?).choose(grad, grad * grown / (grown + 1.0))
        }
        _ => return None,
    })
}
