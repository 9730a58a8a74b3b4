//! `record_function`. A range that begins and ends within a plan is left out. One that spans a break is real.

use pyo3::prelude::*;

use crate::Obj;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn enter_range(&self, enter: &Obj<'py>, range: &Obj<'py>) -> Obj<'py> {
        self.effects.ranges.borrow_mut().push((enter.clone(), range.clone()));
        range.clone()
    }

    pub(super) fn leave_range(&self, exit: &Obj<'py>, range: &Obj<'py>) -> Obj<'py> {
        let (mut open, none) = (self.effects.ranges.borrow_mut(), self.none());
        match open.iter().rposition(|(_, own)| own.is(range)) {
            Some(position) => drop(open.remove(position)),
            None => self.replay(Callee::Value(exit.clone()), Args::of(&[range, &none, &none, &none])),
        }
        none
    }

    /// Has the script enter those that are still open.
    pub fn open_ranges(&self) -> PyResult<()> {
        let enter = |(enter, range)| self.replay_in_order(Callee::Value(enter), Args::of(&[&range]));
        self.effects.ranges.take().into_iter().try_for_each(enter)
    }
}
