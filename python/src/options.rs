//! The keywords of `stoker.compile`, and what they come to once the settings fill their gaps.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use stoker_config::OnMiss;

use crate::process::Process;
use crate::switches::{self, Stance, Switches};

/// Read from `stoker._options.Options`, which has checked them.
#[derive(FromPyObject)]
pub struct Options {
    pub fullgraph: bool,
    pub dynamic: Option<bool>,
    pub kernels: bool,
    pub freezing: bool,
    pub autotune: bool,
    pub cuda_graphs: bool,
    pub verify: Option<u32>,
    background: Option<bool>,
    swap_after: Option<u32>,
    stall_ms: Option<f64>,
    on_miss: Option<String>,
    recompile_limit: Option<u32>,
    pub name: Option<String>,
    /// A `stoker._backend.Backend`, which runs the graphs.
    pub backend: Option<Py<PyAny>>,
    pub is_backward: bool,
}

/// What a call does when no plan is ready for it.
pub struct Policy {
    /// `None` leaves the moment of the swap to the background.
    pub swap_after: Option<u32>,
    /// `None` waits for as long as the lookup and the trace take.
    pub stall: Option<Duration>,
    pub on_miss: OnMiss,
    pub recompile_limit: u32,
    pub is_disabled: bool,
}

impl Options {
    pub fn policy(&self, py: Python<'_>, process: &Process) -> PyResult<Policy> {
        let (settings, torchs) = (&process.settings, Switches::read(py)?);
        let on_miss = match (switches::stance(py), &self.on_miss) {
            (Stance::EagerOnRecompile, _) => OnMiss::Eager,
            (Stance::FailOnRecompile, _) => OnMiss::Raise,
            (_, Some(word)) => {
                word.parse().map_err(|_| PyValueError::new_err(format!("on_miss cannot be {word:?}")))?
            }
            (_, None) => settings.on_miss,
        };
        let background = match self.background.or(settings.background) {
            Some(chosen) => chosen,
            None => {
                let torch = py.import(intern!(py, "torch"))?;
                !torch.call_method0(intern!(py, "are_deterministic_algorithms_enabled"))?.is_truthy()?
            }
        };
        let must_run_a_plan = on_miss == OnMiss::Raise;
        let swap_after = self.swap_after.or((!background || must_run_a_plan).then_some(0));
        let stall = Duration::try_from_secs_f64(self.stall_ms.unwrap_or(settings.stall_ms as f64) / 1000.0).ok();
        Ok(Policy {
            swap_after,
            stall: stall.filter(|_| swap_after.is_none() && !self.fullgraph),
            on_miss,
            recompile_limit: self.recompile_limit.or(torchs.recompile_limit).unwrap_or(settings.recompile_limit),
            is_disabled: torchs.is_disabled,
        })
    }
}
