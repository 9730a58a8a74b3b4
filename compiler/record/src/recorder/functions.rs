//! An `autograd.Function` whose backward joins the graph.
//!
//! The interpreter runs that backward once, straight after the forward, on made-up gradients. Its nodes are taken out
//! of the graph again and kept as a template, which is copied in whenever autograd reaches the Function.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;
use stoker_ir::Operator;
use stoker_ir::graph::Op;
use stoker_ir::graph::{Arg, Node, Value};

use super::Recorder;
use crate::arguments::Operand;
use crate::history::origins::{self, Maker, Origin};
use crate::nested::{Swaps, swapped_back};
use crate::numbers::from_python;
use crate::session::Session;
use crate::{Failure, Obj, TensorId, layout, unsupported};

/// One call of a Function, once its forward has been recorded. What is no tensor is `None`.
pub struct Applied<'py> {
    pub inputs: Bound<'py, PyTuple>,
    pub outputs: Bound<'py, PyTuple>,
    pub saved: Bound<'py, PyTuple>,
    /// By output: whether its gradient is zeros when none arrives. Otherwise it is `None`, or must arrive.
    pub has_gradient: Vec<bool>,
    pub fills: bool,
}

#[pyclass(frozen, module = "stoker")]
pub struct Template {
    /// By output.
    tangents: Vec<Option<Value>>,
    fills: bool,
    nodes: Vec<Node>,
    /// For each input that is a tensor.
    gradients: Vec<Option<Value>>,
}

impl Template {
    fn copy_in<'py>(&self, this: &Bound<'py, Session>, arrived: &[Obj<'py>]) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (py, session) = (this.py(), this.get());
        if session.torch.grad_enabled() {
            return unsupported("a backward with create_graph=True through an autograd.Function");
        }
        let (mut tape, mut renamed) = (session.tape(), FxHashMap::default());
        for (tangent, arrived) in self.tangents.iter().zip(arrived) {
            let Some(tangent) = *tangent else { continue };
            let ty = tape.draft().graph.ty(tangent).clone();
            let (operator, args) = match tape.find(arrived) {
                Some(id) => (Operator::CloneTensor, vec![Arg::Tensor(tape.read_tensor(id)), Arg::None]),
                None if self.fills => {
                    let sizes = Arg::List(ty.sizes.iter().cloned().map(Arg::Int).collect());
                    (Operator::Zeros, vec![sizes, Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device), Arg::None])
                }
                None => return unsupported("an autograd.Function that is given no gradient"),
            };
            renamed.insert(tangent, tape.emit_one(Op::pure(operator), args, ty));
        }
        for node in &self.nodes {
            let args = node.args.iter().map(|arg| arg.map_tensors(&mut |value| *renamed.get(value).unwrap_or(value)));
            let types =
                node.results.iter().map(|value| value.map(|value| tape.draft().graph.ty(value).clone())).collect();
            let results = tape.emit(node.op.clone(), args.collect(), types);
            renamed.extend(node.results.iter().flatten().copied().zip(results.into_iter().flatten()));
        }
        drop(tape);
        let stand_in = |value: Value| Ok(session.holding(py, *renamed.get(&value).unwrap_or(&value))?.0);
        self.gradients.iter().map(|gradient| gradient.map(stand_in).transpose()).collect()
    }
}

#[pymethods]
impl Template {
    /// The session is the dispatch mode. Holding it would make a cycle through autograd's nodes.
    fn __call__<'py>(&self, session: &Bound<'py, Session>, arrived: Vec<Obj<'py>>) -> PyResult<Vec<Option<Obj<'py>>>> {
        self.copy_in(session, &arrived).map_err(|failure| session.get().symbols.raise(failure))
    }
}

impl Recorder {
    /// Whether this is a number that gets its value only while a graph runs.
    pub fn is_late(&self, number: &Obj<'_>) -> bool {
        from_python(self.symbols(), number).is_some_and(|number| self.symbols().is_late(&number))
    }

