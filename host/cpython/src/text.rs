//! Copies of text that have an identity of their own, which Python itself never makes of short text.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::Obj;

/// A new object equal to this `str` or `bytes`, which must not be empty.
pub fn copy_text<'py>(text: &Obj<'py>) -> PyResult<Obj<'py>> {
    let py = text.py();
    if let Ok(bytes) = text.cast::<PyBytes>() {
        let fill = |copy: &mut [u8]| {
            copy.copy_from_slice(bytes.as_bytes());
            Ok(())
        };
        return Ok(PyBytes::new_with(py, bytes.as_bytes().len(), fill)?.into_any());
    }
    let widest = text.cast::<PyString>()?.to_str()?.chars().max().unwrap_or_default();
    let length = text.len()? as isize;
    // SAFETY: the first call gives a new reference or null, and the second checks its bounds.
    unsafe {
        let copy = Bound::from_owned_ptr_or_err(py, ffi::PyUnicode_New(length, widest.into()))?;
        let is_copied = ffi::PyUnicode_CopyCharacters(copy.as_ptr(), 0, text.as_ptr(), 0, length) >= 0;
        if is_copied { Ok(copy) } else { Err(PyErr::fetch(py)) }
    }
}
