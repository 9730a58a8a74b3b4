//! Rewrites the sizes inside anything that holds some.

use rustc_hash::FxHashMap;
use stoker_ir::graph::{Arg, Op, View};
use stoker_ir::{Cond, Real, RealSym, Size, Sym, TensorType};

use super::Number;

/// What symbols are known to equal. No replacement mentions a replaced symbol.
#[derive(Clone, Default)]
pub struct Replacements {
    ints: FxHashMap<Sym, Size>,
    pub reals: FxHashMap<RealSym, f64>,
}

impl Replacements {
    pub fn is_empty(&self) -> bool {
        self.ints.is_empty() && self.reals.is_empty()
    }

    pub fn insert(&mut self, sym: Sym, value: &Size) {
        for known in self.ints.values_mut() {
            *known = known.substitute(&mut |other| if other == sym { value.clone() } else { other.into() });
        }
        self.ints.insert(sym, value.clone());
    }
}

pub trait Substitute: Clone {
    fn replace(&mut self, known: &Replacements);

    fn replaced(&self, known: &Replacements) -> Self {
        let mut copy = self.clone();
        if !known.is_empty() {
            copy.replace(known);
        }
        copy
    }
}

impl Substitute for Size {
    fn replace(&mut self, known: &Replacements) {
        let mut stale = false;
        self.visit_symbols(&mut |sym| stale |= known.ints.contains_key(&sym));
        if stale {
            *self = self.substitute(&mut |sym| known.ints.get(&sym).cloned().unwrap_or_else(|| sym.into()));
        }
    }
}

impl<T: Substitute> Substitute for Vec<T> {
    fn replace(&mut self, known: &Replacements) {
        self.iter_mut().for_each(|item| item.replace(known));
    }
}

impl Substitute for Real {
    fn replace(&mut self, known: &Replacements) {
        let is_const = |real: &Real| matches!(real, Real::Const(_));
        let folds = match self {
            Real::Const(_) => false,
            Real::Sym(sym) => {
                if let Some(value) = known.reals.get(sym) {
                    *self = (*value).into();
                }
                false
            }
            Real::FromInt(size) => {
                size.replace(known);
                size.as_const().is_some()
            }
            Real::Unary(_, operand) => {
                operand.replace(known);
                is_const(operand)
            }
            Real::Binary(_, left, right) => {
                left.replace(known);
                right.replace(known);
                is_const(left) && is_const(right)
            }
        };
        if folds {
            *self = self.eval(&Default::default()).into();
        }
    }
}

impl Substitute for Cond {
    fn replace(&mut self, known: &Replacements) {
        match self {
            Cond::Const(_) => {}
            Cond::Ints(_, left, right) => [left, right].into_iter().for_each(|side| side.replace(known)),
            Cond::Reals(_, left, right) => [left, right].into_iter().for_each(|side| side.replace(known)),
            Cond::Not(cond) => cond.replace(known),
            Cond::All(conds) | Cond::Any(conds) => conds.replace(known),
        }
    }
}

impl Substitute for Number {
    fn replace(&mut self, known: &Replacements) {
        match self {
            Number::Int(size) => size.replace(known),
            Number::Real(real) => real.replace(known),
            Number::Bool(cond) => cond.replace(known),
        }
    }
}

impl Substitute for TensorType {
    fn replace(&mut self, known: &Replacements) {
        self.sizes.replace(known);
        self.strides.replace(known);
    }
}

impl<T: Clone> Substitute for Arg<T> {
    fn replace(&mut self, known: &Replacements) {
        match self {
            Arg::Int(size) => size.replace(known),
            Arg::Real(real) => real.replace(known),
            Arg::List(items) => items.replace(known),
            _ => {}
        }
    }
}

impl Substitute for View {
    fn replace(&mut self, known: &Replacements) {
        match self {
            View::Reshape | View::Permute(_) | View::Expand => {}
            View::Slice { start, step, .. } => [start, step].into_iter().for_each(|size| size.replace(known)),
            View::Select { index: size, .. } | View::AsStrided { offset: size } => size.replace(known),
        }
    }
}

impl Substitute for Op {
    fn replace(&mut self, known: &Replacements) {
        match self {
            Op::Aten(_) | Op::Attention(_) | Op::Constant(_) => {}
            Op::View(view) => view.replace(known),
            Op::Update(chain) => {
                for (view, ty) in chain {
                    view.replace(known);
                    ty.replace(known);
                }
            }
            Op::Assert(cond) => cond.replace(known),
        }
    }
}
