//! The handle through which compiles are started, awaited and cancelled.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use stoker_config::Settings;
use stoker_ir::Digest;
use stoker_ir::plan::Plan;
use tracing::field::Empty;
use tracing::{Dispatch, Span, dispatcher, info_span};

use crate::cache::Cache;
use crate::codegen::{Codegen, Pools};
use crate::compile::{Compile, Crew};
use crate::guard_builder::GuardBuilder;
use crate::interceptor::{self, Admissions, Interceptor};
use crate::threads::{DEEP_STACK, SHALLOW_STACK, spawn_actor};
use crate::tracer::Tracer;
use crate::{Full, Host, Milestone, Ticket};

pub enum Start {
    Lookup,
    /// The plan is installed, and only now known to be worth keeping. It comes with its cost.
    Store(Arc<Plan>, Duration),
}

/// How a site's plans are to be made.
#[derive(Clone, Default)]
pub struct Recipe {
    /// Everything that selects plans before their guards do, except for versions.
    pub key: Digest,
    pub function: String,
    /// If not, a plan can come only from the cache.
    pub may_trace: bool,
    pub kernels: bool,
    pub freezing: bool,
    pub cuda_graphs: bool,
    /// Set if products are to be timed.
    pub tune_for_threads: Option<usize>,
    /// How many calls are checked against ATen, if the user has said.
    pub verify: Option<u32>,
}

pub struct Request<H: Host> {
    pub call: H::Call,
    pub recipe: Recipe,
    pub start: Start,
    /// Set by [`Ticket::cancel`], for stages that take long to look at.
    pub cancel: Arc<AtomicBool>,
    pub file: String,
    pub line: u32,
    /// Why the plans that exist did not serve.
    pub recompile_reason: Option<String>,
}

/// The actors' threads sleep when idle, and end with the process.
pub struct Pipeline<H> {
    crew: Arc<Crew<H>>,
    admissions: Admissions,
    /// These two are kept for the exit, which cannot wait for a turn in a mailbox.
    pools: Arc<Pools>,
    stores: Arc<stoker_storage::Cache>,
    /// This process among those that train together, as launchers number them.
    rank: Option<i64>,
}

impl<H: Host> Pipeline<H> {
    /// Starts the actors. Plans are shared only between hosts of equal `version`. `capacity` bounds each mailbox, and
    /// the compiles in flight. Spans go to `dispatch`.
    pub fn start(
        (host, version): (H, &str),
        settings: &Settings,
        stores: Arc<stoker_storage::Cache>,
        capacity: usize,
        dispatch: Dispatch,
    ) -> io::Result<Self> {
        let target = stoker_workers::target_of(settings);
        let versions = stoker_ir::digest(&(version, target));
        let pools = Arc::new(Pools::new(settings, stores.clone(), target, versions));
        let cache = Cache { stores: stores.clone(), versions };
        let crew = Crew {
            host,
            interceptor: spawn_actor("stoker-intercept", SHALLOW_STACK, Interceptor, capacity, &dispatch)?,
            cache: spawn_actor("stoker-cache", SHALLOW_STACK, cache, capacity, &dispatch)?,
            tracer: spawn_actor("stoker-tracer", DEEP_STACK, Tracer, capacity, &dispatch)?,
            guard_builder: spawn_actor("stoker-guards", SHALLOW_STACK, GuardBuilder, capacity, &dispatch)?,
            codegen: spawn_actor("stoker-codegen", SHALLOW_STACK, Codegen(pools.clone()), capacity, &dispatch)?,
            dispatch,
        };
        let rank = std::env::var("RANK").ok().and_then(|rank| rank.parse().ok());
        Ok(Self { crew: Arc::new(crew), admissions: Admissions::new(capacity), pools, stores, rank })
    }

    /// Never blocks.
    pub fn submit(&self, request: Request<H>) -> Result<Ticket, Full> {
        let Request { call, recipe, start, cancel, file, line, recompile_reason } = request;
        let (ticket, mut progress) = Ticket::new(cancel);
        self.admissions.admit(&ticket)?;
        let span = dispatcher::with_default(&self.crew.dispatch, || match start {
            Start::Lookup => info_span!(
                parent: None,
                "compile",
                code.function.name = recipe.function,
                code.file.path = file,
                code.line.number = i64::from(line),
                stoker.recompile_reason = recompile_reason,
                stoker.rank = self.rank,
                stoker.cache = Empty,
                otel.status_code = Empty,
                otel.status_description = Empty,
            ),
            Start::Store(..) => Span::none(),
        });
        if matches!(start, Start::Store(..)) {
            progress.pass(Milestone::Installed);
        }
        let compile = Compile { call, recipe, cost: Duration::ZERO, span, crew: self.crew.clone(), progress };
        compile.post(|crew| &crew.interceptor, interceptor::Task::Admit(start));
        Ok(ticket)
    }

    /// The compiles that have not finished, oldest first.
    pub fn pending(&self) -> Vec<Ticket> {
        self.admissions.pending()
    }

    /// Whether all compiles finished in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.admissions.wait(timeout)
    }

    /// Batches of kernels that wait for a local compiler.
    pub fn builds_waiting(&self) -> usize {
        self.pools.builder.queue_depth()
    }

    /// Kills the compilers that are running.
    pub fn stop_builds(&self) {
        self.pools.builder.stop();
    }

    /// Gives installed plans this long to be stored, and the index as long again to take them in.
    pub fn close_stores(&self, grace: Duration) {
        if self.pending().iter().any(|ticket| ticket.has_passed(Milestone::Installed)) {
            self.wait(grace);
        }
        self.stores.close(grace);
    }
}
