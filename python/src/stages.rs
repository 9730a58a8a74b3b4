//! What each actor does with a miss.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pyo3::prelude::*;
use stoker_actors::{Fault, Lookup, Stages};
use stoker_guards::Linked;
use stoker_ir::loops::{Kernel, Target};
use stoker_ir::plan::{Capture, Plan, StopKind};
use stoker_ir::program::Lowered;
use stoker_ir::{Device, Digest};
use stoker_process::{forks, pace};
use stoker_script::Installed;
use stoker_storage::{Cache, StoredPlan};
use stoker_tensors::{Executable, KernelCode, Library};
use stoker_workers::{BuildError, Builder};

use crate::gil::lock;
use crate::job::{Job, Tracing};
use crate::process::Process;
use crate::site::{Site, StoredGuards};
use crate::variant::{self, Built, Origin, Variant};
use crate::{collector, counters, devices, notices, report};

pub struct Compiler {
    process: &'static Process,
    pub cache: Arc<Cache>,
    pub builder: Builder,
    target: Target,
    /// Of stoker, torch, Python and the CPU.
    versions: Digest,
}

/// For each kernel of each graph, in order.
type Code = Vec<KernelCode>;

fn fault(error: impl std::fmt::Display) -> Fault {
    error.to_string()
}

fn kernels(plan: &Plan) -> Vec<&Kernel> {
    plan.lowered.iter().flat_map(|lowered| &lowered.kernels).collect()
}

fn lower(capture: &Capture, kernels: bool, freezing: bool) -> Result<Vec<Lowered>, Fault> {
    let lower = |(position, graph)| {
        let options = stoker_passes::Options {
            kernels,
            device: stoker_passes::kernel_device(graph),
            processor: devices::processor(),
        };
        let weights = if freezing { stoker_passes::weights_of(capture, position) } else { Vec::new() };
        stoker_passes::lower_frozen(graph, &weights, &capture.hints, &options).map_err(fault)
    };
    // Passes are pure functions, and can take seconds.
    forks::resting(|| capture.graphs.iter().enumerate().map(lower).collect())
}

fn load(built: &stoker_workers::Built, kernels: &[&Kernel], device: Device) -> Result<Code, Fault> {
    if let Device::Cuda(device) = device {
        return Ok(devices::load_cubins(built, kernels, device));
    }
    let libraries = built.libraries.iter().map(|bytes| Library::load(bytes).map_err(fault));
    let libraries = libraries.collect::<Result<Vec<_>, _>>()?;
    built.kernels.iter().map(|at| KernelCode::native(&libraries[at.library], &at.symbol).map_err(fault)).collect()
}

