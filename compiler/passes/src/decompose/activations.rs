//! Activation functions and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use stoker_ir::{DType, Size};

use super::Results;
use super::args::Args;
use crate::prim::Tensor;

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    if args.name.ends_with("_backward") { backward(args) } else { forward(args) }
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    if args.name != "_prelu_kernel_backward" {
        return None;
    }
    // The slope's gradient has the input's sizes here. Autograd sums it afterwards.
    let (grad, x, slope) = (args.float(0)?, args.float(1)?, args.float(2)?);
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
    let float = || args.float(0);
    let number = |position| args.beside(position, float()?);
    Some(match args.name {
        "relu" => args.tensor(0).filter(|x| x.dtype() != DType::Bool)?.widened().max(0.0),
        "sigmoid" => sigmoid(args.operand(0, args.common_float(&[0])?)?),
        "silu" => float().map(|x| x * sigmoid(x))?,
        "mish" => float().map(|x| x * x.exp().log1p().tanh())?,
        "gelu" => match (float()?, args.text(1)?) {
            (x, "none") => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0),
            (x, "tanh") => x * 0.5 * (gelu_tanh(x) + 1.0),
            _ => return None,
        },
        "threshold" => float()?.masked(float()?.le(number(1)?), number(2)?),
        "leaky_relu" => float()?.gt(0.0).choose(float()?, float()? * number(1)?),
        "_prelu_kernel" => float()?.gt(0.0).choose(float()?, float()? * args.float(1)?),
        "hardtanh" if args.number(1)? <= args.number(2)? => float()?.max(number(1)?).min(number(2)?),
        "hardsigmoid" => relu6_of_shifted(float()?) / 6.0,
        // A division would take longer than all the rest. Six sixths round to exactly one.
        "hardswish" => float().map(|x| x * (relu6_of_shifted(x) * (1.0 / 6.0)))?,
        "elu" => {
            let (x, scale) = (float()?, number(2)?);
            x.gt(0.0).choose(x * scale, (x * number(3)?).expm1() * (number(1)? * scale))
        }
        "softplus" => {
            let (x, beta) = (float()?, number(1)?);
            (x * beta).gt(number(2)?).choose(x, (x * beta).exp().log1p() / beta)
        }
        "glu" => {
            let (x, dim) = (float()?, args.dim(1, args.result.sizes.len())?);
            let length = &args.result.sizes[dim];
            let half = |start: &Size| x.slice(dim, start, &Size::ONE, length);
            (length * 2 == x.size(dim)).then(|| half(&Size::ZERO) * sigmoid(half(length)))?
        }
        _ => return None,
    })
}

fn backward<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let operands = || Some((args.float(0)?, args.float(1)?));
    let number = |position| args.beside(position, args.float(1)?);
    Some(match args.name {
        "threshold_backward" => args.float(0)?.masked(args.float(1)?.le(number(2)?), 0.0),
        "sigmoid_backward" => operands().map(|(grad, y)| grad * (1.0 - y) * y)?,
        "tanh_backward" => operands().map(|(grad, y)| grad * (1.0 - y * y))?,
        "silu_backward" => operands().map(|(grad, x)| grad * sigmoid(x) * (x * (1.0 - sigmoid(x)) + 1.0))?,
        "mish_backward" => {
            let (grad, x) = operands()?;
            let t = x.exp().log1p().tanh();
            grad * (t + x * sigmoid(x) * (1.0 - t * t))
        }
        "gelu_backward" => match (operands()?, args.text(2)?) {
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
        "leaky_relu_backward" if !args.flag(3)? || args.number(2)? >= 0.0 => {
            let (grad, x) = operands()?;
            x.gt(0.0).choose(grad, grad * number(2)?)
        }
        "hardtanh_backward" => {
            let (grad, x) = operands()?;
            (x.gt(number(2)?) & x.lt(number(3)?)).choose(grad, 0.0)
        }
        "hardsigmoid_backward" => {
            operands().map(|(grad, x)| (x.gt(-3.0) & x.lt(3.0)).choose(grad * (1.0 / 6.0), 0.0))?
        }
        "hardswish_backward" => {
            let (grad, x) = operands()?;
            x.ge(3.0).choose(grad, grad * (x / 3.0 + 0.5)).masked(x.le(-3.0), 0.0)
        }
        "elu_backward" if !args.flag(4)? => {
            let (grad, x) = (args.float(0)?, args.float(5)?);
            let (alpha, scale, inner) = (args.beside(1, x)?, args.beside(2, x)?, args.beside(3, x)?);
            x.gt(0.0).choose(grad * scale, grad * inner * (alpha * scale) * (x * inner).exp())
        }
        "softplus_backward" => {
            let ((grad, x), beta) = (operands()?, number(2)?);
            let grown = (x * beta).exp();
            (x * beta).gt(number(3)?).choose(grad, grad * grown / (grown + 1.0))
        }
        _ => return None,
    })
}
