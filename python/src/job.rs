//! One miss, as the actors carry it.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyIterator;
use stoker_actors::{Caller, Parked, Recipe, Request, Start, Ticket};
use stoker_guards::Answer;
use stoker_torch::{State, Torch};
use stoker_trace::Departure;

use crate::Obj;
use crate::gil::lock;
use crate::host::Interpreter;
use crate::raw::Context;
use crate::site::Site;
use crate::site_plan::SitePlan;

/// The call that missed.
pub struct Sample {
    pub inputs: Vec<Py<PyAny>>,
    pub state: State,
    pub context: Context,
    /// See [`stoker_trace::Request`] for these two.
    pub answers: Mutex<Vec<Answer>>,
    pub departure: Arc<Departure>,
}

impl Sample {
    pub fn new(py: Python<'_>, inputs: &[Obj], state: &State) -> PyResult<Self> {
        let inputs = inputs.iter().map(|input| input.clone().unbind()).collect();
        Ok(Self {
            inputs,
            state: state.clone(),
            context: Context::copy(py)?,
            answers: Mutex::default(),
            departure: Arc::default(),
        })
    }

    /// For a call that may go on before its trace ends. It would then close a generator by letting go of it, so the
    /// sample holds an empty iterator of the same class. A trace does not look into those.
    pub fn without_generators(py: Python<'_>, inputs: &[Obj], state: &State) -> PyResult<Self> {
        let (mut sample, mut replaced) = (Self::new(py, inputs, state)?, HashMap::new());
        let pairs = sample.inputs.iter_mut().zip(inputs);
        for (held, input) in pairs.filter(|(_, input)| input.is_instance_of::<PyIterator>()) {
            let empties =
                py.eval(c"(_ for _ in ()), enumerate(()), zip(), map(int, ()), filter(None, ())", None, None)?;
            if let Some(empty) = empties.try_iter()?.flatten().find(|empty| empty.get_type().is(input.get_type())) {
                *held = replaced.entry(input.as_ptr()).or_insert(empty).clone().unbind();
            }
        }
        Ok(sample)
    }

    pub fn inputs<'py>(&self, py: Python<'py>) -> Vec<Obj<'py>> {
        self.inputs.iter().map(|input| input.bind(py).clone()).collect()
    }
}

/// What to do if the cache has no plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracing {
    Forbidden,
    Allowed,
}

pub struct Job {
    pub site: Arc<Site>,
    pub tracing: Tracing,
    pub recompile_reason: Option<String>,
    pub caller: Caller,
    pub cancel: Arc<AtomicBool>,
    /// Set by the caller before it lets go of the GIL.
    pub ticket: OnceLock<Ticket>,
    pub site_plan: OnceLock<Arc<SitePlan>>,
    /// Let go of as soon as the guards are known, so that a slow build keeps none of the user's objects alive.
    sample: Mutex<Option<Arc<Sample>>>,
}

impl Job {
    pub fn new(
        site: Arc<Site>,
        sample: Option<Sample>,
        tracing: Tracing,
        recompile_reason: Option<String>,
    ) -> (Arc<Self>, Parked) {
        let (caller, parked) = Caller::new();
        let job = Self {
            site,
            tracing,
            recompile_reason,
            caller,
            cancel: Arc::default(),
            ticket: OnceLock::new(),
            site_plan: OnceLock::new(),
            sample: Mutex::new(sample.map(Arc::new)),
        };
        (Arc::new(job), parked)
    }

    pub fn request(self: &Arc<Self>, py: Python<'_>, start: Start) -> PyResult<Request<Interpreter>> {
        let Site { key, kernels, freezing, autotune, verify, ref place, .. } = *self.site;
        let (function, may_trace) = (place.function.clone(), self.tracing == Tracing::Allowed);
        let tune_for_threads = autotune.then_some(Torch::get(py)?.threads());
        Ok(Request {
            call: self.clone(),
            recipe: Recipe {
                key,
                function,
                may_trace,
                kernels,
                freezing,
                cuda_graphs: self.site.cuda_graphs,
                tune_for_threads,
                verify,
            },
            start,
            cancel: self.cancel.clone(),
            file: place.file.clone(),
            line: place.line,
            recompile_reason: self.recompile_reason.clone(),
        })
    }

    pub fn sample(&self, _: Python<'_>) -> Arc<Sample> {
        lock(&self.sample).clone().expect("the sample is kept until the guards are known")
    }

    /// For a caller that is about to go on, while the sample may still be traced.
    pub fn depart(&self, py: Python<'_>) -> PyResult<()> {
        let Some(sample) = lock(&self.sample).clone() else { return Ok(()) };
        let inputs = (self.tracing == Tracing::Allowed).then(|| sample.inputs(py));
        sample.departure.begin(py, inputs.as_deref())
    }

    pub fn release_sample(&self, _: Python<'_>) {
        let sample = lock(&self.sample).take();
        drop(sample);
    }
}
