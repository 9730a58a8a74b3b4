//! Calls of torch's C functions, and reads of a tensor's C attributes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::Operator;
use stoker_torch::TensorRef;

use super::Recorder;
use crate::arguments::Operand;
use crate::builtins::{Invocation, set_requires_grad};
use crate::nested::{Arguments, Swaps, map_arguments, swapped_back};
use crate::numbers::{Number, to_python};
use crate::segments::Tracking;
use crate::session::Session;
use crate::torch::Context;
use crate::wrappers::is_wrapper;
use crate::{Failure, Obj, Role, custom, unsupported};

/// Attributes that depend on nothing but what a stand-in shares with the real tensor.
const ATTRIBUTES: &str = "
    shape dtype device layout ndim requires_grad T H mT mH real imag data itemsize nbytes names is_cpu is_cuda is_ipu
    is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr is_vulkan is_xla is_xpu";

impl Recorder {
    /// `None` for a callable that is unknown, or unsafe on stand-ins.
    pub fn role(&self, callable: &Obj<'_>) -> Option<Role> {
        self.roles.role(callable)
    }

    /// Calls something that has a role.
    pub fn call<'py>(
        &self,
        callable: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Failure> {
        let known = self.roles.find(callable);
        match known.map(|known| (known.role, &known.name)) {
            Some((Role::Query | Role::Setter, name)) => return self.call_directly(name, callable, args, kwargs),
            Some((Role::Transform, name)) => return self.call_transform(name, callable, args, kwargs),
            Some((Role::Operator, _)) | None => {}
        }
        let (py, this) = (callable.py(), self.session.bind(callable.py()));
        let _prepared = this.get().prepare_thread(py)?;
        let native = this.get().torch.native.bind(py);
        let below = || Context::enter(native.call_method0("_AutoDispatchBelowAutograd")?);
        let _below = self.keeps_composites.take().then(below).transpose()?;
        let operator = self.roles.operator_name(callable);
        let is_custom = operator.as_ref().is_some_and(|(library, _)| library != "aten");
        let name = match (known, &operator) {
            (Some(known), _) => &known.name,
            (None, Some((_, name))) if !is_custom => name,
            _ => "",
        };
        let mut swaps = Swaps::new();
        let (mut current_args, mut current_kwargs) = self.current_arguments(args, kwargs, &mut swaps)?;
        let isolates = self.needs_own_segment(name, &current_args, current_kwargs.as_ref())?;
        if isolates {
            this.get().tape().start_segment();
            (current_args, current_kwargs) = self.current_arguments(args, kwargs, &mut swaps)?;
        }
        let invocation = Invocation { this, callable, args: &current_args, kwargs: current_kwargs.as_ref() };
        if is_custom && self.in_transform() {
            return unsupported("a custom operator inside a torch.func transform");
        }
        if is_custom {
            let mut needs_grad = false;
            map_arguments(invocation.args, invocation.kwargs, &mut |object| {
                needs_grad |= this.get().is_tracked(object);
                Ok(object.clone())
            })?;
            custom::admit(callable, needs_grad)?;
        }
        this.get().tape().is_isolated = isolates;
        let result = self.invoke(name, &invocation, &mut swaps);
        if isolates {
            let mut tape = this.get().tape();
            tape.is_isolated = false;
            tape.start_segment();
        }
        swapped_back(result?, &swaps)
    }

    /// Stand-ins like those that a custom operator would return, for `adopt` only. Records nothing.
    pub fn predict<'py>(
        &self,
        callable: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Failure> {
        let session = self.session.get();
        if self.roles.operator_name(callable).is_none_or(|(library, _)| library == "aten") {
            return Err(Failure::Fault("only a custom operator can be predicted".into()));
        }
        let _untracked = session.torch.switch(args.py(), "is_grad_enabled", "_set_grad_enabled", false)?;
        session.tape().is_predicting = true;
        let result = self.call(callable, args, kwargs);
        session.tape().is_predicting = false;
        result
    }

