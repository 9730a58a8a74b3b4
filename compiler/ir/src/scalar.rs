//! Python floats and conditions that are known only at run time.

use std::fmt;

use bincode::{Decode, Encode};

use crate::Size;

crate::index_type!(
    /// A float known only at run time.
    RealSym, "r"
);

/// A double compared by its bits, so that `-0.0` differs from `0.0` and NaN equals itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Float(u64);

impl Float {
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl From<f64> for Float {
    fn from(value: f64) -> Float {
        Float(value.to_bits())
    }
}

impl fmt::Debug for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// The values of a plan's symbols during one call, by their numbers.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Bindings {
    pub ints: Vec<i64>,
    pub reals: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum RealUnary {
    Neg,
    Abs,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Floor,
    Ceil,
    /// To the even neighbour, from half way.
    Round,
    Log2,
    Log10,
    Log1p,
    Expm1,
    Tan,
    Tanh,
    Atan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum RealBinary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
}

/// Double-precision arithmetic, evaluated in the order written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Real {
    Const(Float),
    Sym(RealSym),
    FromInt(Size),
    Unary(RealUnary, Box<Real>),
    Binary(RealBinary, Box<Real>, Box<Real>),
}

impl Real {
    pub fn eval(&self, bindings: &Bindings) -> f64 {
        match self {
            Real::Const(value) => value.get(),
            Real::Sym(sym) => bindings.reals[sym.index()],
            Real::FromInt(size) => size.eval(&bindings.ints) as f64,
            Real::Unary(op, operand) => {
                let x = operand.eval(bindings);
                match op {
                    RealUnary::Neg => -x,
                    RealUnary::Abs => x.abs(),
                    RealUnary::Sqrt => x.sqrt(),
                    RealUnary::Exp => x.exp(),
                    RealUnary::Log => x.ln(),
                    RealUnary::Sin => x.sin(),
                    RealUnary::Cos => x.cos(),
                    RealUnary::Floor => x.floor(),
                    RealUnary::Ceil => x.ceil(),
                    RealUnary::Round => x.round_ties_even(),
                    RealUnary::Log2 => x.log2(),
                    RealUnary::Log10 => x.log10(),
                    RealUnary::Log1p => x.ln_1p(),
                    RealUnary::Expm1 => x.exp_m1(),
                    RealUnary::Tan => x.tan(),
                    RealUnary::Tanh => x.tanh(),
                    RealUnary::Atan => x.atan(),
                }
            }
            Real::Binary(op, left, right) => {
                let (a, b) = (left.eval(bindings), right.eval(bindings));
                match op {
                    RealBinary::Add => a + b,
                    RealBinary::Sub => a - b,
                    RealBinary::Mul => a * b,
                    RealBinary::Div => a / b,
                    RealBinary::Pow => a.powf(b),
                    RealBinary::Min => {
                        if b < a {
                            b
                        } else {
                            a
                        }
                    }
                    RealBinary::Max => {
                        if b > a {
                            b
                        } else {
                            a
                        }
                    }
                }
            }
        }
    }
}

impl From<f64> for Real {
    fn from(value: f64) -> Real {
        Real::Const(value.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Compare {
    pub fn holds<T: PartialOrd>(self, left: T, right: T) -> bool {
        match self {
            Compare::Eq => left == right,
            Compare::Ne => left != right,
            Compare::Lt => left < right,
            Compare::Le => left <= right,
            Compare::Gt => left > right,
            Compare::Ge => left >= right,
        }
    }

    /// As Python's `operator` module and the kernels' C helpers call it.
    pub fn name(self) -> &'static str {
        match self {
            Compare::Eq => "eq",
            Compare::Ne => "ne",
            Compare::Lt => "lt",
            Compare::Le => "le",
            Compare::Gt => "gt",
            Compare::Ge => "ge",
        }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Compare::Eq => "==",
            Compare::Ne => "!=",
            Compare::Lt => "<",
            Compare::Le => "<=",
            Compare::Gt => ">",
            Compare::Ge => ">=",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Cond {
    Const(bool),
    Ints(Compare, Size, Size),
    Reals(Compare, Real, Real),
    Not(Box<Cond>),
    All(Vec<Cond>),
    Any(Vec<Cond>),
}

impl Cond {
    pub fn eval(&self, bindings: &Bindings) -> bool {
        match self {
            Cond::Const(value) => *value,
            Cond::Ints(compare, a, b) => compare.holds(a.eval(&bindings.ints), b.eval(&bindings.ints)),
            Cond::Reals(compare, a, b) => compare.holds(a.eval(bindings), b.eval(bindings)),
            Cond::Not(cond) => !cond.eval(bindings),
            Cond::All(conds) => conds.iter().all(|cond| cond.eval(bindings)),
            Cond::Any(conds) => conds.iter().any(|cond| cond.eval(bindings)),
        }
    }
}

impl fmt::Display for Cond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |conds: &[Cond], word| conds.iter().map(Cond::to_string).collect::<Vec<_>>().join(word);
        match self {
            Cond::Const(value) => write!(f, "{value}"),
            Cond::Ints(compare, a, b) => write!(f, "{a} {} {b}", compare.symbol()),
            Cond::Reals(compare, a, b) => write!(f, "{a:?} {} {b:?}", compare.symbol()),
            Cond::Not(cond) => write!(f, "not ({cond})"),
            Cond::All(conds) => write!(f, "({})", joined(conds, " and ")),
            Cond::Any(conds) => write!(f, "({})", joined(conds, " or ")),
        }
    }
}
