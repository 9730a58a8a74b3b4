//! Says what happened: for `stoker.explain`, and on standard error for `STOKER_LOG`.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stoker_config::Log;
use stoker_ir::plan::{Capture, Plan, Stop, StopKind};
use stoker_ir::program::{Lowered, Program, Step};
use stoker_ir::script::Ending;
use stoker_script::Outcome;

use crate::Obj;
use crate::callable::helpers;
use crate::job::Job;
use crate::miss::Eager;
use crate::process::Process;
use crate::site::Site;
use crate::variant::{self, Origin, Variant};

/// The plans that one call ran, and why parts of it ran without one.
#[derive(Default)]
pub struct Report {
    variants: RefCell<Vec<Arc<Variant>>>,
    eager_reasons: RefCell<Vec<String>>,
}

impl Report {
    pub fn ran(&self, py: Python<'_>, variant: &Arc<Variant>, outcome: &Outcome) -> PyResult<()> {
        if !self.variants.borrow().iter().any(|known| Arc::ptr_eq(known, variant)) {
            self.variants.borrow_mut().push(variant.clone());
        }
        let captured_nothing = variant.ready().is_some_and(|built| built.plan.capture.script.ending == Ending::Eager);
        match (outcome, &variant.stop) {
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

    /// The fields of `stoker.Explanation`.
    pub fn into_dict<'py>(self, result: Obj<'py>, was_compiled: bool) -> PyResult<Bound<'py, PyDict>> {
        let py = result.py();
        let (variants, mut eager_reasons) = (self.variants.into_inner(), self.eager_reasons.into_inner());
        let plans: Vec<&Plan> = variants.iter().filter_map(|variant| Some(&*variant.ready()?.plan)).collect();
        let breaks = variants.iter().filter_map(|variant| variant.graph_break());
        let breaks = breaks.map(|stop| describe_stop(py, stop)).collect::<PyResult<Vec<_>>>()?;
        if !was_compiled && eager_reasons.is_empty() {
            eager_reasons.push("no tensor work was captured between its graph breaks".into());
        }
        let each = |lines: fn(&Plan) -> Vec<String>| plans.iter().flat_map(|plan| lines(plan)).collect::<Vec<_>>();
        let fields = PyDict::new(py);
        fields.set_item("result", result)?;
        fields.set_item("compiled", was_compiled)?;
        fields.set_item("graphs", each(|plan| graphs(&plan.capture)))?;
        fields.set_item("breaks", breaks)?;
        fields.set_item("guards", variants.iter().flat_map(|variant| variant.describe_guards()).collect::<Vec<_>>())?;
        fields.set_item("schedules", each(schedules))?;
        fields.set_item("kernels", each(kernels))?;
        let recompiles: Vec<_> = variants.iter().filter_map(|variant| variant.recompile_reason()).collect();
        fields.set_item("recompiles", recompiles)?;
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
    capture.graphs.iter().filter(|graph| variant::does_work(graph)).map(ToString::to_string).collect()
}

/// The forward, then each backward.
fn programs(lowered: &Lowered) -> impl Iterator<Item = &Program> {
    let backward = lowered.backward.iter().flat_map(|backward| &backward.variants).map(|variant| &variant.program);
    [&lowered.forward].into_iter().chain(backward)
}

fn schedules(plan: &Plan) -> Vec<String> {
    let working = plan.capture.graphs.iter().zip(&plan.lowered).filter(|(graph, _)| variant::does_work(graph));
    working.flat_map(|(_, lowered)| programs(lowered)).map(ToString::to_string).collect()
}

/// Each kernel's loop IR, under the operators that its first launch fuses.
fn kernels(plan: &Plan) -> Vec<String> {
    let mut texts = Vec::new();
    for lowered in &plan.lowered {
        let steps: Vec<_> = programs(lowered).flat_map(|program| &program.steps).collect();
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
    let site = &job.site;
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
    }
    if let Some(variant) = job.variant.get().filter(|_| wanted.guards) {
        log("guards", site, stoker_guards::describe_checks(&capture.guards, &variant.input_names).join("\n"));
    }
    Ok(())
}

pub fn log_kernels(wanted: &Log, site: &Site, plan: &Plan) {
    if wanted.kernels {
        schedules(plan).iter().chain(&kernels(plan)).for_each(|text| log("kernels", site, text));
    }
}

/// Breaks are logged here so that those of cached plans are too.
pub fn log_install(py: Python<'_>, wanted: &Log, site: &Site, variant: &Variant, plan: &Plan) -> PyResult<()> {
    if let Some(stop) = variant.stop.as_ref().filter(|stop| wanted.breaks && stop.kind != StopKind::LoopTurn) {
        log("breaks", site, describe_stop(py, stop)?);
    }
    if wanted.compiles {
        let origin = if matches!(variant.origin, Origin::Cache(_)) { "cached" } else { "new" };
        let kernels: usize = plan.lowered.iter().map(|lowered| lowered.kernels.len()).sum();
        log("compiles", site, format_args!("installed a {origin} plan with {kernels} kernels"));
    }
    Ok(())
}

pub fn left_to_eager(py: Python<'_>, process: &Process, report: Option<&Report>, site: &Site, reason: &Eager) {
    if let Some(report) = report {
        report.eager(format!("{} ran eagerly: {reason}", site.place));
    }
    let wanted = &process.settings.log;
    if wanted.compiles || wanted.breaks {
        let kind = Some(std::mem::discriminant(reason));
        if site.state.with(py, |state| std::mem::replace(&mut state.logged_eager, kind)) != kind {
            log("eager", site, reason);
        }
    }
}
