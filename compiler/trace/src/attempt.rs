//! Runs the interpreter until a run ends in a capture: at the entry's return, at a break, or with nothing.

use pyo3::prelude::*;
use stoker_ir::Device;
use stoker_ir::guard::{Check, Guards};
use stoker_ir::plan::{Capture, Entry, Location, Sightings, Stop, StopKind};
use stoker_ir::script::{Ending, Script};
use stoker_record::{Failure, Recorder, Recording};

use crate::breaks::{self, BreakCode};
use crate::frames::Unwound;
use crate::known::Known;
use crate::natives::callbacks;
use crate::script::Draft;
use crate::tensors::functions::Joining;
use crate::tensors::overrides::Enabled;
use crate::tracer::{Args, Halt, Mark, Tracer};
use crate::{Fault, Obj, Request};

/// Each further run stops earlier than the last, so few are ever needed.
const RUN_LIMIT: usize = 12;

/// A decision to break the graph.
struct Cut {
    at: Mark,
    stop: Stop,
    rest_eagerly: bool,
    /// The guards of the run that met the trouble.
    cause: Guards,
}

/// What earlier runs have shown that the graph must do without.
#[derive(Clone, Copy, Default)]
struct Caution {
    refuses_copies: bool,
    spares_views: Option<&'static str>,
}

