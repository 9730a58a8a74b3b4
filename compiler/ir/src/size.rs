//! Integer expressions: tensor sizes, strides, changing Python ints, and indices inside kernels.
//!
//! An expression is a polynomial in canonical form, so `==` proves equality, though `!=` proves nothing.
//! The rules here hold for symbols of either sign. Division and remainder round down, as Python's do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use bincode::{Decode, Encode};

crate::index_type!(
    /// An integer known only at run time. A plan numbers its own, and so does each kernel.
    Sym, "s"
);

/// A factor that is not itself a polynomial.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Atom {
    Sym(Sym),
    FloorDiv(Size, Size),
    Mod(Size, Size),
    Min(Size, Size),
    Max(Size, Size),
}

/// A coefficient times sorted factors. The constant term has no factors.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Term {
    pub factors: Vec<Atom>,
    pub coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Size {
    Const(i64),
    /// Sorted, distinct, non-zero terms, of which at least one has a factor. Made by [`Size::from_terms`].
    Sum(Arc<Vec<Term>>),
}

impl Term {
    /// `self / divisor`, if the division is exact whatever the symbols are.
    pub fn divided_by(&self, divisor: &Term) -> Option<Term> {
        if self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        Some(Term { factors, coefficient: self.coefficient / divisor.coefficient })
    }

    fn times(&self, other: &Term) -> Term {
        let mut factors = [self.factors.as_slice(), other.factors.as_slice()].concat();
        factors.sort();
        Term { factors, coefficient: self.coefficient.wrapping_mul(other.coefficient) }
    }
}

impl Size {
    pub const ZERO: Size = Size::Const(0);
    pub const ONE: Size = Size::Const(1);

    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Size {
        let mut merged: BTreeMap<Vec<Atom>, i64> = BTreeMap::new();
        for term in terms {
            let coefficient = merged.entry(term.factors).or_default();
            *coefficient = coefficient.wrapping_add(term.coefficient);
        }
        merged.retain(|_, coefficient| *coefficient != 0);
        let terms: Vec<Term> = merged.into_iter().map(|(factors, coefficient)| Term { factors, coefficient }).collect();
        match terms.as_slice() {
            [] => Size::ZERO,
            [only] if only.factors.is_empty() => Size::Const(only.coefficient),
            _ => Size::Sum(Arc::new(terms)),
        }
    }

    pub fn terms(&self) -> Vec<Term> {
        match self {
            Size::Const(0) => Vec::new(),
            Size::Const(value) => vec![Term { factors: Vec::new(), coefficient: *value }],
            Size::Sum(terms) => terms.to_vec(),
        }
    }

    pub fn as_const(&self) -> Option<i64> {
        match self {
            Size::Const(value) => Some(*value),
            Size::Sum(_) => None,
        }
    }

    pub fn as_sym(&self) -> Option<Sym> {
        let Size::Sum(terms) = self else { return None };
        let [Term { factors, coefficient: 1 }] = terms.as_slice() else { return None };
        let [Atom::Sym(sym)] = factors.as_slice() else { return None };
        Some(*sym)
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(Size::ONE, |product, size| product * size)
    }

    /// `(q, r)` with `self == q * divisor + r`, taking out the multiples that the form shows.
    pub fn split_multiples(&self, divisor: &Size) -> (Size, Size) {
        /// Long division of polynomials need not end under our term order.
        const STEPS: usize = 32;
        let divisor_terms = divisor.terms();
        let Some(leading) = divisor_terms.iter().max_by_key(|term| term.factors.len()) else {
            return (Size::ZERO, self.clone());
        };
        let (mut quotient, mut rest) = (Size::ZERO, self.clone());
        for _ in 0..STEPS {
            let part = Size::from_terms(rest.terms().iter().filter_map(|term| term.divided_by(leading)));
            if part == Size::ZERO {
                break;
            }
            rest = rest - &part * divisor;
            quotient = quotient + part;
        }
        if divisor_terms.len() > 1 && rest != Size::ZERO { (Size::ZERO, self.clone()) } else { (quotient, rest) }
    }

