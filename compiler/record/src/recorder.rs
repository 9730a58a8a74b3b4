//! The interpreter's side of the recorder.

use std::cell::{Cell, RefCell};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::guard::TensorSpec;
use stoker_ir::{Real, RealSym, Sym, TensorType};
use stoker_torch::{Entered, State, TensorRef};

use crate::arguments::{Operand, requires_grad, type_of};
use crate::builtins::{Invocation, set_requires_grad};
use crate::nested::{Arguments, Swaps, map_arguments, swapped_back};
use crate::numbers::{self, Number, Symbols, from_python, not, to_python};
use crate::renumber::{Renumberer, drop_unused_inputs};
use crate::roles::Roles;
use crate::segments::{Handles, Tracking, add_input};
use crate::session::Session;
use crate::{Failure, Obj, Recording, Role, Symbolic, TensorId, custom, finish, layout, unsupported};

/// Attributes that depend on nothing but what a stand-in shares with the real tensor.
const ATTRIBUTES: &str = "
    shape dtype device layout ndim requires_grad T H mT mH real imag data itemsize nbytes names is_cpu is_cuda is_ipu
    is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr is_vulkan is_xla is_xpu";

pub struct Recorder {
    session: Py<Session>,
    roles: &'static Roles,
    handles: RefCell<Handles>,
    /// How often the trace has entered autocast without leaving it.
    autocast_depth: Cell<i64>,
    /// Inference modes that the trace has entered. Each restores an earlier state when it is left or freed.
    open_modes: RefCell<Vec<Py<PyAny>>>,
    _state: Entered,
}

impl Recorder {
    /// Gives this thread the caller's state until the recorder is dropped.
    pub fn start(py: Python<'_>, state: &State) -> PyResult<Recorder> {
        let entered = state.enter(py)?;
        let session = Session::new(py, state)?;
        // A write through a view is then differentiated through the same views, not through `as_strided`.
        session.get().torch.native.bind(py).call_method1("_set_view_replay_enabled", (true,))?;
        Ok(Recorder {
            session: session.unbind(),
            roles: Roles::get(py)?,
            handles: RefCell::default(),
            autocast_depth: Cell::new(0),
            open_modes: RefCell::default(),
            _state: entered,
        })
    }

    fn symbols(&self) -> &Symbols {
        &self.session.get().symbols
    }

