//! Python numbers that change from call to call, or get their value while a graph runs.

mod arithmetic;
mod facts;
mod late;
mod node;
mod substitute;
mod symbols;

use stoker_ir::size::Atom;
use stoker_ir::{Compare, Cond, Real, Size};

pub use arithmetic::arithmetic;
pub use facts::solve;
pub use late::Scope;
pub use node::{from_python, to_python};
pub use substitute::{Replacements, Substitute};
pub use symbols::Symbols;

#[derive(Clone, Debug, PartialEq)]
pub enum Number {
    Int(Size),
    Real(Real),
    Bool(Cond),
}

impl Number {
    pub fn is_const(&self) -> bool {
        matches!(self, Number::Int(Size::Const(_)) | Number::Real(Real::Const(_)) | Number::Bool(Cond::Const(_)))
    }

    /// Whether more may be built on it. A loop could otherwise double an expression at every turn.
    pub fn is_small(&self) -> bool {
        const MOST_ATOMS: usize = 24;
        const MOST_OPERATIONS: usize = 256;
        match self {
            Number::Int(size) => atoms(size) <= MOST_ATOMS,
            Number::Real(real) => real_operations(real) <= MOST_OPERATIONS,
            Number::Bool(cond) => operations(cond) <= MOST_OPERATIONS,
        }
    }

    /// Python's `bool`.
    pub fn truth(&self) -> Cond {
        match self {
            Number::Int(size) => ne(size, 0),
            Number::Real(real) => Cond::Reals(Compare::Ne, real.clone(), 0.0.into()),
            Number::Bool(cond) => cond.clone(),
        }
    }
}

fn atoms(size: &Size) -> usize {
    let Size::Sum(terms) = size else { return 0 };
    let inside = |atom: &Atom| match atom {
        Atom::Sym(_) => 0,
        Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => atoms(a) + atoms(b),
    };
    terms.iter().flat_map(|term| &term.factors).map(|atom| 1 + inside(atom)).sum()
}

fn real_operations(real: &Real) -> usize {
    1 + match real {
        Real::Const(_) | Real::Sym(_) => 0,
        Real::FromInt(size) => atoms(size),
        Real::Unary(_, operand) => real_operations(operand),
        Real::Binary(_, left, right) => real_operations(left) + real_operations(right),
    }
}

fn operations(cond: &Cond) -> usize {
    1 + match cond {
        Cond::Const(_) => 0,
        Cond::Ints(_, left, right) => atoms(left) + atoms(right),
        Cond::Reals(_, left, right) => real_operations(left) + real_operations(right),
        Cond::Not(cond) => operations(cond),
        Cond::All(conds) | Cond::Any(conds) => conds.iter().map(operations).sum(),
    }
}

macro_rules! comparisons {
    ($($name:ident $compare:ident),*) => {$(
        pub fn $name(left: impl Into<Size>, right: impl Into<Size>) -> Cond {
            Cond::Ints(Compare::$compare, left.into(), right.into())
        }
    )*};
}
comparisons!(eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge);

pub fn not(cond: Cond) -> Cond {
    match cond {
        Cond::Const(value) => Cond::Const(!value),
        Cond::Not(inner) => *inner,
        Cond::Ints(Compare::Eq, a, b) => ne(a, b),
        Cond::Ints(Compare::Ne, a, b) => eq(a, b),
        Cond::Ints(Compare::Lt, a, b) => ge(a, b),
        Cond::Ints(Compare::Le, a, b) => gt(a, b),
        Cond::Ints(Compare::Gt, a, b) => le(a, b),
        Cond::Ints(Compare::Ge, a, b) => lt(a, b),
        Cond::All(conds) => Cond::Any(conds.into_iter().map(not).collect()),
        Cond::Any(conds) => Cond::All(conds.into_iter().map(not).collect()),
        // NaN fails both a comparison and its opposite.
        Cond::Reals(..) => Cond::Not(Box::new(cond)),
    }
}
