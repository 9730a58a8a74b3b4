//! The five actors. Each has a thread of its own, because stages block.

use actix::{Actor, Context, Handler};
use stoker_process::forks;
use tracing::{Dispatch, info_span};

use crate::compile::{Compile, Order};
use crate::mailbox::Mailbox;
use crate::{Lookup, Milestone, Stages, Start, threads};

pub struct Crew<S> {
    pub stages: S,
    pub dispatch: Dispatch,
    pub interceptor: Mailbox<Interceptor>,
    pub cache: Mailbox<Cache>,
    pub tracer: Mailbox<Tracer>,
    pub guard_builder: Mailbox<GuardBuilder>,
    pub codegen: Mailbox<Codegen>,
}

macro_rules! actor {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name;

        impl Actor for $name {
            type Context = Context<Self>;
        }
    };
}

actor!(
    /// Takes misses in, and installs what comes of them.
    Interceptor
);
actor!(
    /// Looks plans up and stores them.
    Cache
);
actor!(
    /// Runs one trace at a time, so that no more than one competes with training for the interpreter.
    Tracer
);
actor!(
    /// Makes a guard program of what a trace read.
    GuardBuilder
);
actor!(
    /// Lowers graphs to kernels, and sends those to be built.
    Codegen
);

pub enum InterceptorTask<S: Stages> {
    Admit(Start<S::Plan>),
    Install(S::Plan, S::Code),
}

pub enum CacheTask<S: Stages> {
    Lookup,
    Store(S::Plan),
}

pub enum CodegenTask<S: Stages> {
    Lower(S::Capture),
    Build(S::Plan),
}

impl<S: Stages> Handler<Order<S, InterceptorTask<S>>> for Interceptor {
    type Result = ();

    fn handle(&mut self, Order(mut compile, task): Order<S, InterceptorTask<S>>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        match task {
            InterceptorTask::Admit(Start::Lookup) => compile.pass_on(|crew| &crew.cache, CacheTask::Lookup),
            InterceptorTask::Admit(Start::Store(plan)) => compile.post(|crew| &crew.cache, CacheTask::Store(plan)),
            InterceptorTask::Install(plan, code) => {
                let span = info_span!(parent: &compile.span, "install");
                if compile.run(span, |stages, job| stages.install(job, &plan, code)) == Some(true) {
                    compile.progress.pass(Milestone::Installed);
                    compile.post(|crew| &crew.cache, CacheTask::Store(plan));
                }
            }
        }
    }
}

impl<S: Stages> Handler<Order<S, CacheTask<S>>> for Cache {
    type Result = ();

    fn handle(&mut self, Order(compile, task): Order<S, CacheTask<S>>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        match task {
            CacheTask::Lookup => look_up(compile),
            CacheTask::Store(plan) => {
                compile.run(info_span!(parent: &compile.span, "cache.store"), |stages, job| stages.store(job, &plan));
            }
        }
    }
}

fn look_up<S: Stages>(mut compile: Compile<S>) {
    let Some(found) = compile.run(info_span!(parent: &compile.span, "cache.lookup"), S::lookup) else { return };
    let hit = matches!(found, Lookup::Hit(..) | Lookup::Unbuilt(_));
    compile.span.record("stoker.cache", if hit { "hit" } else { "miss" });
    if hit {
        compile.progress.pass(Milestone::Guarded);
    }
    match found {
        Lookup::Hit(plan, code) => compile.pass_on(|crew| &crew.interceptor, InterceptorTask::Install(plan, code)),
        Lookup::Unbuilt(plan) => compile.pass_on(|crew| &crew.codegen, CodegenTask::Build(plan)),
        Lookup::Miss => compile.pass_on(|crew| &crew.tracer, ()),
        Lookup::Settled => {}
    }
}

impl<S: Stages> Handler<Order<S, ()>> for Tracer {
    type Result = ();

    fn handle(&mut self, Order(compile, ()): Order<S, ()>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        if let Some(Some(capture)) = compile.run(info_span!(parent: &compile.span, "trace"), S::trace) {
            compile.pass_on(|crew| &crew.guard_builder, Traced(capture));
        }
    }
}

pub struct Traced<S: Stages>(S::Capture);

impl<S: Stages> Handler<Order<S, Traced<S>>> for GuardBuilder {
    type Result = ();

    fn handle(&mut self, Order(mut compile, Traced(capture)): Order<S, Traced<S>>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        let span = info_span!(parent: &compile.span, "guards");
        if let Some(capture) = compile.run(span, |stages, job| stages.guards(job, capture)) {
            compile.progress.pass(Milestone::Guarded);
            compile.pass_on(|crew| &crew.codegen, CodegenTask::Lower(capture));
        }
    }
}

impl<S: Stages> Handler<Order<S, CodegenTask<S>>> for Codegen {
    type Result = ();

    fn handle(&mut self, Order(compile, task): Order<S, CodegenTask<S>>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        let plan = match task {
            CodegenTask::Build(plan) => Some(plan),
            CodegenTask::Lower(capture) => {
                compile.run(info_span!(parent: &compile.span, "codegen"), |stages, job| stages.codegen(job, capture))
            }
        };
        if let Some(plan) = plan.filter(|_| !compile.progress.is_cancelled()) {
            build(compile, plan);
        }
    }
}

fn build<S: Stages>(compile: Compile<S>, plan: S::Plan) {
    let dispatch = compile.crew.dispatch.clone();
    let waiting = threads::spawn("stoker-build", dispatch, move || {
        if let Some(code) = compile.run(compile.span.clone(), |stages, job| stages.build(job, &plan)) {
            compile.pass_on(|crew| &crew.interceptor, InterceptorTask::Install(plan, code));
        }
    });
    if let Err(error) = waiting {
        tracing::error!(%error, "no thread for a build");
    }
}
