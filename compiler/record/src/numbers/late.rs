//! The symbols that get their value while a graph runs.

use rustc_hash::FxHashSet;
use stoker_ir::{Cond, Real, RealSym, Size, Sym};

use super::facts::Facts;

#[derive(Clone, Default)]
pub struct Late {
    pub ints: FxHashSet<Sym>,
    pub reals: FxHashSet<RealSym>,
}

/// What was known when a branch or a loop's body began.
pub struct Scope {
    pub(super) late: Late,
    pub(super) facts: Facts,
    /// How many of each there were.
    pub(super) ints: usize,
    pub(super) conditions: usize,
}

impl Late {
    pub fn has_size(&self, size: &Size) -> bool {
        let mut late = false;
        size.visit_symbols(&mut |sym| late |= self.ints.contains(&sym));
        late
    }

    pub fn has_real(&self, real: &Real) -> bool {
        match real {
            Real::Const(_) => false,
            Real::Sym(sym) => self.reals.contains(sym),
            Real::FromInt(size) => self.has_size(size),
            Real::Unary(_, operand) => self.has_real(operand),
            Real::Binary(_, left, right) => self.has_real(left) || self.has_real(right),
        }
    }

    pub fn has_cond(&self, cond: &Cond) -> bool {
        match cond {
            Cond::Const(_) => false,
            Cond::Ints(_, left, right) => self.has_size(left) || self.has_size(right),
            Cond::Reals(_, left, right) => self.has_real(left) || self.has_real(right),
            Cond::Not(cond) => self.has_cond(cond),
            Cond::All(conds) | Cond::Any(conds) => conds.iter().any(|cond| self.has_cond(cond)),
        }
    }
}
