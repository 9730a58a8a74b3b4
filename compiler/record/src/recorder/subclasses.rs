//! What the interpreter needs for wrapper subclasses, and for operators that are written in Python.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Recorder;
use crate::history::origins::Maker;
use crate::nested::{Swaps, map_arguments, swapped_back};
use crate::schema::Schema;
use crate::session::Session;
use crate::torch::Context;
use crate::{Failure, Obj, custom, unsupported, wrappers};

impl Recorder {
    /// Gives the object whose methods `dispatch`, `derivation` and `saves` lead back into the interpreter.
    pub fn serve(&self, interpreter: Obj<'_>) {
        self.session.get().serve(interpreter);
    }

    /// Runs `work`, which calls torch on a user's wrappers. Their `__torch_function__` has had its turn, and in
    /// inference mode they are given composite operators whole.
    pub fn on_users_wrappers<T>(&self, py: Python<'_>, work: impl FnOnce() -> T) -> PyResult<T> {
        let native = self.session.get().torch.native.bind(py);
        let _no_overrides = Context::enter(native.call_method0("DisableTorchFunctionSubclass")?)?;
        let outer = self.keeps_composites.replace(native.call_method0("is_inference_mode_enabled")?.is_truthy()?);
        let result = work();
        self.keeps_composites.set(outer);
        Ok(result)
    }

    /// Swaps stand-ins for the interpreter's names for them.
    pub fn for_interpreter<'py>(&self, value: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        Ok(map_arguments(&PyTuple::new(value.py(), [value])?, None, &mut |it| Ok(self.handle_of(it)))?.0.get_item(0)?)
    }

    /// The inverse of [`Recorder::for_interpreter`].
    pub fn for_torch<'py>(&self, value: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        Ok(self.current_arguments(&PyTuple::new(value.py(), [value])?, None, &mut Swaps::new())?.0.get_item(0)?)
    }

    /// What a class's `__torch_dispatch__` must return once torch has corrected its aliasing: the argument that was
    /// written, or else its own result.
    pub fn aliased_result<'py>(
        &self,
        operator: &Obj<'py>,
        args: &[Obj<'py>],
        own: &Obj<'py>,
    ) -> Result<Obj<'py>, Failure> {
        match (Schema::of(operator)?, args) {
            (operator, _) if !operator.writes() => Ok(own.clone()),
            (operator, [first, ..]) if operator.is_in_place() && !operator.is_view() => Ok(first.clone()),
            (operator, _) => unsupported(format!("{} on a wrapper subclass", operator.id)),
        }
    }

    /// Really applies one of the Functions of torch's own subclasses, or one of ours that makes such a tensor.
    pub fn apply_function<'py>(&self, class: &Obj<'py>, args: &Bound<'py, PyTuple>) -> Result<Obj<'py>, Failure> {
        let (py, this) = (class.py(), self.session.bind(class.py()));
        let (session, mut swaps) = (this.get(), Swaps::new());
        let _prepared = session.prepare_thread(py)?;
        let (args, _) = self.current_arguments(args, None, &mut swaps)?;
        let run = || Session::record(this, || class.call_method1("apply", &args));
        let result = wrappers::with_origin(session, Maker::SubclassFunction, args.as_slice(), run)?;
        let view = session.tape().find(&result).filter(|_| session.is_tracked(&result));
        let Some(view) = view else { return swapped_back(result, &swaps) };
        // It is a view of a wrapper's insides, which have no history. So it becomes a copy.
        let copy = Session::record(this, || result.call_method0("clone"))?;
        let mut tape = session.tape();
        let own = tape.find(&copy).ok_or_else(|| Failure::Fault("a clone is no stand-in".into()))?;
        let (own, source) = (tape.storage_of(own), tape.storage_of(view));
        tape.note_copy(own, Some(source)).map(|()| copy)
    }

    /// Whether this is an operator of another library than ATen, of which some overload is made of other operators.
    pub fn is_foreign_composite(&self, callable: &Obj<'_>) -> PyResult<bool> {
        if self.roles.operator_name(callable).is_none_or(|(library, _)| library == "aten") {
            return Ok(false);
        }
        Ok(custom::overloads(callable)?.iter().any(|overload| Schema::of(overload).is_ok_and(|it| it.is_composite)))
    }

    /// The overload that a call of an operator comes to, with its arguments as the dispatcher passes them on.
    pub fn normalised<'py>(
        &self,
        operator: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Failure> {
        let helpers = operator.py().import("stoker._composites")?;
        helpers.call_method1("normalised", (operator, args, kwargs)).map_err(Failure::Raised)
    }

    /// Has the interpreter asked about each operator inside the open checkpoint. Gives the former setting.
    pub fn ask_what_is_saved(&self, asks: bool) -> bool {
        std::mem::replace(&mut self.session.get().tape().asks_what_is_saved, asks)
    }
}
