//! `__torch_function__`: tensor subclasses and modes. Their Python code is inlined like any other.
//!
//! The real stack of modes is never touched. The interpreter keeps its own, and the plan replays the difference.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use stoker_ir::guard::{Access, Literal};

use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

/// Which overrides are in force.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Enabled {
    #[default]
    All,
    ModesOnly,
    None,
}

impl Enabled {
    pub fn of(py: Python<'_>, state: &stoker_torch::State) -> PyResult<Enabled> {
        let (_entered, native) = (state.enter(py)?, py.import("torch._C")?);
        Ok(if native.call_method0("_is_torch_function_all_disabled")?.is_truthy()? {
            Enabled::None
        } else if native.call_method0("_is_torch_function_enabled")?.is_truthy()? {
            Enabled::All
        } else {
            Enabled::ModesOnly
        })
    }
}

#[derive(Default)]
pub struct Overrides<'py> {
    pub enabled: Enabled,
    /// What `enabled` was outside each open block that disables overrides.
    outer: Vec<Enabled>,
    modes: Vec<Obj<'py>>,
    modes_at_entry: Vec<Obj<'py>>,
}

impl<'py> Tracer<'_, 'py> {
    pub fn read_modes(&self, enabled: Enabled) -> PyResult<()> {
        let mut modes = Vec::new();
        for position in 0..self.request.state.function_modes() {
            let getter = self.get_attr(&self.import_module("torch._C")?, "_get_function_stack_at")?;
            let getter = self.origin(&getter).ok_or_else(|| self.opaque(&getter))?;
            modes.push(self.read_existing(Access::Call(getter, vec![Literal::Int(position as i64)]))?);
        }
        self.torch.overrides.replace(Overrides { enabled, outer: Vec::new(), modes_at_entry: modes.clone(), modes });
        Ok(())
    }

    pub fn has_modes(&self) -> bool {
        !self.torch.overrides.borrow().modes.is_empty()
    }

    /// Queues what brings the real stack of modes up to date.
    pub fn replay_modes(&self) {
        let overrides = self.torch.overrides.borrow();
        let kept =
            overrides.modes.iter().zip(&overrides.modes_at_entry).take_while(|(now, then)| now.is(*then)).count();
        for _ in kept..overrides.modes_at_entry.len() {
            self.replay(Callee::Global("torch._C", "_pop_torch_function_stack"), Args::default());
        }
        for mode in &overrides.modes[kept..] {
            self.replay(Callee::Global("torch._C", "_push_on_torch_function_stack"), Args::of(&[mode]));
        }
    }

    fn mode_is_active(&self) -> bool {
        let overrides = self.torch.overrides.borrow();
        overrides.enabled != Enabled::None && !overrides.modes.is_empty()
    }

    fn has_override(&self, value: &Obj<'py>) -> PyResult<bool> {
        let class = self.type_of(value)?;
        if self.torch.overrides.borrow().enabled != Enabled::All
            || self.native_name(&class).is_some()
            || self.is_own_wrapper(value)
        {
            return Ok(false);
        }
        if class.is(&self.known.tensor) {
            // A subclass may have the same name, which is all that the class's own guard knows.
            return self.field(&class, "__base__").map(|_| false);
        }
        self.has_function_override(&class)
    }

    fn has_function_override(&self, class: &Obj<'py>) -> PyResult<bool> {
        let Some(hook) = self.class_attr(class, "__torch_function__")? else { return Ok(false) };
        Ok(!self.native_name(&hook).is_some_and(|name| name.ends_with("_disabled_torch_function_impl")))
    }

    /// The values with overrides among these, and in their lists, as torch's parser finds them.
    fn overriding(&self, values: &[Obj<'py>], look_inside: bool) -> PyResult<Vec<Obj<'py>>> {
        let mut found = Vec::new();
        for value in values {
            if look_inside && (value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>()) {
                found.extend(self.overriding(&self.collect(value)?, false)?);
            } else if self.has_override(value)? {
                found.push(value.clone());
            }
        }
        Ok(found)
    }

    /// Hands a call of one of torch's C functions to the overrides that claim it, if any do.
    pub fn call_overrides(
        &self,
        function: impl FnOnce() -> PyResult<Obj<'py>>,
        args: &Args<'py>,
    ) -> PyResult<Option<Obj<'py>>> {
        let overriding = self.overriding(&args.values().cloned().collect::<Vec<_>>(), true)?;
        if overriding.is_empty() && !self.mode_is_active() {
            return Ok(None);
        }
        let handle = self.get_attr(&self.import_module("torch.overrides")?, "handle_torch_function")?;
        self.call(&handle, args.clone().after(&self.tuple(&overriding)?).after(&function()?)).map(Some)
    }

    /// What an override is told was called. For `x * y` that is `Tensor.mul`, not `Tensor.__mul__`.
    pub fn reported_function(&self, callee: &Obj<'py>) -> PyResult<Obj<'py>> {
        let renamed = self.known.reported_names.cast::<PyDict>()?.get_item(callee).ok().flatten();
        renamed.map_or_else(|| Ok(callee.clone()), |name| self.get_attr(&self.known.tensor, &name.to_string()))
    }

    pub(super) fn override_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let claims = |values: &[Obj<'py>]| {
            let by_mode = self.mode_is_active() && !values.is_empty();
            PyResult::Ok(self.boolean(by_mode || !self.overriding(values, false)?.is_empty()))
        };
        let enabled = self.torch.overrides.borrow().enabled;
        let disables = match call.owner.trim_start_matches("torch._C.") {
            "DisableTorchFunctionSubclass" if enabled != Enabled::None => Some(Enabled::ModesOnly),
            "DisableTorchFunctionSubclass" | "DisableTorchFunction" => Some(Enabled::None),
            _ => None,
        };
        Ok(Some(match (call.method, call.args.positional.as_slice(), disables) {
            ("_has_torch_function", [values], _) => claims(&self.collect(values)?)?,
            ("_has_torch_function_unary" | "_has_torch_function_variadic", values, _) => claims(values)?,
            ("_is_torch_function_enabled", [], _) => self.boolean(enabled == Enabled::All),
            ("_is_torch_function_all_disabled", [], _) => self.boolean(enabled == Enabled::None),
            ("_is_torch_function_mode_enabled", [], _) => self.boolean(self.mode_is_active()),
            ("_len_torch_function_stack", [], _) => self.int(self.torch.overrides.borrow().modes.len()),
            ("_get_function_stack_at", [position], _) => {
                let modes = self.list(&self.torch.overrides.borrow().modes)?;
                modes.get_item(self.index(position)?)?
            }
            ("_push_on_torch_function_stack", [mode], _) => {
                self.torch.overrides.borrow_mut().modes.push(mode.clone());
                self.none()
            }
            ("_pop_torch_function_stack", [], _) => {
                let mode = self.torch.overrides.borrow_mut().modes.pop();
                mode.ok_or_else(|| self.raises("RuntimeError: no torch function mode is active"))?
            }
            // Such a block cannot be rebuilt, so no graph break falls inside one.
            ("DisableTorchFunctionSubclass" | "DisableTorchFunction", [], _) => {
                let block = call.callee.call0()?;
                self.note_birth(&block);
                block
            }
            ("__enter__", [_], Some(inside)) => {
                let mut overrides = self.torch.overrides.borrow_mut();
                overrides.outer.push(enabled);
                overrides.enabled = inside;
                self.none()
            }
            ("__exit__", [block, ..], Some(_)) => {
                let outside = self.torch.overrides.borrow_mut().outer.pop();
                self.torch.overrides.borrow_mut().enabled = outside.ok_or_else(|| self.opaque(block))?;
                self.none()
            }
            ("__enter__", [device], None) if call.owner == "torch.device" => {
                let context = self.get_attr(&self.import_module("torch.utils._device")?, "DeviceContext")?;
                let mode = self.call(&context, Args::of(&[device]))?;
                self.torch.overrides.borrow_mut().modes.push(mode);
                device.clone()
            }
            ("__exit__", _, None) if call.owner == "torch.device" => {
                self.torch.overrides.borrow_mut().modes.pop();
                self.none()
            }
            ("as_subclass", [tensor, class], _) => self.as_subclass(tensor, class)?,
            _ => return Ok(None),
        }))
    }

    fn as_subclass(&self, tensor: &Obj<'py>, class: &Obj<'py>) -> PyResult<Obj<'py>> {
        let dispatches =
            self.class_attr(class, "__torch_dispatch__")?.is_some_and(|hook| self.native_name(&hook).is_none());
        if !self.is_tensor(tensor) || dispatches {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "as_subclass on a class with __torch_dispatch__"));
        }
        let alias = self.py.import("torch")?.getattr("ops")?.getattr("aten")?.getattr("alias")?.getattr("default")?;
        let view = self.recorded(self.recorder.call(&alias, &PyTuple::new(self.py, [tensor])?, None))?;
        self.add_note(&view, Note::Tensor { class: class.clone(), attributes: PyDict::new(self.py).into_any() });
        Ok(view)
    }
}
