//! Calls that the script makes for real, and whose results the graphs take as inputs.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use stoker_ir::script::Var;
use stoker_torch::TensorRef;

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
        let (positional, keywords) = args.to_python(self.py)?;
        let like = self.recorded(self.recorder.predict(operator, &positional, keywords.as_ref()))?;
        let callee = Callee::Global("stoker._replay", "call_with_grad");
        self.adopt_results(&like, self.call_between_graphs(callee, &args.clone().after(operator), true)?)
    }

    /// The launch of a kernel of the user's own, which may write any tensor that it is given.
    pub fn launch_between_graphs(&self, launcher: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let args = args.clone().after(&self.with_closure(launcher, 0)?);
        self.call_between_graphs(Callee::Global("stoker._cuda", "launch"), &args, true).map(|_| self.none())
    }

    /// A value, paired with what its closure holds now. The script fills a new function's cells only at its end.
    fn with_closure(&self, value: &Obj<'py>, depth: usize) -> PyResult<Obj<'py>> {
        const DEEPEST: usize = 8;
        let is_new_function = value.get_type().is(&self.known.function) && self.outside(value).is_none();
        let cells = if is_new_function { value.getattr("__closure__")?.extract()? } else { None::<Vec<Obj<'py>>> };
        let contents = |cell: &Obj<'py>| match self.cell_get(cell)? {
            Some(contents) if depth < DEEPEST => self.with_closure(&contents, depth + 1),
            _ => Err(self.opaque(value)),
        };
        let closure = cells.iter().flatten().map(contents).collect::<PyResult<Vec<_>>>()?;
        self.tuple(&[value.clone(), self.tuple(&closure)?])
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
