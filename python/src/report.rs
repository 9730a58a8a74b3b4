//! Says what happened: for `stoker.explain`, and on standard error for `STOKER_LOG`.

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stoker_actors::Origin;
use stoker_config::Log;
use stoker_ir::graph::Graph;
use stoker_ir::plan::{Capture, Plan, Stop, StopKind};
use stoker_ir::program::Step;
use stoker_ir::script::Ending;
use stoker_script::{Match, Outcome};
use stoker_tensors::Times;
use stoker_torch::State;

use crate::callable::helpers;
use crate::eager::Eager;
use crate::job::Job;
use crate::process::Process;
use crate::raw::Context;
use crate::site::Site;
use crate::site_plan::{self, Built, SitePlan};
use crate::steps::{self, Shown};
use crate::{Obj, host, switches};

/// The plans that one call ran, and why parts of it ran without one.
#[derive(Default)]
pub struct Report {
    plans: RefCell<Vec<Used>>,
    eager_reasons: RefCell<Vec<String>>,
    /// The objects that the call's first plan took from the program.
    found: OnceCell<Vec<Py<PyAny>>>,
}

struct Used {
    site: Arc<Site>,
    site_plan: Arc<SitePlan>,
    /// The same trace made afresh, since a plan knows no source lines and its break's may have moved.
    located: Option<Capture>,
}

impl Used {
    fn graph_break(&self) -> Option<&Stop> {
        let planned = self.site_plan.graph_break()?;
        let fresh = self.located.as_ref().and_then(|capture| capture.stop.as_ref());
        Some(fresh.filter(|fresh| fresh.code == planned.code).unwrap_or(planned))
    }

    /// For each graph that does work, its forward and backwards with their steps.
    fn programs(&self, times: &Times) -> Vec<Vec<Vec<Shown>>> {
        let Some(Built { plan, installed, .. }) = self.site_plan.ready() else { return Vec::new() };
        let of_graph = |(number, graph): (usize, &Graph)| {
            let fresh = self.located.as_ref().and_then(|capture| capture.graphs.get(number));
            let (located, lowered) = (fresh.filter(|fresh| fresh.nodes == graph.nodes), &plan.lowered[number]);
            let show = |(position, program)| {
                let seconds =
                    |step| Some(times.of(installed.graph(number).schedules().nth(position)?, step)?.as_secs_f64());
                steps::show(lowered, program, located, seconds)
            };
            lowered.programs().enumerate().map(show).collect()
        };
        plan.capture.graphs.iter().enumerate().filter(|(_, graph)| site_plan::does_work(graph)).map(of_graph).collect()
    }
}

impl Report {
    pub fn about_to_run(
        &self,
        py: Python<'_>,
        site: &Arc<Site>,
        site_plan: &Arc<SitePlan>,
        inputs: &[Obj],
        matched: &Match,
    ) -> PyResult<()> {
        self.found.get_or_init(|| matched.found.iter().map(|found| found.clone().unbind()).collect());
        if self.plans.borrow().iter().any(|known| Arc::ptr_eq(&known.site_plan, site_plan)) {
            return Ok(());
        }
        let request = stoker_trace::Request {
            entry: site.entry.clone(),
            inputs: inputs.iter().map(|input| input.clone().unbind()).collect(),
            state: State::capture(py)?,
            dynamic: site.dynamic,
            joins_functions: site.kernels,
            sightings: site_plan.sightings.clone(),
            with_lines: true,
            gpus: stoker_actors::machine::architectures(),
            answers: site_plan.guards.answers(py, inputs),
            departure: Arc::default(),
            cancel: Arc::default(),
        };
        let context = Context::copy(py)?;
        let trace = || Python::attach(|py| host::trace_here(py, &request, &context).ok());
        let located = py.detach(|| stoker_process::pace::awaiting(|| stoker_actors::run_apart(trace)))?;
        self.plans.borrow_mut().push(Used { site: site.clone(), site_plan: site_plan.clone(), located });
        Ok(())
    }

