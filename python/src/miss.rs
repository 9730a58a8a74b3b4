//! What a call does when none of the plans in use matches it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use stoker_actors::{Full, Milestone, Start, Ticket};
use stoker_config::OnMiss;
use stoker_guards::Answer;
use stoker_process::{forks, room};
use stoker_torch::State;

use crate::callable::Slot;
use crate::job::{Job, Sample, Tracing};
use crate::options::{Options, Policy};
use crate::process::Process;
use crate::site::{Site, StoredGuards};
use crate::variant::{Origin, Variant};
use crate::{Obj, Unsupported, collector, gil, notices, report};

/// Bounds the plans that callables make at one site between them, as each new wrapper has a limit of its own.
const SITE_LIMIT: usize = 64;

/// Each further trace for one call learns one more thing that its thread has of its own.
const MOST_TRACES_FOR_A_CALL: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Call,
    /// Waits for the trace, and is not one of `swap_after`'s calls.
    Warm,
    /// Waits for the plan, and reports what a call would raise.
    Explain,
}

/// Why an entry runs eagerly.
#[derive(Debug, thiserror::Error)]
pub enum Eager {
    #[error("its plan is still being compiled")]
    Compiling,
    #[error("swap_after asks for more eager calls")]
    SwapAfter,
    #[error("the compile queue is full, so a later call will ask again")]
    QueueFull,
    #[error("no plan is installed or cached for this call, and on_miss forbids making one{0}")]
    NoPlan(String),
    #[error("it has reached its recompile_limit of {limit}{reason}")]
    Limit { limit: usize, reason: String },
    #[error("what it reads has changed under {0} traces. Raise stall_ms, or pass background=False")]
    Restless(usize),
    #[error("the process has no room for a compile: {0}")]
    NoRoom(String),
    #[error("{0} is on, and must see your code run")]
    Watched(&'static str),
    #[error("stoker failed on it: {0}")]
    Fault(String),
    #[error("a dispatch mode, a functorch transform, forward-mode differentiation or jit tracing is active")]
    Mode,
    #[error("the stance is force_eager, or torch._dynamo.config.disable is set")]
    Forced,
    #[error("a checkpoint is recomputing what ran eagerly")]
    Recomputation,
    #[error("another thread changed what its guards read")]
    Changed,
    #[error("it was called from inside the compiler, from a signal handler, or at exit")]
    CannotWait,
    #[error("{0}")]
    Unusable(String),
}

impl Eager {
    pub fn is_for_want_of_a_plan(&self) -> bool {
        matches!(self, Eager::Compiling | Eager::SwapAfter | Eager::QueueFull | Eager::NoPlan(_) | Eager::Limit { .. })
    }
}

pub type Resolution = Result<Arc<Variant>, Eager>;

pub struct Miss<'a, 'py> {
    pub py: Python<'py>,
    pub process: &'static Process,
    pub options: &'a Options,
    pub slot: &'a Slot,
    pub inputs: &'a [Obj<'py>],
    pub state: &'a State,
    /// How long this call has waited at its earlier sites, before breaks.
    pub stalled: Duration,
}

/// What is left of a call's stall budget. `None` waits for as long as it takes.
struct Patience(Option<(Instant, Duration)>);

impl Patience {
    fn left(&self) -> Option<Duration> {
        self.0.map(|(start, budget)| budget.saturating_sub(start.elapsed()))
    }
}

impl Miss<'_, '_> {
    fn site(&self) -> &Arc<Site> {
        &self.slot.site
    }