enum Outcome {
    Captured(Box<Capture>),
    Again(Box<Cut>),
    /// Start afresh, with fewer Functions joined.
    Unjoined,
    /// Start afresh, and hold no view as a copy.
    Uncopied,
    /// Start afresh, and for this reason break the graph at a write to one of the caller's views.
    Unwritten(&'static str),
    /// Run again, and take the checkpoints up to this mark to repeat themselves.
    Trusted(Mark),
}

/// Traces a call. Breaks and the user's exceptions are no faults: they come as [`Capture::stop`].
pub fn trace(py: Python<'_>, request: &Request) -> Result<Capture, Fault> {
    let known = Known::new(py)?;
    let joining = Joining::default();
    joining.is_off.set(!request.joins_functions);
    let (mut cut, mut run, mut caution, mut trusted_until) = (None, 0, Caution::default(), 0);
    while run < RUN_LIMIT {
        run += 1;
        match attempt(request, &known, &joining, cut.as_deref(), caution, trusted_until, run == RUN_LIMIT)? {
            Outcome::Captured(capture) => return Ok(*capture),
            Outcome::Again(earlier) => cut = Some(earlier),
            Outcome::Unjoined => (cut, run) = (None, 0),
            Outcome::Uncopied => (cut, run, caution.refuses_copies) = (None, 0, true),
            Outcome::Unwritten(reason) => (cut, run, caution.spares_views) = (None, 0, Some(reason)),
            Outcome::Trusted(mark) => (trusted_until, run) = (mark, run - 1),
        }
    }
    Err(Fault("the last run of a trace asked for another".to_owned()))
}

fn attempt(
    request: &Request,
    known: &Known<'_>,
    joining: &Joining,
    cut: Option<&Cut>,
    caution: Caution,
    trusted_until: Mark,
    last: bool,
) -> Result<Outcome, Fault> {
    let py = known.builtins.py();
    let enabled = Enabled::of(py, &request.state)?;
    let recorder = Recorder::start(py, &request.state)?;
    recorder.refuse_copies(caution.refuses_copies);
    recorder.spare_views(caution.spares_views);
    let tracer = Tracer::new(request, known, &recorder, joining, cut.map(|cut| cut.at), trusted_until);
    let ending = callbacks::serving(&tracer, || tracer.run_entry(enabled, cut.is_some_and(|cut| cut.rest_eagerly)));
    if recorder.shows_a_copy() {
        return Ok(Outcome::Uncopied);
    }
    let stack = tracer.stack();
    let (ending, stop) = match (ending, tracer.stack.halt.take()) {
        (_, Some(Halt::Fault(detail))) => return Err(Fault(detail)),
        (_, Some(Halt::Unjoined)) => return Ok(Outcome::Unjoined),
        (_, Some(Halt::Trusted(mark))) => return Ok(Outcome::Trusted(mark)),
        (Ok(ending), None) => {
            let resumes = matches!(ending, Ending::Resume { .. });
            // Trouble that showed only once the frames had returned is placed where the graph now breaks.
            let placed = |stop: Stop| if stop.stack.is_empty() { Stop { stack, ..stop } } else { stop };
            (Some(ending), cut.filter(|_| resumes).map(|cut| placed(cut.stop.clone())))
        }
        (Err(error), None) => (None, Some(describe(breaks::RAISES, &tracer.describe_error(&error), stack))),
        (_, Some(Halt::Eager { code, detail })) => (None, Some(describe(code, &detail, stack))),
        (_, Some(Halt::Break { code, detail, at })) => {
            // A break that only moves back keeps the reason for which it was first needed.
            let stop =
                cut.filter(|_| at.is_some()).map_or_else(|| describe(code, &detail, stack), |cut| cut.stop.clone());
            let at = at.or_else(|| breaking_point(&tracer.stack.unwound.borrow()));
            match at.filter(|&at| at > 0 && !last && cut.is_none_or(|cut| at < cut.at)) {
                Some(at) => {
                    let cause = cut.map_or_else(|| tracer.take_reads().0, |cut| cut.cause.clone());
                    return Ok(Outcome::Again(Box::new(Cut {
                        at,
                        stop,
                        rest_eagerly: code == breaks::BYTECODE,
                        cause,
                    })));
                }
                None => (None, Some(stop)),
            }
        }
        (_, Some(Halt::Arrived)) => return Err(Fault("a break was left unfinished".to_owned())),
    };
    let mut recording = callbacks::serving(&tracer, || tracer.record_backwards());
    let (draft, (mut guards, sightings)) = (ending.map(|ending| tracer.draft(ending)), tracer.take_reads());
    cut.into_iter().for_each(|cut| stoker_ir::guard::add_structure(&mut guards, &cut.cause));
    let has_asked_about_gpus = tracer.torch.has_asked_about_gpus.get();
    drop(tracer);
    // As where the caller gets a Function's output that is also its input.
    if recording.is_err() && joining.has_joined.get() && !joining.is_off.replace(true) {
        return Ok(Outcome::Unjoined);
    }
    if let (Some(draft), Ok(recorded)) = (&draft, &recording) {
        match draft.guard_written_views(recorded, &mut guards) {
            Err(reason) if caution.spares_views.is_none() => return Ok(Outcome::Unwritten(reason)),
            Err(reason) => recording = Err(Failure::Unsupported(reason.to_owned())),
            Ok(()) => {}
        }
    }
    let mut capture = assemble(py, request, recording, guards, sightings, draft, stop)?;
    capture.gpus = (has_asked_about_gpus || uses_a_gpu(&capture)).then(|| request.gpus.clone());
    Ok(Outcome::Captured(Box::new(capture)))
}

fn uses_a_gpu(capture: &Capture) -> bool {
    let inputs = capture.guards.checks.iter().filter_map(|(_, check)| match check {
        Check::Tensor(spec) => Some(&spec.ty),
        _ => None,
    });
    inputs.chain(capture.graphs.iter().flat_map(|graph| &graph.types)).any(|ty| matches!(ty.device, Device::Cuda(_)))
}

fn assemble<'py>(
    py: Python<'py>,
    request: &Request,
    recording: Result<Recording, Failure>,
    mut guards: Guards,
    sightings: Sightings,
    draft: Option<Draft<'py>>,
    mut stop: Option<Stop>,
) -> Result<Capture, Fault> {
    guards.torch_state = request.state.key().to_vec();
    let mut captured = None;
    let hints = match recording {
        Ok(recording) => {
            guards.conditions.clone_from(&recording.conditions);
            guards.ignores_inference = recording.ignores_inference;
            guards.derived.clone_from(&recording.derived);
            let hints = recording.hints.clone();
            match draft.map(|draft| draft.complete(py, recording, &mut guards)) {
                Some(Ok(parts)) => captured = Some(parts),
                Some(Err((code, detail))) => stop = Some(describe(code, &detail, Vec::new())),
                None => {}
            }
            hints
        }
        Err(Failure::NeedsCallOut) => return Err(Fault("a backward formula calls a custom operator".to_owned())),
        Err(Failure::Fault(detail)) => return Err(Fault(detail)),
        Err(Failure::Unsupported(detail) | Failure::DataDependent(detail)) => {
            stop = stop.filter(|_| draft.is_none()).or(Some(describe(breaks::TENSOR_OPERATION, &detail, Vec::new())));
            stoker_ir::Bindings::default()
        }
        // Eager raises this in the backward, if that is ever run.
        Err(Failure::Raised(error)) => {
            stop = stop.filter(|_| draft.is_none()).or(Some(describe(breaks::RAISES, &error.to_string(), Vec::new())));
            stoker_ir::Bindings::default()
        }
    };
    guards.int_symbols = guards.int_symbols.max(hints.ints.len() as u32);
    guards.real_symbols = guards.real_symbols.max(hints.reals.len() as u32);
    let (script, graphs) =
        captured.unwrap_or((Script { vars: 0, actions: Vec::new(), ending: Ending::Eager }, Vec::new()));
    Ok(Capture { entry: request.entry.clone(), guards, script, graphs, hints, stop, sightings, gpus: None })
}

