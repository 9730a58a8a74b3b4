//! Calls of functions written in C.
//!
//! Each is known by its name, and is treated in the first of these ways that applies. Any other breaks the graph.
//!
//! 1. The interpreter does it itself, because it is part of the object model or reads the program's state.
//! 2. A model in `stoker._models` is inlined, because the function calls back into Python.
//! 3. It is run for real, on arguments that [`signatures`] says how to make safe.
//! 4. The recorder takes it, because it is torch's.

mod arguments;
mod builtins;
pub mod callbacks;
mod context_variables;
mod dicts;
mod locks;
mod memoised;
pub mod numpy;
mod objects;
mod signatures;
mod special;
mod switches;

use pyo3::prelude::*;
use pyo3::types::PyType;

pub use self::arguments::is_scalar;
pub use self::context_variables::ContextWrite;
pub use self::locks::Locks;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

/// A call of a C function, with its name split as `builtins.dict` and `get`.
pub struct NativeCall<'a, 'py> {
    pub owner: &'a str,
    pub method: &'a str,
    pub callee: &'a Obj<'py>,
    pub args: &'a Args<'py>,
}

impl<'py> NativeCall<'_, 'py> {
    /// The arguments, if none goes by keyword.
    pub fn positional(&self) -> Option<&[Obj<'py>]> {
        self.args.keywords.is_empty().then_some(&self.args.positional)
    }
}

impl<'py> Tracer<'_, 'py> {
    pub fn call_native(&self, name: &str, callee: &Obj<'py>, args: Args<'py>, resumable: bool) -> PyResult<Obj<'py>> {
        // The models of class methods take the class, also where the method came bound to it.
        let is_bound = name.ends_with(".fromkeys") || name.ends_with(".from_iterable");
        let args = if is_bound { args.after(&callee.getattr("__self__")?) } else { args };
        let name = name.trim_end_matches(" (descriptor)");
        let (owner, method) = name.rsplit_once('.').unwrap_or(("", name));
        if method == "__call__" && !args.positional.is_empty() {
            return self.call_native_object(owner, args, resumable);
        }
        let call = NativeCall { owner, method, callee, args: &args };
        for family in [
            Self::text_intrinsic,
            Self::sequence_intrinsic,
            Self::dict_intrinsic,
            Self::object_intrinsic,
            Self::builtin_intrinsic,
            Self::context_intrinsic,
            Self::lock_intrinsic,
            Self::torch_intrinsic,
        ] {
            if let Some(result) = family(self, &call)? {
                return Ok(result);
            }
        }
        if let Some(model) = self.known.native_models.get(name) {
            return self.inline(model, args, false);
        }
        self.run_native(&call)
    }

    /// The last two ways. A model comes here directly for the cases that it leaves to CPython.
    fn run_native(&self, call: &NativeCall<'_, 'py>) -> PyResult<Obj<'py>> {
        if let Some(signature) = signatures::signature(call) {
            return self.run_with_signature(call, &signature);
        }
        if call.owner.starts_with("numpy")
            && let Some(result) = self.call_numpy(call.callee, call.args)?
        {
            return Ok(result);
        }
        if let Some(result) = self.sparse_product(call)? {
            return Ok(result);
        }
        if let Some(role) = self.recorder.role(call.callee) {
            return self.call_torch(call.callee, role, call.args.clone());
        }
        if let Some(result) = self.value_method(call.callee, call.args)? {
            return Ok(result);
        }
        if call.callee.is_instance_of::<PyType>() {
            return self.instantiate(call.callee, call.args.clone());
        }
        Err(self.unsupported(breaks::UNKNOWN_CALL, format!("{}.{}", call.owner, call.method)))
    }
}
