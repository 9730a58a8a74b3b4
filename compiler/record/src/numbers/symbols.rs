//! A trace's symbols, and the decisions taken about them.
//!
//! A symbol of the caller's has a hint: its value in the traced call. A question about such symbols is answered from
//! the hints, and the answer becomes a guard. A *late* symbol gets its value while a graph runs, so a question about
//! it has no answer, and an expectation becomes an assertion in the graph.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::{Bindings, Compare, Cond, Real, RealSym, Size, Sym};

use super::facts::{Facts, Range, solve};
use super::late::{Late, Scope};
use super::{Number, Replacements, Substitute, eq, ge, not};
use crate::Failure;

/// No tensor that fits in memory has a longer dim.
const LARGEST_SIZE: i128 = 1 << 48;
/// What passes are told about a late symbol, for their cost estimates.
const LATE_HINT: i64 = 64;

#[derive(Default)]
struct Table {
    hints: Bindings,
    late: Late,
    /// What each symbol was known to lie in from the start.
    ranges: Vec<Range>,
    /// The late symbols that an assertion has given a formula.
    solved: Vec<Sym>,
    /// Sizes that are still allowed to be 1, each with the position of its guard.
    may_be_one: FxHashMap<Sym, usize>,
    facts: Facts,
    /// What guards proved, which holds for the whole plan.
    guarded: Replacements,
    /// The same, with what assertions have proved so far.
    known: Replacements,
    derived: Vec<(Sym, Real)>,
    conditions: Vec<Cond>,
    assertions: Vec<Cond>,
    failure: Option<Failure>,
}

impl Table {
    fn new_int(&mut self, hint: i64, range: Range) -> Sym {
        let sym = Sym::new(self.hints.ints.len());
        self.hints.ints.push(hint);
        self.ranges.push(range);
        self.facts.restrict(&sym.into(), range);
        sym
    }

    fn decide(&mut self, cond: &Cond) -> Option<bool> {
        let cond = cond.replaced(&self.known);
        if let Some(answer) = self.facts.prove(&cond) {
            return Some(answer);
        }
        if self.late.has_cond(&cond) {
            return None;
        }
        let answer = cond.eval(&self.hints);
        self.require(if answer { cond } else { not(cond) });
        Some(answer)
    }

    /// Makes an open condition a guard or an assertion.
    fn require(&mut self, cond: Cond) {
        if let Cond::All(parts) | Cond::Any(parts) = &cond {
            let open: Vec<Cond> = parts.iter().filter(|part| self.facts.prove(part).is_none()).cloned().collect();
            if matches!(cond, Cond::All(_)) || open.len() == 1 {
                return open.into_iter().for_each(|part| self.require(part.replaced(&self.known)));
            }
        }
        let late = self.late.has_cond(&cond);
        if let (false, Cond::Ints(Compare::Ne | Compare::Lt | Compare::Gt, left, right)) = (late, &cond) {
            // Most such questions only ask whether a size is 1, and one guard for each size answers them all.
            for sym in self.facts.difference(left, right).symbols() {
                if let Some(guard) = self.may_be_one.remove(&sym) {
                    self.conditions[guard] = ge(sym, 2);
                    self.facts.learn(&ge(sym, 2));
                }
            }
            if self.facts.prove(&cond).is_some() {
                return;
            }
        }
        if late {
            self.assertions.push(cond.clone());
        } else {
            self.conditions.push(cond.clone());
        }
        self.facts.learn(&cond);
        let Cond::Ints(Compare::Eq, left, right) = &cond else { return };
        let difference = if late { left - right } else { self.facts.difference(left, right) };
        if let Some((sym, formula)) = solve(&difference, &|sym| !late || self.late.ints.contains(&sym)) {
            let range = self.facts.range(&sym.into());
            self.facts.restrict(&formula, range);
            self.known.insert(sym, &formula);
            if late {
                self.solved.push(sym);
            } else {
                self.guarded.insert(sym, &formula);
            }
        }
    }