/// The innermost frame that can be resumed, or its caller if it is only a library's wrapper around the trouble.
fn breaking_point(unwound: &[Unwound]) -> Option<Mark> {
    let resumable = || unwound.iter().filter_map(|frame| Some((frame.mark?, frame.idle_library)));
    resumable().find(|(_, idle_library)| !idle_library).or(resumable().next_back()).map(|(at, _)| at)
}

fn describe(code: &'static BreakCode, detail: &str, stack: Vec<Location>) -> Stop {
    let kind = if code == breaks::RAISES {
        StopKind::Raises
    } else if code == breaks::LOOP_TURN {
        StopKind::LoopTurn
    } else {
        StopKind::Unsupported
    };
    let explanation = format!("{}: {detail}", code.summary);
    Stop { kind, code: code.code.to_owned(), explanation, hint: code.hint.to_owned(), stack }
}

impl<'py> Tracer<'_, 'py> {
    fn run_entry(&self, enabled: Enabled, rest_eagerly: bool) -> PyResult<Ending> {
        self.read_modes(enabled)?;
        match self.enter() {
            Ok(result) if !self.halted() => self.check_checkpoints().and_then(|()| self.end_with_return(&result)),
            Err(_) if matches!(*self.stack.halt.borrow(), Some(Halt::Arrived)) => {
                self.stack.halt.take();
                self.check_checkpoints()?;
                self.end_with_resume(rest_eagerly)
            }
            Ok(_) => Err(self.fault("C code swallowed the end of a trace")),
            Err(error) => Err(error),
        }
    }

    /// A backward may call a wrapper subclass's code, so the interpreter is still there for it.
    fn record_backwards(&self) -> Result<Recording, Failure> {
        self.progress.has_ended.set(true);
        match (self.recorder.finish(self.py), self.stack.halt.take()) {
            (_, Some(Halt::Fault(detail))) => Err(Failure::Fault(detail)),
            (_, Some(Halt::Break { detail, .. } | Halt::Eager { detail, .. })) => {
                Err(Failure::Unsupported(format!("the backward cannot be recorded: {detail}")))
            }
            (Ok(_), _) if !self.describe_gradients_of_wrappers()? => {
                Err(Failure::Unsupported("the gradient of a DTensor is sharded in several ways".to_owned()))
            }
            (recording, _) => recording,
        }
    }

    fn enter(&self) -> PyResult<Obj<'py>> {
        let mut inputs = (0..self.request.inputs.len()).map(|index| self.input(index)).collect::<PyResult<Vec<_>>>()?;
        let callee = inputs.remove(0);
        match &self.request.entry {
            Entry::Call { keywords, .. } => {
                let values = inputs.split_off(inputs.len() - keywords.len());
                let keywords = keywords.iter().cloned().zip(values).collect();
                self.tail_call(&callee, Args { positional: inputs, keywords }, true)
            }
            Entry::Resume { at, locals, stack } => {
                let mut values = inputs.into_iter();
                let mut fill = |live: &[bool]| live.iter().map(|&live| live.then(|| values.next()).flatten()).collect();
                self.resume(&callee, *at, fill(locals), fill(stack))
            }
        }
    }

    fn stack(&self) -> Vec<Location> {
        self.stack.unwound.borrow().iter().rev().filter_map(|frame| frame.location.clone()).collect()
    }

    /// Names the exception without running its `__str__`, which may be the user's.
    fn describe_error(&self, error: &PyErr) -> String {
        let value = error.value(self.py).as_any();
        let message = value.getattr("args").and_then(|args| args.get_item(0)?.extract::<String>());
        format!("{}: {}", self.class_name(value), self.blanked(message.unwrap_or_default()))
    }
}