    /// Whether the Function's outputs are its own or its inputs, and all that it saved beside those has no history.
    pub fn can_join(&self, applied: &Applied<'_>, first_own: TensorId) -> bool {
        let (tape, is_among) =
            (self.session.get().tape(), |all: &Bound<'_, PyTuple>, one: &Obj<'_>| all.iter().any(|it| it.is(one)));
        let is_own = |output: &Obj<'_>| {
            tape.find(output).is_some_and(|id| id >= first_own && tape.is_current(id) && tape.input(id).is_none())
        };
        let has_history = |saved: &Obj<'_>| stoker_torch::TensorRef::of(saved).is_some_and(|it| it.requires_grad());
        applied.outputs.iter().all(|output| output.is_none() || is_own(&output) || is_among(&applied.inputs, &output))
            && applied
                .saved
                .iter()
                .all(|it| !has_history(&it) || is_among(&applied.inputs, &it) || is_among(&applied.outputs, &it))
    }

    /// What the next stand-in will be called.
    pub fn next_tensor(&self) -> TensorId {
        self.session.get().tape().next_tensor()
    }

    /// Records what `backward` does with a gradient or `None` for each output. It gives one for each tensor input.
    pub fn record_template<'py, E>(
        &self,
        applied: &Applied<'py>,
        backward: impl FnOnce(Vec<Obj<'py>>) -> Result<Vec<Obj<'py>>, E>,
    ) -> Result<Result<Template, E>, Failure> {
        let (py, session) = (applied.inputs.py(), self.session.get());
        let prepared = session.prepare_thread(py)?;
        let everything = PyTuple::new(py, [&applied.inputs, &applied.outputs, &applied.saved])?;
        self.current_arguments(&everything, None, &mut Swaps::new())?;
        // The views that they are must stay in the graph when the template's nodes go.
        for saved in self.current_arguments(&applied.saved, None, &mut Swaps::new())?.0 {
            let mut tape = session.tape();
            tape.find(&saved).into_iter().for_each(|id| _ = tape.read_tensor(id));
        }
        let (mut tangents, mut arrived) = (Vec::new(), Vec::new());
        for (output, has_gradient) in applied.outputs.iter().zip(&applied.has_gradient) {
            let id = session.tape().find(&output).filter(|_| *has_gradient);
            let ty = id.map(|id| layout::like(&session.symbols, &Operand::of(&session.tape(), id).ty));
            let made = ty.map(|ty| session.placeholder(py, ty)).transpose()?;
            tangents.push(made.as_ref().map(|(.., value)| *value));
            arrived.push(made.map_or_else(|| py.None().into_bound(py), |(object, ..)| object));
        }
        drop(prepared);
        origins::settle(session, py)?;

        let (segment, first_node) = (self.segment(), session.tape().start_backward());
        let (first_own, symbols) = (session.tape().next_storage(), self.symbols().int_count());
        session.tape().earliest_written = None;
        let returned = {
            let _as_in_a_backward = session.torch.with_grad(false);
            let _uncached =
                session.torch.switch(py, "is_autocast_cache_enabled", "set_autocast_cache_enabled", false)?;
            backward(arrived)
        };
        let mut tape = session.tape();
        tape.in_backward = false;
        let returned = match returned {
            Ok(returned) => returned,
            Err(error) => return Ok(Err(error)),
        };
        let is_foreign =
            |gradient: &Obj<'_>| !gradient.is_none() && tape.find(gradient).is_none_or(|id| !tape.is_current(id));
        if tape.segment != segment
            || tape.earliest_written.is_some_and(|storage| storage < first_own)
            || returned.iter().any(is_foreign)
        {
            return unsupported("a backward that does more than compute");
        }
        let gradients = returned.iter().map(|gradient| tape.find(gradient).map(|id| tape.read_tensor(id))).collect();
        tape.flush_assertions();
        let nodes = tape.draft().graph.nodes.split_off(first_node);
        if self.symbols().int_count() != symbols || nodes.iter().any(|node| node.has_effect(false)) {
            return unsupported("a backward that draws, checks or calls another library");
        }
        Ok(Ok(Template { tangents, fills: applied.fills, nodes, gradients }))
    }

    /// Gives the outputs their node, and returns them. `description` is what the script will give the graph for it,
    /// and `others` are the saved tensors that are neither inputs nor outputs.
    pub fn join<'py>(
        &self,
        applied: &Applied<'py>,
        (others, inert): (&Bound<'py, PyTuple>, &Bound<'py, PyTuple>),
        template: Template,
        description: Obj<'py>,
    ) -> Result<Vec<Obj<'py>>, Failure> {
        let (py, this) = (description.py(), self.session.bind(description.py()));
        let (session, mut swaps) = (this.get(), Swaps::new());
        let _prepared = session.prepare_thread(py)?;
        let parts = PyTuple::new(py, [&applied.inputs, others, &applied.outputs, &applied.saved, inert])?;
        let (inputs, others, outputs, saved, inert): (Vec<Obj<'py>>, Vec<Obj<'py>>, Obj<'py>, Obj<'py>, Obj<'py>) =
            self.current_arguments(&parts, None, &mut swaps)?.0.extract()?;
        let mut tape = session.tape();
        let operand = |object: &Obj<'_>| tape.find(object).map_or(Arg::None, |id| Arg::Tensor(Operand::of(&tape, id)));
        let args: Vec<_> = inputs.iter().chain(&others).map(operand).collect();
        let objects = &mut tape.draft().objects;
        objects.push(description.unbind());
        let maker = Maker::Function(objects.len() as u32 - 1);
        let no_literals = tape.next_tensor();
        drop(tape);
        let origin = Origin::begin(session, py, maker, &args, no_literals)?;
        let join = py.import("stoker._functions")?.getattr("join")?;
        let joined = Session::record(this, || join.call1((template, inputs, outputs, saved, inert)))?;
        let joined: Vec<Obj<'py>> = joined.extract()?;
        origin.into_iter().for_each(|origin| origin.end(session, py, &joined));
        joined.into_iter().map(|output| swapped_back(output, &swaps)).collect()
    }
}
