//! Calls that the script makes for real, and whose results the graphs take as inputs.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use stoker_ir::guard::Access;
use stoker_ir::script::Var;
use stoker_record::Symbolic;
use stoker_torch::{State, TensorRef};

use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    /// A stand-in for the tensor that the script will have in `real`, laid out as `like` is.
    pub fn adopt(&self, like: &Obj<'py>, requires_grad: bool, real: Var) -> PyResult<Obj<'py>> {
        let (stand_in, id) = self.recorded(self.recorder.adopt(like, requires_grad))?;
        self.effects.builder.borrow_mut().add_adopted(id, real);
        Ok(stand_in)
    }

    pub fn stand_in_like(&self, real: &Obj<'py>) -> PyResult<Obj<'py>> {
        let rank = TensorRef::of(real).map_or(0, |real| real.sizes().len());
        Ok(self.recorded(self.recorder.tensor_input(real, &vec![false; rank]))?.0)
    }

    /// For one of the program's tensors that is lazily conjugated or negated: a copy in which that has been done.
    pub fn resolved(&self, tensor: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_simple = |real: TensorRef<'_>| !real.is_wrapper() && tensor.get_type().is(&self.known.tensor);
        let Some(path) = self.outside(tensor).filter(|_| TensorRef::of(tensor).is_some_and(is_simple)) else {
            return Ok(None);
        };
        let ask = |method| self.pin(self.reading_method(path, method, Vec::new()));
        if !["is_conj", "is_neg"].map(ask).iter().flatten().any(|bit| bit.is(self.boolean(true))) {
            return Ok(None);
        }
        let pinned = ["layout", "shape", "dtype", "device", "requires_grad"]
            .map(|name| self.pin(Access::Field(path, name.to_owned())));
        let [Some(_), Some(shape), Some(dtype), Some(device), Some(requires_grad)] = pinned else { return Ok(None) };
        // What is computed from the copy follows its order of dims.
        let strides = ask("stride").map(|strides| strides.extract::<Vec<i64>>()).transpose()?;
        if !strides.is_some_and(|strides| strides.is_sorted_by(|outer, inner| outer >= inner)) {
            return Ok(None);
        }
        let like = self.blank(&shape, &dtype, &device)?;
        let (callee, args) = (Callee::Global("stoker._replay", "resolve"), Args::of(&[tensor]));
        let real = match self.recorder.segment() == 0 && self.recorder.writes_to_inputs() == 0 {
            true => self.call_at_entry(callee, &args)?,
            false => self.call_between_graphs(callee, &args, false)?,
        };
        let copy = self.adopt(&like, requires_grad.is_truthy()?, real)?;
        let Some(Symbolic::Tensor(id)) = self.recorder.symbolic(&copy) else { return Ok(None) };
        self.recorded(self.recorder.note_copy(id))?;
        Ok(Some(copy))
    }

    /// A contiguous stand-in that nothing will read, to say what a call between graphs returns.
    fn blank(&self, sizes: &Obj<'py>, dtype: &Obj<'py>, device: &Obj<'py>) -> PyResult<Obj<'py>> {
        let keywords = vec![("dtype".to_owned(), dtype.clone()), ("device".to_owned(), device.clone())];
        let (args, keywords) = Args { positional: vec![sizes.clone()], keywords }.to_python(self.py)?;
        self.recorded(self.recorder.call(&self.py.import("torch")?.getattr("empty")?, &args, keywords.as_ref()))
    }

    /// Calls a function for real. It gives tensors that are laid out as `likes` are.
    pub fn call_for_real(
        &self,
        function: &Obj<'py>,
        args: &Args<'py>,
        likes: &Obj<'py>,
        is_tracked: bool,
    ) -> PyResult<Obj<'py>> {
        let real = self.call_between_graphs(Callee::Value(function.clone()), args, true)?;
        let adopt = |(at, like): (usize, &Obj<'py>)| self.adopt(like, is_tracked, self.part_of(real, at));
        self.tuple(&self.collect(likes)?.iter().enumerate().map(adopt).collect::<PyResult<Vec<_>>>()?)
    }

    /// The product of one of the program's sparse tensors with a dense one, if that is what this call is.
    pub fn sparse_product(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let is_product = call.owner.starts_with("torch")
            && matches!(call.method, "_sparse_mm" | "spmm" | "mm" | "matmul" | "__matmul__");
        let Some([left, right]) = call.positional().filter(|_| is_product) else { return Ok(None) };
        let path = self.outside(left).filter(|_| left.get_type().is(&self.known.tensor) && self.is_tensor(right));
        let layout = path.and_then(|path| self.pin(Access::Field(path, "layout".to_owned())));
        let is_sparse = layout.is_some_and(|layout| layout.to_string().starts_with("torch.sparse"));
        is_sparse.then(|| self.call_model("sparse_product", &[call.callee, left, right])).transpose()
    }

    /// `torch.get_rng_state`, whose answer depends on the draws made before it.
    pub fn generator_state(&self, function: &Obj<'py>) -> PyResult<Obj<'py>> {
        let like = self.stand_in_like(&function.call0()?)?;
        self.adopt(&like, false, self.call_between_graphs(Callee::Value(function.clone()), &Args::default(), false)?)
    }

    /// Whether a `random.Random` draws its bits in C, so that drawing early runs none of the program's code.
    pub fn is_ordinary_random(&self, source: &Obj<'py>) -> PyResult<bool> {
        let class = self.type_of(source)?;
        let in_c = |name| {
            PyResult::Ok(self.class_attr(&class, name)?.is_some_and(|method| self.native_name(&method).is_some()))
        };
        Ok(in_c("random")? && in_c("getrandbits")?)
    }

    /// One number from Python's `random`. All are drawn, in order, before the first graph, which reads them as data.
    pub fn draw(&self, method: &Obj<'py>, args: &Args<'py>, is_int: bool) -> PyResult<Obj<'py>> {
        if self.torch.rereads.borrow().is_open() {
            return Err(self.unsupported(breaks::UNREPEATABLE, "it draws other numbers from `random` each time"));
        }
        let source = &args.positional[0];
        if self.outside(source).is_none() {
            return Err(self.opaque(source));
        }
        let args = args.try_map(|value| if value.is(source) { Ok(value.clone()) } else { self.plain(value) })?;
        if is_int && args.values().any(|value| !value.is(source) && value.extract::<i32>().is_err()) {
            return Err(self.unsupported(breaks::UNKNOWN_CALL, "a random int may not fit a tensor"));
        }
        let number = if is_int { self.int(0) } else { 0f64.into_pyobject(self.py)?.into_any() };
        let like = self.stand_in_like(&self.py.import("stoker._replay")?.call_method1("as_tensor", (number,))?)?;
        let drawn = self.call_before_graphs(Callee::Global("stoker._replay", "draw"), &args.after(method))?;
        let tensor = self.adopt(&like, false, drawn)?;
        self.recorded(self.recorder.call(&self.known.tensor.getattr("item")?, &PyTuple::new(self.py, [tensor])?, None))
    }

    /// A custom operator with a backward of the user's own, which autograd must attach to real tensors.
    pub(super) fn call_operator_between_graphs(&self, operator: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        // The script makes the call before it replays the trace's switches.
        if !State::capture(self.py)?.has_autocast_of(&self.request.state) && has_autocast_rule(operator)? {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "a custom operator under a change of autocast"));
        }
        let (positional, keywords) = args.to_python(self.py)?;
        let like = self.recorded(self.recorder.predict(operator, &positional, keywords.as_ref()))?;
        let callee = Callee::Global("stoker._replay", "call_with_grad");
        self.adopt_results(&like, self.call_between_graphs(callee, &args.clone().after(operator), true)?)
    }

    /// The launch of a kernel of the user's own, which may write any tensor that it is given.
    pub fn launch_between_graphs(&self, launcher: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let launcher = self.with_closure(launcher, 0, &|_| true)?.ok_or_else(|| self.opaque(launcher))?;
        let args = args.clone().after(&launcher);
        self.call_between_graphs(Callee::Global("stoker._cuda", "launch"), &args, true).map(|_| self.none())
    }

    /// A value, paired with what its closure holds now. The script fills a new function's cells only at its end.
    /// `None` if it holds anything else that `suits` rejects.
    fn with_closure(
        &self,
        value: &Obj<'py>,
        depth: usize,
        suits: &dyn Fn(&Obj<'py>) -> bool,
    ) -> PyResult<Option<Obj<'py>>> {
        const DEEPEST: usize = 16;
        let is_new = self.outside(value).is_none();
        let parts: Vec<Option<Obj<'py>>> = if is_new && value.get_type().is(&self.known.function) {
            let cells: Option<Vec<Obj<'py>>> = value.getattr("__closure__")?.extract()?;
            cells.iter().flatten().map(|cell| self.cell_get(cell)).collect::<PyResult<_>>()?
        } else if is_new && value.is_exact_instance_of::<PyTuple>() {
            self.collect(value)?.into_iter().map(Some).collect()
        } else if suits(value) {
            Vec::new()
        } else {
            return Ok(None);
        };
        let paired = |part: &Option<Obj<'py>>| match part {
            Some(part) if depth < DEEPEST => self.with_closure(part, depth + 1, suits),
            _ => Ok(None),
        };
        let parts = parts.iter().map(paired).collect::<PyResult<Option<Vec<_>>>>()?;
        parts.map(|parts| self.tuple(&[value.clone(), self.tuple(&parts)?])).transpose()
    }

    /// For a value whose Python code a real call will run. That code must find all as the trace has left it.
    pub(super) fn portable(&self, value: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_finished = |part: &Obj<'py>| {
            self.is_tensor(part)
                || self.is_symbolic_number(part)
                || self.outside(part).is_some()
                || stoker_guards::literal_of(part).is_some()
        };
        if self.write_count() > 0 { Ok(None) } else { self.with_closure(value, 0, &is_finished) }
    }

    /// It is traced on the CPU. Elsewhere it is called between two graphs, or failing that at a break.
    pub(super) fn call_flex_attention(
        &self,
        function: &Obj<'py>,
        args: Args<'py>,
        resumable: bool,
    ) -> PyResult<Obj<'py>> {
        let model = |name: &str| self.inline(&self.known.models.getattr(name)?, args.clone(), false);
        if self.truth(&model("is_on_cpu")?)? {
            return self.inline(function, args, false);
        }
        let result = model("flex_between_graphs")?;
        if !result.is_none() {
            return Ok(result);
        }
        self.tail_call(&self.get_attr(&self.import_module("stoker._handover")?, "flex_attention")?, args, resumable)
    }

    fn adopt_results(&self, like: &Obj<'py>, real: Var) -> PyResult<Obj<'py>> {
        if self.is_tensor(like) {
            return self.adopt(like, self.is_inexact(like)?, real);
        }
        if like.is_exact_instance_of::<PyTuple>() || like.is_exact_instance_of::<PyList>() {
            let parts = like
                .try_iter()?
                .enumerate()
                .map(|(position, part)| self.adopt_results(&part?, self.part_of(real, position)));
            return like.get_type().call1((parts.collect::<PyResult<Vec<_>>>()?,));
        }
        if like.is_none() { Ok(like.clone()) } else { Err(self.opaque(like)) }
    }

    /// Keeps track of what an operator did that the recorder cannot know matters.
    pub(super) fn after_operator(&self, operator: &Obj<'py>, args: &Args<'py>) -> PyResult<()> {
        let name = self.native_name(operator).map_or_else(|| operator.to_string(), |name| name.to_string());
        if !name.starts_with("torch.") && !name.starts_with("aten.") && !name.starts_with("<class") {
            self.effects.committed.set(true);
        }
        // A write must reach memory before any tensor is read that may share it through an array.
        let may_write =
            || name.ends_with('_') || name.contains("_.") || args.keywords.iter().any(|(name, _)| name == "out");
        if self.torch.shares_memory_with_numpy.get() && may_write() { self.end_graph() } else { Ok(()) }
    }
}

fn has_autocast_rule(operator: &Obj<'_>) -> PyResult<bool> {
    operator.py().import("stoker._composites")?.call_method1("has_autocast_rule", (operator,))?.is_truthy()
}
