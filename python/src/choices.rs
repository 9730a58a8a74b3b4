//! Records each choice between eager and a plan under a checkpoint, and repeats it in the recomputation.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyIterator, PyList};

use crate::site_plan::SitePlan;

/// `None` is eager.
#[pyclass(frozen)]
struct Choice(Option<Arc<SitePlan>>);

pub enum Choices<'py> {
    Outside,
    Forward(Bound<'py, PyList>),
    Recomputation(Bound<'py, PyIterator>),
}

impl<'py> Choices<'py> {
    pub fn current(py: Python<'py>) -> PyResult<Self> {
        static TOP_HOOKS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let hooks = TOP_HOOKS.import(py, "torch._C._autograd", "_top_saved_tensors_default_hooks")?.call1((false,))?;
        if hooks.is_none() {
            return Ok(Self::Outside);
        }
        let helpers = py.import(intern!(py, "stoker._checkpoint"))?;
        let choices = helpers.call_method1(intern!(py, "choices"), (hooks.get_item(0)?,))?;
        if choices.is_none() {
            return Ok(Self::Outside);
        }
        match choices.cast_into::<PyList>() {
            Ok(made) => Ok(Self::Forward(made)),
            Err(other) => Ok(Self::Recomputation(other.into_inner().try_iter()?)),
        }
    }

    pub fn record(&self, choice: Option<&Arc<SitePlan>>) -> PyResult<()> {
        match self {
            Self::Forward(made) => made.append(Choice(choice.cloned())),
            Self::Outside | Self::Recomputation(_) => Ok(()),
        }
    }
}

/// What the forward chose at this point.
pub fn next_choice(made: &Bound<'_, PyIterator>) -> PyResult<Option<Arc<SitePlan>>> {
    let Some(choice) = made.clone().next() else { return Ok(None) };
    Ok(choice?.cast_into::<Choice>()?.get().0.clone())
}

/// Takes torch's dispatch modes off this thread until it is dropped.
pub struct HiddenModes<'py>(Bound<'py, PyAny>);

impl<'py> HiddenModes<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let block = py.import("torch.utils._python_dispatch")?.call_method0("_disable_current_modes")?;
        block.call_method0("__enter__")?;
        Ok(Self(block))
    }
}

impl Drop for HiddenModes<'_> {
    fn drop(&mut self) {
        let py = self.0.py();
        if let Err(error) = self.0.call_method1("__exit__", (py.None(), py.None(), py.None())) {
            error.write_unraisable(py, None);
        }
    }
}
