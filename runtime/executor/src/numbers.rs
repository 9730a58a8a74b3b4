//! Every size, stride and offset of a schedule, in one table.
//!
//! Constants are filled in when the schedule is linked. A run evaluates each distinct expression once.

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;
use stoker_ir::{Size, Sym};

/// A position in the table.
pub type Number = usize;
/// Consecutive positions.
pub type Span = Range<usize>;

#[derive(Default)]
pub struct Numbers {
    constants: Vec<i64>,
    /// Each expression that has symbols, with the positions that it fills.
    expressions: Vec<(Size, Vec<Number>)>,
    known: FxHashMap<Size, usize>,
}

impl Numbers {
    pub fn add(&mut self, size: &Size) -> Number {
        let number = self.constants.len();
        self.constants.push(size.as_const().unwrap_or(0));
        if size.as_const().is_none() {
            let index = *self.known.entry(size.clone()).or_insert_with(|| {
                self.expressions.push((size.clone(), Vec::new()));
                self.expressions.len() - 1
            });
            self.expressions[index].1.push(number);
        }
        number
    }

    pub fn add_all(&mut self, sizes: &[Size]) -> Span {
        let start = self.constants.len();
        sizes.iter().for_each(|size| _ = self.add(size));
        start..self.constants.len()
    }

    #[inline]
    pub fn evaluate(&self, symbols: &[i64]) -> Cow<'_, [i64]> {
        let mut table = Cow::Borrowed(self.constants.as_slice());
        self.fill(&mut table, symbols, 0..self.expressions.len());
        table
    }

    /// The expressions to evaluate again once these symbols have their values.
    pub fn depending_on(&self, symbols: &[Sym]) -> Vec<usize> {
        let depends = |index: &usize| symbols.iter().any(|sym| self.expressions[*index].0.mentions(*sym));
        if symbols.is_empty() { Vec::new() } else { (0..self.expressions.len()).filter(depends).collect() }
    }

    pub fn fill(&self, table: &mut Cow<'_, [i64]>, symbols: &[i64], expressions: impl Iterator<Item = usize>) {
        for (size, positions) in expressions.map(|index| &self.expressions[index]) {
            let (value, table) = (size.eval(symbols), table.to_mut());
            positions.iter().for_each(|position| table[*position] = value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_table_is_not_copied() {
        let mut numbers = Numbers::default();
        numbers.add_all(&[3.into(), 4.into()]);
        assert!(matches!(numbers.evaluate(&[]), Cow::Borrowed([3, 4])));
    }

    #[test]
    fn a_late_symbol_refreshes_only_what_mentions_it() {
        let (early, late) = (Size::from(Sym(0)), Size::from(Sym(1)));
        let mut numbers = Numbers::default();
        numbers.add_all(&[&early * 2, 7.into(), &early + &late, &early * 2]);
        let mut table = numbers.evaluate(&[5, 0]);
        let stale = numbers.depending_on(&[Sym(1)]);
        assert_eq!(stale.len(), 1);
        numbers.fill(&mut table, &[5, 30], stale.into_iter());
        assert_eq!(*table, [10, 7, 35, 10]);
    }
}
