//! Decides which sizes and numbers become symbols: those that earlier plans saw with another value.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use stoker_guards::literal_of;
use stoker_ir::guard::{Access, Literal, Path};
use stoker_ir::plan::Sightings;
use stoker_torch::TensorRef;

use super::reads::place_of;
use crate::Obj;
use crate::tracer::Tracer;

/// What a trace of this call would note of the tensors and numbers that it is given, bare or in a small container.
pub fn sightings_of_arguments(inputs: &[Obj<'_>]) -> Sightings {
    const DEEPEST: usize = 2;
    const WIDEST: usize = 16;
    let mut sightings = Sightings::default();
    let mut pending: Vec<_> = (0..).zip(inputs).map(|(at, input)| (Access::Input(at), 0, input.clone(), 0)).collect();
    while let Some((access, parent, value, depth)) = pending.pop() {
        let place = place_of(&access, |_| parent);
        let mut note = |kind: Observed, values: &[i64]| {
            sightings.note(place.wrapping_add(kind as u64), values.iter().copied().map(Some).collect())
        };
        let items: Vec<(Access, Obj<'_>)> = if let Ok(dict) = value.cast::<PyDict>() {
            let entry = |(key, item)| Some((Access::Key(Path(0), literal_of(&key)?), item));
            dict.iter().take(WIDEST).filter_map(entry).collect()
        } else if value.is_exact_instance_of::<PyList>() || value.is_exact_instance_of::<PyTuple>() {
            let items = value.try_iter().into_iter().flatten().flatten().take(WIDEST);
            (0..).map(|at| Access::Index(Path(0), at)).zip(items).collect()
        } else {
            match (TensorRef::of(&value).filter(|tensor| tensor.is_plain()), literal_of(&value)) {
                (Some(tensor), _) => note(Observed::Sizes, tensor.sizes()),
                (_, Some(Literal::Int(number))) => note(Observed::Int, &[number]),
                (_, Some(Literal::Float(number))) => note(Observed::Real, &[number.get().to_bits() as i64]),
                _ => {}
            }
            Vec::new()
        };
        pending.extend(items.into_iter().filter(|_| depth < DEEPEST).map(|(at, item)| (at, place, item, depth + 1)));
    }
    sightings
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
        let merged = self.request.sightings.merged_with(place, &now);
        let changed = merged.iter().map(|value| value.is_none() && self.request.dynamic != Some(false)).collect();
        reads.sightings.note(place, merged);
        changed
    }

    /// Whether a number is an argument of a call that asked for symbols from the start.
    pub fn is_dynamic_argument(&self, path: Path) -> bool {
        self.request.dynamic == Some(true) && matches!(self.reads.borrow().guards.paths[path.index()], Access::Input(_))
    }
}
