//! Arithmetic, comparisons and logic.

use stoker_ir::loops::Unary;
use stoker_ir::{Compare, DType};

use super::args::Args;
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    arithmetic(args).or_else(|| function(args)).or_else(|| logic(args)).or_else(|| selection(args))
}

fn pair<'b>(args: &Args<'_, 'b>, dtype: DType) -> Option<(Tensor<'b>, Tensor<'b>)> {
    Some((args.operand(0, dtype)?, args.operand(1, dtype)?))
}

/// Eager multiplies and divides half types by a single number without rounding that number first.
fn with_factor<'b>(args: &Args<'_, 'b>, dtype: DType) -> Option<(Tensor<'b>, Tensor<'b>)> {
    let single = args.ty(1).is_none_or(|ty| ty.sizes.is_empty());
    Some((args.operand(0, dtype)?, args.operand(1, if single { dtype.computed_as() } else { dtype })?))
}

/// `tensor` times the number at this position, which may not be a float unless the tensor is.
fn scaled<'b>(args: &Args<'_, 'b>, position: usize, tensor: Tensor<'b>, dtype: DType) -> Option<Tensor<'b>> {
    if args.number(position) == Some(1.0) {
        return Some(tensor);
    }
    (dtype.is_float() || args.size(position).is_some()).then_some(tensor * args.operand(position, dtype)?)
}

fn arithmetic<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let common = || args.common(&[0, 1]);
    Some(match args.name {
        "add.Tensor" | "add.Scalar" => {
            let (a, b) = pair(args, common()?)?;
            a + scaled(args, 2, b, common()?)?
        }
        "sub.Tensor" | "sub.Scalar" | "rsub.Tensor" | "rsub.Scalar" => {
            if (0..2).any(|position| args.common(&[position]) == Some(DType::Bool)) {
                return None;
            }
            let (a, b) = pair(args, common()?)?;
            let (a, b) = if args.name.starts_with('r') { (b, a) } else { (a, b) };
            a - scaled(args, 2, b, common()?)?
        }
        "mul.Tensor" | "mul.Scalar" => with_factor(args, common()?).map(|(a, b)| a * b)?,
        "native_dropout_backward" => {
            let grad = args.float(0)?;
            grad * args.tensor(1)?.cast(grad.dtype()) * args.beside(2, grad)?
        }
        "div.Tensor" | "div.Scalar" => with_factor(args, args.common_float(&[0, 1])?).map(|(a, b)| a / b)?,
        "div.Tensor_mode" | "div.Scalar_mode" => match args.text(2) {
            None => with_factor(args, args.common_float(&[0, 1])?).map(|(a, b)| a / b)?,
            Some("floor") => floor_divide(args)?,
            Some("trunc") => integer_division(args).map(|(a, b)| a / b)?,
            Some(_) => return None,
        },
        "floor_divide" | "floor_divide.Scalar" => floor_divide(args)?,
        "fmod.Tensor" | "fmod.Scalar" => integer_division(args).map(|(a, b)| a.fmod(b))?,
        "remainder.Tensor" | "remainder.Scalar" | "remainder.Scalar_Tensor" => {
            let (a, b) = integer_division(args)?;
            let rest = a.fmod(b);
            wrong_sign(rest, b).choose(rest + b, rest)
        }
        "pow.Tensor_Scalar" => power(args, args.operand(0, common()?)?)?,
        "pow.Tensor_Tensor" | "pow.Scalar" => pair(args, common()?).map(|(a, b)| a.pow(b))?,
        "maximum" => pair(args, common()?).map(|(a, b)| a.max(b))?,
        "minimum" => pair(args, common()?).map(|(a, b)| a.min(b))?,
        "addcmul" | "addcdiv" => {
            let dtype = args.common(&[0, 1, 2]).filter(|dtype| dtype.is_float())?;
            let (base, a) = pair(args, dtype)?;
            let (a, b) = (scaled(args, 3, a, dtype.computed_as())?, args.operand(2, dtype)?);
            base + if args.name == "addcmul" { a * b } else { a / b }
        }
        "lerp.Scalar" | "lerp.Tensor" => {
            let (start, end) = (args.float(0)?, args.float(1)?);
            let weight = args.beside(2, start)?;
            let near_start = weight.abs().lt(0.5);
            near_start.choose(weight, weight - 1.0) * (end - start) + near_start.choose(start, end)
        }
        _ => return None,
    })
}

fn integer_division<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Tensor<'b>)> {
    let (a, b) = pair(args, args.common(&[0, 1]).filter(|dtype| !dtype.is_float())?)?;
    if args.number(1).is_none_or(|divisor| divisor == 0.0) {
        // On a GPU eager does not fail, and its result is the hardware's.
        if args.builder.facts.on_gpu() {
            return None;
        }
        args.check(b.differs(0.0));
    }
    Some((a, b))
}

/// Whether a remainder that rounded towards zero differs from the one that rounds down.
fn wrong_sign<'b>(rest: Tensor<'b>, divisor: Tensor<'b>) -> Tensor<'b> {
    rest.differs(0.0) & (rest.lt(0.0) ^ divisor.lt(0.0))
}

fn floor_divide<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (a, b) = integer_division(args)?;
    Some(a / b - wrong_sign(a.fmod(b), b).cast(a.dtype()))
}

fn power<'b>(args: &Args<'_, 'b>, x: Tensor<'b>) -> Option<Tensor<'b>> {
    let is_float = x.dtype().is_float();
    // Eager rounds the square on the way in bfloat16, but not in float16.
    let square = || if args.result.dtype == DType::BF16 { (x * x).rounded_to(DType::BF16) } else { x * x };
    Some(match args.number(1) {
        Some(0.0) => args.builder.int(&1.into(), x.dtype()),
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => square() * x,
        _ if !is_float => return None,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => x.rsqrt(),
        Some(-1.0) => 1.0 / x,
        Some(-2.0) => 1.0 / square(),
        _ => x.pow(args.operand(1, args.result.dtype)?),
    })
}

