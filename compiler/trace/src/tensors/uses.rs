//! Which tensors have passed into others within the graph that made them.
//!
//! A graph keeps the gradients between its results to itself, so a hook on such a tensor would miss that share.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rustc_hash::FxHashMap;
use stoker_torch::TensorRef;

use crate::known::address;
use crate::tracer::{Args, Checkpoint, Halt, Tracer};
use crate::{Obj, breaks};

/// Both go by address, which the recorder keeps from being reused.
#[derive(Default)]
pub struct Uses {
    first: FxHashMap<usize, Checkpoint>,
    /// What each view was taken from. That is used only once the view is.
    viewed: FxHashMap<usize, usize>,
}

fn parts<'py>(value: &Obj<'py>) -> Vec<Obj<'py>> {
    if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        return value.try_iter().into_iter().flatten().flatten().collect();
    }
    vec![value.clone()]
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn note_uses(&self, args: &Args<'py>, result: &Obj<'py>) {
        // `__setitem__` gives nothing, and leaves its result in its first argument.
        let mut results = parts(args.positional.first().filter(|_| result.is_none()).unwrap_or(result));
        results.retain(|result| TensorRef::of(result).is_some_and(TensorRef::requires_grad));
        let Some(first_result) = results.first() else { return };
        let (Uses { first, viewed }, segment) = (&mut self.gradients.borrow_mut().uses, self.recorder.segment());
        for operand in args.values().flat_map(parts).filter(|operand| self.recorder.maker(operand) == Some(segment)) {
            if self.recorder.are_aliases(&operand, first_result) {
                let views = results.iter().filter(|view| !args.values().any(|given| given.is(view)));
                viewed.extend(views.map(|view| (address(view), address(&operand))));
                continue;
            }
            let mut next = Some(address(&operand));
            while let Some(tensor) = next.filter(|tensor| !first.contains_key(tensor)) {
                first.insert(tensor, self.checkpoint.get());
                next = viewed.get(&tensor).copied();
            }
        }
    }

    /// Called before a hook or `retain_grad` is attached.
    pub(super) fn break_if_used(&self, tensor: &Obj<'py>) -> PyResult<()> {
        let Some(at) = self.gradients.borrow().uses.first.get(&address(tensor)).copied() else { return Ok(()) };
        let detail = "watching the gradient of a tensor that has already been used".to_owned();
        Err(self.stop(Halt::Break { code: breaks::TENSOR_OPERATION, detail, at: Some(at) }))
    }
}
