//! Compiles the callees of a frame that could not be captured.

use std::cell::Cell;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};
use pyo3::{ffi, intern};
use stoker_cpython::hook::{Decision, Starting, with_hook};
use stoker_cpython::{Obj, layout};
use stoker_torch::TensorRef;

use crate::drive::late_fault;
use crate::frame::Frame;
use crate::{Outcome, Resume, drive};

/// How far into lists, tuples and dicts a tensor argument is looked for.
const SEARCH_DEPTH: usize = 2;
const SEARCH_WIDTH: usize = 16;

/// Under the hook each Python call takes native stack, as it otherwise would not. With fewer bytes left, it stops.
const STACK_RESERVE: usize = 512 << 10;

/// What to do with a frame, by where its code comes from.
enum Origin {
    User,
    /// Not worth a plan, but it may call the user's code.
    Plumbing,
    /// What it calls must stay eager: a checkpoint runs its function a second time, outside of any hook, and a
    /// disabled function asks for it.
    Sealed,
}

/// Runs `call`, whose first frame is the one that could not be captured. Later frames on this thread are offered to
/// `resume`, each as a resumption at its first instruction.
pub fn compiling_callees<'py, R>(py: Python<'py>, resume: Resume<'_, 'py>, call: impl FnOnce() -> R) -> R {
    let is_first = Cell::new(true);
    let hook = |starting: Starting<'py>| match (is_first.replace(false), origin(&starting)) {
        (_, Err(error)) => Decision::Done(Err(error)),
        _ if stacker::remaining_stack().is_some_and(|bytes| bytes < STACK_RESERVE) => Decision::RunUnhooked,
        (_, Ok(Origin::Sealed)) => Decision::RunUnhooked,
        (false, Ok(Origin::User)) if starting.locals.iter().flatten().any(|arg| has_tensor(arg, SEARCH_DEPTH)) => {
            offer(py, starting, resume).unwrap_or_else(|error| Decision::Done(Err(error)))
        }
        _ => Decision::Run,
    };
    with_hook(py, Some(&hook), call)
}

/// Whether the frame is about to call a module with submodules, or is the one that runs a module's hooks.
pub(crate) fn calls_modules(frame: &Frame) -> bool {
    static RUNS_HOOKS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = frame.py();
    let find = || PyResult::Ok(py.import("torch.nn")?.getattr("Module")?.getattr("_call_impl")?.unbind());
    let runs_hooks = RUNS_HOOKS.get_or_try_init(py, find).is_ok_and(|function| frame.state.function.is(function));
    runs_hooks || frame.callee().iter().flatten().any(holds_modules)
}

/// Whether this is a module with submodules, or a bound method of one.
fn holds_modules(callee: &Obj) -> bool {
    static MODULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static METHOD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = callee.py();
    let ask = || {
        let is_method = callee.get_type().is(METHOD.import(py, "types", "MethodType")?);
        let owner = if is_method { callee.getattr(intern!(py, "__self__"))? } else { callee.clone() };
        let is_module = owner.get_type().is_subclass(MODULE.import(py, "torch.nn", "Module")?)?;
        PyResult::Ok(is_module && owner.getattr(intern!(py, "_modules"))?.is_truthy()?)
    };
    // A module that is still being made has no `_modules` yet.
    ask().unwrap_or(false)
}

fn offer<'py>(py: Python<'py>, starting: Starting<'py>, resume: Resume<'_, 'py>) -> PyResult<Decision<'py>> {
    let (entry, inputs) = Frame::new(starting.function, 0, starting.locals, Vec::new())?.entry()?;
    Ok(match resume(&entry, &inputs) {
        Outcome::Return(result) => Decision::Done(Ok(result)),
        Outcome::Resume(continuation) => Decision::Done(drive(py, continuation, resume)),
        Outcome::Raise(error) => Decision::Done(Err(error)),
        Outcome::Fault { message, committed: true } => Decision::Done(Err(late_fault(&message))),
        Outcome::Eager | Outcome::Fault { committed: false, .. } => Decision::RunUnhooked,
        Outcome::Uncaptured => Decision::Run,
    })
}

fn origin(Starting { function, code, .. }: &Starting) -> PyResult<Origin> {
    static STANDARD_LIBRARY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = code.py();
    let flags: i32 = code.getattr(intern!(py, "co_flags"))?.extract()?;
    let globals = function.getattr(intern!(py, "__globals__"))?.cast_into::<PyDict>()?;
    let module = globals.get_item(intern!(py, "__name__"))?;
    let module = module.as_ref().and_then(|name| name.cast::<PyString>().ok()?.to_str().ok()).unwrap_or_default();
    let package = module.split('.').next().unwrap_or_default();
    Ok(if flags & ffi::CO_OPTIMIZED == 0 {
        // The body of a module or class.
        Origin::Sealed
    } else if module.starts_with("torch.nn.modules.") {
        if code.getattr(intern!(py, "co_name"))?.eq("forward")? { Origin::User } else { Origin::Plumbing }
    } else if matches!(module, "torch.utils._contextlib" | "torch.nn.parallel.distributed") {
        Origin::Plumbing
    } else if package == "torch" || package == "stoker" {
        Origin::Sealed
    } else if flags & (ffi::CO_GENERATOR | ffi::CO_COROUTINE | ffi::CO_ASYNC_GENERATOR) != 0
        || STANDARD_LIBRARY.import(py, "sys", "stdlib_module_names")?.contains(package)?
    {
        Origin::Plumbing
    } else {
        Origin::User
    })
}

fn has_tensor(value: &Obj, depth: usize) -> bool {
    let Some(depth) = depth.checked_sub(1) else { return TensorRef::of(value).is_some() };
    if let Ok(dict) = value.cast::<PyDict>() {
        return dict.iter().take(SEARCH_WIDTH).any(|(_, item)| has_tensor(&item, depth));
    }
    // SAFETY: the value is live, and no Python code runs while its items are borrowed.
    unsafe {
        let mut items = layout::sequence_items(value.as_ptr()).into_iter().flatten().take(SEARCH_WIDTH);
        TensorRef::of(value).is_some() || items.any(|item| has_tensor(&Borrowed::from_ptr(value.py(), *item), depth))
    }
}