    /// Each turn of the loop waits for something, and then looks at the site afresh.
    pub fn resolve(&self, purpose: Purpose) -> PyResult<Resolution> {
        let mut policy = self.options.policy(self.py, self.process)?;
        if policy.is_disabled {
            return Ok(Err(Eager::Forced));
        }
        if purpose != Purpose::Call {
            (policy.swap_after, policy.stall) = (Some(0), None);
        }
        let patience = Patience(policy.stall.map(|budget| (Instant::now(), budget.saturating_sub(self.stalled))));
        let mut own: Vec<Arc<Job>> = Vec::new();
        let (mut prepared, mut _collections) = (false, None);
        loop {
            if let Some(variant) = self.matching_variant() {
                return self.follow(variant, own.last().map(|job| &**job), &policy, &patience, purpose);
            }
            if !gil::may_park() || self.process.gate.is_shut() {
                return Ok(Err(Eager::CannotWait));
            }
            if patience.0.is_some() && own.is_empty() {
                self.give_up_outdated();
            }
            if let Some((ticket, _)) = self.site().undecided_miss(self.py) {
                if patience.0.is_some() {
                    return Ok(Err(Eager::Compiling));
                }
                self.wait(&ticket, Milestone::Guarded, None)?;
                continue;
            }
            let tracing = match self.tracing(&own, &policy) {
                Ok(tracing) => tracing,
                Err(reason) => return self.refuse(reason, &policy, purpose),
            };
            // Preparing lets other threads run, and one of them may have started this compile meanwhile.
            if !std::mem::replace(&mut prepared, true) {
                _collections = collector::postpone(self.py)?;
                match self.prepare(tracing)? {
                    Ok(()) => continue,
                    Err(reason) => return self.refuse(reason, &policy, purpose),
                }
            }
            match self.submit(tracing, &patience, self.answers(own.last()))? {
                Ok(job) => own.push(job),
                Err(Full(_)) if patience.0.is_some() => return Ok(Err(Eager::QueueFull)),
                Err(Full(oldest)) => _ = self.wait(&oldest, Milestone::Finished, None)?,
            }
        }
    }

    /// Cancels the long compiles that have fixed a size or number which this call has changed.
    fn give_up_outdated(&self) {
        let (py, site) = (self.py, self.site());
        if site.dynamic == Some(false) {
            return;
        }
        let now = stoker_trace::history_of_arguments(self.inputs);
        let is_outdated = |planned: &_| stoker_trace::is_out_of_date(planned, &now);
        if let Some((ticket, planned)) = site.undecided_miss(py).filter(|(_, planned)| is_outdated(planned)) {
            site.give_up(py, &ticket, &planned, &now);
        }
        for variant in site.variants(py).iter().filter(|it| it.is_unproven() && !it.is_settled()) {
            if is_outdated(&variant.history) {
                site.give_up(py, &variant.ticket, &variant.history, &now);
                self.discard(variant);
            }
        }
    }

    fn matching_variant(&self) -> Option<Arc<Variant>> {
        let variants = self.site().variants(self.py);
        variants.iter().find(|variant| variant.guards.matches(self.py, self.inputs, self.state)).cloned()
    }

    /// The call's plan exists, or is on its way.
    fn follow(
        &self,
        variant: Arc<Variant>,
        own: Option<&Job>,
        policy: &Policy,
        patience: &Patience,
        purpose: Purpose,
    ) -> PyResult<Resolution> {
        if !variant.is_confirmed() {
            self.confirm(&variant)?;
        }
        if let Some(stop) = variant.graph_break().filter(|_| self.options.fullgraph && purpose != Purpose::Explain) {
            let text = report::describe_stop(self.py, stop)?.str()?;
            return Err(Unsupported::new_err(format!("fullgraph=True allows no graph break.\n{text}")));
        }
        if purpose == Purpose::Warm {
            return Ok(Err(Eager::Compiling));
        }
        if policy.swap_after.is_some_and(|calls| variant.take_eager_call(calls)) {
            return Ok(Err(Eager::SwapAfter));
        }
        if !variant.is_settled() && gil::may_park() {
            let is_loading = matches!(variant.origin, Origin::Cache(_)) && !variant.stalled.load(Ordering::Relaxed);
            if policy.swap_after.is_some() {
                self.wait(&variant.ticket, Milestone::Installed, None)?;
            } else if is_loading {
                // Loading is quick, so one call may spend a whole budget on it, beside the one that looked it up.
                let budget = patience
                    .left()
                    .unwrap_or(Duration::from_millis(self.process.settings.stall_ms).saturating_sub(self.stalled));
                variant.stalled.store(own.is_none(), Ordering::Relaxed);
                self.wait(&variant.ticket, Milestone::Installed, Some(budget))?;
            }
        }
        if let Some(fault) = variant.fault() {
            return Ok(Err(Eager::Fault(fault.into())));
        }
        // A fresh trace's own call never runs its plan, which would depend on who won a race of microseconds.
        let traced_just_now =
            own.is_some() && policy.swap_after.is_none() && !matches!(variant.origin, Origin::Cache(_));
        if variant.ready().is_none() || traced_just_now {
            return Ok(Err(Eager::Compiling));
        }
        variant.swap();
        Ok(Ok(variant))
    }

