//! `autograd.Function`. Its forward is part of the graph, with autograd off.
//!
//! Its backward *joins* the graph if it reads only its context and constants. Any other may read state that changes
//! before it runs. Then the graph is cut, and the script attaches the real backward in between.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};
use rustc_hash::FxHashSet;
use stoker_ir::graph::ViewMaker;
use stoker_ir::guard::{Access, Path};
use stoker_record::{Applied, Role, TensorId};
use stoker_torch::State;

use crate::known::{address, has_type, is_kind};
use crate::outside::journal::Callee;
use crate::tracer::{Args, Halt, Tracer};
use crate::{Obj, breaks};

/// Each costs a restart of the trace. Past this many, no more are tried.
const MOST_REFUSED: usize = 4;

/// Which Functions may join their graph, through all the runs of one trace.
#[derive(Default)]
pub struct Joining {
    pub is_off: Cell<bool>,
    pub has_joined: Cell<bool>,
    /// The classes whose backward has been found not to suit, by address.
    refused: RefCell<FxHashSet<usize>>,
}

/// What a Function's forward has left.
struct Forward<'py> {
    class: Obj<'py>,
    applied: Applied<'py>,
    /// The outputs that it marked as not differentiable.
    inert: Bound<'py, PyTuple>,
    attributes: Bound<'py, PyDict>,
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn apply_function(&self, class: &Obj<'py>, inputs: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        if stoker_record::is_torchs_own(class) {
            return self.apply_own_function(class, inputs);
        }
        for other in inputs.iter().filter(|input| is_kind(input, &self.known.tensor) && !self.is_tensor(input)) {
            // A frozen weight in a wrapper is passed like any other object.
            if !self.is_wrapper(other) || self.truth(&self.get_attr(other, "requires_grad")?)? {
                return Err(self.opaque(other));
            }
        }
        let is_differentiated = || {
            self.torch.gradients.borrow().levels > 0
                || inputs.iter().any(|input| self.recorder.is_tracked_inside(input))
        };
        if self.recorder.in_transform()
            && (is_differentiated() || !self.truth(&self.get_attr(class, "generate_vmap_rule")?)?)
        {
            return Err(
                self.unsupported(breaks::TENSOR_OPERATION, "an autograd.Function inside a torch.func transform")
            );
        }
        let wanted = inputs.iter().map(|input| self.requires_grad(input)).collect::<PyResult<Vec<_>>>()?;
        let tracked = wanted.contains(&true) && self.grad_enabled()?;
        let context = self.get_attr(&self.import_module("stoker._functions")?, "Context")?;
        let base = self.get_attr(&self.import_module("torch.autograd")?, "Function")?;
        let needs_input_grad = self.tuple(&wanted.iter().map(|&wanted| self.boolean(wanted)).collect::<Vec<_>>())?;
        let first_own = self.recorder.next_tensor();
        let ran = self.without_grad(|| {
            self.call_model("run_forward", &[class, &base, &context, &needs_input_grad, &self.tuple(inputs)?])
        })?;
        let (result, saved, inert, attributes): (Obj<'py>, _, Bound<'py, PyTuple>, Bound<'py, PyDict>) =
            ran.extract()?;
        let mut outputs =
            result.cast_exact::<PyTuple>().map_or_else(|_| vec![result.clone()], |outputs| outputs.iter().collect());
        if tracked {
            if let Some(wrapper) = outputs.iter().find(|output| self.is_wrapper(output)) {
                return Err(self.opaque(wrapper));
            }
            let fills = attributes.get_item("materialize_grads")?.map_or(Ok(true), |fills| self.truth(&fills))?;
            let has_gradient =
                |output: &Obj<'py>| Ok(self.is_tensor(output) && (fills || self.is_differentiable(output, &inert)?));
            let has_gradient = outputs.iter().map(has_gradient).collect::<PyResult<_>>()?;
            let (inputs, outputs_only) = (self.tensors_only(inputs)?, self.tensors_only(&outputs)?);
            let applied = Applied { inputs, outputs: outputs_only, saved, has_gradient, fills };
            let forward = Forward { class: class.clone(), applied, inert, attributes };
            let attached = if self.may_join(&forward, first_own) {
                self.join(&forward, &base, &context, &needs_input_grad)?
            } else {
                self.attach_between_graphs(&forward)?
            };
            outputs.iter_mut().zip(attached).filter(|(_, new)| !new.is_none()).for_each(|(old, new)| *old = new);
        } else if outputs.iter().any(|output| self.requires_grad(output).unwrap_or(true)) {
            return Err(
                self.unsupported(breaks::TENSOR_OPERATION, "an autograd.Function returns its input with autograd off")
            );
        } else if self.grad_enabled()? {
            for output in outputs.iter().filter(|output| self.is_tensor(output)) {
                if stoker_torch::view_maker(output)? == ViewMaker::NoGrad {
                    stoker_torch::set_view_maker(output, ViewMaker::CustomFunction)?;
                }
            }
        }
        if result.is_exact_instance_of::<PyTuple>() { self.tuple(&outputs) } else { Ok(outputs.remove(0)) }
    }

    pub(super) fn tensors_only(&self, values: &[Obj<'py>]) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(self.py, values.iter().map(|value| self.is_tensor(value).then_some(value)))
    }

    fn is_differentiable(&self, output: &Obj<'py>, inert: &Bound<'py, PyTuple>) -> PyResult<bool> {
        Ok(self.is_inexact(output)? && !inert.iter().any(|marked| marked.is(output)))
    }

    /// Gives the outputs, with `None` for what is no tensor.
    fn attach_between_graphs(&self, forward: &Forward<'py>) -> PyResult<Vec<Obj<'py>>> {
        let Forward { class, applied: Applied { inputs, outputs, saved, .. }, inert, attributes } = forward;
        let arguments = Args::of(&[class, inputs, outputs, saved, inert]);
        let attached = self.call_between_graphs(Callee::Global("stoker._functions", "attach"), &arguments, false)?;
        let adopted = |(position, output): (usize, Obj<'py>)| match output.is_none() {
            true => Ok(output),
            false => self.adopt(&output, self.is_differentiable(&output, inert)?, self.part_of(attached, position + 1)),
        };
        let adopted = outputs.iter().enumerate().map(adopted).collect::<PyResult<_>>()?;
        let real_context = self.placeholder(self.part_of(attached, 0))?;
        self.replay(Callee::Global("stoker._functions", "fill_context"), Args::of(&[&real_context, attributes]));
        Ok(adopted)
    }

    fn may_join(&self, Forward { class, applied, attributes, .. }: &Forward<'py>, first_own: TensorId) -> bool {
        let refused = self.joining.refused.borrow();
        !self.joining.is_off.get()
            && refused.len() < MOST_REFUSED
            && !refused.contains(&address(class))
            && !self.recorder.in_transform()
            && !self.has_modes()
            && (applied.fills || applied.has_gradient.iter().filter(|has| **has).count() == 1)
            && applied.saved.iter().all(|saved| saved.is_none() || self.is_tensor(&saved))
            && attributes.values().iter().all(|value| self.is_fixed(&value))
            && self.recorder.can_join(applied, first_own)
    }

    /// Whether a context's attribute exists before the graph runs, and cannot change.
    fn is_fixed(&self, value: &Obj<'py>) -> bool {
        if value.is_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>() && self.outside(value).is_none()
        {
            return value.extract::<Vec<Obj<'py>>>().is_ok_and(|items| items.iter().all(|item| self.is_fixed(item)));
        }
        stoker_guards::literal_of(value).is_some()
            || self.is_symbolic_number(value) && !self.recorder.is_late(value)
            || self.is_definition(value) && self.origin(value).is_some()
    }

    /// Whether this is code rather than state, so that nobody is expected to replace it between two passes.
    fn is_definition(&self, value: &Obj<'py>) -> bool {
        let is_descriptor =
            |name: &str| matches!(name, "builtins.staticmethod" | "builtins.classmethod" | "builtins.property");
        has_type(value, &self.known.function)
            || value.is_instance_of::<PyType>()
            || is_kind(value, &self.known.module)
            || self.native_name(value).is_some()
            || self.native_name(&value.get_type()).is_some_and(|name| is_descriptor(&name))
            || self.recorder.role(value).is_some()
    }

    fn join(
        &self,
        forward: &Forward<'py>,
        base: &Obj<'py>,
        context: &Obj<'py>,
        needs_input_grad: &Obj<'py>,
    ) -> PyResult<Vec<Obj<'py>>> {
        let Forward { class, applied, inert, attributes } = forward;
        let own: Vec<Obj<'py>> = applied.inputs.iter().chain(&applied.outputs).collect();
        let is_other = |saved: &Obj<'py>| !saved.is_none() && !own.iter().any(|own| own.is(saved));
        let others = PyTuple::new(self.py, applied.saved.iter().filter(is_other).collect::<Vec<_>>())?;
        let all: Vec<Obj<'py>> = applied.inputs.iter().chain(&others).chain(&applied.outputs).collect();
        let places = |tensors: &Bound<'py, PyTuple>| {
            let place = |tensor: Obj<'py>| all.iter().position(|own| own.is(&tensor) && !own.is_none());
            PyTuple::new(self.py, tensors.iter().map(place)).map(Bound::into_any)
        };
        let marked = applied.outputs.iter().map(|output| inert.iter().any(|marked| marked.is(&output)));
        let (count, marked) = (self.int(applied.inputs.len()), PyTuple::new(self.py, marked)?.into_any());
        let description = [class.clone(), attributes.copy()?.into_any(), count, places(&applied.saved)?, marked];
        let description = self.placeholder(self.build_before_graphs(&self.tuple(&description)?)?)?;

        let run = |arrived: Vec<Obj<'py>>| {
            let given = [class, base, context, needs_input_grad, attributes, &applied.inputs, &applied.saved];
            self.collect(&self.call_model("run_backward_of", &[&given[..], &[&self.tuple(&arrived)?]].concat())?)
        };
        match self.recorder.record_template(applied, |arrived| self.as_joined_backward(|| run(arrived))) {
            Ok(Ok(template)) => {
                self.joining.has_joined.set(true);
                self.recorded(self.recorder.join(applied, (&others, inert), template, description))
            }
            Ok(Err(error)) if matches!(*self.stack.halt.borrow(), Some(Halt::Fault(_))) => Err(error),
            Ok(Err(_)) | Err(_) => {
                self.joining.refused.borrow_mut().insert(address(class));
                self.stack.halt.take();
                Err(self.stop(Halt::Unjoined))
            }
        }
    }

    /// Fails if `run` changes anything, or sees a change that the traced code has made.
    fn as_joined_backward<T>(&self, run: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let changes = || {
            let journal = self.effects.journal.borrow();
            (journal.writes, journal.reads_of_writes, self.script_length())
        };
        let (effects, before, state) =
            (self.effects.journal.borrow().effects.len(), changes(), State::capture(self.py)?);
        let outer = self.torch.in_joined_backward.replace(Some(false));
        let result = run();
        self.torch.in_joined_backward.set(outer);
        // Blocks such as autocast's have been left again, so the plan need not repeat them.
        let made = self.effects.journal.borrow_mut().effects.split_off(effects);
        let is_setter =
            |callee: &Callee<'py>| matches!(callee, Callee::Value(it) if self.recorder.role(it) == Some(Role::Setter));
        if changes() != before
            || State::capture(self.py)?.key() != state.key()
            || !made.iter().all(|it| is_setter(&it.callee))
        {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a backward that changes something"));
        }
        result
    }

    /// Called for each value that the user's own code reads in a joined backward.
    pub fn refuse_state(&self, access: &Access, value: &Obj<'py>) -> PyResult<()> {
        let is_state = match access {
            Access::Key(dict, _) => !self.is_library_namespace(*dict),
            Access::Field(_, name) => matches!(name.as_str(), "cell_contents" | "grad"),
            Access::ClassAttr(..) | Access::SuperAttr(..) | Access::Described(..) | Access::KeyAt(..) => true,
            Access::Items(_) | Access::Call(..) | Access::CallWithText(..) => true,
            Access::Input(_) | Access::Module(_) | Access::Import(_) | Access::Filled(..) | Access::TypeOf(_) => false,
            Access::InstanceDict(_) | Access::Index(..) | Access::Proxied(_) => false,
            Access::AccumulatorHooks(_) | Access::FragileView(_) => false,
        };
        if is_state && !self.is_definition(value) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a backward that reads state"));
        }
        Ok(())
    }

    /// Whether this is the dict of a module such as `torch` or `math`, whose numbers and dtypes are constants.
    fn is_library_namespace(&self, dict: Path) -> bool {
        let name = self.found(dict).and_then(|dict| dict.cast_into::<PyDict>().ok()?.get_item("__name__").ok()?);
        name.is_some_and(|name| matches!(name.extract::<&str>(), Ok("torch" | "math" | "numpy")))
    }
}
