//! Wrapper subclasses: tensors with no data of their own, whose `__torch_dispatch__` is inlined.
//!
//! A call on one is rehearsed on meta tensors to learn which ATen operators it comes to. Autograd would sit above
//! those operators rather than above the inlined code, so a call that needs gradients breaks the graph.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use stoker_ir::guard::Access;

use crate::known::is_kind;
use crate::natives::NativeCall;
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    fn is_wrapper(&self, value: &Obj<'py>) -> bool {
        let class = value.get_type();
        is_kind(value, &self.known.tensor)
            && !self.is_tensor(value)
            && ["__tensor_flatten__", "__torch_dispatch__"].iter().all(|name| raw_class_attr(&class, name).is_some())
    }

    fn holds_wrapper(&self, value: &Obj<'py>) -> PyResult<bool> {
        if value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>() {
            return Ok(self.collect(value)?.iter().any(|item| self.is_wrapper(item)));
        }
        Ok(self.is_wrapper(value))
    }

    /// `Tensor._make_wrapper_subclass`. The wrapper is real, and its attributes hold interpreter values.
    pub(super) fn make_wrapper(&self, class: &Obj<'py>, call: &NativeCall<'_, 'py>) -> PyResult<Obj<'py>> {
        let args = call.args.try_map(|value| if value.is(class) { Ok(value.clone()) } else { self.plain(value) })?;
        let asks_python = args.keywords.iter().any(|(name, _)| name.starts_with("dispatch_"));
        if asks_python || self.has_function_override(class)? {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "a wrapper subclass overrides more than operators"));
        }
        let wrapper = args.apply(call.callee)?;
        self.add_note(&wrapper, Note::MadeBy(call.callee.clone(), args));
        Ok(wrapper)
    }

    /// Takes a call of one of torch's C functions, if a wrapper is among its arguments.
    pub(super) fn dispatch_to_wrappers(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let mut found = false;
        for value in args.values() {
            found |= self.holds_wrapper(value)?;
        }
        if !found {
            return Ok(None);
        }
        let helper = self.py.import("stoker._rehearsal")?;
        let refused = |error: PyErr| {
            self.unsupported(breaks::TENSOR_OPERATION, format!("on a wrapper subclass: {}", error.value(self.py)))
        };
        let (tensors, examples) = (PyList::empty(self.py), PyList::empty(self.py));
        let example_of = |value: &Obj<'py>| {
            if !self.is_tensor(value) && !self.is_wrapper(value) {
                return self.plain(value).map(Some);
            }
            let example = helper.call_method1("example", self.layout_of(value)?).map_err(refused)?;
            tensors.append(value)?;
            examples.append(&example)?;
            Ok(Some(example))
        };
        let rehearsed =
            args.try_map(|value| self.plain_copy(value, 0, &example_of)?.ok_or_else(|| self.opaque(value)))?;
        let (positional, keywords) = rehearsed.to_python(self.py)?;
        let course = helper.call_method1("rehearse", (callee, positional, keywords, examples)).map_err(refused)?;
        let torch = self.import_module("torch")?;
        self.call_model("dispatch", &[&torch, &tensors, &course.get_item(0)?, &course.get_item(1)?]).map(Some)
    }

    /// The arguments of `stoker._rehearsal.example`, under guards.
    fn layout_of(&self, tensor: &Obj<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let strides = match self.outside(tensor) {
            _ if self.is_tensor(tensor) => self.call(&self.get_attr(tensor, "stride")?, Args::default())?,
            _ if self.has_function_override(&tensor.get_type())? => return Err(self.opaque(tensor)),
            Some(path) => {
                // Only a dense one is asked for its strides.
                let layout = self.pin(Access::Field(path, "layout".to_owned()));
                if layout.is_none_or(|layout| layout.to_string() != "torch.strided") {
                    return Err(self.unsupported(breaks::TENSOR_OPERATION, "a wrapper subclass is not dense"));
                }
                self.read_existing(self.reading_method(path, "stride", Vec::new()))?
            }
            None => tensor.call_method0("stride")?,
        };
        let field = |name: &str| self.plain(&self.get_attr(tensor, name)?);
        let needs_gradient = self.boolean(field("requires_grad")?.is_truthy()? && self.grad_enabled()?);
        PyTuple::new(
            self.py,
            [field("shape")?, self.plain(&strides)?, field("dtype")?, field("device")?, needs_gradient],
        )
    }
}