    fn fix_real(&mut self, real: &Real) -> Option<f64> {
        if self.late.has_real(real) {
            return None;
        }
        let value = real.eval(&self.hints);
        let equals = |left: &Real, right: f64| Cond::Reals(Compare::Eq, left.clone(), right.into());
        if value.is_nan() {
            self.decide(&Cond::Reals(Compare::Ne, real.clone(), real.clone()));
        } else {
            self.decide(&equals(real, value));
        }
        if value == 0.0 {
            // Only its reciprocal tells one zero from the other.
            let reciprocal =
                Real::Binary(stoker_ir::scalar::RealBinary::Div, Box::new(1.0.into()), real.clone().into());
            self.decide(&equals(&reciprocal, 1.0 / value));
        }
        if let Real::Sym(sym) = real {
            self.known.reals.insert(*sym, value);
            self.guarded.reals.insert(*sym, value);
        }
        Some(value)
    }
}

/// Shared with every `torch.SymInt` of the trace. No method calls Python while it holds the lock.
#[derive(Clone, Default)]
pub struct Symbols(Arc<Mutex<Table>>);

impl Symbols {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_same(&self, other: &Symbols) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A size or stride of an input. The plan serves only those of at least 1, or of at least 2 once it matters.
    pub fn new_size(&self, hint: i64) -> Sym {
        let mut table = self.table();
        let sym = table.new_int(hint, Range::new(1, LARGEST_SIZE));
        table.conditions.push(ge(sym, 1));
        let guard = table.conditions.len() - 1;
        table.may_be_one.insert(sym, guard);
        sym
    }

    pub fn new_int(&self, hint: i64) -> Sym {
        self.table().new_int(hint, Range::new(-1 << 62, 1 << 62))
    }

    /// A symbol for the whole part of a float that fits one, which the guards work out. `None` for a late float.
    pub fn whole_part(&self, real: &Real) -> Option<Sym> {
        let mut table = self.table();
        if let Some((sym, _)) = table.derived.iter().find(|(_, known)| known == real) {
            return Some(*sym);
        }
        let hint = (!table.late.has_real(real)).then(|| real.eval(&table.hints))?;
        let sym = table.new_int(hint as i64, Range::new(-1 << 62, 1 << 62));
        table.derived.push((sym, real.clone()));
        Some(sym)
    }

    pub fn derived(&self) -> Vec<(Sym, Real)> {
        self.table().derived.clone()
    }

    pub fn new_real(&self, hint: f64) -> RealSym {
        let mut table = self.table();
        table.hints.reals.push(hint);
        RealSym::new(table.hints.reals.len() - 1)
    }

    pub fn new_late_int(&self, low: i64, high: i64) -> Sym {
        let mut table = self.table();
        let sym = table.new_int(LATE_HINT.clamp(low, high), Range::new(low.into(), high.into()));
        table.late.ints.insert(sym);
        sym
    }

    pub fn new_late_size(&self) -> Sym {
        self.new_late_int(0, LARGEST_SIZE as i64)
    }

    pub fn new_late_real(&self) -> RealSym {
        let sym = self.new_real(1.0);
        self.table().late.reals.insert(sym);
        sym
    }

    pub fn int_count(&self) -> usize {
        self.table().hints.ints.len()
    }

    pub fn is_late(&self, number: &Number) -> bool {
        let table = self.table();
        table.late.has_cond(&number.truth().replaced(&table.known))
    }

    pub fn simplify<T: Substitute>(&self, value: &T) -> T {
        value.replaced(&self.table().known)
    }

    /// The value in the traced call, or a guess for a late symbol. Only for choices that are right either way.
    pub fn hint(&self, size: &Size) -> i64 {
        size.as_const().unwrap_or_else(|| {
            let table = self.table();
            size.replaced(&table.known).eval(&table.hints.ints)
        })
    }

    pub fn hints(&self, sizes: &[Size]) -> Vec<i64> {
        sizes.iter().map(|size| self.hint(size)).collect()
    }

    pub fn real_hint(&self, real: &Real) -> f64 {
        real.eval(&self.table().hints)
    }

    /// The largest magnitude that is not ruled out.
    pub fn magnitude(&self, size: &Size) -> i128 {
        let table = self.table();
        let range = table.facts.range(&size.replaced(&table.known));
        range.low.abs().max(range.high.abs())
    }

    /// The answer, if it needs no new guard.
    pub fn prove(&self, cond: &Cond) -> Option<bool> {
        let table = self.table();
        table.facts.prove(&cond.replaced(&table.known))
    }

