//! Index expressions: [`Size`]s over *axes*, symbols that each run from zero up to an extent.
//!
//! Knowing the extents lets the divisions and remainders that reshapes bring cancel again. An index is only
//! evaluated where no extent is zero, so the divisors here, which are products of extents, are positive.

use std::collections::BTreeMap;

use stoker_ir::size::{Atom, Term};
use stoker_ir::{Size, Sym};

use crate::facts::Facts;

/// Axes are numbered far above a plan's own symbols.
const FIRST_AXIS: usize = 1 << 30;

pub fn axis_sym(number: usize) -> Sym {
    Sym::new(FIRST_AXIS + number)
}

pub fn axis(number: usize) -> Size {
    axis_sym(number).into()
}

pub fn axis_number(sym: Sym) -> Option<usize> {
    sym.index().checked_sub(FIRST_AXIS)
}

/// The index of each element of a tensor in terms of its own dims.
pub fn identity(sizes: &[Size]) -> Vec<Size> {
    sizes.iter().enumerate().map(|(dim, size)| if *size == Size::ONE { Size::ZERO } else { axis(dim) }).collect()
}

pub fn varies(size: &Size) -> bool {
    matches!(size, Size::Sum(terms) if terms.iter().flat_map(|term| &term.factors).any(atom_varies))
}

fn atom_varies(atom: &Atom) -> bool {
    match atom {
        Atom::Sym(sym) => axis_number(*sym).is_some(),
        Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => varies(a) || varies(b),
    }
}

pub fn dot(index: &[Size], strides: &[Size]) -> Size {
    Size::from_terms(index.iter().zip(strides).flat_map(|(position, stride)| (position * stride).terms()))
}

pub fn exact_quotient(size: &Size, divisor: &Size) -> Option<Size> {
    if let (Size::Const(size), Size::Const(divisor)) = (size, divisor) {
        return (size.checked_rem(*divisor)? == 0).then(|| Size::Const(size / divisor));
    }
    let (quotient, rest) = size.split_multiples(divisor);
    (rest == Size::ZERO && *divisor != Size::ZERO).then_some(quotient)
}

/// Writes an index as a sum of products of atoms that hold axes, each with a coefficient that holds none.
pub fn parts(size: &Size) -> Vec<(Vec<Atom>, Size)> {
    let mut grouped: BTreeMap<Vec<Atom>, Vec<Term>> = BTreeMap::new();
    for term in size.terms() {
        let (varying, factors) = term.factors.into_iter().partition(atom_varies);
        grouped.entry(varying).or_default().push(Term { factors, coefficient: term.coefficient });
    }
    let coefficient = |terms: Vec<Term>| match terms.as_slice() {
        [only] if only.factors.is_empty() => Size::Const(only.coefficient),
        _ => Size::from_terms(terms),
    };
    grouped.into_iter().map(|(varying, terms)| (varying, coefficient(terms))).collect()
}

pub fn product_of(atoms: &[Atom]) -> Size {
    Size::from_terms([Term { factors: atoms.to_vec(), coefficient: 1 }])
}

/// The stride along each of the first `rank` axes and the offset, if the index is that simple.
pub fn linear(size: &Size, rank: usize) -> Option<(Vec<Size>, Size)> {
    let (mut strides, mut offset) = (vec![Size::ZERO; rank], Size::ZERO);
    for (varying, coefficient) in parts(size) {
        match varying.as_slice() {
            [] => offset = coefficient,
            [Atom::Sym(sym)] => *strides.get_mut(axis_number(*sym)?)? = coefficient,
            _ => return None,
        }
    }
    Some((strides, offset))
}

/// Visits every division and remainder of something that holds axes.
pub fn visit_divisions(size: &Size, visit: &mut dyn FnMut(&Size, &Size)) {
    let Size::Sum(terms) = size else { return };
    for factor in terms.iter().flat_map(|term| &term.factors) {
        match factor {
            Atom::FloorDiv(a, b) | Atom::Mod(a, b) if varies(a) => {
                visit(a, b);
                visit_divisions(a, visit);
            }
            _ => {}
        }
    }
}

fn divisions(size: &Size) -> usize {
    let mut count = 0;
    visit_divisions(size, &mut |_, _| count += 1);
    count
}

/// Arithmetic on indices whose axes have these extents.
#[derive(Clone, Copy)]
pub struct Ranges<'a> {
    pub facts: &'a Facts,
    pub extents: &'a [Size],
}

