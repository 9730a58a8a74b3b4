//! Reads that one of our threads makes while the eager call goes on.

use std::cell::Cell;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBool;
use stoker_cpython::Obj;

thread_local! {
    static IS_BESIDE: Cell<bool> = const { Cell::new(false) };
}

/// If `caller_runs`, no read in `work` asks a view for its node. See [`stoker_torch::is_leaf`].
pub fn beside_caller<T>(caller_runs: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BESIDE.set(self.0);
        }
    }
    let _restore = Restore(IS_BESIDE.replace(caller_runs));
    work()
}

pub(crate) fn is_view_in_use(tensor: &Obj<'_>) -> bool {
    IS_BESIDE.get() && stoker_torch::base_of(tensor).is_ok_and(|base| base.is_some())
}

/// What stands for one of `TensorBase`'s getters, if that must not be called. Its `None` is a missing path.
pub(crate) fn instead_of<'py>(getter: &Obj<'py>, tensor: &Obj<'py>) -> Option<Option<Obj<'py>>> {
    let py = tensor.py();
    let name = is_view_in_use(tensor).then(|| getter.getattr(intern!(py, "__name__")).ok())??;
    match name.extract::<&str>().ok()? {
        "is_leaf" => Some(stoker_torch::is_leaf(tensor).ok().map(|it| PyBool::new(py, it).to_owned().into_any())),
        "grad_fn" => Some(None),
        _ => None,
    }
}
