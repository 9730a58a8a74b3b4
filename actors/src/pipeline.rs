//! The handle through which compiles are started, awaited and cancelled.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::field::Empty;
use tracing::{Dispatch, Span, dispatcher, info_span};

use crate::actors::{Cache, Codegen, Crew, GuardBuilder, Interceptor, InterceptorTask, Tracer};
use crate::compile::Compile;
use crate::threads::spawn_actor;
use crate::{Milestone, Stages, Ticket};

pub enum Start<Plan> {
    Lookup,
    /// The plan is installed, and only now known to be worth keeping.
    Store(Plan),
}

pub struct Request<S: Stages> {
    pub job: S::Job,
    pub start: Start<S::Plan>,
    /// Set by [`Ticket::cancel`], for stages that take long to look at.
    pub cancel: Arc<AtomicBool>,
    pub function: String,
    pub file: String,
    pub line: u32,
    /// Why the plans that exist did not serve.
    pub recompile_reason: Option<String>,
}

/// There is no room for another compile until this one, the oldest, has finished.
pub struct Full(pub Ticket);

/// The actors' threads sleep when idle, and end with the process.
pub struct Pipeline<S> {
    crew: Arc<Crew<S>>,
    in_flight: Mutex<Vec<Ticket>>,
    capacity: usize,
    /// This process among those that train together, as launchers number them.
    rank: Option<i64>,
}

impl<S: Stages> Pipeline<S> {
    /// Starts the actors. `capacity` bounds each mailbox, and the compiles in flight. Spans go to `dispatch`.
    pub fn start(stages: S, capacity: usize, dispatch: Dispatch) -> io::Result<Self> {
        let crew = Crew {
            stages,
            interceptor: spawn_actor("stoker-intercept", Interceptor, capacity, &dispatch)?,
            cache: spawn_actor("stoker-cache", Cache, capacity, &dispatch)?,
            tracer: spawn_actor("stoker-tracer", Tracer, capacity, &dispatch)?,
            guard_builder: spawn_actor("stoker-guards", GuardBuilder, capacity, &dispatch)?,
            codegen: spawn_actor("stoker-codegen", Codegen, capacity, &dispatch)?,
            dispatch,
        };
        let rank = std::env::var("RANK").ok().and_then(|rank| rank.parse().ok());
        Ok(Self { crew: Arc::new(crew), in_flight: Mutex::default(), capacity, rank })
    }

    pub fn stages(&self) -> &S {
        &self.crew.stages
    }

    /// Never blocks.
    pub fn submit(&self, request: Request<S>) -> Result<Ticket, Full> {
        let (ticket, progress) = Ticket::new(request.cancel);
        {
            let mut in_flight = self.in_flight();
            if in_flight.len() >= self.capacity {
                return Err(Full(in_flight[0].clone()));
            }
            in_flight.push(ticket.clone());
        }
        let span = dispatcher::with_default(&self.crew.dispatch, || match request.start {
            Start::Lookup => info_span!(
                parent: None,
                "compile",
                code.function.name = request.function,
                code.file.path = request.file,
                code.line.number = i64::from(request.line),
                stoker.recompile_reason = request.recompile_reason,
                stoker.rank = self.rank,
                stoker.cache = Empty,
                otel.status_code = Empty,
                otel.status_description = Empty,
            ),
            Start::Store(_) => Span::none(),
        });
        let mut compile = Compile { job: request.job, span, crew: self.crew.clone(), progress };
        if matches!(request.start, Start::Store(_)) {
            compile.progress.pass(Milestone::Installed);
        }
        compile.post(|crew| &crew.interceptor, InterceptorTask::Admit(request.start));
        Ok(ticket)
    }

    /// The compiles that have not finished, oldest first.
    pub fn pending(&self) -> Vec<Ticket> {
        self.in_flight().clone()
    }

    /// Whether all compiles finished in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while let Some(oldest) = self.pending().first() {
            if !oldest.wait(Milestone::Finished, deadline.saturating_duration_since(Instant::now())) {
                return false;
            }
        }
        true
    }

    fn in_flight(&self) -> MutexGuard<'_, Vec<Ticket>> {
        let mut in_flight = self.in_flight.lock().unwrap_or_else(PoisonError::into_inner);
        in_flight.retain(|ticket| !ticket.has_passed(Milestone::Finished));
        in_flight
    }
}
