//! torch's Python functions that are not simply inlined, and what the interpreter offers to their models.
//! `stoker._special` lists them.

use pyo3::prelude::*;

use crate::Obj;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub fn call_treated_by_torch(
        &self,
        treatment: &str,
        function: &Obj<'py>,
        mut args: Args<'py>,
        resumable: bool,
    ) -> PyResult<Obj<'py>> {
        if let Some(model) = treatment.strip_prefix("model ") {
            return self.inline(&self.known.models.getattr(model)?, args.after(&self.import_module("torch")?), false);
        }
        if let Some(model) = treatment.strip_prefix("around ") {
            let args = args.after(function).after(&self.import_module("torch")?);
            return self.inline(&self.known.models.getattr(model)?, args, false);
        }
        match (treatment, args.positional.as_slice()) {
            ("collective", _) => self.call_collective(function, &args),
            ("module_hook", [helper, given]) => self.hook_module(function, helper, given),
            ("enter_range", [range]) => Ok(self.enter_range(function, range)),
            ("leave_range", [range, _, _, _]) => Ok(self.leave_range(function, range)),
            ("unbroken", _) => self.inline(function, args, false),
            ("functorch", _) => {
                let name = function.getattr("__name__")?.to_string();
                self.call(&self.py.import("torch._C._functorch")?.getattr(name)?, args)
            }
            // What it registers serves eager and the trace alike, and a plan needs none of it.
            ("set_up", []) => function.call0(),
            ("branch", [predicate, first, second, operands]) => self.either(predicate, [first, second], operands),
            ("repeat", [test, body, start]) => self.repeat(test, body, start),
            ("known", [number]) => Ok(self.recorder.specialise(number).unwrap_or_else(|_| self.none())),
            ("leaves_of", [outputs, inputs]) => self.leaves_of(outputs, inputs),
            ("differentiate", _) => self.differentiate(&args),
            ("in_forward_mode", [grad_mode, function, args]) => self.call_in_forward_mode(grad_mode, function, args),
            ("as_written", [_, ..]) => self.inline(&args.positional.remove(0), args, false),
            ("memory_of", [tensor]) => Ok(self.int(self.recorded(self.recorder.keep_apart(tensor))?.1)),
            _ => self.inline(function, args, resumable),
        }
    }
}
