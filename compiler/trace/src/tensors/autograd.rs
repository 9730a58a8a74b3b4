//! Autograd code of the user's own. It may read state late, so it runs for real at backward time.
//!
//! The graph is cut where such code attaches, and the script attaches it to the real tensors in between.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::script::Var;

use crate::known::is_kind;
use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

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
        self.break_if_used(tensor)?;
        self.gradients.borrow_mut().hooked.push(tensor.clone());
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

    /// `torch.utils.checkpoint.checkpoint`. The reentrant kind is a Function like any other.
    pub fn call_checkpoint(&self, checkpoint: &Obj<'py>, mut args: Args<'py>) -> PyResult<Obj<'py>> {
        let is_plain_kind =
            args.keywords.iter().any(|(name, value)| name == "use_reentrant" && value.is(self.boolean(false)));
        if !is_plain_kind || args.positional.is_empty() || args.keywords.iter().any(|(name, _)| name == "context_fn") {
            return self.inline(checkpoint, args, false);
        }
        let code = self.code(&checkpoint.getattr("__code__")?)?;
        args.keywords.retain(|(name, _)| !code.decoded.slots[..code.positional + code.keyword_only].contains(name));
        let function = args.positional.remove(0);
        self.recorder.checkpoint(true);
        let result = self.call(&function, args);
        self.recorder.checkpoint(false);
        result
    }

    /// `Function.apply`. Its forward is part of the graph, with autograd off.
    fn apply_function(&self, class: &Obj<'py>, inputs: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        if let Some(other) = inputs.iter().find(|input| is_kind(input, &self.known.tensor) && !self.is_tensor(input)) {
            return Err(self.opaque(other));
        }
        let is_differentiated =
            || self.gradients.borrow().levels > 0 || inputs.iter().any(|input| self.recorder.is_tracked_inside(input));
        if self.recorder.in_transform()
            && (is_differentiated() || !self.truth(&self.get_attr(class, "generate_vmap_rule")?)?)
        {
            return Err(
                self.unsupported(breaks::TENSOR_OPERATION, "an autograd.Function inside a torch.func transform")
            );
        }
        let wanted = inputs.iter().map(|input| self.requires_grad(input)).collect::<PyResult<Vec<_>>>()?;
        let tracked = wanted.contains(&true) && self.grad_enabled()?;
        let context = self.get_attr(&self.import_module("stoker._replay")?, "Context")?;
        let base = self.get_attr(&self.import_module("torch.autograd")?, "Function")?;
        let needs_input_grad = self.tuple(&wanted.iter().map(|&wanted| self.boolean(wanted)).collect::<Vec<_>>())?;
        let ran = self.without_grad(|| {
            self.call_model("run_forward", &[class, &base, &context, &needs_input_grad, &self.tuple(inputs)?])
        })?;
        let (result, saved, inert, attributes): (Obj<'py>, Obj<'py>, Bound<'py, PyTuple>, Bound<'py, PyDict>) =
            ran.extract()?;
        let mut outputs =
            result.cast_exact::<PyTuple>().map_or_else(|_| vec![result.clone()], |outputs| outputs.iter().collect());
        if tracked {
            let tensor_or_none = |value: &Obj<'py>| if self.is_tensor(value) { value.clone() } else { self.none() };
            let tensors_only = |values: &[Obj<'py>]| self.tuple(&values.iter().map(tensor_or_none).collect::<Vec<_>>());
            let arguments = Args::of(&[class, &tensors_only(inputs)?, &tensors_only(&outputs)?, &saved, &inert]);
            let attached =
                self.call_between_graphs(Callee::Global("stoker._replay", "attach_backward"), &arguments, false)?;
            for (position, output) in outputs.iter_mut().enumerate().filter(|(_, output)| self.is_tensor(output)) {
                let differentiable = self.is_inexact(output)? && !inert.iter().any(|marked| marked.is(&*output));
                *output = self.adopt(output, differentiable, self.part_of(attached, position + 1))?;
            }
            let real_context = self.placeholder(self.part_of(attached, 0))?;
            self.replay(Callee::Global("stoker._replay", "fill_context"), Args::of(&[&real_context, &attributes]));
        } else if outputs.iter().any(|output| self.requires_grad(output).unwrap_or(true)) {
            return Err(
                self.unsupported(breaks::TENSOR_OPERATION, "an autograd.Function returns its input with autograd off")
            );
        }
        if result.is_exact_instance_of::<PyTuple>() { self.tuple(&outputs) } else { Ok(outputs.remove(0)) }
    }

    fn without_grad<T>(&self, run: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let was_enabled = self.boolean(self.grad_enabled()?);
        self.thread_state("_set_grad_enabled", &[self.boolean(false)])?;
        let effects = self.journal.borrow().effects.len();
        let result = run();
        self.thread_state("_set_grad_enabled", std::slice::from_ref(&was_enabled))?;
        // Blocks inside it may have queued changes of the mode, of which the last must not stand.
        if self.journal.borrow().effects.len() > effects {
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