    fn confirm(&self, variant: &Variant) -> PyResult<()> {
        variant.confirm(self.py, self.options.is_backward);
        self.slot.traces.fetch_add(1, Ordering::Relaxed);
        // A plan that is not installed yet is stored when it is.
        if let Some(built) = variant.ready() {
            let (job, _) = Job::new(self.site().clone(), None, Tracing::Forbidden, None);
            let _ = self.process.pipeline(self.py)?.submit(job.request(Start::Store(built.plan.clone())));
        }
        Ok(())
    }

    fn discard(&self, variant: &Arc<Variant>) {
        variant.ticket.cancel();
        self.site().retain(self.py, |other| !Arc::ptr_eq(other, variant));
    }

    /// How far the next job may go. `own` are this call's jobs so far, which have given it no plan.
    fn tracing(&self, own: &[Arc<Job>], policy: &Policy) -> Result<Tracing, Eager> {
        let (py, site) = (self.py, self.site());
        if let Some(fault) = site.state.with(py, |state| state.fault.clone()) {
            return Err(Eager::Fault(fault));
        }
        let because = || self.recompile_reason().map(|reason| format!(": {reason}")).unwrap_or_default();
        if policy.on_miss != OnMiss::Compile {
            let serves = |stored: &Arc<StoredGuards>| stored.guards.matches(py, self.inputs, self.state);
            let worth_a_lookup = own.is_empty() && site.stored(py).is_none_or(|stored| stored.values().any(serves));
            return if worth_a_lookup { Ok(Tracing::Forbidden) } else { Err(Eager::NoPlan(because())) };
        }
        if let Some(job) = own.last() {
            let Some(fresh) = job.variant.get().filter(|variant| !variant.raced() && !variant.is_confirmed()) else {
                return Err(Eager::Changed);
            };
            // The caller held still, so the tracer's thread saw other values: the code reads thread-local state.
            if own.len() < MOST_TRACES_FOR_A_CALL {
                return Ok(Tracing::Allowed);
            }
            self.discard(fresh);
            let why_not = fresh.guards.why_not(py, &site.entry, self.inputs, self.state).unwrap_or_default();
            let fault = format!("a call does not match the guards of its own trace: {why_not}");
            notices::fault(&site.place.to_string(), &fault);
            site.state.with(py, |state| state.fault = Some(fault.clone()));
            return Err(Eager::Fault(fault));
        }
        let limit = policy.recompile_limit as usize;
        let usage = [
            (self.slot.traces.load(Ordering::Relaxed) as usize, limit),
            (site.variants(py).len(), SITE_LIMIT.max(limit)),
        ];
        if let Some((_, limit)) = usage.into_iter().find(|(used, limit)| used >= limit) {
            return Err(Eager::Limit { limit, reason: because() });
        }
        let unproven = site.variants(py).iter().filter(|variant| variant.is_unproven()).count();
        let lost = unproven + site.state.with(py, |state| state.lost_races);
        if policy.stall.is_some() && lost >= limit.max(MOST_TRACES_FOR_A_CALL) {
            return Err(Eager::Restless(lost));
        }
        Ok(Tracing::Allowed)
    }

