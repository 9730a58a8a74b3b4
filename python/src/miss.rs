//! What a call does when none of the plans in use matches it.
//!
//! Take a first call with default settings. `resolve` finds no plan, so `tracing` allows a trace and `submit` parks for
//! up to `stall_ms`. If the guards arrive in that time, the next turn of the loop matches them and `follow` confirms the
//! plan. Either way the call runs eagerly. Later calls reach `follow` at once, and the first to find the plan ready
//! hands the site over to it. From then on they hit, and never come here.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use stoker_actors::{Full, Life, Milestone, Origin, Refusal, Start, Ticket};
use stoker_config::OnMiss;
use stoker_guards::Answer;
use stoker_ir::plan::Sightings;
use stoker_process::{forks, room};
use stoker_torch::State;

use crate::callable::Slot;
use crate::eager::Eager;
use crate::job::{Job, Sample, Tracing};
use crate::options::{Options, Policy};
use crate::process::Process;
use crate::site::{Site, StoredGuards};
use crate::site_plan::SitePlan;
use crate::{Obj, Unsupported, collector, gil, notices, report};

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

pub type Resolution = Result<Arc<SitePlan>, Eager>;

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
            if let Some(site_plan) = self.matching_plan() {
                return self.follow(site_plan, own.last().map(|job| &**job), &policy, &patience, purpose);
            }
            if !gil::may_park() || self.process.gate.is_shut() {
                return Ok(Err(Eager::CannotWait));
            }
            if patience.0.is_some() && own.is_empty() {
                self.give_up_outdated();
            }
            if let Some((ticket, _)) = self.undecided_miss() {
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
        let now = stoker_trace::sightings_of_arguments(self.inputs);
        let gives_up =
            |ticket: &_, planned: &_| site.ledger.with(py, |ledger| ledger.give_up_if_outdated(ticket, planned, &now));
        if let Some((ticket, planned)) = self.undecided_miss() {
            gives_up(&ticket, &planned);
        }
        for site_plan in site.plans(py).iter() {
            let life = site_plan.life(py);
            if life.is_in_doubt() && life.is_building() && gives_up(&site_plan.ticket, &site_plan.sightings) {
                self.discard(site_plan);
            }
        }
    }

    fn undecided_miss(&self) -> Option<(Ticket, Sightings)> {
        self.site().ledger.with(self.py, |ledger| ledger.undecided_miss())
    }

    pub fn matching_plan(&self) -> Option<Arc<SitePlan>> {
        let site_plans = self.site().plans(self.py);
        site_plans.iter().find(|site_plan| site_plan.guards.matches(self.py, self.inputs, self.state)).cloned()
    }

    /// The call's plan exists, or is on its way.
    fn follow(
        &self,
        site_plan: Arc<SitePlan>,
        own: Option<&Job>,
        policy: &Policy,
        patience: &Patience,
        purpose: Purpose,
    ) -> PyResult<Resolution> {
        if !site_plan.life(self.py).is_confirmed() {
            self.confirm(&site_plan)?;
        }
        if let Some(stop) = site_plan.graph_break().filter(|_| self.options.fullgraph && purpose != Purpose::Explain) {
            let text = report::describe_stop(self.py, stop)?.str()?;
            return Err(Unsupported::new_err(format!("fullgraph=True allows no graph break.\n{text}")));
        }
        if purpose == Purpose::Warm {
            return Ok(Err(Eager::Compiling));
        }
        if policy.swap_after.is_some_and(|calls| site_plan.life.with(self.py, |life| life.take_eager_call(calls))) {
            return Ok(Err(Eager::SwapAfter));
        }
        if site_plan.life(self.py).is_building() && gil::may_park() {
            let is_loading = matches!(site_plan.origin, Origin::Cache(_)) && !site_plan.stalled.load(Ordering::Relaxed);
            if policy.swap_after.is_some() {
                self.wait(&site_plan.ticket, Milestone::Installed, None)?;
            } else if is_loading {
                // Loading is quick, so one call may spend a whole budget on it, beside the one that looked it up.
                let budget = patience
                    .left()
                    .unwrap_or(Duration::from_millis(self.process.settings.stall_ms).saturating_sub(self.stalled));
                site_plan.stalled.store(own.is_none(), Ordering::Relaxed);
                self.wait(&site_plan.ticket, Milestone::Installed, Some(budget))?;
            }
        }
        if let Some(fault) = site_plan.fault() {
            return Ok(Err(Eager::Fault(fault.into())));
        }
        // A fresh trace's own call never runs its plan, which would depend on who won a race of microseconds.
        let traced_just_now =
            own.is_some() && policy.swap_after.is_none() && !matches!(site_plan.origin, Origin::Cache(_));
        if site_plan.ready().is_none() || traced_just_now {
            return Ok(Err(Eager::Compiling));
        }
        site_plan.life.with(self.py, Life::take_over);
        Ok(Ok(site_plan))
    }

    fn confirm(&self, site_plan: &SitePlan) -> PyResult<()> {
        self.slot.traces.fetch_add(1, Ordering::Relaxed);
        // A plan that is not installed yet is stored when it is.
        if let Some(built) = site_plan.confirm(self.py, self.options.is_backward) {
            let (job, _) = Job::new(self.site().clone(), None, Tracing::Forbidden, None);
            let request = job.request(self.py, Start::Store(built.plan.clone(), built.cost))?;
            let _ = self.process.pipeline(self.py)?.submit(request);
        }
        Ok(())
    }

    fn discard(&self, site_plan: &Arc<SitePlan>) {
        site_plan.ticket.cancel();
        self.site().retain(self.py, |other| !Arc::ptr_eq(other, site_plan));
    }

    /// How far the next job may go. `own` are this call's jobs so far, which have given it no plan.
    fn tracing(&self, own: &[Arc<Job>], policy: &Policy) -> Result<Tracing, Eager> {
        let (py, site) = (self.py, self.site());
        if let Some(fault) = site.ledger.with(py, |ledger| ledger.fault.clone()) {
            return Err(Eager::Fault(fault));
        }
        let because = || self.recompile_reason().map(|reason| format!(": {reason}")).unwrap_or_default();
        if policy.on_miss != OnMiss::Compile {
            let serves = |stored: &Arc<StoredGuards>| stored.guards.matches(py, self.inputs, self.state);
            let worth_a_lookup = own.is_empty() && site.stored(py).is_none_or(|stored| stored.values().any(serves));
            return if worth_a_lookup { Ok(Tracing::Forbidden) } else { Err(Eager::NoPlan(because())) };
        }
        if let Some(job) = own.last() {
            return self.trace_again(job, own.len());
        }
        let (traces, limit) = (self.slot.traces.load(Ordering::Relaxed) as usize, policy.recompile_limit as usize);
        let plans: Vec<_> = site.plans(py).iter().map(|site_plan| site_plan.life(py)).collect();
        match site.ledger.with(py, |ledger| ledger.allows_trace(traces, &plans, limit, policy.stall.is_none())) {
            Ok(()) => Ok(Tracing::Allowed),
            Err(Refusal::Limit(limit)) => Err(Eager::Limit { limit, reason: because() }),
            Err(Refusal::Restless(lost)) => Err(Eager::Restless(lost)),
        }
    }

    /// The call does not match its own trace. If it held still, then the tracer's thread saw other values: the code
    /// reads thread-local state, and the next trace is told what this thread has.
    fn trace_again(&self, last: &Job, traces: usize) -> Result<Tracing, Eager> {
        let (py, site) = (self.py, self.site());
        let fresh = last.site_plan.get().filter(|site_plan| site_plan.life(py).is_untested()).ok_or(Eager::Changed)?;
        if traces < MOST_TRACES_FOR_A_CALL {
            return Ok(Tracing::Allowed);
        }
        self.discard(fresh);
        let why_not = fresh.guards.why_not(py, &site.entry, self.inputs, self.state).unwrap_or_default();
        let fault = format!("a call does not match the guards of its own trace: {why_not}");
        notices::fault(&site.place.to_string(), &fault);
        site.ledger.with(py, |ledger| ledger.fault = Some(fault.clone()));
        Err(Eager::Fault(fault))
    }

    /// What this thread makes of the guards that no call has matched. Those of a call's own last trace are dropped.
    fn answers(&self, own: Option<&Arc<Job>>) -> Vec<Answer> {
        let site_plans = self.site().plans(self.py);
        let unmatched = site_plans.iter().filter(|site_plan| !site_plan.life(self.py).is_confirmed());
        let answers = unmatched.flat_map(|site_plan| site_plan.guards.answers(self.py, self.inputs)).collect();
        own.and_then(|job| job.site_plan.get()).into_iter().for_each(|site_plan| self.discard(site_plan));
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
        let site_plans = self.site().plans(self.py);
        let confirmed = site_plans.iter().filter(|site_plan| site_plan.life(self.py).is_confirmed());
        confirmed.rev().max_by_key(|site_plan| site_plan.symbols)?.guards.why_not(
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
            stoker_autograd::preload(self.py)?;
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
        let ticket = match pipeline.submit(job.request(py, Start::Lookup)?) {
            Ok(ticket) => job.ticket.get_or_init(|| ticket),
            Err(full) => return Ok(Err(full)),
        };
        let (seen, arguments) = (self.site().sightings(py), stoker_trace::sightings_of_arguments(self.inputs));
        self.site().ledger.with(py, |ledger| ledger.note_miss(ticket.clone(), seen, &arguments));
        if !gil::park(py, patience.left(), |slice| parked.wait(ticket, Milestone::Guarded, slice))? {
            job.depart(py)?;
        }
        Ok(Ok(job))
    }

    fn wait(&self, ticket: &Ticket, milestone: Milestone, timeout: Option<Duration>) -> PyResult<bool> {
        gil::park(self.py, timeout, |slice| ticket.wait(milestone, slice))
    }
}
