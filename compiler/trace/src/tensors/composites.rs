//! Operators of other libraries whose one kernel is a Python function. That is inlined, as any function would be.

use pyo3::prelude::*;
use stoker_ir::guard::{Access, Literal};

use crate::Obj;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    /// `args` are those that torch is to be given.
    pub(super) fn inline_composite(&self, operator: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        if !self.recorder.is_foreign_composite(operator)? {
            return Ok(None);
        }
        let (positional, keywords) = args.to_python(self.py)?;
        let call = self.recorded(self.recorder.normalised(operator, &positional, keywords.as_ref()))?;
        let (overload, positional, keywords): (Obj<'py>, Obj<'py>, Obj<'py>) = call.extract()?;
        let finder = self.get_attr(&self.import_module("stoker._composites")?, "kernel_of")?;
        let finder = self.origin(&finder).ok_or_else(|| self.opaque(&finder))?;
        let found = self.path(Access::Call(finder, vec![Literal::Str(overload.to_string())]));
        let [overload, positional, keywords] = self.dispatched(&overload, &positional, &keywords)?;
        let kernel = self.read_existing(Access::Index(found, 1))?;
        // An operator that has been defined anew is another object.
        if kernel.is_none() || !self.identical(&self.read_existing(Access::Index(found, 0))?, &overload) {
            return Ok(None);
        }
        let keywords =
            keywords.call_method0("items")?.try_iter()?.map(|pair| pair?.extract()).collect::<PyResult<_>>()?;
        self.call(&kernel, Args { positional: positional.extract()?, keywords }).map(Some)
    }
}
