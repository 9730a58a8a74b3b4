//! What one process owns: its settings, and the threads and files that start at its first miss.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_actors::{Pipeline, counters};
use stoker_config::Settings;
use stoker_process::{forks, pace};
use stoker_storage::{Cache, Warnings};
use stoker_telemetry::Telemetry;
use stoker_torch::Torch;
use tracing::Dispatch;

use crate::gil::{Gate, GilCell};
use crate::host::Interpreter;
use crate::{notices, site};

/// The most compiles in flight, and the bound of each mailbox.
const CAPACITY: usize = 64;

/// How long exit waits for a trace to notice that it was cancelled, for finished plans to be stored, and for
/// spans to be sent.
const TRACER_GRACE: Duration = Duration::from_secs(30);
const STORE_GRACE: Duration = Duration::from_secs(5);
const TELEMETRY_GRACE: Duration = Duration::from_secs(1);

/// How long a fork waits for our threads to reach a point where they hold no lock.
const FORK_PATIENCE: Duration = Duration::from_secs(10);

static CURRENT: GilCell<Option<&'static Process>> = GilCell::new(None);
static MAY_HAVE_DEAD_LOCKS: AtomicBool = AtomicBool::new(false);

thread_local!(static FORK_IS_CLEAN: Cell<bool> = const { Cell::new(true) });

pub struct Process {
    pub settings: Settings,
    /// Why nothing can be compiled here, if so.
    pub unusable: Option<String>,
    /// False if plans are built for a wider processor than this.
    pub runs_kernels: bool,
    pub gate: Gate,
    running: OnceLock<Running>,
}

struct Running {
    pipeline: Pipeline<Interpreter>,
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
        watch_exit_and_fork(py)?;
        let unusable = if MAY_HAVE_DEAD_LOCKS.load(Ordering::Relaxed) {
            Some("this process was forked while a compile was stuck. Call stoker.wait() before forking".into())
        } else {
            let _busy = py.detach(forks::busy);
            Torch::get(py).err().map(|unknown| unknown.to_string())
        };
        Ok(CURRENT.with(py, |current| {
            *current.get_or_insert_with(|| {
                if let Some(reason) = &unusable {
                    notices::warn(format!("stoker compiles nothing, and every call runs eagerly: {reason}"));
                }
                let runs_kernels = stoker_actors::runs_own_kernels(&settings);
                Box::leak(Box::new(Self {
                    settings,
                    runs_kernels,
                    unusable,
                    gate: Gate::default(),
                    running: OnceLock::new(),
                }))
            })
        }))
    }

    pub fn started_pipeline(&self) -> Option<&Pipeline<Interpreter>> {
        self.running.get().map(|running| &running.pipeline)
    }

    /// Starts the actors at first use.
    pub fn pipeline(&'static self, py: Python<'_>) -> PyResult<&'static Pipeline<Interpreter>> {
        if let Some(pipeline) = self.started_pipeline() {
            return Ok(pipeline);
        }
        let versions: String = py.import("stoker._versions")?.call_method0("fingerprint")?.extract()?;
        let indexer = crate::commands::indexer(py)?;
        watch_exit_of_a_worker(py)?;
        // Another thread may have got here while those ran. From now on the GIL stays with this one.
        if let Some(pipeline) = self.started_pipeline() {
            return Ok(pipeline);
        }
        let telemetry = Telemetry::start("stoker", |text| notices::warn(text.into()));
        let cache = Cache::open(&self.settings, indexer, Warnings::new(|text: &str| notices::warn(text.into())));
        let dispatch = telemetry.as_ref().map_or_else(Dispatch::none, |telemetry| telemetry.dispatch());
        let version = format!("{} {versions}", env!("SOURCE_HASH"));
        let pipeline = Pipeline::start((Interpreter(self), &version), &self.settings, cache, CAPACITY, dispatch)?;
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
        let waiting = || self.started_pipeline().map_or(0, |pipeline| pipeline.builds_waiting() as u64);
        telemetry.observe_gauge("stoker.builds_waiting", "Batches of kernels that wait for a local compiler", waiting);
    }

    pub fn cancel_compiles(&self) {
        self.started_pipeline().iter().flat_map(|pipeline| pipeline.pending()).for_each(|ticket| ticket.cancel());
    }

    fn shut_down(&self) {
        self.gate.shut();
        self.cancel_compiles();
        let Some(Running { pipeline, telemetry }) = self.running.get() else { return };
        pipeline.stop_builds();
        self.gate.wait_until_empty(TRACER_GRACE);
        pipeline.close_stores(STORE_GRACE);
        if let Some(telemetry) = telemetry {
            pipeline.wait(TELEMETRY_GRACE);
            telemetry.shutdown(TELEMETRY_GRACE);
        }
    }
}

fn watch_exit_and_fork(py: Python<'_>) -> PyResult<()> {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    let (atexit, os) = (py.import("atexit")?, py.import("os")?);
    if !WATCHING.swap(true, Ordering::Relaxed) {
        let handlers = [
            ("before", wrap_pyfunction!(before_fork, py)?),
            ("after_in_parent", wrap_pyfunction!(in_parent, py)?),
            ("after_in_child", wrap_pyfunction!(in_forked_child, py)?),
        ];
        os.call_method("register_at_fork", (), Some(&handlers.into_py_dict(py)?))?;
        atexit.call_method1("register", (wrap_pyfunction!(at_exit, py)?,))?;
    }
    Ok(())
}

/// A child that `multiprocessing` forks leaves by `os._exit`, and runs only that package's finalizers first.
fn watch_exit_of_a_worker(py: Python<'_>) -> PyResult<()> {
    let is_imported = py.import("sys")?.getattr("modules")?.contains("multiprocessing.util")?;
    if is_imported && !py.import("multiprocessing")?.call_method0("parent_process")?.is_none() {
        let (finalizer, last) = ((py.None(), wrap_pyfunction!(at_exit, py)?), [("exitpriority", -100)]);
        py.import("multiprocessing.util")?.call_method("Finalize", finalizer, Some(&last.into_py_dict(py)?))?;
    }
    Ok(())
}

#[pyfunction]
fn at_exit(py: Python<'_>) -> PyResult<()> {
    if let Some(process) = Process::started(py).filter(|process| !process.gate.is_shut()) {
        py.detach(|| pace::awaiting(|| process.shut_down()));
    }
    notices::deliver(py)
}

#[pyfunction]
fn before_fork(py: Python<'_>) {
    FORK_IS_CLEAN.set(py.detach(|| forks::before(FORK_PATIENCE)));
}

#[pyfunction]
fn in_parent() {
    forks::after_in_parent();
}

/// The parent's threads are gone, and may have held the locks of its `Process`, which is never used or dropped again.
#[pyfunction]
fn in_forked_child(py: Python<'_>) {
    forks::after_in_child();
    MAY_HAVE_DEAD_LOCKS.fetch_or(!FORK_IS_CLEAN.get(), Ordering::Relaxed);
    CURRENT.with(py, Option::take);
    site::abandon_compiles(py);
}
