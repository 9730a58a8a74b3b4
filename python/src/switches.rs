//! What a program has told `torch.compile` through torch's own functions and settings.

use std::sync::atomic::{AtomicU8, Ordering};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use stoker_config::Log;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stance {
    /// Also the stances that start eagerly, which is what compiling in the background does.
    Default,
    ForceEager,
    EagerOnRecompile,
    FailOnRecompile,
}

/// Every call asks. A program that has not imported torch's compiler cannot have set one.
pub fn stance(py: Python<'_>) -> Stance {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let read = || {
        let peer =
            MODULES.import(py, "sys", "modules").ok()?.get_item(intern!(py, "torch._dynamo.eval_frame")).ok()??;
        let word = peer.getattr(intern!(py, "_stance")).ok()?.getattr(intern!(py, "stance")).ok()?;
        match word.extract::<&str>().ok()? {
            "force_eager" => Some(Stance::ForceEager),
            "eager_on_recompile" => Some(Stance::EagerOnRecompile),
            "fail_on_recompile" => Some(Stance::FailOnRecompile),
            _ => None,
        }
    };
    read().unwrap_or(Stance::Default)
}

const TOPICS: [&str; 8] = ["compiles", "breaks", "recompiles", "bytecode", "source", "graph", "guards", "kernels"];

/// A bit for each of [`TOPICS`] that torch's logging asked for at the latest miss.
static TORCHS_TOPICS: AtomicU8 = AtomicU8::new(0);

/// Read from `stoker._switches.Switches`.
#[derive(FromPyObject)]
pub struct Switches {
    pub is_disabled: bool,
    pub recompile_limit: Option<u32>,
    topics: Vec<String>,
}

impl Switches {
    pub fn read(py: Python<'_>) -> PyResult<Switches> {
        let switches: Switches = py.import(intern!(py, "stoker._switches"))?.call_method0("read")?.extract()?;
        let bits = switches.topics.iter().filter_map(|topic| TOPICS.iter().position(|known| known == topic));
        TORCHS_TOPICS.store(bits.fold(0, |all, bit| all | 1 << bit), Ordering::Relaxed);
        Ok(switches)
    }
}

pub fn with_torchs_topics(own: &Log) -> Log {
    let (mut log, bits) = (*own, TORCHS_TOPICS.load(Ordering::Relaxed));
    let Log { compiles, breaks, recompiles, bytecode, source, graph, guards, kernels } = &mut log;
    for (bit, wanted) in
        [compiles, breaks, recompiles, bytecode, source, graph, guards, kernels].into_iter().enumerate()
    {
        *wanted |= bits >> bit & 1 == 1;
    }
    log
}
