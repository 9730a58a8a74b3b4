//! The parts of a compile that need Python.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pyo3::prelude::*;
use stoker_actors::{Fault, Finished, Host, Origin};
use stoker_autograd::Executable;
use stoker_guards::Linked;
use stoker_ir::Digest;
use stoker_ir::plan::{Capture, Plan};
use stoker_process::pace;
use stoker_script::Installed;

use crate::gil::lock;
use crate::job::Job;
use crate::process::Process;
use crate::site::StoredGuards;
use crate::site_plan::{self, Built, SitePlan};
use crate::{collector, notices, report};

pub struct Interpreter(pub &'static Process);

fn fault(error: impl std::fmt::Display) -> Fault {
    error.to_string()
}

/// At exit this fails the compile, which [`Interpreter::failed`] then keeps quiet about.
fn attach<T>(process: &Process, work: impl FnOnce(Python<'_>) -> Result<T, Fault>) -> Result<T, Fault> {
    process.gate.attach(work).ok_or("the process is exiting")?
}

fn choose(
    py: Python<'_>,
    job: &Job,
    ids: &[Digest],
    fresh: &BTreeMap<Digest, Arc<Plan>>,
) -> Result<Option<Digest>, Fault> {
    for (id, plan) in fresh {
        let guards = Linked::new(py, &plan.capture.guards).map_err(fault)?;
        let (sightings, symbols) = (plan.capture.sightings.clone(), site_plan::symbols(&plan.capture));
        let stored = Arc::new(StoredGuards { guards, sightings, symbols });
        drop(job.site.state.with(py, |state| state.stored.get_or_insert_default().insert(*id, stored)));
    }
    let (known, loaded, sample) = (job.site.stored(py).unwrap_or_default(), job.site.plans(py), job.sample(py));
    let is_loaded = |id: &Digest| loaded.iter().any(|site_plan| site_plan.origin == Origin::Cache(*id));
    let mut candidates: Vec<_> = known.iter().filter(|(id, _)| ids.contains(id) && !is_loaded(id)).collect();
    candidates.sort_by_key(|(_, stored)| stored.symbols);
    let inputs = sample.inputs(py);
    let first_match = || candidates.iter().find(|(_, stored)| stored.guards.matches(py, &inputs, &sample.state));
    let first_match = || stoker_guards::beside_caller(sample.departure.has_begun(), first_match);
    Ok(sample.context.run(py, first_match).map_err(fault)?.map(|(id, _)| **id))
}

fn trace(py: Python<'_>, job: &Job) -> Result<Capture, Fault> {
    let sample = job.sample(py);
    let request = stoker_trace::Request {
        entry: job.site.entry.clone(),
        inputs: sample.inputs.iter().map(|input| input.clone_ref(py)).collect(),
        state: sample.state.clone(),
        dynamic: job.site.dynamic,
        joins_functions: job.site.kernels,
        sightings: job.site.sightings(py),
        with_lines: false,
        gpus: stoker_actors::machine::architectures(),
        answers: std::mem::take(&mut lock(&sample.answers)),
        departure: sample.departure.clone(),
        cancel: job.cancel.clone(),
    };
    collector::without_ageing(py, || trace_here(py, &request, &sample.context)).map_err(fault)?
}

pub fn trace_here(
    py: Python<'_>,
    request: &stoker_trace::Request,
    context: &crate::raw::Context,
) -> Result<Capture, Fault> {
    // A trace may try an operator on the GPU, which must not end a capture on another thread.
    let _relaxed = stoker_cuda::Driver::get().ok().and_then(|driver| driver.relax());
    pace::start_trace();
    let capture = stoker_process::contain(|| context.run(py, || stoker_trace::trace(py, request)));
    // Operators without a rule have run for real.
    stoker_torch::Torch::get(py).map_err(fault)?.end_own_pool();
    capture?.map_err(fault)?.map_err(fault)
}

fn link(py: Python<'_>, job: &Job, finished: Finished) -> PyResult<Installed> {
    let Finished { plan, code, verified_calls, references, .. } = finished;
    let (mut code, mut references, mut executables) = (code.into_iter(), references.into_iter(), Vec::new());
    for (graph, lowered) in plan.capture.graphs.iter().zip(&plan.lowered) {
        let executable = Executable::link(py, graph, lowered, code.by_ref().take(lowered.kernels.len()).collect())?;
        if let Some(reference) = references.next() {
            executable.verify_against(Executable::link(py, graph, &Arc::new(reference), Vec::new())?, verified_calls);
        }
        if job.site.cuda_graphs {
            executable.use_cuda_graphs();
        }
        executables.push(executable);
    }
    Installed::link(py, plan, executables)
}

impl Host for Interpreter {
    type Call = Arc<Job>;

    fn known_plans(&self, job: &Arc<Job>) -> Result<BTreeSet<Digest>, Fault> {
        attach(self.0, |py| Ok(job.site.stored(py).unwrap_or_default().into_keys().collect()))
    }

    /// Guards may read what only the calling thread has, and the caller's objects hold still while it waits.
    fn choose(
        &self,
        job: &Arc<Job>,
        candidates: Vec<Digest>,
        fresh: BTreeMap<Digest, Arc<Plan>>,
    ) -> Result<Option<Digest>, Fault> {
        let (process, own) = (self.0, job.clone());
        job.caller.borrow_thread(move || attach(process, |py| choose(py, &own, &candidates, &fresh)))?
    }

    fn leave(&self, job: &Arc<Job>) -> Result<(), Fault> {
        attach(self.0, |py| {
            job.site.state.with(py, |state| _ = state.stored.get_or_insert_default());
            job.release_sample(py);
            Ok(())
        })
    }

    fn trace(&self, job: &Arc<Job>) -> Result<Option<Capture>, Fault> {
        match attach(self.0, |py| trace(py, job)) {
            // What failed may be a state that existed only for a moment, so it gets another try.
            Err(_) if !job.caller.is_parked() => attach(self.0, |py| {
                if !job.cancel.load(Ordering::Relaxed) {
                    job.site.ledger.with(py, |ledger| ledger.lose_race());
                }
                job.release_sample(py);
                Ok(None)
            }),
            traced => traced.map(Some),
        }
    }

    fn publish(&self, job: &Arc<Job>, capture: &Capture, origin: Origin) -> Result<(), Fault> {
        attach(self.0, |py| {
            let site_plan = Arc::new(SitePlan::new(py, job, capture, origin).map_err(fault)?);
            job.site.add(py, job.site_plan.get_or_init(|| site_plan).clone());
            job.release_sample(py);
            match origin {
                Origin::Trace => report::log_capture(py, &self.0.settings.log, job, capture).map_err(fault),
                Origin::Cache(_) => Ok(()),
            }
        })
    }

    fn install(&self, job: &Arc<Job>, finished: Finished) -> Result<bool, Fault> {
        let site_plan = job.site_plan.get().expect("guards are published before a plan is built");
        let (plan, cost, log) = (finished.plan.clone(), finished.cost, &self.0.settings.log);
        let contents = site_plan::contents(&job.site, &plan);
        if site_plan.origin == Origin::Trace {
            report::log_kernels(log, &job.site, &plan);
        }
        attach(self.0, |py| {
            let installed = link(py, job, finished).map_err(fault)?;
            if job.cancel.load(Ordering::Relaxed) {
                return Ok(false);
            }
            report::log_install(py, log, &job.site, site_plan, &plan).map_err(fault)?;
            Ok(site_plan.install(py, Built { installed, plan, contents, cost }) && site_plan.origin == Origin::Trace)
        })
    }

    fn failed(&self, job: &Arc<Job>, fault: Fault) {
        self.0.gate.attach(|py| {
            job.release_sample(py);
            if job.cancel.load(Ordering::Relaxed) {
                return;
            }
            if !fault.starts_with(stoker_actors::UNSERVED_GPU) {
                notices::fault(&job.site.place.to_string(), &fault);
            }
            match job.site_plan.get() {
                Some(site_plan) => _ = site_plan.retire(py, fault),
                None => job.site.ledger.with(py, |ledger| ledger.fault = Some(fault)),
            }
        });
    }
}
