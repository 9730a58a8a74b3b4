//! Tensor hooks and grad mode.
//!
//! A hook may read state late, so it runs for real. The graph is cut, and the script attaches it in between.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_ir::script::Var;

use crate::Obj;
use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn autograd_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        match (call.owner, call.method, call.positional()) {
            ("torch._C._FunctionBase", "apply", Some([class, inputs @ ..])) => {
                self.apply_function(class, inputs).map(Some)
            }
            ("torch._C.TensorBase", "retain_grad", Some([tensor])) => {
                self.attach_to("retain_grad", tensor).map(|_| Some(self.none()))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn requires_grad(&self, value: &Obj<'py>) -> PyResult<bool> {
        Ok(self.is_tensor(value) && self.tensor_field(value, "requires_grad")?.is_truthy()?)
    }

    /// Whether a tensor's dtype can have gradients.
    pub(super) fn is_inexact(&self, tensor: &Obj<'py>) -> PyResult<bool> {
        let dtype = self.tensor_field(tensor, "dtype")?;
        Ok(dtype.getattr("is_floating_point")?.is_truthy()? || dtype.getattr("is_complex")?.is_truthy()?)
    }

    fn attach_to(&self, function: &'static str, tensor: &Obj<'py>) -> PyResult<Var> {
        if !self.is_tensor(tensor) {
            return Err(self.opaque(tensor));
        }
        if !self.requires_grad(tensor)? {
            return Err(self.raises("RuntimeError: the tensor does not require grad"));
        }
        self.torch.gradients.borrow_mut().hooked.push(tensor.clone());
        self.call_between_graphs(
            Callee::Global("stoker._replay", function),
            &Args::of(&[tensor]),
            self.origin(tensor).is_some(),
        )
    }

    /// `Tensor.register_hook`. The hook itself is supplied last, when all that it refers to can be rebuilt.
    pub fn register_hook(&self, tensor: &Obj<'py>, hook: &Obj<'py>) -> PyResult<Obj<'py>> {
        self.recorder.note_hook(tensor, self.origin(tensor).is_some());
        let registered = self.attach_to("register_late_hook", tensor)?;

        let late = self.placeholder(self.part_of(registered, 0))?;
        self.replay(Callee::Global("stoker._replay", "supply_hook"), Args::of(&[&late, hook]));
        self.placeholder(self.part_of(registered, 1))
    }

    pub(super) fn without_grad<T>(&self, run: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let was_enabled = self.boolean(self.grad_enabled()?);
        self.thread_state("_set_grad_enabled", &[self.boolean(false)])?;
        let effects = self.effects.journal.borrow().effects.len();
        let result = run();
        self.thread_state("_set_grad_enabled", std::slice::from_ref(&was_enabled))?;
        // Blocks inside it may have queued changes of the mode, of which the last must not stand.
        if self.effects.journal.borrow().effects.len() > effects {
            self.replay(Callee::Global("torch._C", "_set_grad_enabled"), Args::of(&[&was_enabled]));
        }
        result
    }

    pub(super) fn thread_state(&self, function: &str, args: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        let function = self.py.import("torch._C")?.getattr(function)?;
        self.recorded(self.recorder.call(&function, &PyTuple::new(self.py, args)?, None))
    }

    pub(super) fn grad_enabled(&self) -> PyResult<bool> {
        self.thread_state("is_grad_enabled", &[])?.is_truthy()
    }
}
