//! Reads of containers and C attributes that ignore what a subclass overrides.
//!
//! # Safety
//! Every function here needs the GIL and live objects. None leaves an exception set.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};
use pyo3::{ffi, intern};
use stoker_cpython::Obj;
use stoker_cpython::layout::{self, Ptr};

const LRU_CACHE: &[u8] = b"functools._lru_cache_wrapper";

/// Takes over a new reference. Null, with its exception, becomes `None`.
unsafe fn owned(py: Python<'_>, result: Ptr) -> Option<Obj<'_>> {
    // SAFETY: the caller hands over a new reference or null.
    unsafe {
        if result.is_null() {
            ffi::PyErr_Clear();
        }
        Bound::from_owned_ptr_or_opt(py, result)
    }
}

unsafe fn is_instance(object: Ptr, class: *mut ffi::PyTypeObject) -> bool {
    // SAFETY: the module's contract.
    unsafe { ffi::PyObject_TypeCheck(object, class) != 0 }
}

fn deque_class(py: Python<'_>) -> Option<*mut ffi::PyTypeObject> {
    static DEQUE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    DEQUE.import(py, "collections", "deque").ok().map(|class| class.as_type_ptr())
}

/// Borrowed, or null.
#[inline]
pub unsafe fn dict_entry(dict: Ptr, key: Ptr) -> Ptr {
    // SAFETY: the module's contract.
    unsafe {
        if ffi::PyDict_Check(dict) == 0 {
            return null_mut();
        }
        let found = ffi::PyDict_GetItemWithError(dict, key);
        if found.is_null() {
            ffi::PyErr_Clear();
        }
        found
    }
}

/// An entry of `sys.modules`, borrowed.
pub unsafe fn loaded_module(name: Ptr) -> Option<Ptr> {
    // SAFETY: the module's contract.
    Some(unsafe { dict_entry(ffi::PyImport_GetModuleDict(), name) }).filter(|module| !module.is_null())
}

/// An entry of an object's instance dict, borrowed. The object may be null.
pub unsafe fn own_entry(object: Ptr, name: Ptr) -> Option<Ptr> {
    let present = |pointer: Ptr| (!pointer.is_null()).then_some(pointer);
    // SAFETY: the module's contract.
    unsafe { present(dict_entry(present(layout::instance_dict(present(object)?))?, name)) }
}

/// The entries in the dict's own order, borrowed.
pub unsafe fn dict_entries(dict: Ptr) -> impl Iterator<Item = (Ptr, Ptr)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let (mut key, mut value) = (null_mut(), null_mut());
        // SAFETY: the module's contract.
        (unsafe { ffi::PyDict_Next(dict, &mut position, &mut key, &mut value) } != 0).then_some((key, value))
    })
}

/// The entry under this very key, or under equal text, borrowed, or null. A `__hash__` written in Python, as a tensor's is, is not run.
pub unsafe fn dict_entry_by_identity(dict: Ptr, key: Ptr) -> Ptr {
    // SAFETY: the module's contract.
    unsafe {
        let hash = |class: *mut ffi::PyTypeObject| (*class).tp_hash.map(|function| function as usize);
        let is_text = ffi::PyUnicode_CheckExact(key) != 0 || ffi::PyBytes_CheckExact(key) != 0;
        if ffi::PyDict_Check(dict) == 0 || is_text || hash(ffi::Py_TYPE(key)) == hash(&raw mut ffi::PyBaseObject_Type) {
            return dict_entry(dict, key);
        }
        dict_entries(dict).find(|(own, _)| *own == key).map_or(null_mut(), |(_, value)| value)
    }
}

