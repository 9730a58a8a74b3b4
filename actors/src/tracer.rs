//! The Tracer runs one trace at a time, so that no more than one competes with training for the interpreter.

use std::time::Instant;

use actix::{Actor, Context, Handler};
use stoker_process::forks;
use tracing::info_span;

use crate::compile::Order;
use crate::{Host, counters};

pub struct Tracer;

impl Actor for Tracer {
    type Context = Context<Self>;
}

impl<H: Host> Handler<Order<H, ()>> for Tracer {
    type Result = ();

    fn handle(&mut self, Order(mut compile, ()): Order<H, ()>, _: &mut Context<Self>) {
        let (_busy, start) = (forks::busy(), Instant::now());
        counters::TRACES.add(1);
        if let Some(Some(capture)) = compile.run(info_span!(parent: &compile.span, "trace"), H::trace) {
            compile.add_cost_since(start);
            compile.pass_on(|crew| &crew.guard_builder, capture);
        }
    }
}