    /// What this thread makes of the guards that no call has matched. Those of a call's own last trace are dropped.
    fn answers(&self, own: Option<&Arc<Job>>) -> Vec<Answer> {
        let variants = self.site().variants(self.py);
        let unmatched = variants.iter().filter(|variant| !variant.is_confirmed());
        let answers = unmatched.flat_map(|variant| variant.guards.answers(self.py, self.inputs)).collect();
        own.and_then(|job| job.variant.get()).into_iter().for_each(|variant| self.discard(variant));
        answers
    }

    /// There will be no plan for this call.
    fn refuse(&self, reason: Eager, policy: &Policy, purpose: Purpose) -> PyResult<Resolution> {
        let place = &self.site().place;
        let is_error = match reason {
            Eager::NoPlan(_) => policy.on_miss == OnMiss::Raise,
            Eager::Limit { .. } => self.options.fullgraph,
            _ => false,
        };
        if is_error && purpose != Purpose::Explain {
            return Err(Unsupported::new_err(format!("{place} cannot run compiled: {reason}")));
        }
        let is_lasting = matches!(reason, Eager::Limit { .. } | Eager::Restless(_) | Eager::NoRoom(_));
        if is_lasting && !self.slot.warned_of_limit.swap(true, Ordering::Relaxed) {
            notices::warn(format!("stoker runs new kinds of call to {place} eagerly: {reason}"));
        }
        Ok(Err(reason))
    }

    /// The first guard that fails in the site's most general plan.
    fn recompile_reason(&self) -> Option<String> {
        let variants = self.site().variants(self.py);
        let confirmed = variants.iter().filter(|variant| variant.is_confirmed());
        confirmed.rev().max_by_key(|variant| variant.symbols)?.guards.why_not(
            self.py,
            &self.site().entry,
            self.inputs,
            self.state,
        )
    }

    /// Starts the pipeline and does its imports.
    fn prepare(&self, tracing: Tracing) -> PyResult<Result<(), Eager>> {
        if let Some(lack) = room::lack(self.process.started_pipeline().is_some()) {
            return Ok(Err(Eager::NoRoom(lack)));
        }
        let _busy = self.py.detach(forks::busy);
        let prepare = || {
            self.process.pipeline(self.py)?;
            stoker_tensors::preload(self.py)?;
            if tracing == Tracing::Forbidden { Ok(()) } else { stoker_trace::preload(self.py) }
        };
        match prepare() {
            // As when no more threads may be started.
            Err(error) if error.is_instance_of::<PyOSError>(self.py) => Ok(Err(Eager::NoRoom(error.to_string()))),
            prepared => prepared.map(Ok),
        }
    }

    /// Starts a compile, and parks until its guards are known or patience runs out.
    fn submit(&self, tracing: Tracing, patience: &Patience, answers: Vec<Answer>) -> PyResult<Result<Arc<Job>, Full>> {
        let py = self.py;
        let pipeline = self.process.pipeline(py)?;
        let take = if patience.0.is_some() { Sample::without_generators } else { Sample::new };
        let sample = Sample { answers: answers.into(), ..take(py, self.inputs, self.state)? };
        let (job, parked) = Job::new(self.site().clone(), Some(sample), tracing, self.recompile_reason());
        let ticket = match pipeline.submit(job.request(Start::Lookup)) {
            Ok(ticket) => job.ticket.get_or_init(|| ticket),
            Err(full) => return Ok(Err(full)),
        };
        self.site().note_miss(py, ticket.clone(), &stoker_trace::history_of_arguments(self.inputs));
        if !gil::park(py, patience.left(), |slice| parked.wait(ticket, Milestone::Guarded, slice))? {
            job.keep_moment(py)?;
        }
        Ok(Ok(job))
    }

    fn wait(&self, ticket: &Ticket, milestone: Milestone, timeout: Option<Duration>) -> PyResult<bool> {
        gil::park(self.py, timeout, |slice| ticket.wait(milestone, slice))
    }
}
