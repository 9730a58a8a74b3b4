//! Tools that must see the user's own code run, so that calls are left to eager while one is on.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// In `sys.monitoring`, the numbers that debuggers and coverage tools take.
const TOOLS: [u8; 2] = [0, 1];

struct Questions {
    is_anomaly_enabled: Py<PyAny>,
    gettrace: Py<PyAny>,
    /// From CPython 3.12 on.
    get_tool: Option<Py<PyAny>>,
}

/// Every call asks.
pub fn active(py: Python<'_>) -> PyResult<Option<&'static str>> {
    static QUESTIONS: PyOnceLock<Questions> = PyOnceLock::new();
    let Questions { is_anomaly_enabled, gettrace, get_tool } = QUESTIONS.get_or_try_init(py, || {
        let sys = py.import("sys")?;
        PyResult::Ok(Questions {
            is_anomaly_enabled: py.import("torch")?.getattr("is_anomaly_enabled")?.unbind(),
            gettrace: sys.getattr("gettrace")?.unbind(),
            get_tool: sys.getattr("monitoring").and_then(|it| it.getattr("get_tool")).ok().map(Bound::unbind),
        })
    })?;
    let is_taken = |tool| get_tool.as_ref().is_some_and(|get| get.call1(py, (tool,)).is_ok_and(|it| !it.is_none(py)));
    Ok(if is_anomaly_enabled.call0(py)?.is_truthy(py)? {
        Some("anomaly detection")
    } else {
        (!gettrace.call0(py)?.is_none(py) || TOOLS.into_iter().any(is_taken)).then_some("a debugger or coverage tool")
    })
}
