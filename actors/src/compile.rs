//! One compile on its way through the actors.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message};
use tracing::Span;

use crate::actors::Crew;
use crate::mailbox::Mailbox;
use crate::ticket::Progress;
use crate::{Fault, Stages, contain};

/// Dropping it ends the compile. The span closes before `progress` wakes those who wait.
pub struct Compile<S: Stages> {
    pub job: S::Job,
    pub span: Span,
    pub crew: Arc<Crew<S>>,
    pub progress: Progress,
}

/// The one kind of message: a compile, and what the receiver is to do with it.
pub struct Order<S: Stages, Task>(pub Compile<S>, pub Task);

impl<S: Stages, Task> Message for Order<S, Task> {
    type Result = ();
}

impl<S: Stages> Compile<S> {
    /// Runs a stage in its span. `None` means that it failed, which has been reported.
    pub fn run<T>(&self, span: Span, stage: impl FnOnce(&S, &S::Job) -> Result<T, Fault>) -> Option<T> {
        let result = span.in_scope(|| contain(|| stage(&self.crew.stages, &self.job)));
        result.flatten().map_err(|fault| self.fail(fault)).ok()
    }

    pub fn fail(&self, fault: Fault) {
        self.span.record("otel.status_code", "error");
        self.span.record("otel.status_description", fault.as_str());
        // A panic while reporting has nowhere left to go, and must not take the actor with it.
        let _ = contain(|| self.crew.stages.failed(&self.job, fault));
    }

    /// Hands the compile to the next actor, unless it has been cancelled.
    pub fn pass_on<A, Task>(self, to: fn(&Crew<S>) -> &Mailbox<A>, task: Task)
    where
        A: Actor<Context = Context<A>> + Handler<Order<S, Task>>,
        Task: Send + 'static,
    {
        if !self.progress.is_cancelled() {
            self.post(to, task);
        }
    }

    pub fn post<A, Task>(self, to: fn(&Crew<S>) -> &Mailbox<A>, task: Task)
    where
        A: Actor<Context = Context<A>> + Handler<Order<S, Task>>,
        Task: Send + 'static,
    {
        let crew = self.crew.clone();
        if let Err(Order(compile, _)) = to(&crew).post(Order(self, task)) {
            compile.fail(format!("{} takes no messages", std::any::type_name::<A>()));
        }
    }
}
