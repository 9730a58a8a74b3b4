//! Codegen owns the pools. It has graphs lowered, tuned and built there, and loads what comes back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use actix::{Actor, Context, Handler};
use stoker_config::Settings;
use stoker_executor::KernelCode;
use stoker_ir::loops::{Kernel, Target};
use stoker_ir::plan::{Capture, Plan};
use stoker_ir::program::{Lowered, Tuning};
use stoker_ir::{Device, Digest};
use stoker_passes::Job;
use stoker_process::forks;
use stoker_workers::{BuildError, Builder, Built, Lowerer};
use tracing::info_span;

use crate::compile::{Compile, Order};
use crate::{Fault, Finished, Host, Recipe, UNSERVED_GPU, counters, interceptor, machine};

/// The back end has never run on a real GPU, so this many of a plan's first calls are checked unless the user says.
const VERIFIED_GPU_CALLS: u32 = 2;

pub struct Codegen(pub Arc<Pools>);

pub struct Pools {
    lowerer: Lowerer,
    pub builder: Builder,
    stores: Arc<stoker_storage::Cache>,
    target: Target,
    versions: Digest,
    /// Held while products are timed, since two timings at once would spoil each other.
    tunings: Mutex<BTreeMap<Digest, stoker_storage::Tuning>>,
}

pub enum Task {
    Lower(Box<Capture>),
    /// A stored plan, whose code is built again if the cache has lost it.
    Load(Arc<Plan>),
}

impl Actor for Codegen {
    type Context = Context<Self>;
}

impl<H: Host> Handler<Order<H, Task>> for Codegen {
    type Result = ();

    fn handle(&mut self, Order(compile, task): Order<H, Task>, _: &mut Context<Self>) {
        let (_busy, pools) = (forks::busy(), self.0.clone());
        compile.step_aside("stoker-build", move |compile| pools.see_through(compile, task));
    }
}

impl Pools {
    pub fn new(settings: &Settings, stores: Arc<stoker_storage::Cache>, target: Target, versions: Digest) -> Self {
        let (lowerer, builder) = (Lowerer::new(settings, stores.clone()), Builder::new(settings, stores.clone()));
        Self { lowerer, builder, stores, target, versions, tunings: Mutex::default() }
    }

    fn see_through<H: Host>(&self, mut compile: Compile<H>, task: Task) {
        let start = Instant::now();
        let plan = match task {
            Task::Load(plan) => Some(plan),
            Task::Lower(capture) => compile.run(info_span!(parent: &compile.span, "codegen"), |_, _| {
                self.lower(*capture, &compile.recipe, &|| !compile.progress.is_cancelled())
            }),
        };
        compile.add_cost_since(start);
        let Some(plan) = plan.filter(|_| !compile.progress.is_cancelled()) else { return };
        if let Some(finished) = compile.run(compile.span.clone(), |_, _| self.finish(plan, &compile)) {
            compile.pass_on(|crew| &crew.interceptor, interceptor::Task::Install(finished));
        }
    }

    fn lower(&self, capture: Capture, recipe: &Recipe, keep_going: &dyn Fn() -> bool) -> Result<Arc<Plan>, Fault> {
        let job = if recipe.kernels {
            Job::fused(&capture, recipe.freezing, machine::processor()).replayed(recipe.cuda_graphs)
        } else {
            Job::on_aten(&capture)
        };
        let mut lowered = self.lowerer.lower(job, keep_going)?;
        if let Some(threads) = recipe.tune_for_threads {
            self.tune(&mut lowered, threads, keep_going);
        }
        let kernels: usize = lowered.iter().map(|lowered| lowered.kernels.len()).sum();
        tracing::info!(graphs = lowered.len(), kernels, "lowered");
        Ok(Arc::new(Plan { capture, lowered: lowered.into_iter().map(Arc::new).collect() }))
    }

    /// A product that was timed for any plan on this machine is not timed again.
    fn tune(&self, lowered: &mut [Lowered], threads: usize, keep_going: &dyn Fn() -> bool) {
        let mut known = forks::resting(|| self.tunings.lock().unwrap_or_else(PoisonError::into_inner));
        known.extend(self.stores.tunings());
        for lowered in lowered {
            stoker_executor::tune(lowered, threads, keep_going, |shape, time| {
                let key = stoker_ir::digest(&(self.versions, threads, shape));
                if let Some(winner) = known.get(&key) {
                    return winner.map(Tuning);
                }
                let winner = forks::resting(time)?.map(|Tuning(way)| way);
                self.stores.store_tuning(&key, winner);
                known.insert(key, winner);
                winner.map(Tuning)
            });
        }
    }

    fn finish<H: Host>(&self, plan: Arc<Plan>, compile: &Compile<H>) -> Result<Finished, Fault> {
        let (runs, mut code) = (machine::kernels_by_device(&plan), Vec::new());
        for (device, kernels) in &runs {
            code.extend(self.code_for(*device, kernels)?);
        }
        let is_on_gpu = runs.iter().any(|(device, _)| *device != Device::Cpu);
        let verified_calls = compile.recipe.verify.unwrap_or(if is_on_gpu { VERIFIED_GPU_CALLS } else { 0 });
        let references = match verified_calls {
            0 => Vec::new(),
            _ => self.lowerer.lower(Job::on_aten(&plan.capture), &|| !compile.progress.is_cancelled())?,
        };
        Ok(Finished { plan, code, verified_calls, references, cost: compile.cost })
    }

    fn unserved(&self, cause: &dyn std::error::Error) -> Fault {
        let fault = format!("{UNSERVED_GPU}: {cause}");
        let text = format!("{fault}. Its calls run eagerly. It takes an NVIDIA GPU that torch's CUDA supports");
        self.stores.warnings().once("gpu", &text);
        fault
    }

    fn code_for(&self, device: Device, kernels: &[&Kernel]) -> Result<Vec<KernelCode>, Fault> {
        let target = match device {
            Device::Cuda(index) => Target::Cuda(stoker_cuda::gpu(index).map_err(|error| self.unserved(&error))?),
            Device::Cpu | Device::Meta => self.target,
        };
        let load = |built: Built| {
            counters::LOCAL_BUILDS.add(built.local_builds);
            counters::REMOTE_BUILDS.add(built.remote_builds);
            machine::load(&built, kernels, device)
        };
        let loaded = match self.builder.build(kernels, target).map(load) {
            // Code from another machine may need a library that this one lacks.
            Ok(Err(_)) => self.builder.rebuild(kernels, target).map(load),
            loaded => loaded,
        };
        let interpreted = || Ok(kernels.iter().copied().map(KernelCode::interpreted).collect());
        match loaded {
            Ok(Ok(code)) => Ok(code),
            Ok(Err(cause)) => {
                let text = format!("{cause}. Kernels will run in the slower interpreter. Check CC");
                self.stores.warnings().once("compiler", &text);
                interpreted()
            }
            Err(error @ (BuildError::Rejected { .. } | BuildError::Stopped)) => Err(error.to_string()),
            Err(error @ BuildError::NoNvrtc { .. }) => Err(self.unserved(&error)),
            Err(error) if device != Device::Cpu => Err(error.to_string()),
            // The builder has said why there is no machine code.
            Err(_) => interpreted(),
        }
    }
}
