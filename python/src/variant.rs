//! One plan of a site, from the moment its guards are known.
//!
//! A trace may have read state while another thread changed it. So a traced plan is counted and stored only once it
//! is *confirmed*: a real call has matched its guards.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use stoker_actors::Ticket;
use stoker_guards::Linked;
use stoker_ir::Digest;
use stoker_ir::graph::Graph;
use stoker_ir::plan::{Capture, History, Plan, Stop, StopKind};
use stoker_script::Installed;

use crate::counters::{self, Contents};
use crate::site::Site;

pub enum Origin {
    /// With the hash of its bytes.
    Cache(Digest),
    Trace {
        /// The caller went on before the trace had ended.
        raced: bool,
        recompile_reason: Option<String>,
    },
}

pub struct Variant {
    pub guards: Linked,
    pub input_names: Vec<String>,
    pub origin: Origin,
    pub stop: Option<Stop>,
    pub history: History,
    pub symbols: u32,
    pub has_tensor_work: bool,
    pub ticket: Ticket,
    built: OnceLock<Built>,
    /// The fault for which calls that match it run eagerly.
    retired: OnceLock<String>,
    confirmed: AtomicBool,
    /// Calls that matched it and ran eagerly, for `swap_after`. [`SWAPPED`] once one has run it.
    eager_calls: AtomicU32,
    /// A caller has spent its stall budget waiting for this plan to load.
    pub stalled: AtomicBool,
}

const SWAPPED: u32 = u32::MAX;

pub struct Built {
    pub installed: Installed,
    pub plan: Arc<Plan>,
    pub contents: Contents,
}

impl Variant {
    pub fn new(capture: &Capture, guards: Linked, input_names: Vec<String>, origin: Origin, ticket: Ticket) -> Self {
        Self {
            guards,
            input_names,
            confirmed: AtomicBool::new(matches!(origin, Origin::Cache(_))),
            origin,
            stop: capture.stop.clone(),
            history: capture.history.clone(),
            symbols: symbols(capture),
            has_tensor_work: capture.graphs.iter().any(does_work),
            ticket,
            built: OnceLock::new(),
            retired: OnceLock::new(),
            eager_calls: AtomicU32::new(0),
            stalled: AtomicBool::new(false),
        }
    }

    /// The plan, if calls may run it.
    pub fn ready(&self) -> Option<&Built> {
        self.built.get().filter(|_| self.retired.get().is_none())
    }

    /// Whether its compile has nothing left to do for it.
    pub fn is_settled(&self) -> bool {
        self.built.get().is_some() || self.retired.get().is_some()
    }

    pub fn install(&self, py: Python<'_>, built: Built) {
        let built = self.built.get_or_init(|| built);
        if self.is_confirmed() {
            counters::count_installed(py, &built.contents);
        }
    }

    /// True the first time.
    pub fn retire(&self, _: Python<'_>, fault: String) -> bool {
        self.retired.set(fault).is_ok()
    }

    pub fn fault(&self) -> Option<&str> {
        self.retired.get().map(String::as_str)
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed.load(Ordering::Relaxed)
    }

    /// The breaks of a Function's backward are not the user's to mend, so they do not count.
    pub fn confirm(&self, py: Python<'_>, is_backward: bool) {
        self.confirmed.store(true, Ordering::Relaxed);
        counters::GRAPH_BREAKS.add((self.graph_break().is_some() && !is_backward).into());
        counters::RECOMPILES.add(self.recompile_reason().is_some().into());
        if let Some(built) = self.ready() {
            counters::count_installed(py, &built.contents);
        }
    }

    pub fn raced(&self) -> bool {
        matches!(self.origin, Origin::Trace { raced: true, .. })
    }

    /// It was traced beside its caller, and no call has matched it yet.
    pub fn is_unproven(&self) -> bool {
        self.raced() && !self.is_confirmed()
    }

    pub fn recompile_reason(&self) -> Option<&str> {
        match &self.origin {
            Origin::Trace { recompile_reason, .. } => recompile_reason.as_deref(),
            Origin::Cache(_) => None,
        }
    }

    pub fn graph_break(&self) -> Option<&Stop> {
        self.stop.as_ref().filter(|stop| stop.kind == StopKind::Unsupported)
    }

    pub fn describe_guards(&self) -> Vec<String> {
        let describe = |built: &Built| stoker_guards::describe_checks(&built.plan.capture.guards, &self.input_names);
        self.ready().map(describe).unwrap_or_default()
    }

    pub fn has_swapped(&self) -> bool {
        self.eager_calls.load(Ordering::Relaxed) == SWAPPED
    }

    pub fn swap(&self) {
        self.eager_calls.store(SWAPPED, Ordering::Relaxed);
    }

    /// Takes one of the `swap_after` eager calls, if any is left.
    pub fn take_eager_call(&self, swap_after: u32) -> bool {
        let take = |taken| (taken < swap_after).then(|| taken + 1);
        self.eager_calls.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok()
    }
}

pub fn symbols(capture: &Capture) -> u32 {
    capture.guards.int_symbols + capture.guards.real_symbols
}

pub fn does_work(graph: &Graph) -> bool {
    !(graph.nodes.is_empty() && graph.outputs.is_empty() && graph.writes.is_empty())
}

pub fn contents(site: &Site, plan: &Plan) -> Contents {
    let graphs = plan.capture.graphs.iter().filter(|graph| does_work(graph));
    Contents {
        graphs: graphs.map(|graph| stoker_ir::digest(&(site.key, graph))).collect(),
        kernels: plan.lowered.iter().flat_map(|lowered| &lowered.kernels).map(stoker_ir::digest).collect(),
    }
}
