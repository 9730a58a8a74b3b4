//! `backward()` and `torch.autograd.grad` in traced code, and the leaves that it makes.
//!
//! Such a backward is recorded as more of the forward. So all that it runs through must lie in the current graph.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::guard::Access;

use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Halt, Mark, Note, Tracer};
use crate::{Obj, breaks};

#[derive(Default)]
pub struct Gradients<'py> {
    /// The tensors to which the traced code has attached a hook or `retain_grad`.
    pub hooked: Vec<Obj<'py>>,
    /// Where the latest outermost `torch.func` transform began.
    transform_began: Mark,
    /// How many transforms that differentiate are open.
    pub levels: usize,
    /// For each function of `jvp` that is under way, what may yet differentiate its result.
    forward_mode: Vec<Outside>,
}

struct Outside {
    grad_mode: bool,
    transform: bool,
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn gradient_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let args = call.args.values().collect::<Vec<_>>();
        let flag = |rest: &[&Obj<'py>], default| rest.first().map_or(Ok(default), |wanted| self.truth(wanted));
        match (call.method, args.as_slice()) {
            ("requires_grad_", [tensor, rest @ ..]) if self.is_tensor(tensor) => {
                Ok(self.change_tracking(tensor, flag(rest, true)?)?.then(|| (*tensor).clone()))
            }
            ("_make_subclass", [class, data, rest @ ..]) if rest.len() < 2 && call.args.keywords.is_empty() => {
                let dispatches = self.class_attr(class, "__torch_dispatch__")?;
                if !self.is_tensor(data) || dispatches.is_some_and(|hook| self.native_name(&hook).is_none()) {
                    return Ok(None);
                }
                let detach = self.known.tensor.getattr("detach")?;
                let made = self.recorded(self.recorder.call(&detach, &PyTuple::new(self.py, [data])?, None))?;
                let attributes = PyDict::new(self.py).into_any();
                self.add_note(&made, Note::Tensor { class: (*class).clone(), attributes });
                Ok((!flag(rest, false)? || self.change_tracking(&made, true)?).then_some(made))
            }
            _ => Ok(None),
        }
    }

    /// Makes a leaf start or stop requiring grad, between two graphs. False if that is no change, or an error.
    pub(super) fn change_tracking(&self, tensor: &Obj<'py>, wanted: bool) -> PyResult<bool> {
        if self.recorder.wrapped(tensor).is_some()
            || self.requires_grad(tensor)? == wanted
            || !self.is_inexact(tensor)?
            || !self.tensor_field(tensor, "is_leaf")?.is_truthy()?
            || self.thread_state("is_inference_mode_enabled", &[])?.is_truthy()?
        {
            return Ok(false);
        }
        let (callee, args) =
            (Callee::Global("stoker._gradients", "require_grad"), Args::of(&[tensor, &self.boolean(wanted)]));
        if self.origin(tensor).is_some() {
            self.call_between_graphs(callee, &args, true)?;
        } else {
            self.replace_tensor(tensor, &callee, &args)?;
        }
        self.recorded(self.recorder.retrack(tensor, wanted)).map(|()| true)
    }

    /// Spares the graph making a gradient that is about to be replaced, if nothing since can have looked at it.
    pub(super) fn forget_gradient(&self, tensor: &Obj<'py>) {
        if self.written_field(tensor, "grad").is_none() {
            return;
        }
        let effects = &mut self.effects.journal.borrow_mut().effects;
        let unseen = effects.iter_mut().rev().take_while(|effect| !matches!(effect.callee, Callee::From { .. }));
        for effect in unseen {
            if let [owner, name, value] = effect.args.positional.as_mut_slice()
                && owner.is(tensor)
                && name.extract::<&str>().is_ok_and(|name| name == "grad")
            {
                *value = self.none();
                break;
            }
        }
    }

    /// The leaves that a backward from `outputs` reaches. Breaks the graph unless it can be recorded for `inputs`.
    pub(super) fn leaves_of(&self, outputs: &Obj<'py>, inputs: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (outputs, inputs) = (self.collect(outputs)?, self.collect(inputs)?);
        if let Some(other) = outputs.iter().chain(&inputs).find(|value| !self.is_tensor(value)) {
            return Err(self.opaque(other));
        }
        let ends = self.recorded(self.recorder.gradient_ends(&PyTuple::new(self.py, &outputs)?))?;
        let is_made_here = |input: &Obj<'py>| self.recorder.maker(input) == Some(self.recorder.segment());
        for (end, has_history) in &ends {
            let is_wanted = inputs.is_empty() || inputs.iter().any(|input| input.is(end));
            let stops_here = !inputs.is_empty() && inputs.iter().all(|input| input.is(end) || is_made_here(input));
            if !stops_here && (*has_history || !self.tensor_field(end, "is_leaf")?.is_truthy()?) {
                return Err(self.unsupported(breaks::TENSOR_OPERATION, "a backward goes on into an earlier graph"));
            }
            if is_wanted && self.has_hooks(end)? {
                return Err(self.unsupported(breaks::TENSOR_OPERATION, "a backward reaches a tensor that has hooks"));
            }
        }
        self.list(&ends.into_iter().map(|(end, _)| end).collect::<Vec<_>>())
    }