impl Ranges<'_> {
    /// Replaces axes by indices over these ranges.
    pub fn substitute(self, size: &Size, replace: &dyn Fn(usize) -> Size) -> Size {
        let Size::Sum(terms) = size else { return size.clone() };
        let mut expanded = Vec::new();
        for term in terms.iter() {
            if let [Atom::Sym(sym)] = term.factors.as_slice()
                && let Some(number) = axis_number(*sym)
            {
                let scale = |part: Term| Term { coefficient: part.coefficient.wrapping_mul(term.coefficient), ..part };
                expanded.extend(replace(number).terms().into_iter().map(scale));
                continue;
            }
            let factors = term.factors.iter().map(|factor| self.substitute_atom(factor, replace));
            expanded.extend(factors.fold(Size::Const(term.coefficient), |product, factor| product * factor).terms());
        }
        self.tidy(Size::from_terms(expanded))
    }

    fn substitute_atom(self, atom: &Atom, replace: &dyn Fn(usize) -> Size) -> Size {
        let inner = |size| self.substitute(size, replace);
        match atom {
            Atom::Sym(sym) => axis_number(*sym).map_or_else(|| Size::from(*sym), replace),
            _ if !atom_varies(atom) => atom.clone().into(),
            Atom::FloorDiv(a, b) => self.div(&inner(a), b),
            Atom::Mod(a, b) => self.rem(&inner(a), b),
            Atom::Min(a, b) => inner(a).minimum(&inner(b)),
            Atom::Max(a, b) => inner(a).maximum(&inner(b)),
        }
    }

    /// Rejoins a quotient with its remainder: `d * (x / d) + x % d` is `x`.
    pub fn tidy(self, mut size: Size) -> Size {
        let mut count = divisions(&size);
        while count > 1 {
            let rejoined = parts(&size).into_iter().find_map(|(varying, coefficient)| {
                let [remainder @ Atom::Mod(dividend, divisor)] = varying.as_slice() else { return None };
                let spelt_out = dividend - self.div(dividend, divisor) * divisor;
                let changed = &size + (spelt_out - Size::from(remainder.clone())) * coefficient;
                (divisions(&changed) < count).then_some(changed)
            });
            let Some(rejoined) = rejoined else { break };
            size = rejoined;
            count = divisions(&size);
        }
        size
    }

    pub fn div(self, size: &Size, divisor: &Size) -> Size {
        if *divisor == Size::ONE || !varies(size) {
            return size.floor_div(divisor);
        }
        let (quotient, rest) = take_multiples(size, divisor);
        if self.is_below(&rest, divisor) {
            return quotient;
        }
        if let Some(split) = self.split_at_common_factor(&rest, divisor) {
            return quotient + self.div(&split.high, &split.divisor);
        }
        quotient
            + match only_atom(&rest) {
                Some(Atom::FloorDiv(inner, first)) if varies(inner) => self.div(inner, &(first * divisor)),
                Some(Atom::Mod(inner, modulus)) if varies(inner) => match exact_quotient(modulus, divisor) {
                    Some(left) => self.rem(&self.div(inner, divisor), &left),
                    None => Atom::FloorDiv(rest, divisor.clone()).into(),
                },
                _ if varies(&rest) => Atom::FloorDiv(rest, divisor.clone()).into(),
                _ => rest.floor_div(divisor),
            }
    }

    pub fn rem(self, size: &Size, divisor: &Size) -> Size {
        if *divisor == Size::ONE || !varies(size) {
            return size.modulo(divisor);
        }
        let (_, rest) = take_multiples(size, divisor);
        if self.is_below(&rest, divisor) {
            return rest;
        }
        if let Some(split) = self.split_at_common_factor(&rest, divisor) {
            return self.rem(&split.high, &split.divisor) * split.factor + split.low;
        }
        match only_atom(&rest) {
            Some(Atom::Mod(inner, modulus)) if varies(inner) && exact_quotient(modulus, divisor).is_some() => {
                self.rem(inner, divisor)
            }
            _ if varies(&rest) => Atom::Mod(rest, divisor.clone()).into(),
            _ => rest.modulo(divisor),
        }
    }

    /// The index along each of these sizes of a row-major position that lies within them.
    pub fn unflatten(self, position: &Size, sizes: &[Size]) -> Vec<Size> {
        let outermost = sizes.iter().position(|size| *size != Size::ONE);
        let mut index = vec![Size::ZERO; sizes.len()];
        let mut stride = Size::ONE;
        for (dim, size) in sizes.iter().enumerate().rev().filter(|(_, size)| **size != Size::ONE) {
            let quotient = self.div(position, &stride);
            index[dim] = if Some(dim) == outermost { quotient } else { self.rem(&quotient, size) };
            stride = stride * size;
        }
        index
    }

    fn split_at_common_factor(self, size: &Size, divisor: &Size) -> Option<Split> {
        parts(size).into_iter().find_map(|(varying, factor)| {
            if varying.is_empty() || factor == Size::ONE || !self.facts.never_negative(&factor) {
                return None;
            }
            let divisor = exact_quotient(divisor, &factor)?;
            let (high, low) = take_multiples(size, &factor);
            self.is_below(&low, &factor).then_some(Split { high, low, factor, divisor })
        })
    }

    /// Whether `0 <= size < limit` everywhere.
    fn is_below(self, size: &Size, limit: &Size) -> bool {
        let within = |(low, high): (Size, Size)| {
            self.facts.never_negative(&low) && self.facts.never_negative(&(limit - high - 1))
        };
        *size == Size::ZERO || self.bounds(size).is_some_and(within)
    }

    /// The least and the greatest value.
    pub fn bounds(self, size: &Size) -> Option<(Size, Size)> {
        let (mut low, mut high) = (Size::ZERO, Size::ZERO);
        for (varying, coefficient) in parts(size) {
            match varying.as_slice() {
                [] => (low, high) = (low + &coefficient, high + &coefficient),
                [atom] if self.facts.never_negative(&coefficient) => high = high + self.greatest(atom)? * coefficient,
                [atom] if self.facts.never_negative(&-&coefficient) => low = low + self.greatest(atom)? * coefficient,
                _ => return None,
            }
        }
        Some((low, high))
    }

    /// The greatest value of an atom that is never negative.
    fn greatest(self, atom: &Atom) -> Option<Size> {
        match atom {
            Atom::Sym(sym) => Some(self.extents.get(axis_number(*sym)?)? - 1),
            Atom::Mod(_, divisor) => Some(divisor - 1),
            Atom::FloorDiv(dividend, divisor) => {
                let (low, high) = self.bounds(dividend)?;
                let exact = exact_quotient(&(&high + 1), divisor).map(|quotient| quotient - 1);
                self.facts.never_negative(&low).then(|| exact.unwrap_or_else(|| high.floor_div(divisor)))
            }
            Atom::Min(..) | Atom::Max(..) => None,
        }
    }
}

