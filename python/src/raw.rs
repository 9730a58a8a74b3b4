//! The parts of CPython's C API that pyo3 does not wrap.

#![allow(unsafe_code, reason = "vectorcall, context variables and the collector's switch exist only in the C API")]

use std::{ptr, slice};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{Borrowed, ffi};

use crate::Obj;
use crate::call::{Arguments, Call};
use crate::callable::Compiled;

/// Lets CPython call instances without packing their arguments into a tuple and a dict.
pub fn enable_vectorcall(instance: &Bound<'_, Compiled>) {
    let offset = ptr::from_ref(&instance.get().vectorcall).addr() - instance.as_ptr().addr();
    // SAFETY: the GIL is held. The type has no subclasses, so every instance has its function at this offset.
    unsafe {
        let class = ffi::Py_TYPE(instance.as_ptr());
        (*class).tp_vectorcall_offset = offset as ffi::Py_ssize_t;
        (*class).tp_flags |= ffi::Py_TPFLAGS_HAVE_VECTORCALL;
    }
}

/// # Safety
/// Only CPython calls this, on a [`Compiled`], by the vectorcall protocol.
pub unsafe extern "C" fn vectorcall(
    callable: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    count: usize,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    Python::attach(|py| {
        // SAFETY: the protocol lends all of these for the call: `names` is null or a tuple, and `args` holds the
        // positional arguments and then one for each name.
        let (compiled, arguments) = unsafe {
            let compiled = Borrowed::from_ptr(py, callable).cast_unchecked::<Compiled>();
            let names = Bound::from_borrowed_ptr_or_opt(py, names).map(|names| names.cast_into_unchecked::<PyTuple>());
            let total = ffi::PyVectorcall_NARGS(count) as usize + names.as_ref().map_or(0, |names| names.len());
            let given = if total == 0 { &[] } else { slice::from_raw_parts(args, total) };
            let mut inputs = Vec::with_capacity(total + 1);
            inputs.push(compiled.get().target.bind(py).clone());
            inputs.extend(given.iter().map(|arg| Bound::from_borrowed_ptr(py, *arg)));
            (compiled, Arguments { inputs, names })
        };
        Call::run(compiled.get(), &arguments).map(Bound::into_ptr).unwrap_or_else(|error| {
            error.restore(py);
            ptr::null_mut()
        })
    })
}

/// Calls the first of the inputs on the rest.
pub fn call<'py>(arguments: &Arguments<'py>) -> PyResult<Obj<'py>> {
    let (callee, args) = (&arguments.inputs[0], &arguments.inputs[1..]);
    let names = arguments.names.as_ref().map_or(ptr::null_mut(), Bound::as_ptr);
    // SAFETY: `Bound` is a transparent pointer, and `Arguments` has a value for each name, which are strings.
    unsafe {
        let result = ffi::PyObject_Vectorcall(callee.as_ptr(), args.as_ptr().cast(), arguments.positional(), names);
        Bound::from_owned_ptr_or_err(callee.py(), result)
    }
}

/// A copy of one thread's context variables.
pub struct Context(Py<PyAny>);

impl Context {
    pub fn copy(py: Python<'_>) -> PyResult<Self> {
        // SAFETY: the GIL is held, and the result is a new reference.
        Ok(Self(unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyContext_CopyCurrent()) }?.unbind()))
    }

    pub fn run<T>(&self, py: Python<'_>, work: impl FnOnce() -> T) -> PyResult<T> {
        struct Entered<'a>(&'a Context);

        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                // SAFETY: the GIL is still held, and this context is the thread's current one.
                unsafe { ffi::PyContext_Exit(self.0.0.as_ptr()) };
            }
        }

        // SAFETY: the GIL is held, and the object is a context.
        if unsafe { ffi::PyContext_Enter(self.0.as_ptr()) } != 0 {
            return Err(PyErr::fetch(py));
        }
        let _entered = Entered(self);
        Ok(work())
    }
}

pub fn bind_method<'py>(function: &Bound<'py, Compiled>, instance: &Obj<'py>) -> PyResult<Obj<'py>> {
    unsafe extern "C" {
        fn PyMethod_New(function: *mut ffi::PyObject, instance: *mut ffi::PyObject) -> *mut ffi::PyObject;
    }
    // SAFETY: the GIL is held, both objects are alive, and the result is a new reference.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), PyMethod_New(function.as_ptr(), instance.as_ptr())) }
}

/// CPython 3.11 may collect while it makes an instance's dict, and would then traverse fields that are still zero.
pub fn without_collections<T>(_attached: Python<'_>, make: impl FnOnce() -> T) -> T {
    // SAFETY: the GIL is held, and these only set a flag.
    let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
    let made = make();
    if was_enabled {
        // SAFETY: as above.
        unsafe { ffi::PyGC_Enable() };
    }
    made
}
