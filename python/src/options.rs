//! The keywords of `stoker.compile`, and what they come to once the settings fill their gaps.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use stoker_config::OnMiss;

use crate::process::Process;

/// What `torch.compiler.set_stance` asks of every call, as a position in [`STANCES`].
static STANCE: AtomicU8 = AtomicU8::new(0);
const STANCES: [&str; 4] = ["default", "force_eager", "eager_on_recompile", "fail_on_recompile"];

fn stance() -> &'static str {
    STANCES[usize::from(STANCE.load(Ordering::Relaxed))]
}

pub fn eager_is_forced() -> bool {
    STANCE.load(Ordering::Relaxed) == 1
}

/// Returns the stance that it replaces.
#[pyfunction]
pub fn set_stance(name: &str) -> PyResult<&'static str> {
    let unknown = || PyValueError::new_err(format!("stance must be one of {}, not {name:?}", STANCES.join(", ")));
    let position = STANCES.iter().position(|known| *known == name).ok_or_else(unknown)?;
    Ok(STANCES[usize::from(STANCE.swap(position as u8, Ordering::Relaxed))])
}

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
}

/// What a call does when no plan is ready for it.
pub struct Policy {
    /// `None` leaves the moment of the swap to the background.
    pub swap_after: Option<u32>,
    /// `None` waits for as long as the lookup and the trace take.
    pub stall: Option<Duration>,
    pub on_miss: OnMiss,
    pub recompile_limit: u32,
}

impl Options {
    pub fn policy(&self, py: Python<'_>, process: &Process) -> PyResult<Policy> {
        let settings = &process.settings;
        let on_miss = match (stance(), &self.on_miss) {
            ("eager_on_recompile", _) => OnMiss::Eager,
            ("fail_on_recompile", _) => OnMiss::Raise,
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
            recompile_limit: self.recompile_limit.unwrap_or(settings.recompile_limit),
        })
    }
}