    /// A stand-in for one of the caller's tensors. The `changing` dims become symbols, unless they are 0 or 1.
    pub fn tensor_input<'py>(
        &self,
        real: &Obj<'py>,
        changing: &[bool],
    ) -> Result<(Obj<'py>, TensorId, TensorSpec), Failure> {
        let session = self.session.get();
        let (Some(tensor), Some(ty)) = (TensorRef::of(real), type_of(real)) else {
            return unsupported("a tensor that is sparse, nested, quantised, conjugated or wrapped, or has no memory");
        };
        let (sizes, strides) = layout::symbolic(self.symbols(), tensor.sizes(), tensor.strides(), changing);
        let (ty, span) = (TensorType { sizes, strides, ..ty }, tensor.byte_span());
        let tracking = {
            let _no_overrides = session.torch.below_autograd();
            Tracking::of(real)?
        };
        let _prepared = session.prepare_thread(real.py())?;
        let mut handles = self.handles.borrow_mut();
        let family = handles.family_at(&mut session.tape(), &span)?;
        let spec = TensorSpec { ty: ty.clone(), requires_grad: tracking != Tracking::Untracked };
        let (object, id) = add_input(self.session.bind(real.py()), ty, tracking, None, family)?;
        handles.callers.push((id, span));
        Ok((object, id, spec))
    }

    pub fn int_input<'py>(&self, py: Python<'py>, value: i64) -> PyResult<(Obj<'py>, Sym)> {
        let sym = self.symbols().new_int(value);
        Ok((to_python(py, self.symbols(), &Number::Int(sym.into()))?, sym))
    }

    pub fn real_input<'py>(&self, py: Python<'py>, value: f64) -> PyResult<(Obj<'py>, RealSym)> {
        let sym = self.symbols().new_real(value);
        Ok((to_python(py, self.symbols(), &Number::Real(Real::Sym(sym)))?, sym))
    }

    pub fn symbolic(&self, object: &Obj<'_>) -> Option<Symbolic> {
        let session = self.session.get();
        if session.torch.is_stand_in(object) {
            return session.tape().find(object).map(Symbolic::Tensor);
        }
        let number = session.torch.is_symbolic_number(object).then(|| from_python(self.symbols(), object))??;
        Some(match self.symbols().simplify(&number) {
            Number::Int(size) => Symbolic::Int(size),
            Number::Real(real) => Symbolic::Real(real),
            Number::Bool(cond) => Symbolic::Bool(cond),
        })
    }

    /// Python's exact semantics for a function of `operator` or `math`, or for `int`, `float`, `bool`, `min`, `max`,
    /// `round` or `divmod`. Specialises what it cannot express.
    pub fn arithmetic<'py>(&self, name: &str, operands: &[Obj<'py>]) -> Result<Obj<'py>, Failure> {
        if let ("divmod", [first, _]) = (name, operands) {
            let parts = [self.arithmetic("floordiv", operands)?, self.arithmetic("mod", operands)?];
            return Ok(PyTuple::new(first.py(), parts)?.into_any());
        }
        numbers::arithmetic(self.symbols(), name, operands)
    }

    /// The plain int, float or bool, with a guard. Any other object comes back as it is.
    pub fn specialise<'py>(&self, object: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        match from_python(self.symbols(), object).filter(|_| self.session.get().torch.is_symbolic_number(object)) {
            Some(number) => Ok(to_python(object.py(), self.symbols(), &self.symbols().specialise(&number)?)?),
            None => Ok(object.clone()),
        }
    }

    /// Requires a number to have this truth: by a guard, or by an assertion in the graph if it has no value yet.
    /// Gives false if it is known to have the other.
    pub fn expect(&self, number: &Obj<'_>, truth: bool) -> Result<bool, Failure> {
        let Some(number) = from_python(self.symbols(), number) else {
            return unsupported("a condition that is no number");
        };
        Ok(self.symbols().expect(if truth { number.truth() } else { not(number.truth()) }).is_some())
    }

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
        if let Some(known) = known.filter(|known| known.role != Role::Operator) {
            return self.call_directly(&known.name, callable, args, kwargs);
        }
        let (py, this) = (callable.py(), self.session.bind(callable.py()));
        let _prepared = this.get().prepare_thread(py)?;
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

    /// Opens or closes a region that the user wants recomputed in the backward.
    pub fn checkpoint(&self, opens: bool) {
        self.session.get().tape().mark_checkpoint(opens);
    }

    fn invoke<'py>(
        &self,
        name: &str,
        invocation: &Invocation<'_, 'py>,
        swaps: &mut Swaps<'py>,
    ) -> Result<Obj<'py>, Failure> {
        self.session.get().tape().start_call();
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

    fn current_arguments<'py>(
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
        match name {
            "autocast_increment_nesting" => self.autocast_depth.update(|depth| depth + 1),
            "autocast_decrement_nesting" => self.autocast_depth.update(|depth| depth - 1),
            "_InferenceMode.__enter__" => self.open_modes.borrow_mut().push(args.get_item(0)?.unbind()),
            "_InferenceMode.__exit__" => drop(self.open_modes.borrow_mut().pop()),
            _ => {}
        }
        Ok(result)
    }

    /// What torch is given for this argument.
    fn current<'py>(&self, object: &Obj<'py>, swaps: &mut Swaps<'py>) -> Result<Obj<'py>, Failure> {
        let this = self.session.bind(object.py());
        let Some(handle) = this.get().tape().find(object) else {
            return match TensorRef::of(object) {
                Some(_) => unsupported("a real tensor among the arguments of a traced call"),
                None => Ok(object.clone()),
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
        let alias = this.get().torch.operator(py, "aten.alias.default")?;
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
        let is_input = || {
            let tape = this.get().tape();
            tape.find(&current).is_none_or(|id| tape.drafts[tape.segment].inputs.iter().any(|own| own.stand_in == id))
        };
        let is_known = match name {
            "is_leaf" | "retains_grad" | "grad" => !is_input(),
            "grad_fn" => !requires_grad(&current)?,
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

    /// Says that the script needs the real tensor.
    ///
    /// # Panics
    /// If it is not one of this recorder's stand-ins.
    pub fn export(&self, tensor: &Obj<'_>) -> TensorId {
        let id = self.session.get().tape().find(tensor).expect("only a stand-in is exported");
        self.handles.borrow_mut().exported.insert(id);
        id
    }

    /// Ends the current segment, and gives its number. Stand-ins stay usable, as inputs of later segments.
    pub fn cut(&self, py: Python<'_>) -> Result<usize, Failure> {
        let mut tape = self.session.bind(py).get().tape();
        tape.start_segment();
        Ok(tape.segment - 1)
    }

    /// A stand-in for a tensor that a real call after the last cut will have returned. It has the type of `like`, and
    /// may share its memory.
    pub fn adopt<'py>(&self, like: &Obj<'py>, requires_grad: bool) -> Result<(Obj<'py>, TensorId), Failure> {
        let this = self.session.bind(like.py());
        let tape = this.get().tape();
        let (ty, family) = match tape.find(like) {
            Some(tensor) => (Operand::of(&tape, tensor).ty, Some(tape.storage(tape.storage_of(tensor)).family)),
            None => (type_of(like).ok_or_else(|| Failure::Unsupported("a tensor that is not dense".into()))?, None),
        };
        drop(tape);
        let _prepared = this.get().prepare_thread(like.py())?;
        add_input(this, ty, if requires_grad { Tracking::WithHistory } else { Tracking::Untracked }, None, family)
    }

    /// Runs autograd on the stand-ins for each segment's backward.
    pub fn finish(self, py: Python<'_>) -> Result<Recording, Failure> {
        let (this, handles) = (self.session.bind(py), self.handles.take());
        let session = this.get();
        let _prepared = session.prepare_thread(py)?;
        let _plain = session.torch.with_grad(true);
        session.tape().flush_assertions();
        let (mut needed, mut segments) = (handles.exported.clone(), Vec::new());
        let count = session.tape().drafts.len();
        // What a segment must hand on is known once the later ones are closed.
        for number in (0..count).rev() {
            session.tape().segment = number;
            let mut segment = finish::close(this, &needed)?;
            drop_unused_inputs(&mut segment);
            needed.extend(segment.inputs.iter().chain(segment.restrided.iter().map(|(tensor, _)| tensor)));
            segments.insert(0, segment);
        }
        let (conditions, known, late, hints) = self.symbols().outcome();
        let mut renumberer = Renumberer { known, late };
        segments.iter_mut().for_each(|segment| segment.graph = renumberer.copy(&segment.graph));
        let written = handles.exclusive(&session.tape())?;
        Ok(Recording { segments, conditions, written, hints })
    }

    fn restore(&self, py: Python<'_>) -> PyResult<()> {
        for mode in self.open_modes.take().into_iter().rev() {
            mode.call_method1(py, "__exit__", (py.None(), py.None(), py.None()))?;
        }
        let native = self.session.get().torch.native.bind(py);
        let depth = self.autocast_depth.get();
        for _ in 0..depth.abs() {
            native.call_method0(if depth > 0 { "autocast_decrement_nesting" } else { "autocast_increment_nesting" })?;
        }
        // It may hold stand-ins.
        if depth != 0 || native.call_method0("_is_any_autocast_enabled")?.is_truthy()? {
            native.call_method0("clear_autocast_cache")?;
        }
        Ok(())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        Python::attach(|py| self.restore(py).unwrap_or_else(|error| error.write_unraisable(py, None)));
    }
}