    fn invoke<'py>(
        &self,
        name: &str,
        invocation: &Invocation<'_, 'py>,
        swaps: &mut Swaps<'py>,
    ) -> Result<Obj<'py>, Failure> {
        self.session.get().tape().start_call();
        let mut has_wrappers = false;
        if self.session.get().has_met_wrappers() {
            map_arguments(invocation.args, invocation.kwargs, &mut |object| {
                has_wrappers |= is_wrapper(self.session.get(), object);
                Ok(object.clone())
            })?;
        }
        // What stands in for some of torch's functions knows only stand-ins.
        let name = if has_wrappers { "" } else { name };
        let error = match invocation.run(name) {
            Err(Failure::Raised(error)) => error,
            result => return result,
        };
        // Parts of torch take only plain numbers. An error that remains has eager's words in it.
        let mut was_symbolic = false;
        let (args, kwargs) = map_arguments(invocation.args, invocation.kwargs, &mut |object| {
            self.fixed(object, swaps).inspect(|fixed| was_symbolic |= !fixed.is(object))
        })?;
        if !was_symbolic {
            Err(Failure::Raised(error))
        } else if self.session.get().tape().call_has_effects {
            unsupported(Failure::Raised(error).to_string())
        } else {
            Invocation { args: &args, kwargs: kwargs.as_ref(), ..*invocation }.run(name)
        }
    }

    pub(super) fn current_arguments<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        swaps: &mut Swaps<'py>,
    ) -> Result<Arguments<'py>, Failure> {
        loop {
            let segment = self.session.get().tape().segment;
            let arguments = map_arguments(args, kwargs, &mut |object| self.current(object, swaps))?;
            // Bringing one in may have ended the segment that the others had joined.
            if self.session.get().tape().segment == segment {
                return Ok(arguments);
            }
        }
    }

    /// Whether the call writes to an input that another may overlap. One that its name does not give away is refused
    /// when it writes.
    fn needs_own_segment(
        &self,
        name: &str,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<bool> {
        let in_place = match name.strip_prefix("__") {
            Some(special) => special == "setitem__" || special.starts_with('i') && !special.starts_with("in"),
            None => name.ends_with('_'),
        };
        let target = match kwargs {
            _ if in_place => args.iter().next(),
            Some(kwargs) => kwargs.get_item(intern!(args.py(), "out"))?,
            None => None,
        };
        let tape = self.session.get().tape();
        Ok(target.and_then(|target| tape.find(&target)).is_some_and(|target| {
            let storage = tape.storage_of(target);
            tape.storage(storage).input.is_some()
                && (tape.overlapping.contains(&tape.family_of(target)) || tape.rivals(storage).next().is_some())
        }))
    }

    fn call_directly<'py>(
        &self,
        name: &str,
        callable: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Failure> {
        let result = match name {
            "Size.numel" => {
                let sizes: Vec<Obj<'py>> = args.get_item(0).and_then(|size| size.extract()).map_err(Failure::Raised)?;
                let one = to_python(args.py(), self.symbols(), &Number::Int(1.into()))?;
                return sizes.into_iter().try_fold(one, |product, size| self.arithmetic("mul", &[product, size]));
            }
            "Size" => callable.call(args, kwargs),
            _ => {
                let (args, kwargs) = map_arguments(args, kwargs, &mut |object| self.specialise(object))?;
                callable.call(args, kwargs.as_ref())
            }
        };
        let result = match self.symbols().take_failure() {
            Some(failure) => Err(failure),
            None => result.map_err(Failure::Raised),
        }?;
        let enables_grad = name == "_set_grad_enabled" && args.iter().any(|on| on.is_truthy().unwrap_or(true));
        if enables_grad || name == "is_inference_mode_enabled" || name.starts_with("_InferenceMode") {
            self.minds_inference.set(true);
        }
        match name {
            "autocast_increment_nesting" => self.autocast_depth.update(|depth| depth + 1),
            "autocast_decrement_nesting" => self.autocast_depth.update(|depth| depth - 1),
            "_InferenceMode.__enter__" => self.open_modes.borrow_mut().push(args.get_item(0)?.unbind()),
            "_InferenceMode.__exit__" => drop(self.open_modes.borrow_mut().pop()),
            _ => {}
        }
        self.session.get().check_settings().map(|()| result)
    }

    /// What torch is given for this argument.
    fn current<'py>(&self, object: &Obj<'py>, swaps: &mut Swaps<'py>) -> Result<Obj<'py>, Failure> {
        let this = self.session.bind(object.py());
        let Some(handle) = this.get().tape().find(object) else {
            return match TensorRef::of(object) {
                Some(_) if self.wrapped(object).is_none() && !is_wrapper(this.get(), object) => {
                    unsupported("a real tensor among the arguments of a traced call")
                }
                _ => Ok(object.clone()),
            };
        };
        let current = self.handles.borrow_mut().current(this, handle)?;
        let current = this.get().tape().object(object.py(), current);
        if !current.is(object) {
            swaps.push((current.clone(), object.clone()));
        }
        Ok(current)
    }

    /// The same number or tensor with no symbol in it.
    fn fixed<'py>(&self, object: &Obj<'py>, swaps: &mut Swaps<'py>) -> Result<Obj<'py>, Failure> {
        let (py, this) = (object.py(), self.session.bind(object.py()));
        let Some(tensor) = this.get().tape().find(object) else { return self.specialise(object) };
        if !object.getattr("_has_symbolic_sizes_strides")?.is_truthy()? {
            return Ok(object.clone());
        }
        let Operand { ty, offset, .. } = Operand::of(&this.get().tape(), tensor);
        for size in ty.sizes.iter().chain(&ty.strides).chain([&offset]) {
            self.symbols().fix(size).ok_or_else(Failure::needs_value)?;
        }
        let alias = this.get().torch.operator(py, Operator::Alias)?;
        let alias = Session::record(this, || alias.call1((object,)))?;
        swaps.push((alias.clone(), object.clone()));
        Ok(alias)
    }

    /// Reads an attribute that `TensorBase` defines in C.
    pub fn get<'py>(&self, tensor: &Obj<'py>, name: &str) -> Result<Obj<'py>, Failure> {
        let (py, this) = (tensor.py(), self.session.bind(tensor.py()));
        let _prepared = this.get().prepare_thread(py)?;
        let mut swaps = Swaps::new();
        let current = self.current(tensor, &mut swaps)?;
        let is_made_here = {
            let tape = this.get().tape();
            tape.find(&current).is_some_and(|id| tape.input(id).is_none())
        };
        let is_known = match name {
            "is_leaf" => true,
            "retains_grad" | "grad" => is_made_here,
            "grad_fn" => is_made_here || Session::record(this, || Tracking::of(&current))? != Tracking::WithHistory,
            _ => ATTRIBUTES.split_whitespace().any(|known| known == name),
        };
        if !is_known {
            return unsupported(format!("reading a tensor's `{name}`"));
        }
        swapped_back(Session::record(this, || current.getattr(name))?, &swaps)
    }

    pub fn set(&self, tensor: &Obj<'_>, name: &str, value: &Obj<'_>) -> Result<(), Failure> {
        let _prepared = self.session.get().prepare_thread(tensor.py())?;
        match (name, value.extract::<bool>()) {
            ("requires_grad", Ok(wanted)) => set_requires_grad(&self.current(tensor, &mut Swaps::new())?, wanted),
            _ => unsupported(format!("assigning to a tensor's `{name}`")),
        }
    }
}
