//! Names for C functions, descriptors and types that mean the same in every process. No Python code runs.

use std::ffi::{CStr, c_char};

use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use crate::Obj;
use crate::layout::{is_immutable, is_type};

/// A name that pins what a C object does, as `builtins.len`, `builtins.dict.get` or `builtins.int`.
///
/// There is none for a method bound to an instance, or for a class that can be changed. The descriptor behind a
/// class method is told from the bound method by ending in ` (descriptor)`.
pub fn native_name(object: &Obj) -> Option<String> {
    let (py, pointer) = (object.py(), object.as_ptr());
    // SAFETY: each cast follows a check of the object's type, and the object keeps what it points to alive.
    unsafe {
        if is_type(pointer) {
            return is_immutable(pointer.cast()).then(|| qualified_name(py, pointer.cast()));
        }
        if ffi::PyCFunction_Check(pointer) != 0 {
            return function_name(py, pointer);
        }
        let descriptor = as_descriptor(pointer)?;
        let is_class_method = ffi::Py_TYPE(pointer) == &raw mut ffi::PyClassMethodDescr_Type;
        let suffix = if is_class_method { " (descriptor)" } else { "" };
        Some(format!("{}.{}{suffix}", qualified_name(py, descriptor.d_type), text(py, descriptor.d_name)?))
    }
}

/// Whether holding on to this object, which has a native name, keeps no class of the user's alive.
pub fn is_permanent(object: &Obj) -> bool {
    let pointer = object.as_ptr();
    // SAFETY: each cast follows a check of the object's type.
    unsafe {
        if ffi::PyCFunction_Check(pointer) != 0 {
            let owner = (*pointer.cast::<ffi::PyCFunctionObject>()).m_self;
            return owner.is_null() || !is_type(owner) || is_immutable(owner.cast());
        }
        as_descriptor(pointer).is_none_or(|descriptor| is_immutable(descriptor.d_type))
    }
}

/// The module and qualified name of any class, whatever its metaclass overrides.
pub fn type_name(class: &Bound<pyo3::types::PyType>) -> String {
    // SAFETY: it is a live type.
    unsafe { qualified_name(class.py(), class.as_type_ptr()) }
}

unsafe fn as_descriptor<'a>(pointer: *mut ffi::PyObject) -> Option<&'a ffi::PyDescrObject> {
    let kinds = [
        &raw mut ffi::PyMethodDescr_Type,
        &raw mut ffi::PyClassMethodDescr_Type,
        &raw mut ffi::PyWrapperDescr_Type,
        &raw mut ffi::PyMemberDescr_Type,
        &raw mut ffi::PyGetSetDescr_Type,
    ];
    // SAFETY: the caller's object is live, and all five kinds start with this header.
    unsafe { kinds.contains(&ffi::Py_TYPE(pointer)).then(|| &*pointer.cast::<ffi::PyDescrObject>()) }
}

unsafe fn function_name(py: Python<'_>, pointer: *mut ffi::PyObject) -> Option<String> {
    // SAFETY: the caller's object is a live C function.
    unsafe {
        let function = &*pointer.cast::<ffi::PyCFunctionObject>();
        let (owner, method) = (function.m_self, &*function.m_ml);
        let name = c_text(method.ml_name)?;
        let scope = if owner.is_null() {
            text(py, function.m_module)?
        } else if ffi::PyModule_Check(owner) != 0 {
            text(py, ffi::PyDict_GetItem(ffi::PyModule_GetDict(owner), intern!(py, "__name__").as_ptr()))?
        } else if is_type(owner) {
            let is_static = method.ml_flags & ffi::METH_STATIC != 0 || name == "__new__";
            let is_fixed_class_method = method.ml_flags & ffi::METH_CLASS != 0 && is_immutable(owner.cast());
            (is_static || is_fixed_class_method).then(|| qualified_name(py, owner.cast()))?
        } else if is_binding_record(owner) {
            binding_scope(py, pointer)?
        } else {
            return None;
        };
        // 3.15 has moved some of `math` to a submodule.
        Some(format!("{}.{name}", if scope == "math.integer" { "math" } else { &scope }))
    }
}

/// pybind11 binds each function to a record of its own, which older releases keep in a capsule.
unsafe fn is_binding_record(owner: *mut ffi::PyObject) -> bool {
    // SAFETY: the caller's object is live.
    unsafe {
        ffi::PyCapsule_CheckExact(owner) != 0
            || c_text((*ffi::Py_TYPE(owner)).tp_name).is_some_and(|name| name.contains("function_record"))
    }
}

/// The module that exports a pybind11 function, or the class of a method. A closure made on the fly has neither.
unsafe fn binding_scope(py: Python<'_>, pointer: *mut ffi::PyObject) -> Option<String> {
    // SAFETY: the caller's object is a live C function. The lookups borrow, and never raise.
    unsafe {
        let function = &*pointer.cast::<ffi::PyCFunctionObject>();
        let method = &*function.m_ml;
        if let Some(module_name) = text(py, function.m_module) {
            let module = ffi::PyDict_GetItem(ffi::PyImport_GetModuleDict(), function.m_module);
            if !module.is_null()
                && ffi::PyModule_Check(module) != 0
                && ffi::PyDict_GetItemString(ffi::PyModule_GetDict(module), method.ml_name) == pointer
            {
                return Some(module_name);
            }
        }
        // The getters of properties all have the empty name.
        c_text(method.ml_name).filter(|name| !name.is_empty())?;
        let (_, signature) = c_text(method.ml_doc)?.split_once("(self: ")?;
        signature.split([',', ')']).next().filter(|class| class.contains('.')).map(str::to_owned)
    }
}

unsafe fn qualified_name(py: Python<'_>, class: *mut ffi::PyTypeObject) -> String {
    // SAFETY: the caller's type is live, and its flag says whether it has a heap type's fields.
    unsafe {
        let name = c_text((*class).tp_name).unwrap_or("?");
        if ffi::PyType_HasFeature(class, ffi::Py_TPFLAGS_HEAPTYPE) == 0 {
            return if name.contains('.') { name.to_owned() } else { format!("builtins.{name}") };
        }
        let module = text(py, ffi::PyDict_GetItem((*class).tp_dict, intern!(py, "__module__").as_ptr()));
        match (module, text(py, (*class.cast::<ffi::PyHeapTypeObject>()).ht_qualname)) {
            (Some(module), Some(qualified)) => format!("{module}.{qualified}"),
            _ => name.to_owned(),
        }
    }
}

unsafe fn text(py: Python<'_>, pointer: *mut ffi::PyObject) -> Option<String> {
    // SAFETY: the caller's pointer is null or live.
    let object = unsafe { Borrowed::from_ptr_or_opt(py, pointer) }?;
    Some(object.cast_exact::<PyString>().ok()?.to_str().ok()?.to_owned())
}

unsafe fn c_text<'a>(pointer: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's pointer is null or a C string that outlives the result.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str().ok())?
}