    pub fn floor_div(&self, divisor: &Size) -> Size {
        if let (Size::Const(left), Size::Const(right)) = (self, divisor) {
            return Size::Const(floor_div(*left, *right));
        }
        let (quotient, rest) = self.split_multiples(divisor);
        match (&rest, divisor) {
            (Size::Const(0), _) => quotient,
            (Size::Const(left), Size::Const(right)) => quotient + floor_div(*left, *right),
            _ => quotient + Size::from(Atom::FloorDiv(rest, divisor.clone())),
        }
    }

    pub fn ceil_div(&self, divisor: &Size) -> Size {
        (self + divisor - 1).floor_div(divisor)
    }

    pub fn modulo(&self, divisor: &Size) -> Size {
        match (self.split_multiples(divisor).1, divisor) {
            (Size::Const(0), _) => Size::ZERO,
            (Size::Const(left), Size::Const(right)) => Size::Const(modulo(left, *right)),
            (rest, _) => Atom::Mod(rest, divisor.clone()).into(),
        }
    }

    pub fn minimum(&self, other: &Size) -> Size {
        match (self - other).as_const() {
            Some(excess) => if excess <= 0 { self } else { other }.clone(),
            None => Atom::Min(self.min(other).clone(), self.max(other).clone()).into(),
        }
    }

    pub fn maximum(&self, other: &Size) -> Size {
        match (self - other).as_const() {
            Some(excess) => if excess >= 0 { self } else { other }.clone(),
            None => Atom::Max(self.min(other).clone(), self.max(other).clone()).into(),
        }
    }

    /// The value, given each symbol's by its number.
    #[inline]
    pub fn eval(&self, symbols: &[i64]) -> i64 {
        match self {
            Size::Const(value) => *value,
            Size::Sum(terms) => terms.iter().fold(0, |sum: i64, term| {
                let factors = term.factors.iter().map(|factor| factor.eval(symbols));
                sum.wrapping_add(factors.fold(term.coefficient, i64::wrapping_mul))
            }),
        }
    }

    pub fn substitute(&self, replace: &mut dyn FnMut(Sym) -> Size) -> Size {
        let Size::Sum(terms) = self else { return self.clone() };
        let mut expanded = Vec::new();
        for term in terms.iter() {
            let factors = term.factors.iter().map(|factor| factor.substitute(replace));
            expanded.extend(factors.fold(Size::Const(term.coefficient), Mul::mul).terms());
        }
        Size::from_terms(expanded)
    }

    pub fn visit_symbols(&self, visit: &mut dyn FnMut(Sym)) {
        let Size::Sum(terms) = self else { return };
        for factor in terms.iter().flat_map(|term| &term.factors) {
            match factor {
                Atom::Sym(sym) => visit(*sym),
                Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.visit_symbols(visit);
                    b.visit_symbols(visit);
                }
            }
        }
    }

    pub fn symbols(&self) -> BTreeSet<Sym> {
        let mut found = BTreeSet::new();
        self.visit_symbols(&mut |sym| _ = found.insert(sym));
        found
    }

    pub fn mentions(&self, wanted: Sym) -> bool {
        let mut found = false;
        self.visit_symbols(&mut |sym| found |= sym == wanted);
        found
    }
}

impl Atom {
    fn eval(&self, symbols: &[i64]) -> i64 {
        match self {
            Atom::Sym(sym) => symbols[sym.index()],
            Atom::FloorDiv(a, b) => floor_div(a.eval(symbols), b.eval(symbols)),
            Atom::Mod(a, b) => modulo(a.eval(symbols), b.eval(symbols)),
            Atom::Min(a, b) => a.eval(symbols).min(b.eval(symbols)),
            Atom::Max(a, b) => a.eval(symbols).max(b.eval(symbols)),
        }
    }

