//! Wrapper subclasses: tensors with no data of their own, whose class says what each operator means.
//!
//! torch is given a *twin* in place of each of the program's, so that a trace changes none. The recorder meets them
//! below autograd. For a user's class it then calls back here, and `__torch_dispatch__` is inlined. The twin of one of
//! torch's own is a real instance around stand-ins, whose code runs for real.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use rustc_hash::FxHashMap;
use stoker_ir::guard::{Access, Literal, Path};
use stoker_ir::script::Var;
use stoker_record::is_torchs_own;

use crate::known::{address, is_kind};
use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

const HELPERS: &str = "stoker._subclasses";

#[derive(Default)]
pub struct Wrappers<'py> {
    /// By the wrapper's path, the segment, and whether it is to get a gradient.
    twins: FxHashMap<(Path, usize, bool), Obj<'py>>,
    /// By a twin's address.
    originals: FxHashMap<usize, Obj<'py>>,
    /// For one that an operator made from the program's wrappers alone: itself, and what `derive` makes it from.
    derivations: FxHashMap<usize, (Obj<'py>, Obj<'py>)>,
    /// For each that gets a gradient: the script's description of that, and the list in which the backward leaves it.
    anchors: Vec<(Var, Bound<'py, PyList>)>,
}

impl<'py> Tracer<'_, 'py> {
    pub fn is_wrapper(&self, value: &Obj<'py>) -> bool {
        let class = value.get_type();
        is_kind(value, &self.known.tensor)
            && !self.is_tensor(value)
            && ["__tensor_flatten__", "__torch_dispatch__"].iter().all(|name| raw_class_attr(&class, name).is_some())
    }

    pub(super) fn is_own_wrapper(&self, value: &Obj<'py>) -> bool {
        self.is_wrapper(value) && is_torchs_own(&value.get_type())
    }

    fn refuse_wrapper(&self, detail: &str) -> PyErr {
        self.unsupported(breaks::TENSOR_OPERATION, detail)
    }

    /// `Tensor._make_wrapper_subclass`. The wrapper is real, and its attributes hold interpreter values.
    pub(super) fn make_wrapper(&self, class: &Obj<'py>, call: &NativeCall<'_, 'py>) -> PyResult<Obj<'py>> {
        let args = call.args.try_map(|value| if value.is(class) { Ok(value.clone()) } else { self.plain(value) })?;
        let is_on = |(name, value): &(String, Obj<'py>)| {
            (name.starts_with("dispatch_") || name == "requires_grad") && value.is_truthy().unwrap_or(true)
        };
        if args.keywords.iter().any(is_on) {
            return Err(self.refuse_wrapper("a new wrapper subclass requires grad, or overrides its sizes"));
        }
        let wrapper = args.apply(call.callee)?;
        self.add_note(&wrapper, Note::MadeBy(call.callee.clone(), args));
        Ok(wrapper)
    }

    /// What torch is given for a wrapper.
    pub(super) fn twin_of(&self, wrapper: &Obj<'py>) -> PyResult<Obj<'py>> {
        if self.recorder.in_transform() {
            return Err(self.refuse_wrapper("a wrapper subclass inside a torch.func transform"));
        }
        // The graph would hold its insides, whose derivative is not the operator's.
        if !self.request.joins_functions && self.is_own_wrapper(wrapper) && self.grad_enabled()? {
            return Err(self.refuse_wrapper("a wrapper subclass outside no_grad, for a back end of your own"));
        }
        self.serve_recorder()?;
        let Some(path) = self.outside(wrapper) else { return Ok(wrapper.clone()) };
        let field =
            |name: &str| self.read_existing(Access::Field(path, name.to_owned())).and_then(|it| self.plain(&it));
        let key = (path, self.recorder.segment(), self.grad_enabled()? && field("requires_grad")?.is_truthy()?);
        if let Some(twin) = self.torch.wrappers.borrow().twins.get(&key) {
            return Ok(twin.clone());
        }
        let is_dense = field("layout")?.to_string() == "torch.strided";
        let strides = || self.plain(&self.read_existing(self.reading_method(path, "stride", Vec::new()))?);
        let twin = match (self.is_own_wrapper(wrapper), is_dense) {
            (true, true) => self.own_twin(wrapper, key.2, [field("shape")?, strides()?])?,
            (true, false) => self.own_twin(wrapper, key.2, [self.none(), self.none()])?,
            (false, true) if !key.2 => {
                let layout = (field("shape")?, strides()?, field("dtype")?, field("device")?);
                self.py.import(HELPERS)?.call_method1("twin", layout)?
            }
            (false, _) => return Err(self.refuse_wrapper("a wrapper subclass requires grad, or is not dense")),
        };
        let mut wrappers = self.torch.wrappers.borrow_mut();
        wrappers.originals.insert(address(&twin), wrapper.clone());
        wrappers.twins.insert(key, twin.clone());
        Ok(twin)
    }

    fn own_twin(&self, wrapper: &Obj<'py>, is_tracked: bool, [shape, strides]: [Obj<'py>; 2]) -> PyResult<Obj<'py>> {
        // Its memory may still be being filled, so it cannot be the input of a graph.
        if raw_class_attr(&wrapper.get_type(), "trigger_wait").is_some() {
            return Err(self.refuse_wrapper("the result of a collective that was started outside the graph"));
        }
        let flattened = self.collect(&self.call_special(wrapper, "__tensor_flatten__", Args::default())?)?;
        let (mut parts, mut carriers) = (Vec::new(), Vec::new());
        for name in self.collect(&flattened[0])? {
            let part = self.get_attr(wrapper, name.extract()?)?;
            if self.is_tensor(&part) && carriers.is_empty() {
                carriers.push((name.clone(), part.clone()));
            }
            let part = if self.is_tensor(&part) { part } else { self.pinned_value(&part)? };
            parts.push(self.tuple(&[name, part])?);
        }
        let (name, mut carrier) = carriers.pop().ok_or_else(|| self.opaque(wrapper))?;
        let seen = PyList::empty(self.py);
        if is_tracked {
            let description = self.reserve_literal();
            let args = Args::of(&[wrapper, &name, &self.placeholder(description)?]);
            carrier = self.adopt(&carrier, true, self.call_at_entry(Callee::Global(HELPERS, "anchor"), &args)?)?;
            self.torch.wrappers.borrow_mut().anchors.push((description, seen.clone()));
        }
        let layout = self.tuple(&[self.pinned_value(&flattened[1])?, shape, strides])?;
        let args = [carrier, name, wrapper.get_type().into_any(), self.tuple(&parts)?, layout, seen.into_any()];
        let (wrap, args) = (self.py.import(HELPERS)?.getattr("Wrap")?, PyTuple::new(self.py, args)?);
        let apply = || self.recorded(self.recorder.apply_function(&wrap, &args));
        if is_tracked { apply() } else { self.without_grad(apply) }
    }

    /// Once the backward has been recorded. False if a wrapper's gradient is not always of one kind.
    pub fn describe_gradients_of_wrappers(&self) -> PyResult<bool> {
        for (description, seen) in std::mem::take(&mut self.torch.wrappers.borrow_mut().anchors) {
            let seen: Vec<Vec<u8>> = seen.extract()?;
            if seen.windows(2).any(|pair| pair[0] != pair[1]) {
                return Ok(false);
            }
            self.define_literal(description, Literal::Bytes(seen.into_iter().next().unwrap_or_default()));
        }
        Ok(true)
    }

    /// `Function.apply` for one that goes with torch's own wrappers.
    pub(super) fn apply_own_function(&self, class: &Obj<'py>, inputs: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        let argument = |input: &Obj<'py>| match self.is_wrapper(input) {
            true => self.twin_of(input),
            false if self.is_tensor(input) => Ok(input.clone()),
            false => self.pinned_value(input),
        };
        self.serve_recorder()?;
        if !self.request.joins_functions || self.recorder.in_transform() {
            return Err(self.refuse_wrapper("a DTensor or jagged tensor in a transform, or for a back end of your own"));
        }
        let args = PyTuple::new(self.py, inputs.iter().map(argument).collect::<PyResult<Vec<_>>>()?)?;
        self.without_twins(&self.recorded(self.recorder.apply_function(class, &args))?)
    }

    /// An attribute that is an operator, or that only the wrapper's class can work out.
    pub fn wrapper_field(&self, wrapper: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        if !self.is_wrapper(wrapper)
            || !(super::is_view(name) || self.is_own_wrapper(wrapper) && matches!(name, "shape" | "ndim"))
        {
            return Ok(None);
        }
        let twin = self.twin_of(wrapper)?;
        let get = || self.recorded(self.recorder.get(&twin, name));
        let found = if self.is_own_wrapper(wrapper) { get() } else { self.recorder.on_users_wrappers(self.py, get)? };
        self.without_twins(&found?).map(Some)
    }

    /// A value from torch, as the interpreter knows it.
    pub(super) fn without_twins(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>() {
            let items = value.try_iter()?.map(|item| self.without_twins(&item?)).collect::<PyResult<Vec<_>>>()?;
            return value.get_type().call1((items,));
        }
        if self.is_own_wrapper(value) {
            self.note_birth(value);
        }
        Ok(self.torch.wrappers.borrow().originals.get(&address(value)).unwrap_or(value).clone())
    }

    /// An operator and its arguments from the dispatch mode, as the interpreter knows them.
    pub(super) fn dispatched(
        &self,
        operator: &Obj<'py>,
        args: &Obj<'py>,
        kwargs: &Obj<'py>,
    ) -> PyResult<[Obj<'py>; 3]> {
        let ops = self.get_attr(&self.import_module("torch")?, "ops")?;
        let operator = operator.to_string().split('.').try_fold(ops, |owner, part| self.get_attr(&owner, part))?;
        let known = |value: &Obj<'py>| self.without_twins(&self.recorded(self.recorder.for_interpreter(value))?);
        let keywords = PyDict::new(self.py);
        for (name, value) in kwargs.cast::<PyDict>().into_iter().flatten() {
            keywords.set_item(name, known(&value)?)?;
        }
        Ok([operator, known(args)?, keywords.into_any()])
    }

    /// Inlines the `__torch_dispatch__` of the wrappers among an operator's arguments.
    pub fn dispatch_to_wrappers(&self, operator: &Obj<'py>, args: &Obj<'py>, kwargs: &Obj<'py>) -> PyResult<Obj<'py>> {
        let name = self.text(&operator.to_string());
        let [operator, args, kwargs] = self.dispatched(operator, args, kwargs)?;
        let derived = (self.derived(&args), self.is_plain(&kwargs)?);
        let changes = || (self.write_count(), self.effects.journal.borrow().effects.len());
        let before = changes();
        let result = self.call_model("dispatch", &[&operator, &args, &kwargs])?;
        if self.progress.has_ended.get() && changes() != before {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a wrapper subclass changes something in the backward"));
        }
        if let ((Some(args), true), true) = (derived, self.is_wrapper(&result) && self.outside(&result).is_none()) {
            let derivation = self.tuple(&[self.py.Ellipsis().into_bound(self.py), name, args, kwargs])?;
            self.torch.wrappers.borrow_mut().derivations.insert(address(&result), (result.clone(), derivation));
        }
        self.recorded(self.recorder.for_torch(&self.torch_argument(&result)?))
    }

    /// The value with a derivation for each new wrapper, if it holds only those, the program's own and literals.
    fn derived(&self, value: &Obj<'py>) -> Option<Obj<'py>> {
        if value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>() {
            let items = value.try_iter().ok()?.map(|item| self.derived(&item.ok()?)).collect::<Option<Vec<_>>>()?;
            return self.tuple(&items).ok();
        }
        if stoker_guards::literal_of(value).is_some() || self.is_wrapper(value) && self.outside(value).is_some() {
            return Some(value.clone());
        }
        self.torch.wrappers.borrow().derivations.get(&address(value)).map(|(_, derivation)| derivation.clone())
    }

    /// The graph's object from which a second derivative gets this wrapper.
    pub fn derivation_of(&self, twin: &Obj<'py>) -> PyResult<Obj<'py>> {
        if !self.request.joins_functions {
            return Err(self.refuse_wrapper("a gradient through a wrapper subclass, for a back end of your own"));
        }
        let refusal = || self.refuse_wrapper("a gradient through a wrapper subclass that was made from traced tensors");
        self.placeholder(self.build_before_graphs(&self.derived(&self.without_twins(twin)?).ok_or_else(refusal)?)?)
    }
}
