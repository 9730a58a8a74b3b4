//! The GuardBuilder makes one tidy program of all that a trace read, and shows it to the calls that follow.

use actix::{Actor, Context, Handler};
use stoker_ir::plan::{Capture, StopKind};
use stoker_process::forks;
use tracing::info_span;

use crate::compile::Order;
use crate::{Host, Milestone, Origin, codegen};

pub struct GuardBuilder;

impl Actor for GuardBuilder {
    type Context = Context<Self>;
}

impl<H: Host> Handler<Order<H, Capture>> for GuardBuilder {
    type Result = ();

    fn handle(&mut self, Order(mut compile, mut capture): Order<H, Capture>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        let published = compile.run(info_span!(parent: &compile.span, "guards"), |host, call| {
            stoker_ir::guard::tidy(&mut capture);
            if let Some(stop) = capture.stop.as_ref().filter(|stop| stop.kind == StopKind::Unsupported) {
                tracing::info!(code = stop.code, explanation = stop.explanation, "graph break");
            }
            host.publish(call, &capture, Origin::Trace)
        });
        if published.is_some() {
            compile.progress.pass(Milestone::Guarded);
            compile.pass_on(|crew| &crew.codegen, codegen::Task::Lower(Box::new(capture)));
        }
    }
}