    fn substitute(&self, replace: &mut dyn FnMut(Sym) -> Size) -> Size {
        match self {
            Atom::Sym(sym) => replace(*sym),
            Atom::FloorDiv(a, b) => a.substitute(replace).floor_div(&b.substitute(replace)),
            Atom::Mod(a, b) => a.substitute(replace).modulo(&b.substitute(replace)),
            Atom::Min(a, b) => a.substitute(replace).minimum(&b.substitute(replace)),
            Atom::Max(a, b) => a.substitute(replace).maximum(&b.substitute(replace)),
        }
    }
}

/// Python's `//`. A zero divisor gives zero: an earlier guard has already failed on it, or the loop is empty.
pub fn floor_div(left: i64, right: i64) -> i64 {
    let Some(quotient) = left.checked_div(right) else { return 0 };
    quotient - i64::from(left % right != 0 && (left < 0) != (right < 0))
}

/// Python's `%`, with the same rule for a zero divisor.
pub fn modulo(left: i64, right: i64) -> i64 {
    let Some(rest) = left.checked_rem(right) else { return 0 };
    if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest }
}

impl From<i64> for Size {
    fn from(value: i64) -> Size {
        Size::Const(value)
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Size {
        size.clone()
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Size {
        Size::Sum(Arc::new(vec![Term { factors: vec![atom], coefficient: 1 }]))
    }
}

impl From<Sym> for Size {
    fn from(sym: Sym) -> Size {
        Atom::Sym(sym).into()
    }
}

fn sum(left: Size, right: Size) -> Size {
    match (left, right) {
        (Size::Const(left), Size::Const(right)) => Size::Const(left.wrapping_add(right)),
        (Size::Const(0), other) | (other, Size::Const(0)) => other,
        (left, right) => Size::from_terms(left.terms().into_iter().chain(right.terms())),
    }
}

fn product(left: Size, right: Size) -> Size {
    match (left, right) {
        (Size::Const(left), Size::Const(right)) => Size::Const(left.wrapping_mul(right)),
        (Size::Const(1), other) | (other, Size::Const(1)) => other,
        (left, right) => {
            let right = right.terms();
            Size::from_terms(left.terms().iter().flat_map(|a| right.iter().map(|b| a.times(b))))
        }
    }
}

macro_rules! arithmetic {
    ($($owner:ty),*) => {$(
        impl<T: Into<Size>> Add<T> for $owner {
            type Output = Size;
            fn add(self, other: T) -> Size {
                sum(self.into(), other.into())
            }
        }

        impl<T: Into<Size>> Sub<T> for $owner {
            type Output = Size;
            fn sub(self, other: T) -> Size {
                sum(self.into(), other.into().neg())
            }
        }

        impl<T: Into<Size>> Mul<T> for $owner {
            type Output = Size;
            fn mul(self, other: T) -> Size {
                product(self.into(), other.into())
            }
        }

        impl Neg for $owner {
            type Output = Size;
            fn neg(self) -> Size {
                product(self.into(), Size::Const(-1))
            }
        }
    )*};
}
arithmetic!(Size, &Size);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match self {
            Size::Const(value) => return write!(f, "{value}"),
            Size::Sum(terms) => terms,
        };
        let term = |term: &Term| {
            let coefficient = (term.coefficient != 1 || term.factors.is_empty()).then(|| term.coefficient.to_string());
            coefficient.into_iter().chain(term.factors.iter().map(Atom::to_string)).collect::<Vec<_>>().join("*")
        };
        f.write_str(&terms.iter().map(term).collect::<Vec<_>>().join(" + "))
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Atom::Sym(sym) => write!(f, "{sym}"),
            Atom::FloorDiv(a, b) => write!(f, "div({a}, {b})"),
            Atom::Mod(a, b) => write!(f, "mod({a}, {b})"),
            Atom::Min(a, b) => write!(f, "min({a}, {b})"),
            Atom::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}
