//! Python's arithmetic on symbolic numbers.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_ir::scalar::{RealBinary, RealUnary};
use stoker_ir::{Compare, Cond, Real, Size};

use super::{Number, Symbols, eq, from_python, ge, le, ne, not, to_python};
use crate::{Failure, Obj};

/// The highest power that is multiplied out.
const LARGEST_EXPONENT: i64 = 8;

/// Applies a function of `operator`, `math` or `builtins`. What has no symbolic form, errors included, is left to
/// Python on the specialised operands.
pub fn arithmetic<'py>(symbols: &Symbols, name: &str, operands: &[Obj<'py>]) -> Result<Obj<'py>, Failure> {
    let py = operands.first().ok_or_else(|| Failure::Fault(format!("`{name}` needs operands")))?.py();
    let numbers: Vec<Option<Number>> =
        operands.iter().map(|operand| from_python(symbols, operand).map(|n| symbols.simplify(&n))).collect();
    if let Some(numbers) = numbers.iter().cloned().collect::<Option<Vec<Number>>>()
        && !numbers.iter().all(Number::is_const)
        && numbers.iter().all(Number::is_small)
        && let Some(result) = apply(symbols, name, &numbers, Overflow::Checked)
    {
        return Ok(to_python(py, symbols, &result)?);
    }
    let mut plain = Vec::new();
    for (operand, number) in operands.iter().zip(numbers) {
        plain.push(match number {
            Some(number) => to_python(py, symbols, &symbols.specialise(&number)?)?,
            None => operand.clone(),
        });
    }
    let module = match name {
        _ if name.starts_with("math.") => "math",
        "int" | "float" | "bool" | "min" | "max" | "round" | "divmod" | "complex" => "builtins",
        _ if py.import("operator")?.hasattr(name)? => "operator",
        _ => "math",
    };
    py.import(module)?
        .getattr(name.trim_start_matches("math."))?
        .call1(PyTuple::new(py, plain)?)
        .map_err(Failure::Raised)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    /// Python's ints never wrap around, so results are guarded to fit.
    Checked,
    /// For torch's own arithmetic on sizes, which is 64-bit too.
    Ignored,
}

pub fn apply(symbols: &Symbols, name: &str, operands: &[Number], overflow: Overflow) -> Option<Number> {
    let math = Math { symbols, overflow };
    match operands {
        [operand] => math.unary(name, operand),
        [left, right] => math.binary(name, left, right),
        [first, rest @ ..] if matches!(name, "min" | "max") => {
            rest.iter().try_fold(first.clone(), |best, next| math.binary(name, &best, next))
        }
        _ => None,
    }
}

struct Math<'a> {
    symbols: &'a Symbols,
    overflow: Overflow,
}

