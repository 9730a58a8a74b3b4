//! One call of a compiled callable, through all of its breaks.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use stoker_actors::{Life, counters};
use stoker_ir::plan::Entry;
use stoker_script::{Match, Outcome};
use stoker_torch::State;

use crate::callable::{Compiled, Slot, helpers};
use crate::choices::{self, Choices, EagerForward, HiddenModes};
use crate::eager::Eager;
use crate::miss::{Miss, Purpose};
use crate::process::Process;
use crate::report::{self, Report};
use crate::site_plan::SitePlan;
use crate::{Obj, notices, raw, switches, watchers};

thread_local!(static RUNNING: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) });

/// The options of the callable whose plan is running on this thread.
#[pyfunction]
pub fn running_options(py: Python<'_>) -> Option<Py<PyAny>> {
    RUNNING.with_borrow(|options| options.as_ref().map(|options| options.clone_ref(py)))
}

pub struct Arguments<'py> {
    /// The wrapped callable, then its arguments, of which the last go by `names`.
    pub inputs: Vec<Obj<'py>>,
    pub names: Option<Bound<'py, PyTuple>>,
}

impl<'py> Arguments<'py> {
    pub fn of(
        compiled: &Bound<'py, Compiled>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Self> {
        let mut inputs = vec![compiled.get().target.bind(compiled.py()).clone()];
        inputs.extend(args);
        inputs.extend(kwargs.iter().flat_map(|kwargs| kwargs.values()));
        let names = kwargs.map(|kwargs| kwargs.keys().to_tuple());
        for name in names.iter().flatten() {
            name.cast::<PyString>()?;
        }
        Ok(Self { inputs, names })
    }

    fn py(&self) -> Python<'py> {
        self.inputs[0].py()
    }

    fn names(&self) -> &[Obj<'py>] {
        self.names.as_ref().map_or(&[], |names| names.as_slice())
    }

    pub fn positional(&self) -> usize {
        self.inputs.len() - 1 - self.names().len()
    }

    pub fn entry(&self) -> PyResult<Entry> {
        let keywords = self.names().iter().map(|name| name.extract()).collect::<PyResult<_>>()?;
        Ok(Entry::Call { positional: self.positional().try_into()?, keywords })
    }

    pub fn fits(&self, entry: &Entry) -> bool {
        let Entry::Call { positional, keywords } = entry else { return false };
        let same =
            |(name, keyword): (&Obj, &String)| name.cast::<PyString>().is_ok_and(|name| name == keyword.as_str());
        *positional as usize == self.positional()
            && keywords.len() == self.names().len()
            && self.names().iter().zip(keywords).all(same)
    }
}

pub struct Call<'a, 'py> {
    py: Python<'py>,
    process: &'static Process,
    compiled: &'a Compiled,
    report: Option<&'a Report>,
    did_tensor_work: Cell<bool>,
    is_recomputation: Cell<bool>,
    /// Some part ran eagerly only because its plan had not taken over yet.
    is_warming_up: Cell<bool>,
    stalled: Cell<Duration>,
    /// That of the saved-tensor hooks under which the call was made.
    pack_hook: OnceCell<Option<Obj<'py>>>,
    /// Lasts from the choice of a recomputation's plan until that has run.
    hidden_modes: Cell<Option<HiddenModes<'py>>>,
    /// One for each part that has run eagerly under unknown hooks. They end in reverse order.
    eager_forwards: RefCell<VecDeque<EagerForward<'py>>>,
}

/// What one entry, the call's own or one after a break, is to do.
type Choice<'py> = Result<(Arc<SitePlan>, Match<'py>), Eager>;

impl<'a, 'py> Call<'a, 'py> {
    fn new(py: Python<'py>, compiled: &'a Compiled, report: Option<&'a Report>) -> PyResult<Self> {
        let process = Process::get(py)?;
        Ok(Self {
            py,
            process,
            compiled,
            report,
            did_tensor_work: false.into(),
            is_recomputation: false.into(),
            is_warming_up: false.into(),
            stalled: Cell::default(),
            pack_hook: OnceCell::new(),
            hidden_modes: Cell::default(),
            eager_forwards: RefCell::default(),
        })
    }

