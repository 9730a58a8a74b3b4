//! What earlier guards imply, so that a comparison which they settle costs no further guard.

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::size::{Atom, Term};
use stoker_ir::{Compare, Cond, Size, Sym};

use super::not;

/// Inclusive bounds. The infinities stand for no bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub low: i128,
    pub high: i128,
}

/// Far beyond any `i64`, so that a bound which reaches it says nothing.
const INFINITY: i128 = 1 << 100;

impl Range {
    pub const ANY: Range = Range { low: -INFINITY, high: INFINITY };

    pub fn new(low: i128, high: i128) -> Range {
        let widen = |bound: i128, limit: i128| if bound.abs() > 1 << 70 { limit } else { bound };
        Range { low: widen(low, -INFINITY), high: widen(high, INFINITY) }
    }

    fn point(value: i64) -> Range {
        Range::new(value.into(), value.into())
    }

    fn meet(self, other: Range) -> Range {
        Range { low: self.low.max(other.low), high: self.high.min(other.high) }
    }

    fn plus(self, other: Range) -> Range {
        Range::new(self.low + other.low, self.high + other.high)
    }

    fn times(self, other: Range) -> Range {
        let product = |a: i128, b: i128| a.saturating_mul(b).clamp(-INFINITY, INFINITY);
        let corners = [self.low, self.high].map(|a| [product(a, other.low), product(a, other.high)]).concat();
        Range::new(corners.iter().copied().fold(INFINITY, i128::min), corners.into_iter().fold(-INFINITY, i128::max))
    }
}

/// A polynomial as `scale * core + constant`. All that differ only in those two numbers have the same core.
struct Affine {
    core: Size,
    scale: i64,
    constant: i64,
}

impl Affine {
    fn of(size: &Size) -> Affine {
        fn gcd(a: i64, b: i64) -> i64 {
            if b == 0 { a.wrapping_abs() } else { gcd(b, a.wrapping_rem(b)) }
        }
        let (constant, terms): (Vec<Term>, Vec<Term>) = size.terms().into_iter().partition(|t| t.factors.is_empty());
        let sign = terms.first().map_or(1, |term| term.coefficient.signum());
        let scale = terms.iter().fold(0, |common, term| gcd(term.coefficient, common)).max(1) * sign;
        let core =
            Size::from_terms(terms.into_iter().map(|t| Term { coefficient: t.coefficient.wrapping_div(scale), ..t }));
        Affine { core, scale, constant: constant.first().map_or(0, |term| term.coefficient) }
    }

    /// The value of the core that makes the whole zero.
    fn root(&self) -> Option<i128> {
        let (constant, scale) = (i128::from(self.constant), i128::from(self.scale));
        (constant % scale == 0).then(|| -constant / scale)
    }
}

/// The newest of the `eligible` symbols that `difference == 0` gives a formula for.
pub fn solve(difference: &Size, eligible: &dyn Fn(Sym) -> bool) -> Option<(Sym, Size)> {
    let affine = Affine::of(difference);
    let reduced = &affine.core - i64::try_from(affine.root()?).ok()?;
    reduced.symbols().into_iter().rev().filter(|sym| eligible(*sym)).find_map(|sym| {
        let formulas = [Size::from(sym) - &reduced, Size::from(sym) + &reduced];
        formulas.into_iter().find(|formula| !formula.mentions(sym)).map(|formula| (sym, formula))
    })
}

#[derive(Clone, Default)]
pub struct Facts {
    /// By core.
    ranges: FxHashMap<Size, Range>,
    /// Conditions that hold and are not ranges.
    others: FxHashSet<Cond>,
}

impl Facts {
    pub fn range(&self, size: &Size) -> Range {
        if let Size::Const(value) = size {
            return Range::point(*value);
        }
        let Affine { core, scale, constant } = Affine::of(size);
        let known = self.ranges.get(&core).copied().unwrap_or(Range::ANY);
        let core = known.meet(self.term_by_term(&core)).meet(self.monotonic(&core));
        core.times(Range::point(scale)).plus(Range::point(constant))
    }

    fn term_by_term(&self, size: &Size) -> Range {
        let term = |term: &Term| term.factors.iter().fold(Range::point(term.coefficient), |r, a| r.times(self.atom(a)));
        size.terms().iter().map(term).fold(Range::point(0), Range::plus)
    }

