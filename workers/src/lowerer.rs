//! Runs the passes: on the fleet if it has a worker for them, and otherwise on a local pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::bounded;
use stoker_config::Settings;
use stoker_ir::program::Lowered;
use stoker_passes::Job;
use stoker_process::forks::resting;
use stoker_storage::Cache;
use tracing::{Dispatch, Span, dispatcher};

use crate::fleet;
use crate::pool::Pool;

/// The passes recurse along chains of operators. Untouched pages cost nothing.
pub(crate) const STACK_BYTES: usize = 128 << 20;

pub struct Lowerer {
    cache: Arc<Cache>,
    /// Apart from the builders', so that a hung C compiler holds up no pass.
    pool: Pool,
    patience: Duration,
}

impl Lowerer {
    pub fn new(settings: &Settings, cache: Arc<Cache>) -> Self {
        // With two threads, a long pass holds up no other compile.
        let pool = Pool::new("lower", settings.build_jobs.clamp(2, 4), STACK_BYTES, || ());
        Self { cache, pool, patience: settings.build_timeout }
    }

    /// Blocks until it is done. An error is a fault of ours.
    pub fn lower(&self, job: Job, keep_going: &dyn Fn() -> bool) -> Result<Vec<Lowered>, String> {
        if job.graphs() == 0 {
            return Ok(Vec::new());
        }
        let remote = self.cache.with_server(|server| fleet::lower(server, &job, self.patience, keep_going));
        remote.flatten().map_or_else(|| self.lower_here(job), Ok)
    }

    fn lower_here(&self, job: Job) -> Result<Vec<Lowered>, String> {
        let (answer, answers) = bounded(1);
        let (dispatch, parent, queued) = (Dispatch::default(), Span::current(), Instant::now());
        let work = move || {
            let span = parent.in_scope(|| lower_span(&job, queued.elapsed()));
            let lowered = span.in_scope(|| run(&job));
            // The trace must be free to end as soon as the answer is in.
            drop((span, parent));
            answer.send(lowered).ok();
        };
        self.pool.submit(move || dispatcher::with_default(&dispatch, work)).map_err(|error| error.to_string())?;
        resting(|| answers.recv()).map_err(|_| "the pool dropped a job")?
    }
}

pub(crate) fn lower_span(job: &Job, waited: Duration) -> Span {
    tracing::info_span!("lower", graphs = job.graphs() as i64, queue_wait_ms = waited.as_millis() as i64)
}

/// Passes are pure functions, and can take seconds, so they hold no fork back.
pub(crate) fn run(job: &Job) -> Result<Vec<Lowered>, String> {
    resting(|| stoker_process::contain(|| job.run()))?.map_err(|error| error.to_string())
}