    /// The answer, guarded. `None` if it depends on data.
    pub fn decide(&self, cond: &Cond) -> Option<bool> {
        match cond {
            Cond::Ints(compare, left, right) if left == right => Some(compare.holds(0, 0)),
            Cond::Ints(compare, Size::Const(left), Size::Const(right)) => Some(compare.holds(left, right)),
            _ => self.table().decide(cond),
        }
    }

    /// For a shortcut, which need not be taken when the answer depends on data.
    pub fn holds(&self, cond: Cond) -> bool {
        self.decide(&cond) == Some(true)
    }

    /// For a requirement. Asserts it if it depends on data, and gives `None` if it is false.
    pub fn expect(&self, cond: Cond) -> Option<()> {
        let answer = self.decide(&cond).unwrap_or_else(|| {
            let mut table = self.table();
            let cond = cond.replaced(&table.known);
            table.require(cond);
            true
        });
        answer.then_some(())
    }

    /// The value, guarded so that the expression simplifies to it from now on.
    pub fn fix(&self, size: &Size) -> Option<i64> {
        if let Size::Const(value) = size {
            return Some(*value);
        }
        let mut table = self.table();
        let size = size.replaced(&table.known);
        if table.late.has_size(&size) {
            return None;
        }
        for sym in size.symbols() {
            let hint = table.hints.ints[sym.index()];
            table.decide(&eq(sym, hint));
            table.known.insert(sym, &hint.into());
            table.guarded.insert(sym, &hint.into());
        }
        Some(size.eval(&table.hints.ints))
    }

    /// The constant that a number equals, with the weakest guard that says so.
    pub fn specialise(&self, number: &Number) -> Result<Number, Failure> {
        let fixed = match self.simplify(number) {
            Number::Int(size) => {
                let hint = self.hint(&size);
                self.holds(eq(size, hint)).then(|| Number::Int(hint.into()))
            }
            Number::Real(real) => self.table().fix_real(&real).map(|value| Number::Real(value.into())),
            Number::Bool(cond) => self.decide(&cond).map(|value| Number::Bool(Cond::Const(value))),
        };
        fixed.ok_or_else(Failure::needs_value)
    }

    pub fn open_scope(&self) -> Scope {
        let table = self.table();
        let mut late = table.late.clone();
        late.ints.retain(|sym| !table.solved.contains(sym));
        Scope { late, facts: table.facts.clone(), ints: table.ranges.len(), conditions: table.conditions.len() }
    }

    /// Forgets what was asserted since the scope began. False if an earlier symbol got a formula, which has spread.
    pub fn close_scope(&self, scope: Scope) -> bool {
        let mut table = self.table();
        let Scope { late, mut facts, ints, conditions } = scope;
        for (sym, range) in table.ranges.iter().enumerate().skip(ints) {
            // A late symbol exists only where its scope has run, and its backward is recorded afterwards.
            let (is_late, size) = (table.late.ints.contains(&Sym::new(sym)), Sym::new(sym).into());
            facts.restrict(&size, if is_late { table.facts.range(&size) } else { *range });
        }
        table.conditions[conditions..].iter().for_each(|guard| facts.learn(guard));
        table.facts = facts;
        !table.solved.iter().any(|sym| late.ints.contains(sym))
    }

    /// The assertions that the graph does not have yet.
    pub fn take_assertions(&self) -> Vec<Cond> {
        std::mem::take(&mut self.table().assertions)
    }

    /// Keeps a failure while the exception that stands for it travels through torch.
    pub fn raise(&self, failure: Failure) -> pyo3::PyErr {
        let error = pyo3::exceptions::PyRuntimeError::new_err(failure.to_string());
        let mut table = self.table();
        let later = if table.failure.is_none() { table.failure.replace(failure) } else { Some(failure) };
        // Dropping an exception can run Python.
        drop(table);
        drop(later);
        error
    }

    pub fn take_failure(&self) -> Option<Failure> {
        self.table().failure.take()
    }

    /// The guards, what they prove, the late symbols, and the hints.
    pub fn outcome(&self) -> (Vec<Cond>, Replacements, FxHashSet<Sym>, Bindings) {
        let table = self.table();
        (table.conditions.clone(), table.guarded.clone(), table.late.ints.clone(), table.hints.clone())
    }
}
