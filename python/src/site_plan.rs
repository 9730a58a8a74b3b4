//! One plan of a site, from the moment its guards are known.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use stoker_actors::{Life, Origin, Ticket, counters};
use stoker_guards::Linked;
use stoker_ir::Operator;
use stoker_ir::graph::{Graph, Node};
use stoker_ir::plan::{Capture, Plan, Sightings, Stop, StopKind};
use stoker_script::Installed;

use crate::gil::GilCell;
use crate::job::Job;
use crate::site::Site;
use crate::stats::{self, Contents};

pub struct SitePlan {
    pub guards: Linked,
    pub input_names: Vec<String>,
    pub origin: Origin,
    /// Why it was traced, if the site had plans already.
    pub recompile_reason: Option<String>,
    pub stop: Option<Stop>,
    pub sightings: Sightings,
    pub symbols: u32,
    pub has_tensor_work: bool,
    pub has_collectives: bool,
    pub ticket: Ticket,
    pub life: GilCell<Life>,
    built: OnceLock<Built>,
    /// Why it was retired.
    fault: OnceLock<String>,
    /// A caller has spent its stall budget waiting for this plan to load.
    pub stalled: AtomicBool,
    /// It has taken over under unknown saved-tensor hooks too.
    pub runs_under_hooks: AtomicBool,
}

pub struct Built {
    pub installed: Installed,
    pub plan: Arc<Plan>,
    pub contents: Contents,
    pub cost: Duration,
}

impl SitePlan {
    pub fn new(py: Python<'_>, job: &Job, capture: &Capture, origin: Origin) -> PyResult<Self> {
        let is_traced = origin == Origin::Trace;
        Ok(Self {
            runs_under_hooks: AtomicBool::new(false),
            guards: Linked::new(py, &capture.guards)?,
            input_names: stoker_guards::input_names(&capture.entry, &job.sample(py).inputs(py)),
            origin,
            recompile_reason: job.recompile_reason.clone().filter(|_| is_traced),
            stop: capture.stop.clone(),
            sightings: capture.sightings.clone(),
            symbols: symbols(capture),
            has_tensor_work: capture.graphs.iter().any(does_work),
            has_collectives: capture
                .graphs
                .iter()
                .flat_map(|graph| &graph.nodes)
                .filter_map(Node::operator)
                .any(Operator::is_collective),
            ticket: job.ticket.get().expect("the caller sets it before it lets go of the GIL").clone(),
            life: GilCell::new(if is_traced { Life::traced(!job.caller.is_parked()) } else { Life::cached() }),
            built: OnceLock::new(),
            fault: OnceLock::new(),
            stalled: AtomicBool::new(false),
        })
    }

    pub fn life(&self, py: Python<'_>) -> Life {
        self.life.with(py, |life| *life)
    }

    /// The plan, if calls may run it.
    pub fn ready(&self) -> Option<&Built> {
        self.built.get().filter(|_| self.fault.get().is_none())
    }

    /// Whether it is now due to be stored.
    pub fn install(&self, py: Python<'_>, built: Built) -> bool {
        let (built, is_due) = (self.built.get_or_init(|| built), self.life.with(py, Life::install));
        if is_due {
            stats::count_installed(py, &built.contents);
        }
        is_due
    }

    /// True the first time.
    pub fn retire(&self, py: Python<'_>, fault: String) -> bool {
        self.fault.get_or_init(|| fault);
        self.life.with(py, Life::retire)
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    /// Gives the plan if it is now due to be stored. The breaks of a Function's backward are not the user's to mend,
    /// so they do not count.
    pub fn confirm(&self, py: Python<'_>, is_backward: bool) -> Option<&Built> {
        counters::GRAPH_BREAKS.add((self.graph_break().is_some() && !is_backward).into());
        counters::RECOMPILES.add(self.recompile_reason.is_some().into());
        let is_due = self.life.with(py, Life::confirm);
        self.ready().filter(|_| is_due).inspect(|built| stats::count_installed(py, &built.contents))
    }

    pub fn graph_break(&self) -> Option<&Stop> {
        self.stop.as_ref().filter(|stop| stop.kind == StopKind::Unsupported)
    }

    pub fn describe_guards(&self) -> Vec<String> {
        let describe = |built: &Built| stoker_guards::describe_checks(&built.plan.capture.guards, &self.input_names);
        self.ready().map(describe).unwrap_or_default()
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
