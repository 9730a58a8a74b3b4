//! `stoker._native`: the compiled callable, and what the actors need of Python.
//!
//! A call goes [`callable`] → [`call`], and on a miss to [`miss`], which hands a job to the actors. They call
//! back into [`host`], and what comes of it is a plan of a [`site`].

mod call;
mod callable;
mod choices;
mod collector;
mod commands;
mod eager;
mod gil;
mod host;
mod job;
mod miss;
mod notices;
mod options;
mod process;
mod raw;
mod report;
mod site;
mod site_plan;
mod stats;
mod steps;
mod switches;
mod watchers;

use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyUserWarning};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::{Arguments, Call};
use crate::callable::Compiled;
use crate::process::Process;

type Obj<'py> = Bound<'py, PyAny>;

pyo3::create_exception!(stoker, Unsupported, PyRuntimeError, "A call could not be compiled as its keywords demand.");
pyo3::create_exception!(
    stoker,
    StokerWarning,
    PyUserWarning,
    "stoker worked around a problem; results are unaffected."
);

#[pyfunction]
fn options_of(compiled: &Bound<'_, Compiled>) -> Py<PyAny> {
    compiled.get().given_options.clone_ref(compiled.py())
}

#[pyfunction]
fn warm<'py>(
    compiled: &Bound<'py, Compiled>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Vec<(Obj<'py>, usize, usize)>> {
    Call::warm(compiled.get(), &Arguments::of(compiled, args, Some(kwargs))?)
}

#[pyfunction]
fn explain<'py>(
    compiled: &Bound<'py, Compiled>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyDict>> {
    Call::explain(compiled.get(), &Arguments::of(compiled, args, Some(kwargs))?)
}

#[pyfunction]
#[pyo3(signature = (timeout))]
fn wait(py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
    let Some(pipeline) = Process::started(py).and_then(|process| process.started_pipeline()) else { return Ok(true) };
    if !gil::may_park() {
        return Ok(pipeline.pending().is_empty());
    }
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let finished = gil::park(py, timeout, |slice| pipeline.wait(slice))?;
    notices::deliver(py)?;
    Ok(finished)
}

#[pyfunction]
fn reset(py: Python<'_>) {
    if let Some(process) = Process::started(py) {
        process.cancel_compiles();
    }
    site::forget_all(py);
    stats::forget_installed(py);
    stoker_torch::release_memory();
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    stoker_torch::watch_forks();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Unsupported", py.get_type::<Unsupported>())?;
    module.add("StokerWarning", py.get_type::<StokerWarning>())?;
    module.add_class::<Compiled>()?;
    module.add_function(wrap_pyfunction!(options_of, module)?)?;
    module.add_function(wrap_pyfunction!(call::running_options, module)?)?;
    module.add_function(wrap_pyfunction!(warm, module)?)?;
    module.add_function(wrap_pyfunction!(explain, module)?)?;
    module.add_function(wrap_pyfunction!(wait, module)?)?;
    module.add_function(wrap_pyfunction!(reset, module)?)?;
    module.add_function(wrap_pyfunction!(stats::counters, module)?)?;
    commands::register(module)
}