impl Math<'_> {
    fn int(&self, number: &Number) -> Option<Size> {
        match number {
            Number::Int(size) => Some(size.clone()),
            Number::Real(_) => None,
            Number::Bool(Cond::Ints(Compare::Ne, flag, Size::Const(0)))
                if self.symbols.prove(&Cond::All(vec![ge(flag, 0), le(flag, 1)])) == Some(true) =>
            {
                Some(flag.clone())
            }
            Number::Bool(cond) => self.symbols.decide(cond).map(|value| i64::from(value).into()),
        }
    }

    fn real(&self, number: &Number) -> Option<Real> {
        match number {
            Number::Real(real) => Some(real.clone()),
            _ => self.int(number).map(|size| size.as_const().map_or(Real::FromInt(size), |n| (n as f64).into())),
        }
    }

    fn expect(&self, compare: Compare, real: &Real, bound: f64) -> Option<()> {
        self.symbols.expect(match real {
            Real::FromInt(size) if bound == 0.0 => Cond::Ints(compare, size.clone(), Size::ZERO),
            _ => Cond::Reals(compare, real.clone(), bound.into()),
        })
    }

    fn expect_finite(&self, real: Real) -> Option<Number> {
        self.expect(Compare::Lt, &unary(RealUnary::Abs, &real), f64::INFINITY)?;
        Some(Number::Real(real))
    }

    /// Guards that `left op right` fits, unless the operands' ranges show it.
    fn expect_to_fit(&self, op: RealBinary, left: &Size, right: &Size) -> Option<()> {
        if self.overflow == Overflow::Ignored {
            return Some(());
        }
        let fits =
            |a: i128, b: i128| if op == RealBinary::Mul { a.saturating_mul(b) } else { a + b } <= i64::MAX.into();
        // A coefficient may overflow though the value does not, as when a symbol is zero.
        let weight = |size: &Size| size.terms().iter().map(|term| i128::from(term.coefficient).abs()).sum();
        if !fits(weight(left), weight(right)) {
            return None;
        }
        if fits(self.symbols.magnitude(left), self.symbols.magnitude(right)) {
            return Some(());
        }
        let estimate = binary(op, &Real::FromInt(left.clone()), &Real::FromInt(right.clone()));
        self.expect(Compare::Lt, &unary(RealUnary::Abs, &estimate), 2f64.powi(62))
    }

    fn product(&self, left: &Size, right: &Size) -> Option<Size> {
        self.expect_to_fit(RealBinary::Mul, left, right)?;
        Some(left * right)
    }

    /// A float that is one rounding away from a fraction of small ints, so that its floor is the fraction's.
    fn fraction(&self, real: &Real) -> Option<(Size, Size)> {
        let exact = |real: &Real| match real {
            Real::FromInt(size) => {
                self.symbols.expect(Cond::All(vec![ge(size, -1 << 40), le(size, 1 << 40)])).map(|()| (size.clone(), 1))
            }
            Real::Const(value) if value.get().abs() < 4096.0 => {
                let scale =
                    (0..=10).map(|bits| 1 << bits).find(|scale| (value.get() * *scale as f64).fract() == 0.0)?;
                Some((Size::Const((value.get() * scale as f64) as i64), scale))
            }
            _ => None,
        };
        match real {
            Real::Binary(RealBinary::Div, left, right) => {
                let ((a, a_scale), (b, b_scale)) = (exact(left)?, exact(right)?);
                self.symbols.holds(ge(&b, 1)).then(|| (a * b_scale, b * a_scale))
            }
            Real::Binary(RealBinary::Mul, left, right) => {
                let ((a, a_scale), (b, b_scale)) = (exact(left)?, exact(right)?);
                let small = |size: &Size| size.as_const().is_some_and(|value| value.abs() < 4096);
                (small(&a) || small(&b)).then(|| (a * b, Size::Const(a_scale * b_scale)))
            }
            _ => exact(real).map(|(size, scale)| (size, scale.into())),
        }
    }

    fn rounded(&self, name: &str, real: &Real) -> Option<Number> {
        let whole = match name {
            "floor" => unary(RealUnary::Floor, real),
            "ceil" => unary(RealUnary::Ceil, real),
            "round" => unary(RealUnary::Round, real),
            _ => real.clone(),
        };
        (!self.symbols.is_late(&Number::Real(real.clone()))).then_some(())?;
        self.expect(Compare::Lt, &unary(RealUnary::Abs, real), 2f64.powi(61))?;
        self.symbols.whole_part(&whole).map(|sym| Number::Int(sym.into()))
    }

    fn unary(&self, name: &str, operand: &Number) -> Option<Number> {
        let function = |op| self.real(operand).map(|real| unary(op, &real));
        match (name, operand) {
            ("bool" | "truth", _) => Some(Number::Bool(operand.truth())),
            ("not_", _) => Some(Number::Bool(not(operand.truth()))),
            ("float", _) | ("pos", Number::Real(_)) => self.real(operand).map(Number::Real),
            ("sqrt", _) => {
                self.expect(Compare::Ge, &self.real(operand)?, 0.0)?;
                function(RealUnary::Sqrt).map(Number::Real)
            }
            ("log", _) => self.expect_finite(function(RealUnary::Log)?),
            ("log2", _) => self.expect_finite(function(RealUnary::Log2)?),
            ("log10", _) => self.expect_finite(function(RealUnary::Log10)?),
            ("log1p", _) => self.expect_finite(function(RealUnary::Log1p)?),
            ("expm1", _) => self.expect_finite(function(RealUnary::Expm1)?),
            ("tan", _) => self.expect_finite(function(RealUnary::Tan)?),
            ("tanh", _) => function(RealUnary::Tanh).map(Number::Real),
            ("atan", _) => function(RealUnary::Atan).map(Number::Real),
            ("exp", _) => self.expect_finite(function(RealUnary::Exp)?),
            ("sin", _) => self.expect_finite(function(RealUnary::Sin)?),
            ("cos", _) => self.expect_finite(function(RealUnary::Cos)?),
            ("fabs", _) | ("abs", Number::Real(_)) => function(RealUnary::Abs).map(Number::Real),
            ("neg", Number::Real(_)) => function(RealUnary::Neg).map(Number::Real),
            ("isnan", _) => self.real(operand).map(|real| Number::Bool(Cond::Reals(Compare::Ne, real.clone(), real))),
            ("isinf" | "isfinite", _) => {
                let compare = if name == "isinf" { Compare::Eq } else { Compare::Lt };
                Some(Number::Bool(Cond::Reals(compare, function(RealUnary::Abs)?, f64::INFINITY.into())))
            }
            ("floor" | "ceil" | "trunc" | "int", Number::Real(real)) => {
                let Some((top, bottom)) = self.fraction(real) else { return self.rounded(name, real) };
                let down = name == "floor" || (name != "ceil" && self.symbols.decide(&ge(&top, 0))?);
                Some(Number::Int(if down { top.floor_div(&bottom) } else { top.ceil_div(&bottom) }))
            }
            ("round", Number::Real(real)) => self.rounded(name, real),
            ("pos" | "int" | "index" | "floor" | "ceil" | "trunc" | "round", _) => self.int(operand).map(Number::Int),
            ("neg", _) => self.int(operand).map(|size| Number::Int(-size)),
            ("invert" | "inv", _) => self.int(operand).map(|size| Number::Int(-size - 1)),
            ("abs", _) => self.int(operand).map(|size| Number::Int(self.extreme("max", &size, &-&size))),
            _ => None,
        }
    }

    fn extreme(&self, name: &str, left: &Size, right: &Size) -> Size {
        let ordered = |low, high| self.symbols.prove(&le(low, high)) == Some(true);
        let (low, high) = match (ordered(left, right), ordered(right, left)) {
            (true, _) => (left.clone(), right.clone()),
            (_, true) => (right.clone(), left.clone()),
            _ => (left.minimum(right), left.maximum(right)),
        };
        if name == "min" { low } else { high }
    }

    fn binary(&self, name: &str, left: &Number, right: &Number) -> Option<Number> {
        let is_real = |number: &Number| matches!(number, Number::Real(_));
        if matches!(name, "min" | "max") && std::mem::discriminant(left) != std::mem::discriminant(right)
            || matches!((name, left), ("min" | "max", Number::Bool(_)))
        {
            // The result has the winner's type.
            let wins = self.binary(if name == "min" { "lt" } else { "gt" }, right, left)?.truth();
            return Some(if self.symbols.decide(&wins)? { right } else { left }.clone());
        }
        match (name, left, right) {
            ("math.pow", ..) => self.on_reals("pow", &self.real(left)?, &self.real(right)?),
            ("and_", Number::Bool(a), Number::Bool(b)) => Some(Number::Bool(Cond::All(vec![a.clone(), b.clone()]))),
            ("or_", Number::Bool(a), Number::Bool(b)) => Some(Number::Bool(Cond::Any(vec![a.clone(), b.clone()]))),
            ("xor", Number::Bool(_), Number::Bool(_)) => self.binary("ne", left, right),
            _ if is_real(left) || is_real(right) || name == "truediv" => {
                if comparison(name).is_some() || name == "truediv" && !is_real(left) && !is_real(right) {
                    // Python does these on the exact ints.
                    for size in [left, right].into_iter().filter_map(|number| self.int(number)) {
                        self.symbols.expect(Cond::All(vec![ge(&size, -1 << 53), le(&size, 1 << 53)]))?;
                    }
                }
                self.on_reals(name, &self.real(left)?, &self.real(right)?)
            }
            _ => self.on_ints(name, &self.int(left)?, &self.int(right)?),
        }
    }

    fn on_ints(&self, name: &str, left: &Size, right: &Size) -> Option<Number> {
        if let Some(compare) = comparison(name) {
            return Some(Number::Bool(Cond::Ints(compare, left.clone(), right.clone())));
        }
        let power_of_two = || right.as_const().filter(|bits| (0..62).contains(bits)).map(|bits| Size::Const(1 << bits));
        Some(Number::Int(match name {
            "add" => self.expect_to_fit(RealBinary::Add, left, right).map(|()| left + right)?,
            "sub" => self.expect_to_fit(RealBinary::Sub, left, right).map(|()| left - right)?,
            "mul" => self.product(left, right)?,
            "floordiv" | "mod" => {
                self.symbols.expect(ne(right, 0))?;
                let divides = self.symbols.prove(&eq(left.modulo(right), 0)) == Some(true);
                match name {
                    "floordiv" => left.floor_div(right),
                    _ if divides => Size::ZERO,
                    _ => left.modulo(right),
                }
            }
            "min" | "max" => self.extreme(name, left, right),
            "lshift" => self.product(left, &power_of_two()?)?,
            "rshift" => left.floor_div(&power_of_two()?),
            "and_" => {
                let mask = right.as_const().filter(|mask| (0..1 << 62).contains(mask) && mask & (mask + 1) == 0)?;
                left.modulo(&Size::Const(mask + 1))
            }
            "pow" => match right.as_const()? {
                exponent @ 0..=LARGEST_EXPONENT => {
                    (0..exponent).try_fold(Size::ONE, |power, _| self.product(&power, left))?
                }
                exponent @ ..0 => return self.on_reals(name, &Real::FromInt(left.clone()), &(exponent as f64).into()),
                _ => return None,
            },
            _ => return None,
        }))
    }

    fn on_reals(&self, name: &str, left: &Real, right: &Real) -> Option<Number> {
        if let Some(compare) = comparison(name) {
            return Some(Number::Bool(Cond::Reals(compare, left.clone(), right.clone())));
        }
        let op = match name {
            "add" => RealBinary::Add,
            "sub" => RealBinary::Sub,
            "mul" => RealBinary::Mul,
            "min" => RealBinary::Min,
            "max" => RealBinary::Max,
            "truediv" => self.expect(Compare::Ne, right, 0.0).map(|()| RealBinary::Div)?,
            // Where Python would raise or give a complex number, C gives an infinity or a NaN.
            "pow" => return self.expect_finite(binary(RealBinary::Pow, left, right)),
            _ => return None,
        };
        Some(Number::Real(binary(op, left, right)))
    }
}

fn comparison(name: &str) -> Option<Compare> {
    Some(match name {
        "eq" => Compare::Eq,
        "ne" => Compare::Ne,
        "lt" => Compare::Lt,
        "le" => Compare::Le,
        "gt" => Compare::Gt,
        "ge" => Compare::Ge,
        _ => return None,
    })
}

fn unary(op: RealUnary, operand: &Real) -> Real {
    Real::Unary(op, Box::new(operand.clone()))
}

fn binary(op: RealBinary, left: &Real, right: &Real) -> Real {
    Real::Binary(op, Box::new(left.clone()), Box::new(right.clone()))
}
