//! The Cache owns the stores. It finds the plan that serves a call, and keeps new ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix::{Actor, Context, Handler};
use stoker_ir::Digest;
use stoker_ir::plan::Plan;
use stoker_process::forks;
use stoker_storage::StoredPlan;
use tracing::info_span;

use crate::compile::{Compile, Order};
use crate::{Fault, Host, Milestone, Origin, codegen, counters, machine};

#[derive(Clone)]
pub struct Cache {
    pub stores: Arc<stoker_storage::Cache>,
    /// Of stoker, torch, Python and the CPU.
    pub versions: Digest,
}

pub enum Task {
    Lookup,
    Store(Arc<Plan>),
}

impl Actor for Cache {
    type Context = Context<Self>;
}

impl<H: Host> Handler<Order<H, Task>> for Cache {
    type Result = ();

    /// A disk or a server may be slow, so neither is waited for here.
    fn handle(&mut self, Order(compile, task): Order<H, Task>, _: &mut Context<Self>) {
        let (_busy, cache) = (forks::busy(), self.clone());
        compile.step_aside("stoker-cache-io", move |compile| match task {
            Task::Lookup => cache.look_up(compile),
            Task::Store(plan) => cache.store(&compile, &plan),
        });
    }
}

impl Cache {
    fn key<H: Host>(&self, compile: &Compile<H>) -> Digest {
        stoker_ir::digest(&(self.versions, compile.recipe.key))
    }

    fn look_up<H: Host>(&self, mut compile: Compile<H>) {
        let (key, may_trace) = (self.key(&compile), compile.recipe.may_trace);
        let found = compile.run(info_span!(parent: &compile.span, "cache.lookup"), |host, call| {
            let found = match self.select(host, call, self.stores.plans(&key))? {
                None => self.select(host, call, self.stores.shared_plans(&key))?,
                local => local,
            };
            if found.is_some() { &counters::CACHE_HITS } else { &counters::CACHE_MISSES }.add(1);
            if found.is_none() && !may_trace {
                host.leave(call)?;
            }
            Ok(found)
        });
        let Some(found) = found else { return };
        compile.span.record("stoker.cache", if found.is_some() { "hit" } else { "miss" });
        match found {
            Some(plan) => {
                compile.progress.pass(Milestone::Guarded);
                compile.pass_on(|crew| &crew.codegen, codegen::Task::Load(plan));
            }
            None if may_trace => compile.pass_on(|crew| &crew.tracer, ()),
            None => {}
        }
    }

    /// The stored plan that serves the call, which is then published. Each is decoded only when it is first seen.
    fn select<H: Host>(&self, host: &H, call: &H::Call, stored: Vec<StoredPlan>) -> Result<Option<Arc<Plan>>, Fault> {
        if stored.is_empty() {
            return Ok(None);
        }
        let stored: BTreeMap<Digest, _> =
            stored.into_iter().map(|plan| (stoker_ir::digest(&plan.bytes), plan)).collect();
        let decode =
            |plan: &StoredPlan| stoker_storage::decode::<Plan>(&plan.bytes).ok().filter(machine::suits).map(Arc::new);
        let known = host.known_plans(call)?;
        let unknown = stored.iter().filter(|(id, _)| !known.contains(*id));
        let mut fresh: BTreeMap<_, _> = unknown.filter_map(|(id, plan)| Some((*id, decode(plan)?))).collect();

        let Some(id) = host.choose(call, stored.keys().copied().collect(), fresh.clone())? else { return Ok(None) };
        let Some(plan) = fresh.remove(&id).or_else(|| decode(&stored[&id])) else { return Ok(None) };
        self.stores.used(&stored[&id]);
        host.publish(call, &plan.capture, Origin::Cache(id)).map(|()| Some(plan))
    }

    fn store<H: Host>(&self, compile: &Compile<H>, plan: &Plan) {
        compile.run(info_span!(parent: &compile.span, "cache.store"), |_, _| {
            let bytes = stoker_storage::encode(plan);
            self.stores.store_plan(&self.key(compile), &compile.recipe.function, &bytes, compile.cost);
            Ok(())
        });
    }
}
