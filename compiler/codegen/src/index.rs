//! Indices: their C form, and how they change from lane to lane.

use std::collections::BTreeSet;

use stoker_ir::size::{Atom, Term};
use stoker_ir::{Size, Sym};

pub fn int_literal(value: i64) -> String {
    match value {
        i64::MIN => "(~__INT64_MAX__)".to_owned(),
        _ if value < 0 => format!("({value})"),
        _ => value.to_string(),
    }
}

/// Writes indices as C. `ints` counts the kernel's parameters, the only symbols that may be negative.
pub struct IndexWriter<'a> {
    pub ints: u32,
    pub symbol: &'a dyn Fn(Sym) -> String,
}

impl IndexWriter<'_> {
    pub fn size(&self, size: &Size) -> String {
        let term = |term: &Term| {
            let coefficient = (term.coefficient != 1 || term.factors.is_empty()).then(|| int_literal(term.coefficient));
            coefficient
                .into_iter()
                .chain(term.factors.iter().map(|atom| self.atom(atom)))
                .collect::<Vec<_>>()
                .join(" * ")
        };
        match (size, size.as_sym()) {
            (Size::Const(value), _) => int_literal(*value),
            (_, Some(symbol)) => (self.symbol)(symbol),
            (Size::Sum(terms), None) => format!("({})", terms.iter().map(term).collect::<Vec<_>>().join(" + ")),
        }
    }

    fn atom(&self, atom: &Atom) -> String {
        let call = |name, a, b| format!("{name}_i64({}, {})", self.size(a), self.size(b));
        let unsigned = |a, operator, b| format!("(i64)((u64){} {operator} {})", self.size(a), self.size(b));
        match atom {
            Atom::Sym(symbol) => (self.symbol)(*symbol),
            Atom::FloorDiv(a, b @ Size::Const(1..)) if self.never_negative(a) => unsigned(a, '/', b),
            Atom::Mod(a, b @ Size::Const(1..)) if self.never_negative(a) => unsigned(a, '%', b),
            Atom::FloorDiv(a, b) => call("floor_div", a, b),
            Atom::Mod(a, b) => call("modulo", a, b),
            Atom::Min(a, b) => call("min", a, b),
            Atom::Max(a, b) => call("max", a, b),
        }
    }

    fn never_negative(&self, size: &Size) -> bool {
        let factor = |atom: &Atom| match atom {
            Atom::Sym(symbol) => symbol.0 >= self.ints,
            Atom::FloorDiv(a, b) | Atom::Min(a, b) => self.never_negative(a) && self.never_negative(b),
            Atom::Mod(_, b) => self.never_negative(b),
            Atom::Max(a, b) => self.never_negative(a) || self.never_negative(b),
        };
        size.terms().iter().all(|term| term.coefficient >= 0 && term.factors.iter().all(factor))
    }
}

/// A number that the size never exceeds, if its form shows one.
pub fn upper_bound(size: &Size) -> Option<i64> {
    let term = |term: &Term| match term.factors.as_slice() {
        [] => Some(term.coefficient),
        [Atom::Min(a, b)] if term.coefficient > 0 => {
            upper_bound(a).into_iter().chain(upper_bound(b)).min()?.checked_mul(term.coefficient)
        }
        _ => None,
    };
    size.terms().iter().try_fold(0, |sum: i64, part| sum.checked_add(term(part)?))
}

/// The lanes of one vector loop. In C its variable holds the first lane's value, a multiple of `count`.
#[derive(Clone)]
pub struct Lanes {
    pub var: Sym,
    pub count: i64,
    /// Symbols that are vectors in C, as they came from data that differs between lanes.
    pub gathered: BTreeSet<Sym>,
}

impl Lanes {
    /// Whether the first lane's value is always a multiple of the lane count.
    pub fn aligns(&self, size: &Size) -> bool {
        let factor = |atom: &Atom| match atom {
            Atom::Sym(symbol) => *symbol == self.var,
            Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => self.aligns(a) && self.aligns(b),
            Atom::FloorDiv(..) => false,
        };
        size.terms().iter().all(|term| term.coefficient % self.count == 0 || term.factors.iter().any(factor))
    }

    /// What the size grows by from each lane to the next, if that is the same all along a vector.
    pub fn step(&self, size: &Size) -> Option<Size> {
        size.terms().iter().try_fold(Size::ZERO, |sum, term| Some(sum + self.term_step(term)?))
    }

    fn term_step(&self, term: &Term) -> Option<Size> {
        let (mut steady, mut moving) = (Size::Const(term.coefficient), None);
        for factor in &term.factors {
            match self.atom_step(factor)? {
                Size::Const(0) => steady = steady * Size::from(factor.clone()),
                step if moving.is_none() => moving = Some(step),
                _ => return None,
            }
        }
        Some(steady * moving.unwrap_or(Size::ZERO))
    }

    fn atom_step(&self, atom: &Atom) -> Option<Size> {
        let (a, b) = match atom {
            Atom::Sym(symbol) if self.gathered.contains(symbol) => return None,
            Atom::Sym(symbol) => return Some(Size::Const((*symbol == self.var).into())),
            Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => (a, b),
        };
        let steps = (self.step(a)?.as_const()?, self.step(b)?.as_const()?);
        let within_one_period = steps == (1, 0) && matches!(b, Size::Const(1..)) && self.aligns(a) && self.aligns(b);
        match atom {
            _ if steps == (0, 0) => Some(Size::ZERO),
            Atom::FloorDiv(..) if within_one_period => Some(Size::ZERO),
            Atom::Mod(..) if within_one_period => Some(Size::ONE),
            _ => None,
        }
    }
}
