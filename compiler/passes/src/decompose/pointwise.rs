//! Arithmetic, comparisons and logic.

use stoker_ir::Operator::*;
use stoker_ir::loops::Unary;
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
use stoker_ir::{Compare, DType};

use super::args::Args;
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    arithmetic(args).or_else(|| function(args)).or_else(|| logic(args)).or_else(|| selection(args))
}

fn pair<'b>(args: &Args<'_, 'b>, dtype: DType) -> Option<(Tensor<'b>, Tensor<'b>)> {
    Some((args.operand(SELF, dtype)?, args.operand(OTHER, dtype)?))
}

/// Eager multiplies and divides half types by a single number without rounding that number first.
fn with_factor<'b>(args: &Args<'_, 'b>, dtype: DType) -> Option<(Tensor<'b>, Tensor<'b>)> {
    let single = args.ty(OTHER).is_none_or(|ty| ty.sizes.is_empty());
    Some((args.operand(SELF, dtype)?, args.operand(OTHER, if single { dtype.computed_as() } else { dtype })?))
}

/// `tensor` times the number that this parameter has, which may not be a float unless the tensor is.
fn scaled<'b>(args: &Args<'_, 'b>, parameter: Parameter, tensor: Tensor<'b>, dtype: DType) -> Option<Tensor<'b>> {
    if args.number(parameter) == Some(1.0) {
        return Some(tensor);
    }
    (dtype.is_float() || args.size(parameter).is_some()).then_some(tensor * args.operand(parameter, dtype)?)
}

fn arithmetic<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let common = || args.common(&[SELF, OTHER]);
    Some(match args.operator {
        AddTensor | AddScalar => {
            let (a, b) = pair(args, common()?)?;
            a + scaled(args, ALPHA, b, common()?)?
        }
        SubTensor | SubScalar | RsubTensor | RsubScalar => {
            if [SELF, OTHER].into_iter().any(|parameter| args.common(&[parameter]) == Some(DType::Bool)) {
                return None;
            }
            let (a, b) = pair(args, common()?)?;
            let (a, b) = if matches!(args.operator, RsubTensor | RsubScalar) { (b, a) } else { (a, b) };
            a - scaled(args, ALPHA, b, common()?)?
        }
        MulTensor | MulScalar => with_factor(args, common()?).map(|(a, b)| a * b)?,
        DropoutBackward => {
            let grad = args.float(GRAD_OUTPUT)?;
            grad * args.tensor(MASK)?.cast(grad.dtype()) * args.beside(SCALE, grad)?
        }
        DivTensor | DivScalar => with_factor(args, args.common_float(&[SELF, OTHER])?).map(|(a, b)| a / b)?,
        DivTensorMode | DivScalarMode => match args.text(ROUNDING_MODE) {
            None => with_factor(args, args.common_float(&[SELF, OTHER])?).map(|(a, b)| a / b)?,
            Some("floor") => floor_divide(args)?,
            Some("trunc") => integer_division(args).map(|(a, b)| a / b)?,
            Some(_) => return None,
        },
        FloorDivide | FloorDivideScalar => floor_divide(args)?,
        FmodTensor | FmodScalar => integer_division(args).map(|(a, b)| a.fmod(b))?,
        RemainderTensor | RemainderScalar | RemainderScalarTensor => {
            let (a, b) = integer_division(args)?;
            let rest = a.fmod(b);
            wrong_sign(rest, b).choose(rest + b, rest)
        }
        PowTensorScalar => power(args, args.operand(SELF, args.common(&[SELF, EXPONENT])?)?)?,
        PowTensorTensor | PowScalar => {
            let dtype = args.common(&[SELF, EXPONENT])?;
            args.operand(SELF, dtype)?.pow(args.operand(EXPONENT, dtype)?)
        }
        Maximum => pair(args, common()?).map(|(a, b)| a.max(b))?,
        Minimum => pair(args, common()?).map(|(a, b)| a.min(b))?,
        Addcmul | Addcdiv => {
            let dtype = args.common(&[SELF, TENSOR1, TENSOR2]).filter(|dtype| dtype.is_float())?;
            let (base, a) = (args.operand(SELF, dtype)?, args.operand(TENSOR1, dtype)?);
            let (a, b) = (scaled(args, VALUE, a, dtype.computed_as())?, args.operand(TENSOR2, dtype)?);
            base + if args.operator == Addcmul { a * b } else { a / b }
        }
        LerpScalar | LerpTensor => {
            let (start, end) = (args.float(SELF)?, args.float(END)?);
            let weight = args.beside(WEIGHT, start)?;
            let near_start = weight.abs().lt(0.5);
            near_start.choose(weight, weight - 1.0) * (end - start) + near_start.choose(start, end)
        }
        _ => return None,
    })
}

