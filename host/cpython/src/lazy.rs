//! What a `lazy import` leaves among a module's globals until the name is first used, from 3.15 on.

use pyo3::prelude::*;

use crate::layout::Ptr;

/// # Safety
/// The pointer must be null or live.
#[inline]
#[cfg(Py_3_15)]
pub unsafe fn is_lazy_import(object: Ptr) -> bool {
    unsafe extern "C" {
        static mut PyLazyImport_Type: pyo3::ffi::PyTypeObject;
    }
    // SAFETY: the caller's contract.
    !object.is_null() && unsafe { pyo3::ffi::Py_TYPE(object) } == &raw mut PyLazyImport_Type
}

/// # Safety
/// The pointer must be null or live.
#[inline]
#[cfg(not(Py_3_15))]
pub unsafe fn is_lazy_import(_object: Ptr) -> bool {
    false
}

/// Does the import that waits under this key, and stores its result there, as the name's first use would.
///
/// # Safety
/// `lazy` must be the dict's entry under the key. The result is borrowed from the dict.
#[cold]
pub unsafe fn finish_lazy_import(py: Python<'_>, dict: Ptr, key: Ptr, lazy: Ptr) -> Option<Ptr> {
    // SAFETY: all three are live, and are owned here while the import runs.
    let [dict, key, lazy] = [dict, key, lazy].map(|object| unsafe { Bound::from_borrowed_ptr(py, object) });
    let imported = lazy.call_method0("resolve").ok()?;
    dict.cast::<pyo3::types::PyDict>().ok()?.set_item(key, &imported).ok()?;
    Some(imported.as_ptr())
}
