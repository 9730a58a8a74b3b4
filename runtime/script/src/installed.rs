//! A plan that is ready to serve calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_autograd::Executable;
use stoker_cpython::Obj;
use stoker_fx::Export;
use stoker_guards::{Linked, Match};
use stoker_ir::guard::Path;
use stoker_ir::plan::{Plan, StopKind};
use stoker_ir::script::{Action, Ending, Label, LiveFrame, Make, Var};
use stoker_tensors::RunError;
use stoker_torch::State;

use crate::Outcome;
use crate::actions::{Run, constant};
use crate::drive::Continuation;
use crate::frame::Frame;

/// Holds none of the user's objects, and may be used from any thread.
pub struct Installed {
    plan: Arc<Plan>,
    guards: Linked,
    graphs: Vec<(Arc<Executable>, Export)>,
    /// By action.
    constants: Vec<Option<Py<PyAny>>>,
    /// The position of each label among the actions.
    labels: BTreeMap<Label, usize>,
}

impl Installed {
    /// `graphs` has one executable for each graph of the plan.
    pub fn link(py: Python<'_>, plan: Arc<Plan>, graphs: Vec<Arc<Executable>>) -> PyResult<Installed> {
        let capture = &plan.capture;
        if graphs.len() != capture.graphs.len() {
            return Err(PyValueError::new_err("a plan needs one executable for each of its graphs"));
        }
        let found = capture.script.actions.iter().filter_map(|action| match action {
            Action::Let(_, Make::Found(path)) => Some(*path),
            _ => None,
        });
        let guards = Linked::wanting(py, &capture.guards, &found.collect::<Vec<Path>>())?;
        let constants = capture.script.actions.iter().map(|action| constant(py, action)).collect::<PyResult<_>>()?;
        let labels = capture.script.actions.iter().enumerate().filter_map(|(position, action)| match action {
            Action::Label(label) => Some((*label, position)),
            _ => None,
        });
        let graphs = graphs.into_iter().map(|graph| (graph, Export::default())).collect();
        Ok(Installed { labels: labels.collect(), plan, guards, graphs, constants })
    }

    pub fn graph(&self, position: usize) -> &Executable {
        &self.graphs[position].0
    }

    pub fn matches<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>], state: &State) -> Option<Match<'py>> {
        self.guards.find(py, inputs, state)
    }

    /// Runs the script on a match of this plan's own guards.
    /// For `backend`, see [`Export::run`].
    pub fn run<'py>(&self, py: Python<'py>, found: Match<'py>, backend: Option<&Py<PyAny>>) -> Outcome<'py> {
        let script = &self.plan.capture.script;
        let mut run = Run::new(py, script.vars, found);
        run.backend = backend.map(|backend| backend.bind(py).clone());
        match self.act(py, &mut run).and_then(|()| self.end(&run)) {
            Ok(outcome) => outcome,
            Err(RunError::Raise(error)) => Outcome::Raise(error),
            Err(RunError::Retry) if !run.committed => Outcome::Eager,
            Err(RunError::Retry) => Outcome::Fault {
                message: "a graph asked to be run again after its plan had committed".into(),
                committed: true,
            },
            Err(RunError::Fault(message)) => Outcome::Fault { message, committed: run.committed },
        }
    }

    fn act<'py>(&self, py: Python<'py>, run: &mut Run<'py>) -> Result<(), RunError> {
        let mut next = 0;
        while let Some(action) = self.plan.capture.script.actions.get(next) {
            let constant = self.constants[next].as_ref().map(|constant| constant.bind(py));
            next = run.act(action, constant, &self.graphs)?.map_or(next + 1, |label| self.labels[&label]);
        }
        Ok(())
    }

    fn end<'py>(&self, run: &Run<'py>) -> Result<Outcome<'py>, RunError> {
        let capture = &self.plan.capture;
        let is_break = capture.stop.as_ref().is_some_and(|stop| stop.kind == StopKind::Unsupported);
        Ok(match &capture.script.ending {
            Ending::Return(result) => Outcome::Return(run.get(*result)?.clone()),
            Ending::Eager if is_break => Outcome::Uncaptured,
            Ending::Eager => Outcome::Eager,
            Ending::Resume { frames, handling, rest_eagerly } => Outcome::Resume(Continuation {
                frames: frames.iter().map(|frame| live_frame(run, frame)).collect::<Result<_, _>>()?,
                handling: handling.map(|exception| run.get(exception).cloned()).transpose()?,
                rest_eagerly: *rest_eagerly,
                is_break,
            }),
        })
    }
}

fn live_frame<'py>(run: &Run<'py>, frame: &LiveFrame) -> Result<Frame<'py>, RunError> {
    let values = |vars: &[Option<Var>]| {
        vars.iter().map(|var| var.map(|var| run.get(var).cloned()).transpose()).collect::<Result<Vec<_>, _>>()
    };
    Frame::new(run.get(frame.function)?.clone(), frame.at, values(&frame.locals)?, values(&frame.stack)?)
        .map_err(|error| RunError::Fault(format!("the script hands on a frame that cannot go on: {error}")))
}
