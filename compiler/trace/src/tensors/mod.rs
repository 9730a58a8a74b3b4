//! Where the traced code meets torch: its C functions go to the recorder.

mod attention;
mod autograd;
mod call_outs;
pub mod checkpoints;
mod composites;
mod control;
mod definitions;
pub mod functions;
pub mod gradients;
mod module_hooks;
pub mod overrides;
mod process;
mod ranges;
mod transcript;
mod treatments;
mod values;
pub mod wrappers;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyTuple, PyType};
use stoker_ir::guard::Access;
use stoker_record::{Failure, Role, Symbolic};
use stoker_torch::TensorRef;

use crate::known::{has_type, is_kind};
use crate::natives::NativeCall;
use crate::outside::journal::{Callee, Effect};
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, TENSOR_CALL_LIMIT, Tracer};
use crate::{Obj, breaks};

/// Whether this attribute of a tensor is really an operator.
pub fn is_view(name: &str) -> bool {
    matches!(name, "T" | "H" | "mT" | "mH" | "real" | "imag" | "data")
}

impl<'py> Tracer<'_, 'py> {
    /// Whether a value is a stand-in for a tensor.
    pub fn is_tensor(&self, value: &Obj<'py>) -> bool {
        matches!(self.recorder.symbolic(value), Some(Symbolic::Tensor(_)))
    }

    pub fn call_torch(&self, callee: &Obj<'py>, role: Role, mut args: Args<'py>) -> PyResult<Obj<'py>> {
        let mut makes_leaf = false;
        if matches!(role, Role::Setter | Role::Transform) {
            self.before_change_of_state(callee, &args)?;
        }
        if matches!(role, Role::Operator) {
            if let Some(result) = self.call_overrides(|| self.reported_function(callee), &args)? {
                return Ok(result);
            }
            if self.declines_operand(callee, &args)? {
                return Ok(self.py.NotImplemented().into_bound(self.py));
            }
            self.refuse_norm_in_forward_mode(callee, &args)?;
            if !self.is_named(callee, ".requires_grad_") {
                let wanted =
                    |(name, value): &mut (String, Obj<'py>)| name == "requires_grad" && value.is(self.boolean(true));
                makes_leaf = args.keywords.extract_if(.., wanted).count() > 0;
            }
            self.progress.tensor_calls.set(self.progress.tensor_calls.get() + 1);
            if self.progress.tensor_calls.get() > TENSOR_CALL_LIMIT {
                return Err(self.over_limit(format!("more than {TENSOR_CALL_LIMIT} tensor operations")));
            }
        }
        let (args, wrappers) = (args.try_map(|value| self.torch_argument(value))?, self.wrappers_among(&args)?);
        if let Some(result) = self.inline_composite(callee, &args)? {
            return Ok(result);
        }
        if matches!(role, Role::Operator) {
            self.transcribe(callee, &args)?;
        }
        let (positional, keywords) = args.to_python(self.py)?;
        let call = || self.recorder.call(callee, &positional, keywords.as_ref());
        let has_users = wrappers.iter().any(|wrapper| !self.is_own_wrapper(wrapper));
        let result = match if has_users { self.recorder.on_users_wrappers(self.py, call)? } else { call() } {
            Err(Failure::NeedsCallOut) if wrappers.is_empty() => self.call_operator_between_graphs(callee, &args)?,
            result if wrappers.is_empty() => self.recorded(result)?,
            result => self.without_twins(&self.recorded(result)?)?,
        };
        if matches!(role, Role::Operator) {
            self.after_operator(callee, &args)?;
        }
        if makes_leaf && !(self.is_tensor(&result) && self.change_tracking(&result, true)?) {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "making this tensor require grad"));
        }
        if matches!(role, Role::Setter) && callee.is_instance_of::<PyType>() {
            // A block such as inference mode's is opened and closed by the script on an object of its own.
            self.add_note(&result, Note::MadeBy(callee.clone(), args));
        } else if matches!(role, Role::Setter) {
            self.replay(Callee::Value(callee.clone()), args);
        }
        Ok(result)
    }

    fn wrappers_among(&self, args: &Args<'py>) -> PyResult<Vec<Obj<'py>>> {
        let mut found = Vec::new();
        for value in args.values() {
            if value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>() {
                found.extend(self.collect(value)?.into_iter().filter(|item| self.is_wrapper(item)));
            } else if self.is_wrapper(value) {
                found.push(value.clone());
            }
        }
        Ok(found)
    }

    fn is_named(&self, callee: &Obj<'py>, ending: &str) -> bool {
        self.native_name(callee).is_some_and(|name| name.ends_with(ending))
    }

    /// Whether this is an operator of a tensor, whose other operand is an object that must have its own turn.
    fn declines_operand(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<bool> {
        let [_, operand] = args.positional.as_slice() else { return Ok(false) };
        let is_operator = |name: &str| name.ends_with("__") && !name.ends_with("item__");
        let class = operand.get_type();
        Ok(self.recorder.symbolic(operand).is_none()
            && self.native_name(&class).is_none()
            && self.c_constructor_owner(&class)?.is(self.py.get_type::<PyAny>())
            && self.native_name(callee).is_some_and(|name| is_operator(&name))
            && self.class_attr(&class, "__torch_function__")?.is_none())
    }

    /// An argument as torch's parser may see it: containers are fresh, and nothing in them runs Python code.
    fn torch_argument(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let is_block = |item: &Obj<'py>| matches!(self.note(item).as_deref(), Some(Note::MadeBy(class, _)) if class.is(item.get_type()));
        let otherwise = |item: &Obj<'py>| {
            self.refuse_overridden_contents(item)?;
            if self.recorder.symbolic(item).is_some() || self.is_torch_object(item) || is_block(item) {
                Ok(Some(item.clone()))
            } else if item.is_instance_of::<PyTuple>() || item.is_instance_of::<PyList>() {
                self.torch_argument(&self.tuple(&self.collect(item)?)?).map(Some)
            } else if item.is_instance_of::<PyInt>() {
                self.index(item).map(Some)
            } else if item.is_instance_of::<PyFloat>() {
                self.call_special(item, "__float__", Args::default()).map(Some)
            } else if self.is_wrapper(item) {
                self.twin_of(item).map(Some)
            } else if let Some(resolved) = self.resolved(item)? {
                Ok(Some(resolved))
            } else if is_kind(item, &self.known.tensor) {
                Err(self.unsupported(
                    breaks::TENSOR_OPERATION,
                    format!("this {} is not a plain, dense tensor", self.class_name(item)),
                ))
            } else {
                Err(self.unsupported(breaks::OPAQUE_VALUE, format!("a {} is passed to torch", self.class_name(item))))
            }
        };
        self.plain_copy(value, 0, &otherwise)?.ok_or_else(|| self.opaque(value))
    }

    /// A generator, which goes to the graph as it is, or a member of one of torch's C enums.
    fn is_torch_object(&self, value: &Obj<'py>) -> bool {
        (self.outside(value).is_some() && has_type(value, &self.known.random_generator)) || self.is_torch_enum(value)
    }

    /// Whether this is a member of one of torch's C enums, which is then guarded by its value.
    fn is_torch_enum(&self, value: &Obj<'py>) -> bool {
        self.outside(value)
            .filter(|_| raw_class_attr(&value.get_type(), "__entries").is_some())
            .is_some_and(|path| self.pin(Access::Field(path, "value".to_owned())).is_some())
    }

    /// A method of such a member that only reads it.
    fn enum_method(&self, function: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let [member, others @ ..] = args.positional.as_slice() else { return Ok(None) };
        let only_reads = |name: Obj<'py>| {
            matches!(name.extract::<&str>(), Ok("__eq__" | "__ne__" | "__hash__" | "__int__" | "__index__"))
        };
        if !has_type(function, &self.known.builtin_function)
            || !self.is_torch_enum(member)
            || !only_reads(self.field(function, "__name__")?)
        {
            return Ok(None);
        }
        for other in others.iter().filter(|other| !self.is_torch_enum(other)) {
            self.plain(other)?;
        }
        args.apply(function).map(Some)
    }

    pub fn torch_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        if !call.owner.starts_with("torch") {
            return Ok(None);
        }
        Ok(Some(match (call.method, call.args.positional.as_slice()) {
            ("_make_wrapper_subclass", [class, ..]) => self.make_wrapper(class, call)?,
            ("Size", [sizes]) => {
                let size =
                    |size: &Obj<'py>| if self.is_symbolic_number(size) { Ok(size.clone()) } else { self.index(size) };
                self.known.shape.call1((self.collect(sizes)?.iter().map(size).collect::<PyResult<Vec<_>>>()?,))?
            }
            _ => {
                for family in [
                    Self::override_intrinsic,
                    Self::autograd_intrinsic,
                    Self::gradient_intrinsic,
                    Self::attention_intrinsic,
                    Self::process_intrinsic,
                    Self::numpy_bridge,
                ] {
                    if let Some(result) = family(self, call)? {
                        return Ok(Some(result));
                    }
                }
                return Ok(None);
            }
        }))
    }

    /// An attribute that a tensor has in C.
    pub fn tensor_field(&self, tensor: &Obj<'py>, name: &str) -> PyResult<Obj<'py>> {
        // An input's autograd history lies outside the graph, and its stand-in has none of it.
        if let Some(path) = self.origin(tensor) {
            let tracked =
                || self.found(path).is_some_and(|real| TensorRef::of(&real).is_some_and(TensorRef::requires_grad));
            if name == "grad" || (matches!(name, "is_leaf" | "grad_fn" | "retains_grad") && tracked()) {
                return match self.written_field(tensor, name) {
                    Some(written) => Ok(written.unwrap_or_else(|| self.none())),
                    None => self.read_existing(Access::Field(path, name.to_owned())),
                };
            }
        }
        if name == "grad" && self.recorder.wrapped(tensor).is_none() {
            // A tensor that the traced code made has a gradient only if that gave it one.
            return Ok(self.written_field(tensor, name).flatten().unwrap_or_else(|| self.none()));
        }
        let found = self.recorded(self.recorder.get(tensor, name))?;
        if self.is_tensor(&found) {
            self.transcribe(&self.text(name), &Args::of(&[tensor]))?;
        }
        if name == "grad_fn" && !found.is_none() {
            self.note_birth(&found);
        }
        Ok(found)
    }

    pub fn set_tensor_field(&self, tensor: &Obj<'py>, name: &str, value: Option<&Obj<'py>>) -> PyResult<()> {
        let value = value.cloned().unwrap_or_else(|| self.none());
        if name == "requires_grad"
            && value.is_exact_instance_of::<PyBool>()
            && self.change_tracking(tensor, value.is_truthy()?)?
        {
            return Ok(());
        }
        if name == "data" && self.is_tensor(&value) && self.recorder.have_one_type(tensor, &value) {
            let args = Args::of(&[tensor, &self.text(name), &value]);
            self.call_between_graphs(
                Callee::Global("builtins", "object.__setattr__"),
                &args,
                self.origin(tensor).is_some(),
            )?;
            return self.recorded(self.recorder.share_memory(tensor, &value));
        }
        if name == "grad" && self.recorder.wrapped(tensor).is_none() {
            self.forget_gradient(tensor);
            let args = Args::of(&[tensor, &self.text(name), &value]);
            self.write_field(
                tensor,
                name,
                Some(&value),
                Effect { callee: Callee::Global("builtins", "object.__setattr__"), args },
            );
            return Ok(());
        }
        self.recorded(self.recorder.set(tensor, name, &self.torch_argument(&value)?)).map(drop)
    }
}
