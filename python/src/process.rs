//! What one process owns: its settings, and the threads and files that start at its first miss.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use stoker_actors::{Milestone, Pipeline};
use stoker_config::Settings;
use stoker_storage::{Cache, Warnings};
use stoker_telemetry::Telemetry;
use stoker_torch::Torch;
use stoker_workers::Builder;
use tracing::Dispatch;

use crate::gil::{Gate, GilCell};
use crate::stages::Compiler;
use crate::{counters, notices, site};

/// The most compiles in flight, and the bound of each mailbox.
const CAPACITY: usize = 64;

/// How long exit waits for a trace to notice that it was cancelled, for finished plans to be stored, and for
/// spans to be sent.
const TRACER_GRACE: Duration = Duration::from_secs(30);
const STORE_GRACE: Duration = Duration::from_secs(5);
const TELEMETRY_GRACE: Duration = Duration::from_secs(1);

static CURRENT: GilCell<Option<&'static Process>> = GilCell::new(None);

pub struct Process {
    pub settings: Settings,
    /// Why nothing can be compiled here, if so.
    pub unusable: Option<String>,
    pub gate: Gate,
    running: OnceLock<Running>,
}

struct Running {
    pipeline: Pipeline<Compiler>,
    telemetry: Option<Telemetry>,
}

impl Process {
    pub fn started(py: Python<'_>) -> Option<&'static Self> {
        CURRENT.with(py, |current| *current)
    }

    /// Reads the settings at first use.
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        if let Some(process) = Self::started(py) {
            return Ok(process);
        }
        let settings = Settings::load().map_err(|error| PyValueError::new_err(error.to_string()))?;
        let unusable = Torch::get(py).err().map(|unknown| unknown.to_string());
        watch_exit_and_fork(py)?;
        Ok(CURRENT.with(py, |current| {
            *current.get_or_insert_with(|| {
                if let Some(reason) = &unusable {
                    notices::warn(format!("stoker compiles nothing, and every call runs eagerly: {reason}"));
                }
                Box::leak(Box::new(Self { settings, unusable, gate: Gate::default(), running: OnceLock::new() }))
            })
        }))
    }

    pub fn started_pipeline(&self) -> Option<&Pipeline<Compiler>> {
        self.running.get().map(|running| &running.pipeline)
    }

    /// Starts the actors at first use.
    pub fn pipeline(&'static self, py: Python<'_>) -> PyResult<&'static Pipeline<Compiler>> {
        if let Some(pipeline) = self.started_pipeline() {
            return Ok(pipeline);
        }
        let versions = py.import("stoker._versions")?.call_method0("fingerprint")?.extract()?;
        let indexer = crate::commands::indexer(py)?;
        // Another thread may have got here while those ran. From now on the GIL stays with this one.
        if let Some(pipeline) = self.started_pipeline() {
            return Ok(pipeline);
        }
        let telemetry = Telemetry::start("stoker").unwrap_or_else(|problem| {
            notices::warn(problem);
            None
        });
        let cache = Cache::open(&self.settings, indexer, Warnings::new(|text: &str| notices::warn(text.into())));
        let builder = Builder::new(&self.settings, Arc::clone(&cache));
        let dispatch = telemetry.as_ref().map_or_else(Dispatch::none, |telemetry| telemetry.dispatch());
        let pipeline = Pipeline::start(Compiler::new(self, cache, builder, versions), CAPACITY, dispatch)?;
        if let Some(telemetry) = &telemetry {
            self.export_metrics(telemetry);
        }
        Ok(&self.running.get_or_init(|| Running { pipeline, telemetry }).pipeline)
    }

    fn export_metrics(&'static self, telemetry: &Telemetry) {
        for counter in counters::ALL {
            telemetry.observe_counter(&format!("stoker.{}", counter.name), counter.description, || counter.get());
        }
        let depth = || self.started_pipeline().map_or(0, |pipeline| pipeline.pending().len() as u64);
        telemetry.observe_gauge("stoker.compiles_in_flight", "Compiles that are queued or under way", depth);
    }

    pub fn cancel_compiles(&self) {
        self.started_pipeline().iter().flat_map(|pipeline| pipeline.pending()).for_each(|ticket| ticket.cancel());
    }

    fn shut_down(&self) {
        self.gate.shut();
        self.cancel_compiles();
        let Some(Running { pipeline, telemetry }) = self.running.get() else { return };
        pipeline.stages().builder.stop();
        self.gate.wait_until_empty(TRACER_GRACE);
        if pipeline.pending().iter().any(|ticket| ticket.has_passed(Milestone::Installed)) {
            pipeline.wait(STORE_GRACE);
        }
        pipeline.stages().cache.close(STORE_GRACE);
        if let Some(telemetry) = telemetry {
            pipeline.wait(TELEMETRY_GRACE);
            telemetry.shutdown(TELEMETRY_GRACE);
        }
    }
}

fn watch_exit_and_fork(py: Python<'_>) -> PyResult<()> {
    static WATCHING: PyOnceLock<()> = PyOnceLock::new();
    WATCHING.get_or_try_init(py, || -> PyResult<()> {
        py.import("atexit")?.call_method1("register", (wrap_pyfunction!(at_exit, py)?,))?;
        let handlers = [("after_in_child", wrap_pyfunction!(in_forked_child, py)?)].into_py_dict(py)?;
        py.import("os")?.call_method("register_at_fork", (), Some(&handlers))?;
        Ok(())
    })?;
    Ok(())
}

#[pyfunction]
fn at_exit(py: Python<'_>) -> PyResult<()> {
    if let Some(process) = Process::started(py) {
        py.detach(|| process.shut_down());
    }
    notices::deliver(py)
}

/// The parent's threads are gone, and may have held any lock. Its `Process` is never used or dropped again.
#[pyfunction]
fn in_forked_child(py: Python<'_>) {
    CURRENT.with(py, Option::take);
    site::abandon_compiles(py);
}