/// An index as `high * factor + low` with `low` below `factor`, and the original divisor over `factor`.
struct Split {
    high: Size,
    low: Size,
    factor: Size,
    divisor: Size,
}

/// `(q, r)` with `size == q * divisor + r`.
fn take_multiples(size: &Size, divisor: &Size) -> (Size, Size) {
    let mut quotient = Size::ZERO;
    for (varying, coefficient) in parts(size) {
        let whole = match (&coefficient, divisor) {
            (Size::Const(_), Size::Const(_)) if varying.is_empty() => Some(coefficient.floor_div(divisor)),
            _ if varying.is_empty() => Some(coefficient.split_multiples(divisor).0),
            _ => exact_quotient(&coefficient, divisor),
        };
        if let Some(whole) = whole {
            quotient = quotient + whole * product_of(&varying);
        }
    }
    let rest = size - &quotient * divisor;
    (quotient, rest)
}

fn only_atom(size: &Size) -> Option<&Atom> {
    let Size::Sum(terms) = size else { return None };
    let [Term { factors, coefficient: 1 }] = terms.as_slice() else { return None };
    let [atom] = factors.as_slice() else { return None };
    Some(atom)
}

#[cfg(test)]
mod tests {
    use stoker_ir::types::contiguous_strides;

    use super::*;

    fn sizes(values: &[i64]) -> Vec<Size> {
        values.iter().copied().map(Size::Const).collect()
    }

    fn value_at(size: &Size, point: [i64; 3]) -> i64 {
        size.substitute(&mut |sym| point[axis_number(sym).unwrap()].into()).as_const().unwrap()
    }

    #[test]
    fn simplified_division_keeps_its_value_everywhere() {
        let (facts, extents) = (Facts::default(), sizes(&[5, 4, 3]));
        let ranges = Ranges { facts: &facts, extents: &extents };
        let mut state: u64 = 1;
        let mut pick = |choices: &[i64]| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            choices[(state >> 33) as usize % choices.len()]
        };
        for _ in 0..400 {
            let strides = [pick(&[12, 24, -12, 7]), pick(&[3, 6, -3, 0]), pick(&[1, 2, -1])];
            let start = dot(&identity(&extents), &sizes(&strides)) + pick(&[0, 0, 2, 13, -5]);
            let (mut plain, mut simplified) = (start.clone(), start);
            for _ in 0..3 {
                let divisor = Size::Const(pick(&[2, 3, 4, 6, 12, 24]));
                (plain, simplified) = match pick(&[0, 1]) {
                    0 => (plain.floor_div(&divisor), ranges.div(&simplified, &divisor)),
                    _ => (plain.modulo(&divisor), ranges.rem(&simplified, &divisor)),
                };
                for point in (0..60).map(|n| [n / 12, n / 3 % 4, n % 3]) {
                    assert_eq!(value_at(&simplified, point), value_at(&plain, point), "{plain} became {simplified}");
                }
            }
        }
    }

    #[test]
    fn a_reshape_of_contiguous_memory_leaves_no_division() {
        let (facts, flat, shape) = (Facts::default(), sizes(&[120]), sizes(&[2, 3, 1, 4, 5]));
        let ranges = Ranges { facts: &facts, extents: &flat };
        let index = ranges.unflatten(&axis(0), &shape);
        assert_eq!(ranges.tidy(dot(&index, &contiguous_strides(&shape))), axis(0));
    }
}