fn function<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let float = || args.operand(0, args.common_float(&[0])?);
    let number = || Some(args.tensor(0).filter(|x| x.dtype() != DType::Bool)?.widened());
    let rounded = |op| number().map(|x| if x.dtype().is_float() { x.unary(op) } else { x });
    Some(match args.name {
        "neg" => -number()?,
        "abs" => number()?.abs(),
        "sign" | "sgn" => number().map(|x| x.gt(0.0).cast(x.dtype()) - x.lt(0.0).cast(x.dtype()))?,
        "floor" => rounded(Unary::Floor)?,
        "ceil" => rounded(Unary::Ceil)?,
        "trunc" => rounded(Unary::Trunc)?,
        "round" => rounded(Unary::Round)?,
        "frac" => args.float(0).map(|x| x - x.unary(Unary::Trunc))?,
        "reciprocal" => 1.0 / float()?,
        "sqrt" => float()?.sqrt(),
        "rsqrt" => float()?.rsqrt(),
        "exp" => float()?.exp(),
        "expm1" => float()?.expm1(),
        "log" => float()?.log(),
        "log1p" => float()?.log1p(),
        "sin" => float()?.unary(Unary::Sin),
        "cos" => float()?.unary(Unary::Cos),
        "tanh" => float()?.tanh(),
        "erf" => float()?.erf(),
        "xlogy.Tensor" | "xlogy.Scalar_Other" | "xlogy.Scalar_Self" => {
            let (x, y) = pair(args, args.common_float(&[0, 1])?)?;
            (x * y.log().rounded_to(args.result.dtype)).masked(x.equals(0.0) & !y.is_nan(), 0.0)
        }
        _ => return None,
    })
}

fn logic<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let compare = |op: Compare| pair(args, args.common(&[0, 1])?).map(|(a, b)| a.compare(op, b));
    let bits = || pair(args, args.common(&[0, 1])?);
    let truth = |position| Some(args.tensor(position)?.cast(DType::Bool));
    Some(match args.name {
        "eq.Tensor" | "eq.Scalar" => compare(Compare::Eq)?,
        "ne.Tensor" | "ne.Scalar" => compare(Compare::Ne)?,
        "lt.Tensor" | "lt.Scalar" => compare(Compare::Lt)?,
        "le.Tensor" | "le.Scalar" => compare(Compare::Le)?,
        "gt.Tensor" | "gt.Scalar" => compare(Compare::Gt)?,
        "ge.Tensor" | "ge.Scalar" => compare(Compare::Ge)?,
        "bitwise_and.Tensor" | "bitwise_and.Scalar" => bits().map(|(a, b)| a & b)?,
        "bitwise_or.Tensor" | "bitwise_or.Scalar" => bits().map(|(a, b)| a | b)?,
        "bitwise_xor.Tensor" | "bitwise_xor.Scalar" => bits().map(|(a, b)| a ^ b)?,
        "bitwise_not" => !args.tensor(0)?,
        "logical_and" => truth(0)? & truth(1)?,
        "logical_or" => truth(0)? | truth(1)?,
        "logical_xor" => truth(0)? ^ truth(1)?,
        "logical_not" => !truth(0)?,
        "isnan" => args.float(0)?.is_nan(),
        "isinf" => args.float(0)?.abs().equals(f64::INFINITY),
        "isposinf" => args.float(0)?.equals(f64::INFINITY),
        "isneginf" => args.float(0)?.equals(f64::NEG_INFINITY),
        _ => return None,
    })
}

fn selection<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let dtype = args.result.dtype;
    let mask = |position| args.tensor(position).filter(|mask| mask.dtype() == DType::Bool);
    let clamp = |low: Option<usize>, high: Option<usize>| {
        let given = |position: Option<usize>| position.filter(|position| !args.is_none(*position));
        let (low, high) = (given(low), given(high));
        let dtype = args.common(&[0, low.or(high)?, high.or(low)?]).filter(|dtype| *dtype != DType::Bool)?;
        let x = args.operand(0, dtype)?;
        let x = low.map_or(Some(x), |low| Some(x.max(args.operand(low, dtype)?)))?;
        high.map_or(Some(x), |high| Some(x.min(args.operand(high, dtype)?)))
    };
    Some(match args.name {
        "where.self" => mask(0)?.choose(args.exactly_as(1, dtype)?, args.exactly_as(2, dtype)?),
        "masked_fill.Scalar" => args.tensor(0)?.masked(mask(1)?, args.exactly_as(2, dtype)?),
        "masked_fill.Tensor" if args.ty(2)?.sizes.is_empty() && args.ty(2)?.dtype == dtype => {
            args.tensor(0)?.masked(mask(1)?, args.tensor(2)?)
        }
        "clamp" | "clamp.Tensor" => clamp(Some(1), Some(2))?,
        "clamp_min" | "clamp_min.Tensor" => clamp(Some(1), None)?,
        "clamp_max" | "clamp_max.Tensor" => clamp(None, Some(1))?,
        "tril" | "triu" => {
            let x = args.tensor(0)?;
            let rows = x.rank().checked_sub(2)?;
            let diagonal = args.size(1).filter(|size| size.as_const().is_none_or(|k| k.unsigned_abs() < 1 << 40))?;
            let (column, edge) = (x.positions(rows + 1), x.positions(rows) + diagonal);
            if args.name == "tril" { column.le(edge) } else { column.ge(edge) }.choose(x, 0.0)
        }
        _ => return None,
    })
}