    pub fn run(compiled: &'a Compiled, arguments: &Arguments<'py>) -> PyResult<Obj<'py>> {
        let finished = stoker_process::contain(|| Self::new(arguments.py(), compiled, None)?.finish(arguments));
        let finished = finished.inspect_err(|_| counters::FAILURES.add(1));
        Ok(finished.map_err(|fault| too_late_for_eager(&fault))??.0)
    }

    pub fn explain(compiled: &Compiled, arguments: &Arguments<'py>) -> PyResult<Bound<'py, PyDict>> {
        let report = Report::default();
        let call = Call::new(arguments.py(), compiled, Some(&report))?;
        let (finished, times) = stoker_tensors::Times::during(|| call.finish(arguments));
        let (result, was_compiled) = finished?;
        report.into_dict(result, was_compiled, &times)
    }

    /// Gives the sizes that the call's plan leaves open.
    pub fn warm(compiled: &'a Compiled, arguments: &Arguments<'py>) -> PyResult<Vec<(Obj<'py>, usize, usize)>> {
        let mut open = None;
        let (py, inputs) = (arguments.py(), &arguments.inputs);
        let process = Process::get(py)?;
        if process.unusable.is_none() {
            let (slot, state) = (compiled.slot_for_call(py, arguments)?, State::capture(py)?);
            if state.allows_plans() {
                let (options, stalled) = (&compiled.options, Duration::ZERO);
                let miss = Miss { py, process, options, slot: &slot, inputs, state: &state, stalled };
                let _ = miss.resolve(Purpose::Warm)?;
                open = miss.matching_plan().map(|site_plan| site_plan.guards.open_sizes(py, inputs));
            }
        }
        notices::deliver(py).map(|()| open.unwrap_or_default())
    }

    /// The result, and whether a plan did the call's work.
    fn finish(&self, arguments: &Arguments<'py>) -> PyResult<(Obj<'py>, bool)> {
        let py = self.py;
        let slot = self.compiled.slot_for_call(py, arguments)?;
        let resume = |entry: &Entry, inputs: &[Obj<'py>]| {
            let slot = self.compiled.slot_for_resume(entry, &inputs[0]);
            slot.and_then(|slot| self.enter(&slot, inputs)).unwrap_or_else(Outcome::Raise)
        };
        let outcome = self.enter(&slot, &arguments.inputs)?;
        let was_whole = matches!(outcome, Outcome::Return(_));
        let result = match outcome {
            Outcome::Return(result) => Ok(result),
            Outcome::Resume(continuation) => stoker_script::drive(py, continuation, &resume),
            Outcome::Uncaptured => stoker_script::compiling_callees(py, &resume, || raw::call(arguments)),
            Outcome::Raise(error) => Err(error),
            Outcome::Fault { message, committed: true } => Err(too_late_for_eager(&message)),
            Outcome::Eager | Outcome::Fault { committed: false, .. } => raw::call(arguments),
        };
        if let Some(error) = result.as_ref().err().filter(|_| self.is_warming_up.get()) {
            helpers(py)?.call_method1("advise_if_out_of_memory", (error.value(py),))?;
        }
        let result = result?;
        let was_compiled = was_whole || self.did_tensor_work.get();
        if !self.is_recomputation.get() && !self.compiled.options.is_backward {
            if was_compiled { &counters::CALLS_COMPILED } else { &counters::CALLS_EAGER }.add(1);
        }
        Ok((result, was_compiled))
    }

    fn enter(&self, slot: &Slot, inputs: &[Obj<'py>]) -> PyResult<Outcome<'py>> {
        let choice = self.choose(slot, inputs)?;
        let _hidden_modes = self.hidden_modes.take();
        notices::deliver(self.py)?;
        let (site_plan, matched) = match choice {
            Ok(chosen) => chosen,
            Err(reason) => {
                self.is_warming_up.set(matches!(reason, Eager::Compiling | Eager::SwapAfter));
                // Eager cannot use the pages that this site's plans keep for their next step.
                if reason.is_for_want_of_a_plan()
                    && slot.site.plans(self.py).iter().any(|it| it.life(self.py) == Life::InUse)
                {
                    stoker_torch::release_memory();
                }
                report::left_to_eager(self.py, self.process, self.report, &slot.site, &reason);
                return Ok(Outcome::Eager);
            }
        };
        let Some(built) = site_plan.ready() else { return Ok(Outcome::Eager) };
        if let Some(report) = self.report {
            report.about_to_run(self.py, &slot.site, &site_plan, inputs, &matched)?;
        }
        let outer = RUNNING.replace(Some(self.compiled.given_options.clone_ref(self.py)));
        let outcome = built.installed.run(self.py, matched, self.compiled.options.backend.as_ref());
        RUNNING.set(outer);
        if let Some(report) = self.report {
            report.ran(self.py, &site_plan, &outcome)?;
        }
        match &outcome {
            Outcome::Return(_) | Outcome::Resume(_) if site_plan.has_tensor_work => self.did_tensor_work.set(true),
            Outcome::Fault { message, .. } if site_plan.retire(self.py, message.clone()) => {
                notices::fault(&slot.site.place.to_string(), message);
                notices::deliver(self.py)?;
            }
            _ => {}
        }
        Ok(outcome)
    }

    fn choose(&self, slot: &Slot, inputs: &[Obj<'py>]) -> PyResult<Choice<'py>> {
        let py = self.py;
        if let Some(reason) = &self.process.unusable {
            return Ok(Err(Eager::Unusable(reason.clone())));
        }
        let (state, pack_hook) = (State::capture(py)?, choices::pack_hook(py)?);
        let (choices, around) = (Choices::under(pack_hook.as_ref())?, self.pack_hook.get_or_init(|| pack_hook.clone()));
        // A recomputation would not come through this call, and so would save eager's tensors.
        if !matches!(choices, Choices::Outside)
            && pack_hook.as_ref().map(Bound::as_ptr) != around.as_ref().map(Bound::as_ptr)
        {
            return Ok(Err(Eager::InnerHooks));
        }
        if let Choices::Recomputation(made) = &choices {
            self.is_recomputation.set(true);
            let Some(site_plan) = choices::next_choice(made)? else { return Ok(Err(Eager::Recomputation)) };
            // Eager would save other tensors than the forward's plan did, and the gradients would be wrong.
            self.hidden_modes.set((!state.allows_plans()).then(|| HiddenModes::new(py)).transpose()?);
            let state = State::capture(py)?;
            let matched = site_plan.ready().and_then(|built| built.installed.matches(py, inputs, &state));
            return Ok(matched.map(|matched| (site_plan, matched)).ok_or(Eager::Recomputation));
        }
        if !state.allows_plans() {
            choices.record(None)?;
            return Ok(Err(Eager::Mode));
        }
        if let Some(tool) = watchers::active(py)? {
            choices.record(None)?;
            return Ok(Err(Eager::Watched(tool)));
        }
        let matching = |site_plan: &Arc<SitePlan>| {
            Some((site_plan.clone(), site_plan.ready()?.installed.matches(py, inputs, &state)?))
        };

        let options = &self.compiled.options;
        let at_full_speed = |site_plan: &&Arc<SitePlan>| {
            site_plan.life(py) == Life::InUse && !(options.fullgraph && site_plan.graph_break().is_some())
        };
        if switches::stance(py) == switches::Stance::ForceEager {
            choices.record(None)?;
            return Ok(Err(Eager::Forced));
        }
        let may_be_recomputed = matches!(choices, Choices::Unknown) && state.grad_enabled();
        // A newer plan must not take the recomputation of an older one's forward.
        let has_taken_over = |plan: &&Arc<SitePlan>| may_be_recomputed && plan.runs_under_hooks.load(Relaxed);
        let plans = slot.site.plans(py);
        let choice = match plans.iter().filter(has_taken_over).chain(&*plans).filter(at_full_speed).find_map(matching) {
            Some(hit) => Ok(hit),
            None => {
                let purpose = if self.report.is_some() { Purpose::Explain } else { Purpose::Call };
                let (start, stalled) = (Instant::now(), self.stalled.get());
                let miss = Miss { py, process: self.process, options, slot, inputs, state: &state, stalled };
                let resolution = miss.resolve(purpose)?;
                self.stalled.set(stalled + start.elapsed());
                resolution.and_then(|site_plan| matching(&site_plan).ok_or(Eager::Changed))
            }
        };
        // Eager's recomputation stops at the last tensor that it needs, and a plan's would make every collective.
        let is_recomputed = |plan: &SitePlan| plan.has_collectives && matches!(choices, Choices::Forward(_));
        let choice =
            choice.and_then(|hit| if is_recomputed(&hit.0) { Err(Eager::CheckpointedCollectives) } else { Ok(hit) });
        let choice = choice.and_then(|hit| if self.process.runs_kernels { Ok(hit) } else { Err(Eager::OtherTarget) });
        let chosen = choice.as_ref().ok().map(|(site_plan, _)| site_plan);
        if may_be_recomputed && !choices::admits(py, &slot.site, chosen.map(Arc::as_ref))? {
            let mut forwards = self.eager_forwards.borrow_mut();
            if !forwards.iter().any(|forward| forward.is_of(&slot.site)) {
                EagerForward::begin(py, &slot.site)?.into_iter().for_each(|forward| forwards.push_front(forward));
            }
            return Ok(choice.and(Err(Eager::AwaitsBackward)));
        }
        choices.record(chosen)?;
        Ok(choice)
    }
}

/// Some of the call's effects may have happened, so it cannot be run again.
fn too_late_for_eager(fault: &str) -> PyErr {
    PyRuntimeError::new_err(format!("stoker failed in the middle of a call. This is a bug in stoker: {fault}"))
}