    pub fn ran(&self, py: Python<'_>, site_plan: &Arc<SitePlan>, outcome: &Outcome) -> PyResult<()> {
        let captured_nothing = site_plan.ready().is_some_and(|built| built.plan.capture.script.ending == Ending::Eager);
        match (outcome, &site_plan.stop) {
            (_, Some(stop)) if captured_nothing => self.eager(describe_stop(py, stop)?.to_string()),
            (Outcome::Eager, _) => self.eager("a check failed while its plan ran, so eager took over".into()),
            (Outcome::Fault { message, .. }, _) => self.eager(Eager::Fault(message.clone()).to_string()),
            _ => {}
        }
        Ok(())
    }

    fn eager(&self, reason: String) {
        let mut reasons = self.eager_reasons.borrow_mut();
        if !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }

    /// What `stoker.Explanation` is made from.
    pub fn into_dict<'py>(self, result: Obj<'py>, was_compiled: bool, times: &Times) -> PyResult<Bound<'py, PyDict>> {
        let py = result.py();
        let (used, mut eager_reasons) = (self.plans.into_inner(), self.eager_reasons.into_inner());
        let site_plans: Vec<_> = used.iter().map(|used| &used.site_plan).collect();
        let plans: Vec<&Plan> = site_plans.iter().filter_map(|site_plan| Some(&*site_plan.ready()?.plan)).collect();
        let breaks = used.iter().filter_map(Used::graph_break);
        let breaks = breaks.map(|stop| describe_stop(py, stop)).collect::<PyResult<Vec<_>>>()?;
        if !was_compiled && eager_reasons.is_empty() {
            eager_reasons.push("no tensor work was captured between its graph breaks".into());
        }
        eager_reasons
            .extend(times.unfoldings.iter().map(|reason| format!("a backward ran on eager's formulas, for {reason}")));
        let each = |lines: fn(&Plan) -> Vec<String>| plans.iter().flat_map(|plan| lines(plan)).collect::<Vec<_>>();
        let fields = PyDict::new(py);
        fields.set_item("result", result)?;
        fields.set_item("compiled", was_compiled)?;
        fields.set_item("graphs", each(|plan| graphs(&plan.capture)))?;
        fields.set_item("breaks", breaks)?;
        fields.set_item(
            "guards",
            site_plans.iter().flat_map(|site_plan| site_plan.describe_guards()).collect::<Vec<_>>(),
        )?;
        fields.set_item("schedules", each(schedules))?;
        fields.set_item("kernels", each(kernels))?;
        let siblings: Vec<_> = used.iter().flat_map(|used| used.site.plans(py).to_vec()).collect();
        let recompiles: Vec<_> =
            siblings.iter().filter_map(|site_plan| site_plan.recompile_reason.as_deref()).collect();
        fields.set_item("recompiles", recompiles)?;
        fields.set_item("programs", used.iter().flat_map(|used| used.programs(times)).collect::<Vec<_>>())?;
        fields.set_item("found", self.found.into_inner().unwrap_or_default())?;
        fields.set_item("eager_reasons", eager_reasons)?;
        Ok(fields)
    }
}

/// A `stoker.Break`, which prints with the user's stack and source lines.
pub fn describe_stop<'py>(py: Python<'py>, stop: &Stop) -> PyResult<Obj<'py>> {
    let stack: Vec<_> = stop.stack.iter().map(|at| (&at.file, at.line, &at.function)).collect();
    py.import("stoker._breaks")?.call_method1("describe", (&stop.code, &stop.explanation, &stop.hint, stack))
}

fn graphs(capture: &Capture) -> Vec<String> {
    capture.graphs.iter().filter(|graph| site_plan::does_work(graph)).map(ToString::to_string).collect()
}

