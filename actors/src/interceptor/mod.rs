//! The Interceptor takes misses in, and installs what comes of them.
//!
//! It keeps the compiles in flight, a [`Ledger`] for each site, and the [`Life`] of each plan. A call may not wait for
//! an actor, so callers consult these in place, under locks that are never held for long.

mod admissions;
mod ledger;
mod life;

use actix::{Actor, Context, Handler};
use stoker_process::forks;
use tracing::info_span;

pub use self::admissions::{Admissions, Full};
pub use self::ledger::{Ledger, Refusal};
pub use self::life::Life;
use crate::compile::Order;
use crate::{Finished, Host, Milestone, Start, cache};

pub struct Interceptor;

pub enum Task {
    Admit(Start),
    Install(Finished),
}

impl Actor for Interceptor {
    type Context = Context<Self>;
}

impl<H: Host> Handler<Order<H, Task>> for Interceptor {
    type Result = ();

    fn handle(&mut self, Order(mut compile, task): Order<H, Task>, _: &mut Context<Self>) {
        let _busy = forks::busy();
        match task {
            Task::Admit(Start::Lookup) => compile.pass_on(|crew| &crew.cache, cache::Task::Lookup),
            Task::Admit(Start::Store(plan, cost)) => {
                compile.cost = cost;
                compile.post(|crew| &crew.cache, cache::Task::Store(plan));
            }
            Task::Install(finished) => {
                let (plan, span) = (finished.plan.clone(), info_span!(parent: &compile.span, "install"));
                if compile.run(span, |host, call| host.install(call, finished)) == Some(true) {
                    compile.progress.pass(Milestone::Installed);
                    compile.post(|crew| &crew.cache, cache::Task::Store(plan));
                }
            }
        }
    }
}
