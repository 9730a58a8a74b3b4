//! `torch.utils.checkpoint.checkpoint`.
//!
//! Eager calls the function a second time in the backward, while a plan repeats the operators of the first call. So
//! the graph breaks at a checkpoint whose second call could do something else.

use pyo3::prelude::*;

use crate::tracer::{Args, Halt, Mark, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    /// The reentrant kind is a Function like any other.
    pub fn call_checkpoint(&self, checkpoint: &Obj<'py>, mut args: Args<'py>) -> PyResult<Obj<'py>> {
        let keyword = |wanted| args.keywords.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone());
        if !keyword("use_reentrant").is_some_and(|value| value.is(self.boolean(false))) || args.positional.is_empty() {
            return self.inline(checkpoint, args, false);
        }
        let at = self.progress.mark.get();
        let keeps_random_state = keyword("preserve_rng_state").map_or(Ok(true), |value| self.truth(&value))?;
        let policy = match keyword("context_fn") {
            Some(make) => Some(self.call_model("policy_of", &[&self.call(&make, Args::default())?])?),
            None => None,
        };
        let code = self.code(&checkpoint.getattr("__code__")?)?;
        args.keywords.retain(|(name, _)| !code.decoded.slots[..code.positional + code.keyword_only].contains(name));
        let function = args.positional.remove(0);
        let policy = policy.filter(|policy| !policy.is_none());
        if !self.grad_enabled()? {
            return self.call_as_checkpoint(&function, args, policy, None);
        }

        let (written, drawn) = (self.recorder.writes_to_inputs(), self.recorder.draws_in_checkpoints());
        let is_outermost = self.start_noting_reads(at, args.values().chain([&function]))?;
        let result = self.call_as_checkpoint(&function, args, policy, Some(at));
        let has_updated = is_outermost && self.stop_noting_reads()?;
        let result = result?;
        if has_updated || self.recorder.writes_to_inputs() != written {
            let detail = "a checkpoint updates a buffer or other state, which eager does again in the backward";
            return Err(self.unsupported(breaks::SIDE_EFFECT, detail));
        }
        let draws = self.recorder.draws_in_checkpoints();
        if draws.from_generators != drawn.from_generators || !keeps_random_state && draws.by_default != drawn.by_default
        {
            return Err(self.unrepeatable(at, "it draws other random numbers each time"));
        }
        Ok(result)
    }

    /// `rerun` is where it is called, if a backward may call it again.
    fn call_as_checkpoint(
        &self,
        function: &Obj<'py>,
        args: Args<'py>,
        policy: Option<Obj<'py>>,
        rerun: Option<Mark>,
    ) -> PyResult<Obj<'py>> {
        if policy.is_some() {
            self.serve_recorder()?;
        }
        let is_saved = |argument: &&Obj<'py>| self.is_tensor(argument) && self.recorder.wrapped(argument).is_none();
        let saved: Vec<_> = args.positional.iter().filter(is_saved).cloned().collect();
        self.recorded(self.recorder.enter_checkpoint(self.py, rerun, &saved))?;
        let asked = self.recorder.ask_what_is_saved(policy.is_some() && rerun.is_some());
        let outer = self.torch.policy.replace(policy);
        let result = self.call(function, args);
        self.torch.policy.replace(outer);
        self.recorder.ask_what_is_saved(asked);
        self.recorder.leave_checkpoint();
        result
    }

    /// Whether the open checkpoint's policy keeps what an operator has just returned.
    pub fn policy_saves(&self, [operator, args, kwargs, result]: [Obj<'py>; 4]) -> PyResult<bool> {
        let [operator, args, kwargs] = self.dispatched(&operator, &args, &kwargs)?;
        let (policy, torch) =
            (self.torch.policy.borrow().clone().unwrap_or_else(|| self.none()), self.import_module("torch")?);
        let result = self.without_twins(&result)?;
        self.truth(&self.call_model("is_saved", &[&torch, &policy, &operator, &args, &kwargs, &result])?)
    }

    /// For wherever a backward may come next: moves the break back to the first checkpoint whose inputs have changed.
    pub fn check_checkpoints(&self) -> PyResult<()> {
        let written = self.recorder.outdated_checkpoint().map(|at| (at, "a tensor that it reads is written later"));
        let changed = self.first_outdated_read()?.map(|at| (at, "a variable or object that it reads changes later"));
        written.into_iter().chain(changed).min().map_or(Ok(()), |(at, cause)| Err(self.unrepeatable(at, cause)))
    }

    /// For once a backward has used them up, after which an optimizer may write their weights.
    pub(super) fn forget_checkpoints(&self) {
        self.recorder.forget_checkpoints();
        self.torch.rereads.take();
    }

    fn unrepeatable(&self, at: Mark, cause: &str) -> PyErr {
        self.stop(Halt::Break { code: breaks::UNREPEATABLE, detail: cause.to_owned(), at: Some(at) })
    }
}
