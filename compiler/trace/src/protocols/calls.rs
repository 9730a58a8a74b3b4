//! Calling anything, and making instances.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::attributes::raw_instance_dict;
use crate::known::has_type;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub fn call(&self, callee: &Obj<'py>, args: Args<'py>) -> PyResult<Obj<'py>> {
        self.tail_call(callee, args, false)
    }

    /// With `resumable`, the result goes straight onto the stack of a frame in which the graph can be broken.
    pub fn tail_call(&self, callee: &Obj<'py>, args: Args<'py>, resumable: bool) -> PyResult<Obj<'py>> {
        if has_type(callee, &self.known.function) {
            return self.call_function(callee, args, resumable);
        }
        if has_type(callee, &self.known.method) {
            return self.tail_call(
                &self.field(callee, "__func__")?,
                args.after(&self.field(callee, "__self__")?),
                resumable,
            );
        }
        if let Some(name) = self.native_name(callee) {
            return self.call_native(&name, callee, args, resumable);
        }
        if let Some(role) = self.recorder.role(callee) {
            self.pin_operator(callee)?;
            return self.call_torch(callee, role, args);
        }
        if let Some(result) = self.call_numpy(callee, &args)? {
            return Ok(result);
        }
        let not_callable = || PyTypeError::new_err(format!("'{}' object is not callable", self.class_name(callee)));
        self.tail_call(&self.special(callee, "__call__")?.ok_or_else(not_callable)?, args, resumable)
    }

    fn call_function(&self, function: &Obj<'py>, args: Args<'py>, resumable: bool) -> PyResult<Obj<'py>> {
        if let Some(treatment) = self.treatment(function) {
            self.pin_function(function)?;
            return self.call_special_function(treatment, function, args, resumable);
        }
        if function.getattr("__module__")?.extract::<&str>().is_ok_and(|module| module.starts_with("numpy"))
            && let Some(result) = self.call_numpy(function, &args)?
        {
            return Ok(result);
        }
        let is_marked = |mark: &str| raw_instance_dict(function).is_some_and(|all| all.contains(mark).unwrap_or(false));
        if is_marked("_dynamo_marked_constant")
            && let Some(result) = self.constant_result(function, &args)?
        {
            return Ok(result);
        }
        // The wrapper that torch marks this way has code of its own, so the mark needs no guard.
        if is_marked("_torchdynamo_disable") {
            // torch's compiler puts it on parts of the optimizers when it first runs, for its own sake.
            if function.getattr("__module__")?.extract::<&str>().is_ok_and(|module| module.starts_with("torch.optim."))
            {
                return self.tail_call(&self.get_attr(function, "__wrapped__")?, args, resumable);
            }
            return Err(self.unsupported(breaks::DISABLED, function.getattr("__qualname__")?.to_string()));
        }
        self.inline(function, args, resumable)
    }

    /// A method looked up on the class alone, as operators look it up. Calling one that is `None` raises, as it should.
    pub fn special(&self, object: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        let class = self.type_of(object)?;
        let method = self.class_attr(&class, name)?;
        method.map(|method| self.bind_descriptor(&method, Some(object), &class)).transpose()
    }

    pub fn call_special(&self, object: &Obj<'py>, name: &str, args: Args<'py>) -> PyResult<Obj<'py>> {
        let missing = || PyTypeError::new_err(format!("'{}' object has no {name}", self.class_name(object)));
        self.call(&self.special(object, name)?.ok_or_else(missing)?, args)
    }

    /// Calls a function of `stoker._models`.
    pub fn call_model(&self, name: &str, args: &[&Obj<'py>]) -> PyResult<Obj<'py>> {
        self.inline(&self.known.models.getattr(name)?, Args::of(args), false)
    }

    /// `type.__call__`.
    pub fn instantiate(&self, class: &Obj<'py>, args: Args<'py>) -> PyResult<Obj<'py>> {
        if self.class_attr(class, "__del__")?.is_some() && self.native_name(class).is_none() {
            return Err(self.unsupported(breaks::SIDE_EFFECT, format!("{} has a __del__", super::class_title(class))));
        }
        if let Some(value) = self.new_value(class, &args)? {
            return Ok(value);
        }
        let constructor = self.class_attr(class, "__new__")?.unwrap_or_else(|| self.none());
        let instance = self.call(&self.bind_descriptor(&constructor, None, class)?, args.clone().after(class))?;
        if self.is_subclass(&self.type_of(&instance)?, class)?
            && self.recorder.symbolic(&instance).is_none()
            && !self.call_special(&instance, "__init__", args)?.is_none()
        {
            return Err(PyTypeError::new_err("__init__() should return None"));
        }
        Ok(instance)
    }
}
