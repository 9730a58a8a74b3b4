//! The backward hooks of modules. torch's own helper attaches them to the real tensors, between two graphs.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Obj;
use crate::known::is_kind;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    /// `setup` is the method of `BackwardHook` for a module's inputs or for its result, and `given` is those.
    pub(super) fn hook_module(&self, setup: &Obj<'py>, helper: &Obj<'py>, given: &Obj<'py>) -> PyResult<Obj<'py>> {
        if !self.grad_enabled()? {
            return self.inline(setup, Args::of(&[helper, given]), false);
        }
        let is_tuple = given.is_instance_of::<PyTuple>();
        let mut values = if is_tuple { self.collect(given)? } else { vec![given.clone()] };
        let is_unusual = |value: &&Obj<'py>| is_kind(value, &self.known.tensor) && !self.is_plain_tensor(value);
        if let Some(other) = values.iter().find(is_unusual) {
            return Err(self.opaque(other));
        }
        let wanted = values.iter().map(|value| self.requires_grad(value)).collect::<PyResult<Vec<_>>>()?;
        let arguments = Args::of(&[setup, helper, self.tensors_only(&values)?.as_any()]);
        let hooked = self.call_between_graphs(Callee::Global("stoker._replay", "call_with_grad"), &arguments, false)?;
        if !wanted.contains(&true) {
            return Ok(given.clone());
        }
        for (position, value) in values.iter_mut().enumerate().filter(|(_, value)| self.is_tensor(value)) {
            *value = self.adopt(value, wanted[position], self.part_of(hooked, position))?;
        }
        match is_tuple {
            false => Ok(values.remove(0)),
            true if given.is_exact_instance_of::<PyTuple>() => self.tuple(&values),
            true => self.call(&self.type_of(given)?, Args { positional: values, keywords: Vec::new() }),
        }
    }

    fn is_plain_tensor(&self, value: &Obj<'py>) -> bool {
        let is_plain_class = |class: Obj<'py>| class.is(&self.known.tensor) || class.is(&self.known.parameter);
        self.is_tensor(value) && self.type_of(value).is_ok_and(is_plain_class)
    }
}
