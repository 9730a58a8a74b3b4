//! `torch.utils.checkpoint.checkpoint`.
//!
//! Eager calls the function a second time in the backward, while a plan repeats the operators of the first call. So
//! the graph breaks at a checkpoint whose second call could do something else.
//!
//! If state that it read has changed, the tracer makes that second call to see. This spoils the run, so another follows.

use pyo3::prelude::*;

use super::transcript::Transcript;
use crate::tracer::{Args, Halt, Mark, Tracer};
use crate::{Obj, breaks};

/// A call of an outermost checkpoint that a backward may repeat.
pub struct Checkpointed<'py> {
    at: Mark,
    function: Obj<'py>,
    args: Args<'py>,
    /// The setters of the state that eager restores, with their arguments.
    autocast: Vec<(&'static str, [Obj<'py>; 2])>,
    transcript: Transcript<'py>,
}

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
        let call = || self.call_as_checkpoint(&function, args.clone(), policy, Some(at));
        let (result, transcript) = if is_outermost {
            let (result, transcript) = self.with_transcript(call);
            (result, Some(transcript))
        } else {
            (call(), None)
        };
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
        if let Some(transcript) = transcript {
            let autocast = self.autocast_settings()?;
            self.torch.checkpoints.borrow_mut().push(Checkpointed { at, function, args, autocast, transcript });
        }
        Ok(result)
    }

    fn autocast_settings(&self) -> PyResult<Vec<(&'static str, [Obj<'py>; 2])>> {
        let mut settings = Vec::new();
        for device in ["cpu", "cuda"].map(|device| self.text(device)) {
            for (getter, setter) in
                [("is_autocast_enabled", "set_autocast_enabled"), ("get_autocast_dtype", "set_autocast_dtype")]
            {
                settings.push((setter, [device.clone(), self.thread_state(getter, std::slice::from_ref(&device))?]));
            }
        }
        Ok(settings)
    }

    /// Calls a checkpoint's function as a backward would now.
    fn repeats_itself(&self, call: &Checkpointed<'py>) -> PyResult<bool> {
        self.thread_state("_set_grad_enabled", &[self.boolean(true)])?;
        call.autocast.iter().try_for_each(|(setter, args)| self.thread_state(setter, args).map(drop))?;
        let again = || self.call_as_checkpoint(&call.function, call.args.clone(), None, None);
        let (result, transcript) = self.with_transcript(again);
        result.map(|_| self.are_alike(&call.transcript, &transcript))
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

    /// For wherever a backward may come next: moves the break back to the first checkpoint that would not repeat itself.
    pub fn check_checkpoints(&self) -> PyResult<()> {
        if let Some(at) = self.first_read_of_what_will_be_rebound() {
            return Err(self.unrepeatable(at, "a variable that it reads is rebound later"));
        }
        if let Some(at) = self.recorder.outdated_checkpoint() {
            return Err(self.unrepeatable(at, "a tensor that it reads is written outside it"));
        }
        let now = self.progress.mark.get();
        let Some(first) = self.first_outdated_read()?.filter(|_| now > self.progress.trusted_until) else {
            return Ok(());
        };
        let calls = self.torch.checkpoints.take();
        let differing = calls.iter().find(|call| call.at >= first && !self.repeats_itself(call).unwrap_or(false));
        self.stack.halt.take();
        Err(match differing {
            Some(call) => self.unrepeatable(call.at, "a variable or object that it reads changes later"),
            None => self.stop(Halt::Trusted(now)),
        })
    }

    /// For once a backward has used them up, after which an optimizer may write their weights.
    pub(super) fn forget_checkpoints(&self) {
        self.recorder.forget_checkpoints();
        self.torch.rereads.take();
        self.torch.checkpoints.take();
    }

    fn unrepeatable(&self, at: Mark, cause: &str) -> PyErr {
        self.stop(Halt::Break { code: breaks::UNREPEATABLE, detail: cause.to_owned(), at: Some(at) })
    }
}
