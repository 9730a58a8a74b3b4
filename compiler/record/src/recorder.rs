//! The interpreter's side of the recorder.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice, PyTuple};
use stoker_ir::guard::TensorSpec;
use stoker_ir::{Real, RealSym, Sym, TensorType};
use stoker_torch::{Entered, State, TensorRef};

use crate::arguments::{Operand, requires_grad, type_of};
use crate::builtins::{Invocation, set_requires_grad};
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

/// Deeper arguments mean nothing to torch, and may be cyclic.
const DEEPEST_ARGUMENT: usize = 130;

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

/// Objects that were swapped for a call, each with the one that it replaced.
type Swaps<'py> = Vec<(Obj<'py>, Obj<'py>)>;

impl Recorder {
    /// Gives this thread the caller's state until the recorder is dropped.
    pub fn start(py: Python<'_>, state: &State) -> PyResult<Recorder> {
        let entered = state.enter(py)?;
        let session = Session::new(py, state.inference_mode())?;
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
        let _normal = session.outside_inference(real.py())?;
        let mut handles = self.handles.borrow_mut();
        let mut family = None;
        for (other, _) in handles.callers.iter().filter(|(_, other)| other.start < span.end && span.start < other.end) {
            let mut tape = session.tape();
            let own = tape.storage(tape.storage_of(*other)).family;
            if tape.written.contains(&own) {
                return unsupported("an input that shares memory with another that the graph has written");
            }
            tape.overlapping.insert(own);
            family = Some(own);
        }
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
        let _normal = this.get().outside_inference(py)?;
        let (mut swaps, mut is_symbolic, mut needs_grad) = (Swaps::new(), false, false);
        let operator = self.roles.operator_name(callable);
        let is_custom = operator.as_ref().is_some_and(|(library, _)| library != "aten");
        let (args, kwargs) = map_arguments(args, kwargs, &mut |object| {
            let current = self.current(object, &mut swaps)?;
            is_symbolic |= this.get().torch.is_symbolic_number(object) || self.symbols().int_count() > 0;
            needs_grad |= is_custom && this.get().torch.is_stand_in(&current) && requires_grad(&current)?;
            Ok(current)
        })?;
        if is_custom {
            custom::admit(callable, needs_grad && this.get().torch.grad_enabled())?;
        }
        let name = match (known, &operator) {
            (Some(known), _) => &known.name,
            (None, Some((_, name))) if !is_custom => name,
            _ => "",
        };
        let effects = this.get().tape().effects;
        let result = match (Invocation { this, callable, args: &args, kwargs: kwargs.as_ref() }).run(name) {
            // Parts of torch take only plain numbers. An error that remains has eager's words in it.
            Err(Failure::Raised(error)) if is_symbolic => {
                if this.get().tape().effects != effects {
                    return unsupported(error.to_string());
                }
                let (args, kwargs) =
                    map_arguments(&args, kwargs.as_ref(), &mut |object| self.fixed(object, &mut swaps))?;
                Invocation { this, callable, args: &args, kwargs: kwargs.as_ref() }.run(name)?
            }
            result => result?,
        };
        swapped_back(result, &swaps)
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
        let _normal = this.get().outside_inference(py)?;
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
        let _normal = self.session.get().outside_inference(tensor.py())?;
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
        let _normal = this.get().outside_inference(like.py())?;
        add_input(this, ty, if requires_grad { Tracking::WithHistory } else { Tracking::Untracked }, None, family)
    }

    /// Runs autograd on the stand-ins for each segment's backward.
    pub fn finish(self, py: Python<'_>) -> Result<Recording, Failure> {
        let (this, handles) = (self.session.bind(py), self.handles.take());
        let session = this.get();
        let _normal = session.outside_inference(py)?;
        let _plain = session.torch.with_grad(true);
        session.tape().flush_assertions();
        let (mut needed, mut segments) = (handles.exported, Vec::new());
        let count = session.tape().drafts.len();
        // What a segment must hand on is known once the later ones are closed.
        for number in (0..count).rev() {
            session.tape().segment = number;
            let mut segment = finish::close(this, &needed)?;
            drop_unused_inputs(&mut segment);
            needed.extend(&segment.inputs);
            segments.insert(0, segment);
        }
        let (conditions, known, late, hints) = self.symbols().outcome();
        let mut renumberer = Renumberer { known, late };
        segments.iter_mut().for_each(|segment| segment.graph = renumberer.copy(&segment.graph));
        let tape = session.tape();
        let is_written = |tensor: &TensorId| tape.written.contains(&tape.storage(tape.storage_of(*tensor)).family);
        let written = handles.callers.iter().map(|(tensor, _)| *tensor).filter(is_written).collect();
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

type Leaves<'a, 'py> = &'a mut dyn FnMut(&Obj<'py>) -> Result<Obj<'py>, Failure>;

fn map_arguments<'py>(
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    leaf: Leaves<'_, 'py>,
) -> Result<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>), Failure> {
    let args = map_leaves(args, leaf, 0)?.cast_into().map_err(PyErr::from)?;
    let Some(kwargs) = kwargs else { return Ok((args, None)) };
    let mapped = PyDict::new(args.py());
    for (keyword, value) in kwargs {
        mapped.set_item(keyword, map_leaves(&value, leaf, 0)?)?;
    }
    Ok((args, Some(mapped)))
}

/// Goes into tuples, lists and slices, and rebuilds only those in which something changed.
fn map_leaves<'py>(object: &Obj<'py>, leaf: Leaves<'_, 'py>, depth: usize) -> Result<Obj<'py>, Failure> {
    let py = object.py();
    let items: Vec<Obj<'py>> = if let Ok(tuple) = object.cast::<PyTuple>() {
        tuple.iter().collect()
    } else if let Ok(list) = object.cast::<PyList>() {
        list.iter().collect()
    } else if object.is_instance_of::<PySlice>() {
        ["start", "stop", "step"].into_iter().map(|name| object.getattr(name)).collect::<PyResult<_>>()?
    } else {
        return leaf(object);
    };
    if depth > DEEPEST_ARGUMENT {
        return unsupported(format!("an argument nested more than {DEEPEST_ARGUMENT} deep"));
    }
    let mapped = items.iter().map(|item| map_leaves(item, leaf, depth + 1)).collect::<Result<Vec<_>, _>>()?;
    Ok(if mapped.iter().zip(&items).all(|(new, old)| new.is(old)) {
        object.clone()
    } else if object.is_instance_of::<PyList>() {
        PyList::new(py, mapped)?.into_any()
    } else if object.is_instance_of::<PySlice>() {
        object.get_type().call1(PyTuple::new(py, mapped)?)?
    } else if object.get_type().module()?.to_str()?.starts_with("torch") {
        // `torch.Size` and the named results are made from one sequence.
        object.get_type().call1((mapped,))?
    } else {
        PyTuple::new(py, mapped)?.into_any()
    })
}

fn swapped_back<'py>(result: Obj<'py>, swaps: &Swaps<'py>) -> Result<Obj<'py>, Failure> {
    if swaps.is_empty() {
        return Ok(result);
    }
    let original = |object: &Obj<'py>| {
        swaps.iter().rev().fold(object.clone(), |now, (new, old)| if now.is(new) { old.clone() } else { now })
    };
    map_leaves(&result, &mut |object| Ok(original(object)), 0)
}