fn schedules(plan: &Plan) -> Vec<String> {
    let working = plan.capture.graphs.iter().zip(&plan.lowered).filter(|(graph, _)| site_plan::does_work(graph));
    working.flat_map(|(_, lowered)| lowered.programs()).map(ToString::to_string).collect()
}

/// Each kernel's loop IR, under the operators that its first launch fuses.
fn kernels(plan: &Plan) -> Vec<String> {
    let mut texts = Vec::new();
    for lowered in &plan.lowered {
        let steps: Vec<_> = lowered.programs().flat_map(|program| &program.steps).collect();
        for (index, kernel) in lowered.kernels.iter().enumerate() {
            let label = steps.iter().find_map(|step| match step {
                Step::Kernel(launch) if launch.kernel == index => Some(launch.label.as_str()),
                _ => None,
            });
            texts.push(format!("{}\n{kernel}", label.unwrap_or_default()));
        }
    }
    texts
}

fn log(topic: &str, site: &Site, text: impl Display) {
    let text = text.to_string().trim_end().replace('\n', "\n    ");
    // A closed standard error must not fail a compile.
    let _ = std::io::stderr().write_all(format!("[stoker {topic}] {}\n    {text}\n", site.place).as_bytes());
}

pub fn log_capture(py: Python<'_>, wanted: &Log, job: &Job, capture: &Capture) -> PyResult<()> {
    let (site, wanted) = (&job.site, switches::with_torchs_topics(wanted));
    if let Some(reason) = job.recompile_reason.as_ref().filter(|_| wanted.recompiles) {
        log("recompiles", site, reason);
    }
    if let Some(code) = site.place.code.as_ref().map(|code| code.bind(py)) {
        if wanted.source {
            log("source", site, helpers(py)?.call_method1("source", (code,))?);
        }
        if wanted.bytecode {
            log("bytecode", site, helpers(py)?.call_method1("bytecode", (code,))?);
        }
    }
    if wanted.graph {
        graphs(capture).iter().for_each(|graph| log("graph", site, graph));
        log("graph", site, &capture.script);
    }
    if let Some(site_plan) = job.site_plan.get().filter(|_| wanted.guards) {
        log("guards", site, stoker_guards::describe_checks(&capture.guards, &site_plan.input_names).join("\n"));
    }
    Ok(())
}

pub fn log_kernels(wanted: &Log, site: &Site, plan: &Plan) {
    if switches::with_torchs_topics(wanted).kernels {
        schedules(plan).iter().chain(&kernels(plan)).for_each(|text| log("kernels", site, text));
    }
}

/// Breaks are logged here so that those of cached plans are too.
pub fn log_install(py: Python<'_>, wanted: &Log, site: &Site, site_plan: &SitePlan, plan: &Plan) -> PyResult<()> {
    let wanted = switches::with_torchs_topics(wanted);
    if let Some(stop) = site_plan.stop.as_ref().filter(|stop| wanted.breaks && stop.kind != StopKind::LoopTurn) {
        log("breaks", site, describe_stop(py, stop)?);
    }
    if wanted.compiles {
        let origin = if matches!(site_plan.origin, Origin::Cache(_)) { "cached" } else { "new" };
        let kernels: usize = plan.lowered.iter().map(|lowered| lowered.kernels.len()).sum();
        log("compiles", site, format_args!("installed a {origin} plan with {kernels} kernels"));
    }
    Ok(())
}

pub fn left_to_eager(py: Python<'_>, process: &Process, report: Option<&Report>, site: &Site, reason: &Eager) {
    if let Some(report) = report {
        report.eager(format!("{} ran eagerly: {reason}", site.place));
    }
    let wanted = switches::with_torchs_topics(&process.settings.log);
    if wanted.compiles || wanted.breaks {
        let kind = Some(std::mem::discriminant(reason));
        if site.state.with(py, |state| std::mem::replace(&mut state.logged_eager, kind)) != kind {
            log("eager", site, reason);
        }
    }
}