fn integer_division<'b>(args: &Args<'_, 'b>) -> Option<(Tensor<'b>, Tensor<'b>)> {
    let (a, b) = pair(args, args.common(&[SELF, OTHER]).filter(|dtype| !dtype.is_float())?)?;
    if args.number(OTHER).is_none_or(|divisor| divisor == 0.0) {
        if !args.options.backend.eager.checks_divisors {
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
    Some(match args.number(EXPONENT) {
        Some(0.0) => args.builder.int(&1.into(), x.dtype()),
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => square() * x,
        _ if !is_float => return None,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => x.rsqrt(),
        Some(-1.0) => 1.0 / x,
        Some(-2.0) => 1.0 / square(),
        _ => x.pow(args.operand(EXPONENT, args.result.dtype)?),
    })
}

fn function<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let float = || args.operand(SELF, args.common_float(&[SELF])?);
    let number = || Some(args.tensor(SELF).filter(|x| x.dtype() != DType::Bool)?.widened());
    let rounded = |op| number().map(|x| if x.dtype().is_float() { x.unary(op) } else { x });
    Some(match args.operator {
        Neg => -number()?,
        Abs => number()?.abs(),
        Sign | Sgn => number().map(|x| x.gt(0.0).cast(x.dtype()) - x.lt(0.0).cast(x.dtype()))?,
        Floor => rounded(Unary::Floor)?,
        Ceil => rounded(Unary::Ceil)?,
        Trunc => rounded(Unary::Trunc)?,
        Round => rounded(Unary::Round)?,
        Frac => args.float(SELF).map(|x| x - x.unary(Unary::Trunc))?,
        Reciprocal => 1.0 / float()?,
        Sqrt => float()?.sqrt(),
        Rsqrt => float()?.rsqrt(),
        Exp => float()?.exp(),
        Expm1 => float()?.expm1(),
        Log => float()?.log(),
        Log1p => float()?.log1p(),
        Sin => float()?.unary(Unary::Sin),
        Cos => float()?.unary(Unary::Cos),
        Tanh => float()?.tanh(),
        Erf => float()?.erf(),
        XlogyTensor | XlogyScalarOther | XlogyScalarSelf => {
            let (x, y) = pair(args, args.common_float(&[SELF, OTHER])?)?;
            (x * y.log().rounded_to(args.result.dtype)).masked(x.equals(0.0) & !y.is_nan(), 0.0)
        }
        _ => return None,
    })
}

fn logic<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let compare = |op: Compare| pair(args, args.common(&[SELF, OTHER])?).map(|(a, b)| a.compare(op, b));
    let bits = || pair(args, args.common(&[SELF, OTHER])?);
    let truth = |parameter| Some(args.tensor(parameter)?.cast(DType::Bool));
    Some(match args.operator {
        EqTensor | EqScalar => compare(Compare::Eq)?,
        NeTensor | NeScalar => compare(Compare::Ne)?,
        LtTensor | LtScalar => compare(Compare::Lt)?,
        LeTensor | LeScalar => compare(Compare::Le)?,
        GtTensor | GtScalar => compare(Compare::Gt)?,
        GeTensor | GeScalar => compare(Compare::Ge)?,
        BitwiseAndTensor | BitwiseAndScalar => bits().map(|(a, b)| a & b)?,
        BitwiseOrTensor | BitwiseOrScalar => bits().map(|(a, b)| a | b)?,
        BitwiseXorTensor | BitwiseXorScalar => bits().map(|(a, b)| a ^ b)?,
        BitwiseNot => !args.tensor(SELF)?,
        LogicalAnd => truth(SELF)? & truth(OTHER)?,
        LogicalOr => truth(SELF)? | truth(OTHER)?,
        LogicalXor => truth(SELF)? ^ truth(OTHER)?,
        LogicalNot => !truth(SELF)?,
        Isnan => args.float(SELF)?.is_nan(),
        Isinf => args.float(SELF)?.abs().equals(f64::INFINITY),
        Isposinf => args.float(SELF)?.equals(f64::INFINITY),
        Isneginf => args.float(SELF)?.equals(f64::NEG_INFINITY),
        _ => return None,
    })
}

fn selection<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let dtype = args.result.dtype;
    let mask = |parameter| args.tensor(parameter).filter(|mask| mask.dtype() == DType::Bool);
    let clamp = |low: Option<Parameter>, high: Option<Parameter>| {
        let given = |parameter: Option<Parameter>| parameter.filter(|parameter| !args.is_none(*parameter));
        let (low, high) = (given(low), given(high));
        let dtype = args.common(&[SELF, low.or(high)?, high.or(low)?]).filter(|dtype| *dtype != DType::Bool)?;
        let x = args.operand(SELF, dtype)?;
        let x = low.map_or(Some(x), |low| Some(x.max(args.operand(low, dtype)?)))?;
        high.map_or(Some(x), |high| Some(x.min(args.operand(high, dtype)?)))
    };
    Some(match args.operator {
        Where => mask(CONDITION)?.choose(args.exactly_as(SELF, dtype)?, args.exactly_as(OTHER, dtype)?),
        MaskedFillScalar => args.tensor(SELF)?.masked(mask(MASK)?, args.exactly_as(VALUE, dtype)?),
        MaskedFillTensor if args.ty(VALUE)?.sizes.is_empty() && args.ty(VALUE)?.dtype == dtype => {
            args.tensor(SELF)?.masked(mask(MASK)?, args.tensor(VALUE)?)
        }
        Clamp | ClampTensor => clamp(Some(MIN), Some(MAX))?,
        ClampMin | ClampMinTensor => clamp(Some(MIN), None)?,
        ClampMax | ClampMaxTensor => clamp(None, Some(MAX))?,
        Tril | Triu => {
            let x = args.tensor(SELF)?;
            let rows = x.rank().checked_sub(2)?;
            let diagonal =
                args.size(DIAGONAL).filter(|size| size.as_const().is_none_or(|k| k.unsigned_abs() < 1 << 40))?;
            let (column, edge) = (x.positions(rows + 1), x.positions(rows) + diagonal);
            if args.operator == Tril { column.le(edge) } else { column.ge(edge) }.choose(x, 0.0)
        }
        _ => return None,
    })
}