/// At exit this fails the compile, which [`Compiler::failed`] then keeps quiet about.
fn attach<T>(process: &Process, work: impl FnOnce(Python<'_>) -> Result<T, Fault>) -> Result<T, Fault> {
    process.gate.attach(work).ok_or("the process is exiting")?
}

impl Compiler {
    pub fn new(process: &'static Process, cache: Arc<Cache>, builder: Builder, python_side: String) -> Self {
        let target = stoker_codegen::host_target();
        let versions = stoker_ir::digest(&(env!("SOURCE_HASH"), python_side, target));
        Self { process, cache, builder, target, versions }
    }

    fn key(&self, site: &Site) -> Digest {
        stoker_ir::digest(&(self.versions, site.key))
    }

    fn target(&self, device: Device) -> Result<Target, Fault> {
        if let Device::Cuda(device) = device { devices::gpu(device).map(Target::Cuda) } else { Ok(self.target) }
    }

    fn build_for(&self, device: Device, kernels: Vec<&Kernel>) -> Result<Code, Fault> {
        let target = self.target(device)?;
        let counted = |built: stoker_workers::Built| {
            counters::LOCAL_BUILDS.add(built.local_builds);
            counters::REMOTE_BUILDS.add(built.remote_builds);
            load(&built, &kernels, device)
        };
        let loaded = match self.builder.build(&kernels, target).map(counted) {
            // Code from another machine may need a library that this one lacks.
            Ok(Err(_)) => self.builder.rebuild(&kernels, target).map(counted),
            loaded => loaded,
        };
        match loaded {
            Ok(Ok(code)) => Ok(code),
            Ok(Err(cause)) => {
                let text = format!("{cause}. Kernels will run in the slower interpreter. Check CC");
                self.cache.warnings().once("compiler", &text);
                Ok(kernels.into_iter().map(KernelCode::interpreted).collect())
            }
            Err(error @ (BuildError::Rejected { .. } | BuildError::Stopped)) => Err(fault(error)),
            Err(error) if device != Device::Cpu => Err(fault(error)),
            // The builder has said why there is no machine code.
            Err(_) => Ok(kernels.into_iter().map(KernelCode::interpreted).collect()),
        }
    }

    /// The stored plan that serves the job's call, which also becomes a variant of its site.
    fn select(&self, job: &Arc<Job>, stored: Vec<StoredPlan>) -> Result<Option<Arc<Plan>>, Fault> {
        if stored.is_empty() {
            return Ok(None);
        }
        let stored: BTreeMap<Digest, _> =
            stored.into_iter().map(|plan| (stoker_ir::digest(&plan.bytes), plan)).collect();
        let known = attach(self.process, |py| Ok(job.site.stored(py).unwrap_or_default()))?;
        let decode =
            |plan: &StoredPlan| stoker_storage::decode::<Plan>(&plan.bytes).ok().filter(devices::suit).map(Arc::new);
        let unknown = stored.iter().filter(|(id, _)| !known.contains_key(*id));
        let mut decoded: BTreeMap<_, _> = unknown.filter_map(|(id, plan)| Some((*id, decode(plan)?))).collect();

        // Guards may read what only the calling thread has, and the caller's objects hold still while it waits.
        let (process, errand_job, fresh) = (self.process, job.clone(), decoded.clone());
        let ids: Vec<_> = stored.keys().copied().collect();
        let chosen =
            job.caller.borrow_thread(move || attach(process, |py| choose(py, &errand_job, &ids, &fresh)))??;

        let Some(id) = chosen else { return Ok(None) };
        let Some(plan) = decoded.remove(&id).or_else(|| decode(&stored[&id])) else { return Ok(None) };
        self.cache.used(&stored[&id]);
        attach(self.process, |py| publish(py, job, &plan.capture, Origin::Cache(id)))?;
        Ok(Some(plan))
    }
}

fn choose(
    py: Python<'_>,
    job: &Job,
    ids: &[Digest],
    fresh: &BTreeMap<Digest, Arc<Plan>>,
) -> Result<Option<Digest>, Fault> {
    for (id, plan) in fresh {
        let guards = Linked::new(py, &plan.capture.guards).map_err(fault)?;
        let (history, symbols) = (plan.capture.history.clone(), variant::symbols(&plan.capture));
        let stored = Arc::new(StoredGuards { guards, history, symbols });
        drop(job.site.state.with(py, |state| state.stored.get_or_insert_default().insert(*id, stored)));
    }
    let (known, loaded, sample) = (job.site.stored(py).unwrap_or_default(), job.site.variants(py), job.sample(py));
    let is_loaded =
        |id: &Digest| loaded.iter().any(|variant| matches!(&variant.origin, Origin::Cache(own) if own == id));
    let mut candidates: Vec<_> = known.iter().filter(|(id, _)| ids.contains(id) && !is_loaded(id)).collect();
    candidates.sort_by_key(|(_, stored)| stored.symbols);
    let inputs = sample.inputs(py);
    let first_match = || candidates.iter().find(|(_, stored)| stored.guards.matches(py, &inputs, &sample.state));
    Ok(sample.context.run(py, first_match).map_err(fault)?.map(|(id, _)| **id))
}

/// From here on, calls can tell whether this compile is for them.
fn publish(py: Python<'_>, job: &Job, capture: &Capture, origin: Origin) -> Result<(), Fault> {
    let guards = Linked::new(py, &capture.guards).map_err(fault)?;
    let ticket = job.ticket.get().expect("the caller sets it before it lets go of the GIL").clone();
    let names = stoker_guards::input_names(&capture.entry, &job.sample(py).inputs(py));
    let variant = Arc::new(Variant::new(capture, guards, names, origin, ticket));
    job.site.add(py, job.variant.get_or_init(|| variant).clone());
    job.release_sample(py);
    Ok(())
}

fn trace(py: Python<'_>, job: &Job) -> Result<Capture, Fault> {
    let sample = job.sample(py);
    let request = stoker_trace::Request {
        entry: job.site.entry.clone(),
        inputs: sample.inputs.iter().map(|input| input.clone_ref(py)).collect(),
        state: sample.state.clone(),
        dynamic: job.site.dynamic,
        joins_functions: job.site.kernels,
        history: job.site.history(py),
        with_lines: false,
        gpus: devices::architectures(),
        answers: std::mem::take(&mut lock(&sample.answers)),
        moment: sample.moment.clone(),
        cancel: job.cancel.clone(),
    };
    counters::TRACES.add(1);
    collector::without_ageing(py, || trace_here(py, &request, &sample.context)).map_err(fault)?
}

pub fn trace_here(
    py: Python<'_>,
    request: &stoker_trace::Request,
    context: &crate::raw::Context,
) -> Result<Capture, Fault> {
    let _relaxed = devices::spare_captures();
    pace::start_trace();
    let capture = stoker_actors::contain(|| context.run(py, || stoker_trace::trace(py, request)));
    // Operators without a rule have run for real.
    stoker_torch::Torch::get(py).map_err(fault)?.end_own_pool();
    capture?.map_err(fault)?.map_err(fault)
}

impl Stages for Compiler {
    type Job = Arc<Job>;
    type Capture = Capture;
    type Plan = Arc<Plan>;
    type Code = Code;

    fn lookup(&self, job: &Arc<Job>) -> Result<Lookup<Arc<Plan>, Code>, Fault> {
        let key = self.key(&job.site);
        let found = match self.select(job, self.cache.plans(&key))? {
            None => self.select(job, self.cache.shared_plans(&key))?,
            local => local,
        };
        let Some(plan) = found else {
            counters::CACHE_MISSES.add(1);
            if job.tracing == Tracing::Allowed {
                return Ok(Lookup::Miss);
            }
            return attach(self.process, |py| {
                job.site.state.with(py, |state| _ = state.stored.get_or_insert_default());
                job.release_sample(py);
                Ok(Lookup::Settled)
            });
        };
        counters::CACHE_HITS.add(1);
        let mut code = Code::new();
        for (device, kernels) in devices::kernels_by_device(&plan) {
            let built = self.builder.cached(&kernels, self.target(device)?);
            let Some(loaded) = built.and_then(|built| load(&built, &kernels, device).ok()) else {
                return Ok(Lookup::Unbuilt(plan.clone()));
            };
            code.extend(loaded);
        }
        Ok(Lookup::Hit(plan, code))
    }

    fn trace(&self, job: &Arc<Job>) -> Result<Option<Capture>, Fault> {
        match attach(self.process, |py| trace(py, job)) {
            // What failed may be a state that existed only for a moment, so it gets another try.
            Err(_) if !job.caller.is_parked() => attach(self.process, |py| {
                job.site.state.with(py, |state| state.lost_races += usize::from(!job.cancel.load(Ordering::Relaxed)));
                job.release_sample(py);
                Ok(None)
            }),
            traced => traced.map(Some),
        }
    }

    fn guards(&self, job: &Arc<Job>, mut capture: Capture) -> Result<Capture, Fault> {
        stoker_guards::build(&mut capture);
        if let Some(stop) = capture.stop.as_ref().filter(|stop| stop.kind == StopKind::Unsupported) {
            tracing::info!(code = stop.code, explanation = stop.explanation, "graph break");
        }
        attach(self.process, |py| {
            let (raced, recompile_reason) = (!job.caller.is_parked(), job.recompile_reason.clone());
            publish(py, job, &capture, Origin::Trace { raced, recompile_reason })?;
            report::log_capture(py, &self.process.settings.log, job, &capture).map_err(fault)
        })?;
        Ok(capture)
    }

    fn codegen(&self, job: &Arc<Job>, capture: Capture) -> Result<Arc<Plan>, Fault> {
        let mut lowered = lower(&capture, job.site.kernels, job.site.freezing)?;
        if job.site.autotune {
            let threads = attach(self.process, |py| Ok(stoker_torch::Torch::get(py).map_err(fault)?.threads()))?;
            let keep_going = || !job.cancel.load(Ordering::Relaxed);
            forks::resting(|| {
                lowered.iter_mut().for_each(|lowered| stoker_tensors::tune(lowered, threads, &keep_going))
            });
        }
        let plan = Plan { capture, lowered: lowered.into_iter().map(Arc::new).collect() };
        tracing::info!(graphs = plan.lowered.len(), kernels = kernels(&plan).len(), "lowered");
        report::log_kernels(&self.process.settings.log, &job.site, &plan);
        Ok(Arc::new(plan))
    }

    fn build(&self, _: &Arc<Job>, plan: &Arc<Plan>) -> Result<Code, Fault> {
        let built =
            devices::kernels_by_device(plan).into_iter().map(|(device, kernels)| self.build_for(device, kernels));
        Ok(built.collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn install(&self, job: &Arc<Job>, plan: &Arc<Plan>, code: Code) -> Result<bool, Fault> {
        let variant = job.variant.get().expect("guards are published before a plan is built");
        let contents = variant::contents(&job.site, plan);
        let verify =
            job.site.verify.unwrap_or(if devices::has_gpu_kernels(plan) { devices::VERIFIED_CALLS } else { 0 });
        let references = if verify > 0 { lower(&plan.capture, false, false)? } else { Vec::new() };
        attach(self.process, |py| {
            let (mut code, mut executables) = (code.into_iter(), Vec::new());
            for (graph, lowered) in plan.capture.graphs.iter().zip(&plan.lowered) {
                let code = code.by_ref().take(lowered.kernels.len()).collect();
                executables.push(Executable::link(py, graph, lowered, code).map_err(fault)?);
            }
            for ((executable, graph), lowered) in executables.iter().zip(&plan.capture.graphs).zip(references) {
                let reference = Executable::link(py, graph, &Arc::new(lowered), Code::new()).map_err(fault)?;
                executable.verify_against(reference, verify);
            }
            if job.site.cuda_graphs {
                executables.iter().for_each(|executable| executable.use_cuda_graphs());
            }
            let installed = Installed::link(py, plan.clone(), executables).map_err(fault)?;
            if job.cancel.load(Ordering::Relaxed) {
                return Ok(false);
            }
            report::log_install(py, &self.process.settings.log, &job.site, variant, plan).map_err(fault)?;
            variant.install(py, Built { installed, plan: plan.clone(), contents });
            Ok(variant.is_confirmed() && matches!(variant.origin, Origin::Trace { .. }))
        })
    }

    fn store(&self, job: &Arc<Job>, plan: &Arc<Plan>) -> Result<(), Fault> {
        self.cache.store_plan(&self.key(&job.site), &job.site.place.function, &stoker_storage::encode(&**plan));
        Ok(())
    }

    fn failed(&self, job: &Arc<Job>, fault: Fault) {
        self.process.gate.attach(|py| {
            job.release_sample(py);
            if job.cancel.load(Ordering::Relaxed) {
                return;
            }
            notices::fault(&job.site.place.to_string(), &fault);
            match job.variant.get() {
                Some(variant) => _ = variant.retire(py, fault),
                None => job.site.state.with(py, |state| state.fault = Some(fault)),
            }
        });
    }
}
