//! The instructions that call functions and make them.

use pyo3::prelude::*;
use pyo3::types::{PyString, PySuper};

use super::Frame;
use crate::Obj;
use crate::known::has_type;
use crate::tracer::{Args, Tracer};
use crate::treatment::Treatment;

/// The parts that `MakeFunction` pops, by their bit, from the top of the stack down.
const FUNCTION_PARTS: [u32; 5] = [8, 16, 4, 2, 1];

impl<'py> Tracer<'_, 'py> {
    pub(super) fn unpacked_args(&self, iterable: &Obj<'py>, mapping: Option<&Obj<'py>>) -> PyResult<Args<'py>> {
        let mut args = Args { positional: self.collect(iterable)?, keywords: Vec::new() };
        for (key, value) in mapping.map(|mapping| self.mapping_items(mapping)).transpose()?.unwrap_or_default() {
            let name = key.cast::<PyString>().map_err(|_| self.raises("TypeError: keywords must be strings"))?;
            args.keywords.push((name.to_string(), value));
        }
        Ok(args)
    }

    /// Pops the two slots under a call's arguments, and calls.
    pub(super) fn call_from(&self, frame: &mut Frame<'py>, mut args: Args<'py>) -> PyResult<Obj<'py>> {
        let mut slots = frame.pop_many(2);
        let callee = slots.remove(0);
        args.positional.splice(0..0, slots);
        if args.positional.is_empty() && callee.is(self.py.get_type::<PySuper>()) {
            args = self.implicit_super_args(frame)?;
        }
        if has_type(&callee, &self.known.builtin_function)
            && self.native_name(&callee).as_deref() == Some("builtins.__build_class__")
            && let Some(unmade) = self.skip_class(frame, &args)?
        {
            return Ok(unmade);
        }
        // torch's own code asks for breaks only to work around its own compiler.
        if frame.code.library && self.treatment(&callee) == Some(&Treatment::Break) {
            return Ok(self.none());
        }
        if frame.model {
            return self.call(&callee, args);
        }
        self.stack.callers.borrow_mut().push((frame.function.clone(), frame.current().line));
        let result = self.tail_call(&callee, args, frame.resumable);
        self.stack.callers.borrow_mut().pop();
        result
    }

    pub(super) fn make_function(&self, frame: &mut Frame<'py>, parts: u32) -> PyResult<Obj<'py>> {
        let code = frame.pop();
        let [closure, annotate, annotations, keyword_defaults, defaults] =
            FUNCTION_PARTS.map(|bit| (parts & bit != 0).then(|| frame.pop()));
        let globals = if frame.model { frame.function.getattr("__globals__")? } else { self.globals(frame)? };
        let function = self.known.function.call1((code, globals, self.none(), defaults, closure))?;
        if let Some(keyword_defaults) = keyword_defaults {
            function.setattr("__kwdefaults__", keyword_defaults)?;
        }
        if let Some(annotate) = annotate {
            function.setattr("__annotate__", annotate)?;
        }
        if let Some(annotations) = annotations {
            let flat = self.collect(&annotations)?;
            function.setattr(
                "__annotations__",
                self.build_dict(flat.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())))?,
            )?;
        }
        self.note_birth(&function);
        Ok(function)
    }
}
