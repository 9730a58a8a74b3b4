//! Records each choice between eager and a plan under a checkpoint, and repeats it in the recomputation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyIterator, PyList};

use crate::Obj;
use crate::site::Site;
use crate::site_plan::SitePlan;

/// `None` is eager.
#[pyclass(frozen)]
struct Choice(Option<Arc<SitePlan>>);

pub enum Choices<'py> {
    Outside,
    /// Under hooks of the program's own, which may be a checkpoint too.
    Unknown,
    Forward(Bound<'py, PyList>),
    Recomputation(Bound<'py, PyIterator>),
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "stoker._checkpoint"))
}

/// The innermost saved-tensor hooks: for packing, and for unpacking.
fn top_hooks(py: Python<'_>) -> PyResult<Option<(Obj<'_>, Obj<'_>)>> {
    static TOP_HOOKS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    TOP_HOOKS.import(py, "torch._C._autograd", "_top_saved_tensors_default_hooks")?.call1((false,))?.extract()
}

fn replace_top_hooks(pack: &Obj<'_>, unpack: &Obj<'_>) -> PyResult<()> {
    let autograd = pack.py().import("torch._C._autograd")?;
    autograd.call_method0("_pop_saved_tensors_default_hooks")?;
    autograd.call_method1("_push_saved_tensors_default_hooks", (pack, unpack)).map(drop)
}

pub fn pack_hook(py: Python<'_>) -> PyResult<Option<Obj<'_>>> {
    Ok(top_hooks(py)?.map(|(pack, _)| pack))
}

/// The program's hook for unpacking, for one eager forward. Autograd keeps it for as long as anything that was saved there.
#[pyclass(frozen)]
struct CountedUnpack {
    unpack: Py<PyAny>,
    forward: Arc<()>,
}

#[pymethods]
impl CountedUnpack {
    fn __call__<'py>(&self, packed: Obj<'py>) -> PyResult<Obj<'py>> {
        self.unpack.bind(packed.py()).call1((packed,))
    }
}

/// Has [`Site::eager_forwards`] count what is saved until it is dropped, for as long as a backward can ask for that.
pub struct EagerForward<'py>(Bound<'py, CountedUnpack>);

impl<'py> EagerForward<'py> {
    pub fn begin(py: Python<'py>, site: &Site) -> PyResult<Option<Self>> {
        let Some((pack, unpack)) = top_hooks(py)? else { return Ok(None) };
        let counted = Bound::new(py, CountedUnpack { unpack: unpack.unbind(), forward: site.eager_forwards.clone() })?;
        replace_top_hooks(&pack, &counted)?;
        Ok(Some(Self(counted)))
    }

    pub fn is_of(&self, site: &Site) -> bool {
        Arc::ptr_eq(&self.0.get().forward, &site.eager_forwards)
    }
}

impl Drop for EagerForward<'_> {
    fn drop(&mut self) {
        let py = self.0.py();
        let restored = top_hooks(py).and_then(|hooks| match hooks {
            Some((pack, unpack)) if unpack.is(&self.0) => replace_top_hooks(&pack, self.0.get().unpack.bind(py)),
            _ => Ok(()),
        });
        restored.unwrap_or_else(|error| error.write_unraisable(py, None));
    }
}

/// For a call under unknown hooks, whose recomputation cannot be told what its forward chose: whether `plan` may run.
/// One takes over only once a backward has followed the site's last eager forward, and none of those awaits another.
pub fn admits(py: Python<'_>, site: &Site, plan: Option<&SitePlan>) -> PyResult<bool> {
    if plan.is_some_and(|plan| plan.runs_under_hooks.load(Relaxed)) {
        return Ok(true);
    }
    let backwards: Option<i64> = helpers(py)?.call_method0("backwards_so_far")?.extract()?;
    let last_eager = site.last_eager_under_hooks.load(Relaxed);
    match (plan, backwards) {
        (Some(_), None) if last_eager < 0 => return Ok(true),
        (Some(plan), Some(now)) if now > last_eager && Arc::strong_count(&site.eager_forwards) == 1 => {
            plan.runs_under_hooks.store(true, Relaxed);
            return Ok(true);
        }
        (_, Some(now)) => site.last_eager_under_hooks.store(now, Relaxed),
        (_, None) => {}
    }
    Ok(false)
}

impl<'py> Choices<'py> {
    pub fn under(pack_hook: Option<&Obj<'py>>) -> PyResult<Self> {
        let Some(pack_hook) = pack_hook else { return Ok(Self::Outside) };
        let choices = helpers(pack_hook.py())?.call_method1(intern!(pack_hook.py(), "choices"), (pack_hook,))?;
        if let Ok(may_recompute) = choices.cast::<PyBool>() {
            return Ok(if may_recompute.is_true() { Self::Unknown } else { Self::Outside });
        }
        match choices.cast_into::<PyList>() {
            Ok(made) => Ok(Self::Forward(made)),
            Err(other) => Ok(Self::Recomputation(other.into_inner().try_iter()?)),
        }
    }

    pub fn record(&self, choice: Option<&Arc<SitePlan>>) -> PyResult<()> {
        match self {
            Self::Forward(made) => made.append(Choice(choice.cloned())),
            Self::Outside | Self::Unknown | Self::Recomputation(_) => Ok(()),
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
