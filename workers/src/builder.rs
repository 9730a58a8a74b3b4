//! Gets machine code for a plan's kernels, building only what nobody has built or is building.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam::channel::bounded;
use stoker_config::Settings;
use stoker_ir::Digest;
use stoker_ir::loops::{Kernel, Target};
use stoker_process::forks::resting;
use stoker_process::pace;
use stoker_storage::{Cache, Lease, Library};
use tracing::{Dispatch, Span, field};

use crate::compiler::sweep_scratch;
use crate::fleet::Request;
use crate::found::{Found, Origin};
use crate::pool::Pool;
use crate::{BuildError, Built, Compiler};

/// Each holds an open file for its lease, and a batch is evicted as a whole.
const LARGEST_BATCH: usize = 16;
/// After this many turns of waiting for others, a request builds whatever is still missing.
const PATIENT_ROUNDS: usize = 8;
/// How often batches that are held back look for a caller that has begun to wait.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

pub type Batch = Vec<(Digest, Kernel)>;

pub struct Builder {
    workshop: Arc<Workshop>,
    pool: Pool,
    spare_cores: usize,
}

/// What the pool's threads need.
struct Workshop {
    cache: Arc<Cache>,
    compiler: Compiler,
    identity: OnceLock<Option<Digest>>,
    stopping: AtomicBool,
}

impl Builder {
    pub fn new(settings: &Settings, cache: Arc<Cache>) -> Self {
        let compiler = Compiler::new(settings);
        let workshop = Workshop { cache, compiler, identity: OnceLock::new(), stopping: AtomicBool::new(false) };
        let spare_cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1).max(1);
        let scratch = std::env::temp_dir();
        let pool = Pool::new("build", settings.build_jobs, 16 << 20, move || sweep_scratch(&scratch));
        Self { workshop: Arc::new(workshop), pool, spare_cores }
    }

    /// Blocks until every kernel has code. For a CPU, the user has been warned of any error but `Rejected` and
    /// `Stopped`.
    pub fn build(&self, kernels: &[&Kernel], target: Target) -> Result<Built, BuildError> {
        let cache = &self.workshop.cache;
        let mut found = Found::nothing(kernels, target);
        found.look_in(cache, self.workshop.identity(target));
        if !found.is_complete() {
            let keep_going = || self.workshop.check_running().is_ok();
            let request = Request { cache, target, patience: self.workshop.compiler.limit(), keep_going: &keep_going };
            cache.with_server(|server| request.gather(server, &mut found));
        }
        match self.build_here(&mut found, target) {
            Ok(()) => Ok(found.finish().expect("nothing is missing")),
            Err(error @ (BuildError::Rejected { .. } | BuildError::Stopped)) => Err(error),
            Err(error) => {
                found.look_in(cache, None);
                found.finish().ok_or_else(|| {
                    let advice = format!("Kernels will run in the slower interpreter. {}", error.advice());
                    if !matches!(target, Target::Cuda(_)) {
                        cache.warnings().once("compiler", &format!("{error}. {advice}"));
                    }
                    error
                })
            }
        }
    }

    /// Builds here, whatever the cache and the fleet have. It is for code of theirs that does not load.
    pub fn rebuild(&self, kernels: &[&Kernel], target: Target) -> Result<Built, BuildError> {
        let mut found = Found::nothing(kernels, target);
        self.run_batches(&mut found, target, false)?;
        Ok(found.finish().expect("an impatient round builds all that is missing"))
    }

    /// Batches that wait for a thread.
    pub fn queue_depth(&self) -> usize {
        self.pool.waiting()
    }

    /// Kills the compilers that are running and removes their files. Builds then end in `Stopped`.
    pub fn stop(&self) {
        self.workshop.stopping.store(true, Ordering::Relaxed);
        self.pool.stop();
    }

    fn build_here(&self, found: &mut Found, target: Target) -> Result<(), BuildError> {
        for round in 0.. {
            if found.is_complete() {
                break;
            }
            self.run_batches(found, target, round < PATIENT_ROUNDS)?;
            self.wait_for_holders(found)?;
            found.look_in(&self.workshop.cache, self.workshop.identity(target));
        }
        Ok(())
    }

    /// Even at low priority, a compiler on every core slows the steps beside it. So one is left while nobody waits.
    fn builders(&self) -> usize {
        if pace::is_awaited() { self.pool.size() } else { self.pool.size().min(self.spare_cores) }
    }

    fn run_batches(&self, found: &mut Found, target: Target, patient: bool) -> Result<(), BuildError> {
        let mut batches = split(found.missing(), self.builders());
        let (answer, answers) = bounded(batches.len());
        let (failed, mut under_way) = (Arc::new(AtomicBool::new(false)), 0);
        let mut take = |result: Option<_>| {
            let panicked = || {
                let output = "stoker failed while preparing it".to_owned();
                Err(BuildError::Rejected { compiler: self.workshop.compiler.name(), output })
            };
            result.unwrap_or_else(panicked).map(|library: Option<Library>| {
                library.into_iter().for_each(|library| found.add(library, Origin::Local));
            })
        };
        while let Some(batch) = batches.pop() {
            while under_way >= self.builders() {
                if let Ok(result) = resting(|| answers.recv_timeout(LOOK_AGAIN)) {
                    take(result)?;
                    under_way -= 1;
                }
            }
            let (workshop, answer, failed) = (self.workshop.clone(), answer.clone(), failed.clone());
            let (dispatch, parent, queued) = (Dispatch::default(), Span::current(), Instant::now());
            let job = move || {
                // One hung compiler is enough to know: the other batches need not each wait out the limit.
                if !failed.load(Ordering::Relaxed) {
                    let build = || parent.in_scope(|| workshop.build(batch, target, patient, queued.elapsed()));
                    let result = catch_unwind(AssertUnwindSafe(build)).ok();
                    failed.fetch_or(!matches!(result, Some(Ok(_))), Ordering::Relaxed);
                    // The trace must be free to end as soon as the answer is in.
                    drop(parent);
                    answer.send(result).ok();
                }
            };
            self.pool.submit(move || tracing::dispatcher::with_default(&dispatch, job))?;
            under_way += 1;
        }
        drop(answer);
        (0..under_way).try_for_each(|_| take(resting(|| answers.recv()).ok().flatten()))
    }

    fn wait_for_holders(&self, found: &Found) -> Result<(), BuildError> {
        let cache = &self.workshop.cache;
        let mut watches: Vec<_> = found.missing().iter().filter_map(|(key, _)| cache.watch_lease(key)).collect();
        loop {
            self.workshop.check_running()?;
            watches.retain_mut(|watch| watch.is_held());
            if watches.is_empty() {
                return Ok(());
            }
            resting(|| std::thread::sleep(Duration::from_millis(20)));
        }
    }
}

