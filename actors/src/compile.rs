//! One compile on its way through the actors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, Context, Handler, Message};
use stoker_process::contain;
use tracing::{Dispatch, Span};

use crate::cache::Cache;
use crate::codegen::Codegen;
use crate::guard_builder::GuardBuilder;
use crate::interceptor::Interceptor;
use crate::mailbox::Mailbox;
use crate::ticket::Progress;
use crate::tracer::Tracer;
use crate::{Fault, Host, Recipe, threads};

/// The addresses of the actors. Each has a thread of its own, because stages block.
pub struct Crew<H> {
    pub host: H,
    pub dispatch: Dispatch,
    pub interceptor: Mailbox<Interceptor>,
    pub cache: Mailbox<Cache>,
    pub tracer: Mailbox<Tracer>,
    pub guard_builder: Mailbox<GuardBuilder>,
    pub codegen: Mailbox<Codegen>,
}

/// Dropping it ends the compile. The span closes before `progress` wakes those who wait.
pub struct Compile<H: Host> {
    pub call: H::Call,
    pub recipe: Recipe,
    /// The time that a cached plan will save, so far.
    pub cost: Duration,
    pub span: Span,
    pub crew: Arc<Crew<H>>,
    pub progress: Progress,
}

/// The one kind of message: a compile, and what the receiver is to do with it.
pub struct Order<H: Host, Task>(pub Compile<H>, pub Task);

impl<H: Host, Task> Message for Order<H, Task> {
    type Result = ();
}

impl<H: Host> Compile<H> {
    /// Runs a stage in its span. `None` means that it failed, which has been reported.
    pub fn run<T>(&self, span: Span, stage: impl FnOnce(&H, &H::Call) -> Result<T, Fault>) -> Option<T> {
        let result = span.in_scope(|| contain(|| stage(&self.crew.host, &self.call)));
        result.flatten().map_err(|fault| self.fail(fault)).ok()
    }

    pub fn add_cost_since(&mut self, start: Instant) {
        self.cost += start.elapsed();
    }

    fn fail(&self, fault: Fault) {
        self.span.record("otel.status_code", "error");
        self.span.record("otel.status_description", fault.as_str());
        // A panic while reporting has nowhere left to go, and must not take the actor with it.
        let _ = contain(|| self.crew.host.failed(&self.call, fault));
    }

    /// Goes on with a thread of its own, for a stage that may wait long and must hold up no other compile.
    pub fn step_aside(self, name: &str, rest: impl FnOnce(Self) + Send + 'static) {
        let dispatch = self.crew.dispatch.clone();
        if let Err(error) = threads::spawn(name, threads::SHALLOW_STACK, dispatch, move || rest(self)) {
            tracing::error!(%error, "no thread for a compile");
        }
    }

    /// Hands the compile to the next actor, unless it has been cancelled.
    pub fn pass_on<A, Task>(self, to: fn(&Crew<H>) -> &Mailbox<A>, task: Task)
    where
        A: Actor<Context = Context<A>> + Handler<Order<H, Task>>,
        Task: Send + 'static,
    {
        if !self.progress.is_cancelled() {
            self.post(to, task);
        }
    }

    pub fn post<A, Task>(self, to: fn(&Crew<H>) -> &Mailbox<A>, task: Task)
    where
        A: Actor<Context = Context<A>> + Handler<Order<H, Task>>,
        Task: Send + 'static,
    {
        let crew = self.crew.clone();
        if let Err(Order(compile, _)) = to(&crew).post(Order(self, task)) {
            compile.fail(format!("{} takes no messages", std::any::type_name::<A>()));
        }
    }
}