    /// Measures each factor from its lower bound. That shows `a * b - b > 0` for `a, b >= 2`, as intervals cannot.
    fn monotonic(&self, size: &Size) -> Range {
        let terms = size.terms();
        // Each factor doubles the terms of the expansion.
        if terms.len() < 2 || terms.iter().any(|term| term.factors.len() > 6) {
            return Range::ANY;
        }
        let mut shifted = Size::ZERO;
        for term in terms {
            let mut product = Size::Const(term.coefficient);
            for factor in term.factors {
                let Ok(low) = i16::try_from(self.atom(&factor).low.min(i16::MAX.into())) else { return Range::ANY };
                product = product * (Size::from(factor) + i64::from(low));
            }
            shifted = shifted + product;
        }
        let Affine { core, scale, constant } = Affine::of(&shifted);
        match (core.terms().iter().all(|term| term.coefficient > 0), scale > 0) {
            (true, true) => Range::new(constant.into(), INFINITY),
            (true, false) => Range::new(-INFINITY, constant.into()),
            (false, _) => Range::ANY,
        }
    }

    fn atom(&self, atom: &Atom) -> Range {
        let known = self.ranges.get(&atom.clone().into()).copied().unwrap_or(Range::ANY);
        let (Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b)) = atom else { return known };
        let (a, b) = (self.range(a), self.range(b));
        known.meet(match atom {
            Atom::FloorDiv(..) if b.low > 0 => {
                let low = a.low.div_euclid(if a.low < 0 { b.low } else { b.high });
                let high = a.high.div_euclid(if a.high < 0 { b.high } else { b.low });
                Range::new(if a.low == -INFINITY { a.low } else { low }, if a.high == INFINITY { a.high } else { high })
            }
            Atom::Mod(..) if b.low > 0 => Range::new(0, b.high - 1),
            Atom::Min(..) => Range::new(a.low.min(b.low), a.high.min(b.high)),
            Atom::Max(..) => Range::new(a.low.max(b.low), a.high.max(b.high)),
            _ => Range::ANY,
        })
    }

    /// `left - right` without the positive factors that all its terms share, which keeps its sign.
    pub fn difference(&self, left: &Size, right: &Size) -> Size {
        let mut terms = (left - right).terms();
        for factor in terms.first().map(|term| term.factors.clone()).unwrap_or_default() {
            let divisor = Term { factors: vec![factor], coefficient: 1 };
            let divided: Option<Vec<Term>> = terms.iter().map(|term| term.divided_by(&divisor)).collect();
            if let Some(divided) = divided.filter(|_| self.atom(&divisor.factors[0]).low > 0) {
                terms = divided;
            }
        }
        Size::from_terms(terms)
    }

    pub fn prove(&self, cond: &Cond) -> Option<bool> {
        let recorded = || {
            let known = |cond: &Cond| self.others.contains(cond);
            known(cond).then_some(true).or_else(|| known(&not(cond.clone())).then_some(false))
        };
        match cond {
            Cond::Const(value) => Some(*value),
            Cond::Ints(compare, Size::Const(left), Size::Const(right)) => Some(compare.holds(left, right)),
            Cond::Ints(compare, left, right) => self.compare(*compare, left, right),
            Cond::Reals(compare, stoker_ir::Real::Const(left), stoker_ir::Real::Const(right)) => {
                Some(compare.holds(left.get(), right.get()))
            }
            Cond::Reals(..) => recorded(),
            Cond::Not(inner) => self.prove(inner).map(|value| !value),
            Cond::All(conds) | Cond::Any(conds) => {
                let decisive = matches!(cond, Cond::Any(_));
                let answers: Vec<Option<bool>> = conds.iter().map(|cond| self.prove(cond)).collect();
                if answers.contains(&Some(decisive)) {
                    Some(decisive)
                } else if answers.contains(&None) {
                    recorded()
                } else {
                    Some(!decisive)
                }
            }
        }
    }

    fn compare(&self, compare: Compare, left: &Size, right: &Size) -> Option<bool> {
        let difference = self.difference(left, right);
        // Next to a huge constant, such as an open slice's end, the difference may have wrapped around.
        let Range { low, high } = if is_huge(left) || is_huge(right) {
            self.range(left).plus(self.range(right).times(Range::point(-1)))
        } else {
            self.range(&difference)
        };
        let may_vanish = || {
            let affine = Affine::of(&difference);
            affine.root().is_some() && !self.others.contains(&nonzero(&affine))
        };
        let signs = [(low < 0, -1), (low <= 0 && high >= 0 && may_vanish(), 0), (high > 0, 1)];
        let mut answers = signs.into_iter().filter(|(possible, _)| *possible).map(|(_, sign)| compare.holds(sign, 0));
        let first = answers.next()?;
        answers.all(|answer| answer == first).then_some(first)
    }

    pub fn restrict(&mut self, size: &Size, range: Range) {
        let Affine { core, scale, constant } = Affine::of(size);
        let range = range.plus(Range::point(constant).times(Range::point(-1))).times(Range::point(scale.signum()));
        let scale = i128::from(scale).abs();
        let low = if range.low == -INFINITY { range.low } else { -(-range.low).div_euclid(scale) };
        let high = if range.high == INFINITY { range.high } else { range.high.div_euclid(scale) };
        let known = self.ranges.entry(core).or_insert(Range::ANY);
        *known = known.meet(Range::new(low, high));
    }

    pub fn learn(&mut self, cond: &Cond) {
        let Cond::Ints(compare, left, right) = cond else {
            self.others.insert(cond.clone());
            return;
        };
        if is_huge(left) || is_huge(right) {
            return;
        }
        let difference = self.difference(left, right);
        let known = self.range(&difference);
        let (low, high) = match compare {
            Compare::Eq => (0, 0),
            Compare::Lt => (-INFINITY, -1),
            Compare::Le => (-INFINITY, 0),
            Compare::Gt => (1, INFINITY),
            Compare::Ge => (0, INFINITY),
            Compare::Ne if known.low == 0 => (1, INFINITY),
            Compare::Ne if known.high == 0 => (-INFINITY, -1),
            Compare::Ne => {
                self.others.insert(nonzero(&Affine::of(&difference)));
                return;
            }
        };
        self.restrict(&difference, Range::new(low, high));
    }
}