impl Workshop {
    fn identity(&self, target: Target) -> Option<&Digest> {
        if let Target::Cuda(_) = target {
            return crate::nvrtc::identity();
        }
        self.identity.get_or_init(|| self.compiler.identity()).as_ref()
    }

    fn check_running(&self) -> Result<(), BuildError> {
        if self.stopping.load(Ordering::Relaxed) { Err(BuildError::Stopped) } else { Ok(()) }
    }

    /// Builds those of a batch that are still ours to build, if any are.
    fn build(
        &self,
        mut batch: Batch,
        target: Target,
        patient: bool,
        waited: Duration,
    ) -> Result<Option<Library>, BuildError> {
        self.check_running()?;
        let mut leases = Vec::new();
        if patient {
            batch.retain(|(key, _)| {
                let Some(lease) = self.cache.lease(key) else { return false };
                if self.cache.locate(key, self.identity(target)).is_some_and(|id| self.cache.library(&id).is_some()) {
                    return false;
                }
                leases.push(lease);
                true
            });
        }
        if batch.is_empty() {
            return Ok(None);
        }

        let span = build_span(batch.len(), target, waited);
        let (started, mut renewed) = (Instant::now(), Instant::now());
        let mut keep_going = || {
            if renewed.elapsed() > Lease::PATIENCE / 10 {
                leases.iter().for_each(Lease::renew);
                renewed = Instant::now();
            }
            self.check_running().is_ok()
        };
        let library = build_library(&self.compiler, &batch, target, &span, &mut keep_going)?;
        self.cache.store_library(&library, self.identity(target).copied(), started.elapsed());
        drop(leases);
        self.cache.with_server(|server| server.store_library(&library));
        Ok(Some(library))
    }
}

pub fn build_span(kernels: usize, target: Target, waited: Duration) -> Span {
    let (kernels, queue_wait_ms) = (kernels as i64, waited.as_millis() as i64);
    tracing::info_span!("build", kernels, ?target, queue_wait_ms, otel.status_description = field::Empty)
}

pub fn build_library(
    compiler: &Compiler,
    batch: &Batch,
    target: Target,
    span: &Span,
    keep_going: &mut dyn FnMut() -> bool,
) -> Result<Library, BuildError> {
    let (keys, kernels): (Vec<Digest>, Vec<&Kernel>) = batch.iter().map(|(key, kernel)| (*key, kernel)).unzip();
    let built = span.in_scope(|| compiler.build(&kernels, target, keep_going));
    let bytes = built.inspect_err(|error| {
        span.record("otel.status_description", error.to_string());
    })?;
    Ok(Library { kernels: keys, bytes })
}

/// Starting a compiler and a linker costs as much as a small kernel does, so kernels go in as few batches as keep
/// every builder busy. The largest go first, each to the lightest batch, so that the batches end together.
pub fn split(kernels: Vec<(Digest, &Kernel)>, builders: usize) -> Vec<Batch> {
    let count = kernels.len().div_ceil(LARGEST_BATCH).next_multiple_of(builders).min(kernels.len());
    let mut kernels = kernels;
    kernels.sort_by_key(|(_, kernel)| std::cmp::Reverse(kernel.regs.len()));
    let mut batches = vec![(0, Batch::new()); count];
    for (key, kernel) in kernels {
        let with_room = batches.iter_mut().filter(|(_, batch)| batch.len() < LARGEST_BATCH);
        let (weight, batch) = with_room.min_by_key(|(weight, _)| *weight).expect("the batches have room for all");
        *weight += 1 + kernel.regs.len();
        batch.push((key, kernel.clone()));
    }
    batches.into_iter().map(|(_, batch)| batch).collect()
}