    fn has_hooks(&self, tensor: &Obj<'py>) -> PyResult<bool> {
        let mut found = self.torch.gradients.borrow().hooked.iter().any(|hooked| hooked.is(tensor));
        if let Some(path) = self.origin(tensor) {
            for name in ["_backward_hooks", "_post_accumulate_grad_hooks", "retains_grad"] {
                found |= self.truth(&self.read_existing(Access::Field(path, name.to_owned()))?)?;
            }
            found = found
                || self.tensor_field(tensor, "is_leaf")?.is_truthy()?
                    && self.truth(&self.read_existing(Access::AccumulatorHooks(path))?)?;
        }
        Ok(found)
    }

    /// The arguments are the first six of autograd's engine.
    pub(super) fn differentiate(&self, args: &Args<'py>) -> PyResult<Obj<'py>> {
        if !self.truth(&args.positional[3])? {
            self.refuse_in_forward_mode()?;
        }
        self.progress.tensor_calls.set(self.progress.tensor_calls.get() + 1);
        if !self.recorder.in_checkpoint() {
            self.check_checkpoints()?;
            if !self.truth(&args.positional[2])? {
                self.forget_checkpoints();
            }
        }
        let (args, _) = args.try_map(|value| self.torch_argument(value))?.to_python(self.py)?;
        self.recorded(self.recorder.differentiate(&args))
    }

    /// `jvp` is traced as two backwards, which grad mode would stop as it does not stop eager's.
    pub(super) fn refuse_in_forward_mode(&self) -> PyResult<()> {
        if self.torch.gradients.borrow().forward_mode.is_empty() {
            return Ok(());
        }
        Err(self.unsupported(breaks::TENSOR_OPERATION, "autograd is turned off inside torch.func.jvp"))
    }

    /// torch's formulas for these norms take their statistics for constants, in one way for a tangent and in another
    /// for a backward. So only eager can give eager's gradient of such a tangent.
    pub(super) fn refuse_norm_in_forward_mode(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<()> {
        let is_tracked = || args.values().any(|value| self.recorder.is_tracked_inside(value));
        let matters = |outside: &Outside| outside.transform || outside.grad_mode && is_tracked();
        let is_norm = || ["layer_norm", "batch_norm", "instance_norm"].iter().any(|name| self.is_named(callee, name));
        if self.torch.gradients.borrow().forward_mode.iter().any(|outside| is_norm() && matters(outside)) {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "a norm inside a jvp whose result requires grad"));
        }
        Ok(())
    }

    pub(super) fn call_in_forward_mode(
        &self,
        grad_mode: &Obj<'py>,
        function: &Obj<'py>,
        args: &Obj<'py>,
    ) -> PyResult<Obj<'py>> {
        let outside =
            Outside { grad_mode: grad_mode.is_truthy()?, transform: self.torch.gradients.borrow().levels > 1 };
        self.torch.gradients.borrow_mut().forward_mode.push(outside);
        let result = self.call(function, Args { positional: self.collect(args)?, keywords: Vec::new() });
        self.torch.gradients.borrow_mut().forward_mode.pop();
        result
    }

    /// Keeps track of the transforms, and of grad mode inside them.
    pub(super) fn before_change_of_state(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<()> {
        if self.is_named(callee, "._set_grad_enabled") && args.values().any(|value| value.is(self.boolean(false))) {
            self.refuse_in_forward_mode()?;
        }
        let mut state = self.torch.gradients.borrow_mut();
        if self.is_named(callee, "_increment_nesting") && !self.recorder.in_transform() {
            state.transform_began = self.progress.mark.get();
        }
        state.levels += usize::from(self.is_named(callee, "._grad_increment_nesting"));
        state.levels -= usize::from(self.is_named(callee, "._grad_decrement_nesting"));
        Ok(())
    }

    /// Moves the break back to before a transform whose tensors or state would outlive the graph.
    pub fn transform_escapes(&self) -> PyErr {
        let at = Some(self.torch.gradients.borrow().transform_began);
        self.stop(Halt::Break { code: breaks::ESCAPES, detail: "a tensor of a torch.func transform".to_owned(), at })
    }
}