/// Drains the iterator that `class` itself makes for the object.
unsafe fn iterate_as(py: Python<'_>, object: Ptr, class: *mut ffi::PyTypeObject) -> Option<Vec<Obj<'_>>> {
    // SAFETY: the caller's object is an instance of the class.
    let iterator = unsafe { owned(py, (*class).tp_iter?(object)) }?;
    iterator.try_iter().ok()?.collect::<PyResult<_>>().ok()
}

/// A dict's keys and values in turn, in the order that iteration gives.
pub unsafe fn ordered_entries(py: Python<'_>, dict: Ptr) -> Option<Vec<Obj<'_>>> {
    // SAFETY: the caller's object is a dict, which keeps its entries alive.
    unsafe {
        let mut entries: Vec<_> = dict_entries(dict).collect();
        if entries.len() > 1 && layout::is_ordered_dict(dict) {
            let order = layout::ordered_keys(dict);
            if !order.iter().eq(entries.iter().map(|(key, _)| key)) {
                let values: rustc_hash::FxHashMap<Ptr, Ptr> = entries.into_iter().collect();
                entries = order.into_iter().map(|key| Some((key, *values.get(&key)?))).collect::<Option<_>>()?;
            }
        }
        let flat = entries.into_iter().flat_map(|(key, value)| [key, value]);
        Some(flat.map(|item| Bound::from_borrowed_ptr(py, item)).collect())
    }
}

/// See `Access::Items`.
pub unsafe fn items(py: Python<'_>, object: Ptr) -> Option<Obj<'_>> {
    // SAFETY: each read follows a check of the type.
    let items = unsafe {
        if ffi::PyDict_Check(object) != 0 {
            ordered_entries(py, object)?
        } else {
            let classes = [&raw mut ffi::PySet_Type, &raw mut ffi::PyFrozenSet_Type, deque_class(py)?];
            iterate_as(py, object, classes.into_iter().find(|class| is_instance(object, *class))?)?
        }
    };
    PyTuple::new(py, items).ok().map(Bound::into_any)
}

/// The first C descriptor of this name along the MRO, whatever Python classes put before it. Borrowed, or null.
pub unsafe fn field_descriptor(py: Python<'_>, class: *mut ffi::PyTypeObject, name: Ptr) -> Ptr {
    // SAFETY: the module's contract. An MRO holds classes.
    unsafe {
        let is_native = |found: &Ptr| !found.is_null() && is_native_descriptor(py, *found);
        let in_bases = layout::mro(class).iter().map(|base| layout::own_attribute(base.cast(), name));
        std::iter::once(layout::class_attribute(class, name)).chain(in_bases).find(is_native).unwrap_or(null_mut())
    }
}

/// Whether `__get__` on this runs only C.
unsafe fn is_native_descriptor(py: Python<'_>, descriptor: Ptr) -> bool {
    // SAFETY: the module's contract.
    unsafe {
        let class = ffi::Py_TYPE(descriptor);
        let kinds = [
            &raw mut ffi::PyMemberDescr_Type,
            &raw mut ffi::PyGetSetDescr_Type,
            &raw mut ffi::PyMethodDescr_Type,
            &raw mut ffi::PyWrapperDescr_Type,
        ];
        if kinds.contains(&class) {
            return true;
        }
        let wraps_native = |name: &Bound<pyo3::types::PyString>| {
            let inner = owned(py, ffi::PyObject_GetAttr(descriptor, name.as_ptr()));
            let is_method = |inner: Ptr| std::ffi::CStr::from_ptr((*ffi::Py_TYPE(inner)).tp_name) == c"instancemethod";
            inner.map(|inner| (inner.as_ptr(), inner)).is_some_and(|(inner, _owner)| {
                ffi::PyCFunction_Check(inner) != 0 || is_method(inner) && is_native_descriptor(py, inner)
            })
        };
        // pybind11 builds attributes and methods from the first two, and named tuples use the last.
        layout::is_immutable(class)
            && match std::ffi::CStr::from_ptr((*class).tp_name).to_bytes() {
                b"property" => wraps_native(intern!(py, "fget")),
                b"instancemethod" => wraps_native(intern!(py, "__func__")),
                name => name.ends_with(b"collections._tuplegetter"),
            }
    }
}

/// What a C descriptor yields for the object.
pub unsafe fn described(py: Python<'_>, object: Ptr, descriptor: Ptr) -> Option<Obj<'_>> {
    // SAFETY: the module's contract. Descriptors check for themselves that they apply to the object.
    unsafe {
        if descriptor.is_null() || !is_native_descriptor(py, descriptor) {
            return None;
        }
        let get = (*ffi::Py_TYPE(descriptor)).tp_descr_get?;
        let get = || owned(py, get(descriptor, object, ffi::Py_TYPE(object).cast()));
        if is_tensor_getset(descriptor) {
            let tensor = Bound::from_borrowed_ptr(py, object);
            crate::beside::instead_of(&Bound::from_borrowed_ptr(py, descriptor), &tensor)
                .unwrap_or_else(|| without_torch_function(&tensor, get))
        } else {
            get()
        }
    }
}

unsafe fn is_tensor_getset(descriptor: Ptr) -> bool {
    // SAFETY: the cast follows a check of the type.
    unsafe {
        ffi::Py_TYPE(descriptor) == &raw mut ffi::PyGetSetDescr_Type
            && std::ffi::CStr::from_ptr((*(*descriptor.cast::<ffi::PyDescrObject>()).d_type).tp_name)
                == c"torch._C.TensorBase"
    }
}

/// A tensor's C attributes would otherwise call a subclass's or a mode's `__torch_function__`.
fn without_torch_function<'py>(tensor: &Obj<'py>, get: impl FnOnce() -> Option<Obj<'py>>) -> Option<Obj<'py>> {
    static IS_OVERRIDDEN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static DISABLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    let is_overridden = IS_OVERRIDDEN.import(py, "torch._C", "_has_torch_function_unary").ok()?;
    if !is_overridden.call1((tensor,)).ok()?.is_truthy().ok()? {
        return get();
    }
    let disabled = DISABLE.import(py, "torch._C", "DisableTorchFunction").ok()?.call0().ok()?;
    disabled.call_method0(intern!(py, "__enter__")).ok()?;
    let value = get();
    disabled.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None())).ok()?;
    value
}

/// The result of calling a C function, C method, weak reference or `lru_cache`.
pub unsafe fn call_native(py: Python<'_>, callee: Ptr, args: Ptr) -> Option<Obj<'_>> {
    // SAFETY: the module's contract, and `args` is a tuple.
    unsafe {
        let class = ffi::Py_TYPE(callee);
        if ffi::PyWeakref_CheckRef(callee) != 0 {
            // A subclass, such as `WeakMethod`, may have a `__call__` of its own.
            let base = layout::mro(class).iter().find(|base| layout::is_immutable(base.cast()))?;
            return owned(py, (*base.cast::<ffi::PyTypeObject>()).tp_call?(callee, args, null_mut()));
        }
        let is_native = ffi::PyCFunction_Check(callee) != 0
            || (layout::is_immutable(class)
                && match std::ffi::CStr::from_ptr((*class).tp_name).to_bytes() {
                    LRU_CACHE | b"method-wrapper" | b"method_descriptor" | b"wrapper_descriptor" => true,
                    b"method" => {
                        let function = owned(py, ffi::PyObject_GetAttr(callee, intern!(py, "__func__").as_ptr()))?;
                        ffi::PyCFunction_Check(function.as_ptr()) != 0
                    }
                    _ => false,
                });
        is_native.then(|| owned(py, ffi::PyObject_Call(callee, args, null_mut())))?
    }
}

/// See `Check::Len`.
pub unsafe fn length(py: Python<'_>, object: Ptr) -> Option<usize> {
    // SAFETY: each read follows a check of the type.
    let length = unsafe {
        if let Some(items) = layout::sequence_items(object) {
            return Some(items.len());
        } else if ffi::PyDict_Check(object) != 0 {
            ffi::PyDict_Size(object)
        } else if ffi::PyAnySet_Check(object) != 0 {
            ffi::PySet_Size(object)
        } else {
            let deque = deque_class(py).filter(|deque| is_instance(object, *deque))?;
            (*(*deque).tp_as_sequence).sq_length?(object)
        }
    };
    usize::try_from(length).ok()
}

/// A dict's keys, borrowed, in the order that iteration gives.
pub unsafe fn keys(dict: Ptr) -> Option<Vec<Ptr>> {
    // SAFETY: each read follows a check of the type.
    unsafe {
        if layout::is_ordered_dict(dict) {
            return Some(layout::ordered_keys(dict));
        }
        (ffi::PyDict_Check(dict) != 0).then(|| dict_entries(dict).map(|(key, _)| key).collect())
    }
}

/// How often an `lru_cache` has had to run its function. `None` for anything else.
pub unsafe fn cache_misses(callee: Ptr) -> Option<isize> {
    // SAFETY: the module's contract, or null.
    unsafe {
        let is_cache =
            !callee.is_null() && std::ffi::CStr::from_ptr((*ffi::Py_TYPE(callee)).tp_name).to_bytes() == LRU_CACHE;
        is_cache.then(|| layout::lru_cache_misses(callee))
    }
}
