//! Decides which sizes and numbers become symbols: those that earlier plans saw with another value.

use stoker_ir::guard::{Access, Path};
use stoker_ir::plan::History;

use crate::tracer::Tracer;

/// Adds what one more plan saw.
pub fn merge_history(history: &mut History, newer: &History) {
    for (place, values) in newer {
        let merged = history.get(place).map_or_else(|| values.clone(), |earlier| merge(earlier, values));
        history.insert(*place, merged);
    }
}

fn merge(earlier: &[Option<i64>], later: &[Option<i64>]) -> Vec<Option<i64>> {
    if earlier.len() != later.len() {
        return later.to_vec();
    }
    earlier.iter().zip(later).map(|(earlier, later)| later.filter(|_| earlier == later)).collect()
}

/// Keeps a number apart from a vector's size that is found at the same place.
#[derive(Clone, Copy)]
pub enum Observed {
    Sizes,
    Int,
    Real,
}

impl Tracer<'_, '_> {
    /// Remembers the values at a path, and says of each whether it has changed since an earlier plan.
    pub fn observe(&self, path: Path, kind: Observed, values: &[i64]) -> Vec<bool> {
        let mut reads = self.reads.borrow_mut();
        let place = reads.place(path).wrapping_add(kind as u64);
        let now: Vec<_> = values.iter().copied().map(Some).collect();
        let merged = self.request.history.get(&place).map_or_else(|| now.clone(), |earlier| merge(earlier, &now));
        let changed = merged.iter().map(|value| value.is_none() && self.request.dynamic != Some(false)).collect();
        reads.history.insert(place, merged);
        changed
    }

    /// Whether a number is an argument of a call that asked for symbols from the start.
    pub fn is_dynamic_argument(&self, path: Path) -> bool {
        self.request.dynamic == Some(true) && matches!(self.reads.borrow().guards.paths[path.index()], Access::Input(_))
    }
}
