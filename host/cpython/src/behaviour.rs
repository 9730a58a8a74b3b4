//! What a program can see of the differences between versions, for an interpreter that must behave as this one does.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::{Obj, minor_version};

/// The attributes of a function that its constructor does not take. Reading them runs no Python code.
pub fn function_attributes(function: &Obj) -> PyResult<Vec<&'static str>> {
    let mut names = vec!["__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__"];
    names.extend((minor_version() >= 12).then_some("__type_params__"));
    let is_deferred = minor_version() >= 14 && !function.getattr("__annotate__")?.is_none();
    names.push(if is_deferred { "__annotate__" } else { "__annotations__" });
    Ok(names)
}

/// Whether `close` gives what the generator returned, and not `None`.
pub fn close_gives_result() -> bool {
    minor_version() >= 13
}

/// Whether a `functools.partial` among a class's attributes is bound to the instance, as a function is.
pub fn partials_bind() -> bool {
    minor_version() >= 14
}

/// Whether this is `functools.Placeholder`, which keeps a partial's position open for a later argument.
pub fn is_placeholder(value: &Obj) -> bool {
    minor_version() >= 14 && crate::type_name(&value.get_type()) == "functools._PlaceholderType"
}

/// Whether the error for unpacking too long a value says how long it is.
pub fn unpacking_tells_length(value: &Obj) -> bool {
    minor_version() >= 14
        && (value.is_exact_instance_of::<PyList>()
            || value.is_exact_instance_of::<PyTuple>()
            || value.is_exact_instance_of::<PyDict>())
}
