//! Records a part's backward, by calling eager's own nodes on stand-ins one after the other.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use stoker_ir::Operator;
use stoker_ir::TensorType;
use stoker_ir::graph::Op;
use stoker_ir::graph::{Arg, Value};
use stoker_ir::history::Formula;

use super::nodes::{Node, Target};
use super::origins::Maker;
use crate::arguments::Operand;
use crate::numbers::{Number, to_python};
use crate::session::Session;
use crate::{Failure, Obj, changing, layout, unsupported};

pub struct Writer<'a, 'py> {
    pub this: &'a Bound<'py, Session>,
    pub nodes: &'a mut [Node<'py>],
    /// The layout of the first gradient that each tensor gets from a later part, which its own part then expects.
    pub layouts: FxHashMap<Target, TensorType>,
    /// The nodes whose backward has a collective, in the order that the parts run them.
    pub communicating: Vec<usize>,
}

impl<'py> Writer<'_, 'py> {
    /// `members` are in order. `outlets` has the root's results that get a gradient, and `arrived` goes by those.
    pub fn formula(
        &mut self,
        members: &[usize],
        outlets: &[usize],
        arrived: &[bool],
        edges: &[Target],
    ) -> Result<Formula, Failure> {
        let (py, session, root) = (self.this.py(), self.this.get(), members[members.len() - 1]);
        let first_node = session.tape().draft().graph.nodes.len();
        let (mut pending, mut tangents) = (FxHashMap::default(), vec![None; outlets.len()]);
        for (outlet, &result) in outlets.iter().enumerate().filter(|(outlet, _)| arrived[*outlet]) {
            let target = Target::Node { node: root, result };
            let dense = || layout::like(&session.symbols, &self.nodes[root].result(result).operand.ty);
            let (seed, _, value) = session.placeholder(py, self.layouts.get(&target).cloned().unwrap_or_else(dense))?;
            pending.insert(target, seed);
            tangents[outlet] = Some(value);
        }
        let mut idle = Vec::new();
        for (position, &node) in members.iter().enumerate().rev() {
            let arrives = |&(_, result): &(usize, usize)| pending.contains_key(&Target::Node { node, result });
            idle.extend((!self.nodes[node].results.iter().any(arrives)).then_some(position));
            if self.nodes[node].hides_saved()
                && !arrived.contains(&false)
                && !self.nodes[node].results.iter().all(arrives)
            {
                self.find_saved(node)?;
            }
            self.run(node, &mut pending)?;
        }
        let gradients = edges.iter().map(|edge| pending.get(edge).map(|it| self.hand_over(*edge, it)).transpose());
        let gradients = gradients.collect::<Result<_, _>>()?;
        let mut tape = session.tape();
        tape.flush_assertions();
        Ok(Formula { tangents, nodes: first_node..tape.draft().graph.nodes.len(), gradients, idle })
    }

    /// Runs a node on zeros, only to see what it reads. A second derivative may bring it the gradients that the first
    /// does not.
    fn find_saved(&mut self, member: usize) -> Result<(), Failure> {
        let (py, node, mut zeros) = (self.this.py(), &self.nodes[member], FxHashMap::default());
        for &(_, result) in &node.results {
            let ty = &node.result(result).operand.ty;
            let (sizes, options) = (self.sizes_of(ty)?, self.options_of(ty)?);
            let made =
                Session::record(self.this, || py.import("torch")?.call_method("zeros", (sizes,), Some(&options)))?;
            zeros.insert(Target::Node { node: member, result }, made);
        }
        self.run(member, &mut zeros)
    }

    /// Does what autograd's engine does for one node.
    fn run(&mut self, member: usize, pending: &mut FxHashMap<Target, Obj<'py>>) -> Result<(), Failure> {
        let (py, session, node) = (self.this.py(), self.this.get(), &mut self.nodes[member]);
        let count = node.object.getattr(intern!(py, "_input_metadata"))?.len()?;
        let mut incoming = vec![None; count];
        for &(number, result) in &node.results {
            incoming[number] = pending.remove(&Target::Node { node: member, result });
        }
        let callee = match node.origin.maker {
            Maker::Function(_) => node.object.getattr(intern!(py, "apply"))?,
            // The engine runs it all the same, and it raises if what it saved has been written.
            Maker::Operator(_) if node.holds => node.object.clone(),
            _ if incoming.iter().all(Option::is_none) => return Ok(()),
            Maker::SubclassFunction => node.object.getattr(intern!(py, "apply"))?,
            Maker::Operator(_) | Maker::OnSubclass => node.object.clone(),
        };
        session.tape().lines.running = Some(node.object.call_method0(intern!(py, "_sequence_nr"))?.extract()?);
        let first_new = session.tape().next_tensor();
        session.tape().operands_seen = node.hides_saved().then(Vec::new);
        let collectives = session.tape().collectives;
        session.tape().changing = changing::in_backward_of(&node.origin);
        let given = Session::record(self.this, || callee.call1(PyTuple::new(py, incoming)?));
        changing::settle(session)?;
        if session.tape().collectives > collectives && !self.communicating.contains(&member) {
            self.communicating.push(member);
        }
        let seen = session.tape().operands_seen.take().into_iter().flatten();
        node.saved.extend(seen.filter(|id| *id < first_new && session.tape().is_from_forward(*id)));
        node.holds |= !node.saved.is_empty();
        let given = given?;
        let mut given = given.cast::<PyTuple>().map_or_else(|_| vec![given.clone()], |all| all.iter().collect());
        if matches!(node.origin.maker, Maker::SubclassFunction) {
            // It answers for each argument, and only tensors have edges.
            let mut args = node.origin.args.iter();
            given.retain(|_| matches!(args.next(), Some(Arg::Tensor(_))));
        }

        let node = &self.nodes[member];
        let operands = node.operands();
        for (edge, gradient) in node.edges.iter().zip(given).filter(|(_, gradient)| !gradient.is_none()) {
            let Some((target, operand)) = *edge else { continue };
            let Operand { id, ty, .. } = &operands[operand].operand;
            let wrapper = {
                let tape = session.tape();
                tape.is_shell(*id).then(|| tape.object(py, *id))
            };
            let mut gradient = match wrapper {
                Some(wrapper) => self.fitted_to_wrapper(gradient, &wrapper)?,
                None => self.fitted(gradient, ty)?,
            };
            if let Some(earlier) = pending.remove(&target) {
                gradient = Session::record(self.this, || earlier.add(gradient))?;
            }
            pending.insert(target, gradient);
        }
        Ok(())
    }

    fn operand(&self, gradient: &Obj<'py>) -> Result<Operand, Failure> {
        let tape = self.this.get().tape();
        tape.find(gradient).map_or_else(
            || unsupported("a gradient that is a constant, or a tensor subclass"),
            |id| Ok(Operand::of(&tape, id)),
        )
    }

    fn sizes_of(&self, ty: &TensorType) -> PyResult<Bound<'py, PyTuple>> {
        let (py, symbols) = (self.this.py(), &self.this.get().symbols);
        let sizes = ty.sizes.iter().map(|size| to_python(py, symbols, &Number::Int(size.clone())));
        PyTuple::new(py, sizes.collect::<PyResult<Vec<_>>>()?)
    }

    fn options_of(&self, ty: &TensorType) -> Result<Bound<'py, PyDict>, Failure> {
        let (py, torch) = (self.this.py(), self.this.get().torch);
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), torch.dtype_to_python(py, ty.dtype))?;
        options.set_item(intern!(py, "device"), torch.device(py, ty.device)?)?;
        Ok(options)
    }

    /// A formula may leave it to the engine to sum over broadcast dims, and to convert.
    fn fitted(&self, mut gradient: Obj<'py>, wanted: &TensorType) -> Result<Obj<'py>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let (found, wanted) = (self.operand(&gradient)?.ty, session.symbols.simplify(wanted));
        if found.sizes != wanted.sizes {
            let sizes = self.sizes_of(&wanted)?;
            gradient = Session::record(self.this, || gradient.call_method1(intern!(py, "sum_to_size"), (sizes,)))?;
        }
        if (found.dtype, found.device) != (wanted.dtype, wanted.device) {
            let options = self.options_of(&wanted)?;
            gradient = Session::record(self.this, || gradient.call_method(intern!(py, "to"), (), Some(&options)))?;
        }
        Ok(gradient)
    }

    fn fitted_to_wrapper(&self, mut gradient: Obj<'py>, wrapper: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        Session::record(self.this, || {
            for (attribute, method) in [("shape", "sum_to_size"), ("dtype", "to")] {
                let wanted = wrapper.getattr(attribute)?;
                if gradient.getattr(attribute)?.ne(&wanted)? {
                    gradient = gradient.call_method1(method, (wanted,))?;
                }
            }
            Ok(gradient)
        })
    }

    fn hand_over(&mut self, edge: Target, gradient: &Obj<'py>) -> Result<Value, Failure> {
        let (session, Operand { id, mut ty, .. }) = (self.this.get(), self.operand(gradient)?);
        let mut tape = session.tape();
        let mut value = tape.read_tensor(id);
        if !layout::is_dense(&session.symbols, &ty) {
            ty = layout::like(&session.symbols, &ty);
            value = tape.emit_one(Op::pure(Operator::CloneTensor), vec![Arg::Tensor(value), Arg::None], ty.clone());
        }
        self.layouts.entry(edge).or_insert(ty);
        Ok(value)
    }
}