fn is_huge(size: &Size) -> bool {
    size.as_const().is_some_and(|value| value.unsigned_abs() > 1 << 61)
}

/// One spelling for `affine != 0`, given that it has a root.
fn nonzero(affine: &Affine) -> Cond {
    affine.root().map_or(Cond::Const(true), |root| super::ne(&affine.core, root as i64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbers::{eq, ge, gt, le, lt, ne};

    fn two_sizes() -> (Facts, Size, Size) {
        let (mut facts, a, b) = (Facts::default(), Size::from(Sym(0)), Size::from(Sym(1)));
        facts.learn(&ge(&a, 2));
        facts.learn(&ge(&b, 2));
        (facts, a, b)
    }

    #[test]
    fn strides_compare_without_guards() {
        let (facts, a, b) = two_sizes();
        assert_eq!(facts.prove(&gt(&a * &b * 4, &b * 4)), Some(true));
        assert_eq!(facts.prove(&eq(&a * &b, 1)), Some(false));
        assert_eq!(facts.prove(&eq(&a * 2, &b * 2 + 1)), Some(false));
        assert_eq!(facts.prove(&lt(&a, &b)), None);
    }

    #[test]
    fn an_equation_gives_a_formula_for_its_newest_symbol() {
        let (facts, a, b) = two_sizes();
        let difference = facts.difference(&(&a * &b * 4), &(&a * (&a + 1) * 4));
        assert_eq!(solve(&difference, &|_| true), Some((Sym(1), &a + 1)));
        assert_eq!(solve(&(&a * &b - 12), &|_| true), None);
    }

    #[test]
    fn whatever_is_proved_holds_wherever_the_facts_do() {
        let (_, a, b) = two_sizes();
        let two = Size::Const(2);
        let sizes = [
            a.clone(),
            b.clone(),
            &a * &b,
            &a - &b * 2,
            &b * 3 - 7,
            (&a - 5).floor_div(&two),
            a.modulo(&b),
            a.floor_div(&b),
            a.minimum(&b),
            Size::Const(4),
        ];
        let comparisons: [fn(Size, Size) -> Cond; 4] = [eq, ne, lt, le];
        let pairs = sizes.iter().flat_map(|left| sizes.iter().map(move |right| (left, right)));
        let conds: Vec<Cond> = pairs.flat_map(|(l, r)| comparisons.map(|make| make(l.clone(), r.clone()))).collect();
        let grid: Vec<_> =
            (0..49).map(|n| stoker_ir::Bindings { ints: vec![2 + n / 7, 2 + n % 7], reals: Vec::new() }).collect();
        for premise in conds.iter().step_by(7) {
            let (mut facts, ..) = two_sizes();
            facts.learn(premise);
            let points: Vec<_> = grid.iter().filter(|point| premise.eval(point)).collect();
            for cond in &conds {
                let Some(answer) = facts.prove(cond) else { continue };
                assert!(points.iter().all(|point| cond.eval(point) == answer), "{premise} does not settle {cond}");
            }
        }
    }
}
