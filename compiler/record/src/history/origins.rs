//! Which call made each of autograd's nodes.
//!
//! Autograd gives a call's results their node only after the recorder has returned them. So the results wait here, and
//! are asked before anything can change the answer: before the next write, or when the segment is closed.

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use stoker_ir::graph::Arg;

use crate::arguments::{Operand, operands, plain_argument};
use crate::checkpoints::Checkpoint;
use crate::numbers::{Number, from_python};
use crate::schema::{Kind, Schema};
use crate::session::Session;
use crate::tape::WindowId;
use crate::{Failure, Obj, TensorId};

/// A tensor as a call found or left it.
#[derive(Clone)]
pub struct Use {
    pub operand: Operand,
    pub window: WindowId,
    pub is_tracked: bool,
    /// It was a number or a real tensor, which the node may have saved as such.
    pub is_literal: bool,
}

#[derive(Clone, Copy)]
pub enum Maker {
    Operator(&'static Schema),
    /// An `autograd.Function`, by the position of its description among the graph's objects.
    Function(u32),
    /// An operator on torch's own subclasses.
    OnSubclass,
    /// One of the Functions that go with those.
    SubclassFunction,
}

#[derive(Clone)]
pub struct Origin {
    pub maker: Maker,
    pub args: Vec<Arg<Use>>,
    pub returns: Vec<Arg<Use>>,
    /// Set if the call wrote to a view of this tensor, whose node it then is.
    pub base: Option<Use>,
    /// The checkpoint under which it was made.
    pub checkpoint: Option<Checkpoint>,
}

pub fn uses(args: &[Arg<Use>]) -> Vec<&Use> {
    let mut found = Vec::new();
    args.iter().for_each(|arg| arg.visit_tensors(&mut |tensor| found.push(tensor)));
    found
}

/// A node, which keeps its address only while it is held.
pub struct Made {
    _node: Py<PyAny>,
    /// By position among the calls, which is also an order in which each node follows those that it leads to.
    pub origin: usize,
    /// Autograd's number for each of its tensors, with that one's position among those that the call returned.
    pub results: Vec<(usize, usize)>,
}

#[derive(Default)]
pub struct Origins {
    pub calls: Vec<Origin>,
    /// By address.
    pub nodes: FxHashMap<usize, Made>,
    /// The calls from this one on have not been asked.
    first_unasked: usize,
}

impl Use {
    fn of(session: &Session, py: Python<'_>, id: TensorId, first_literal: TensorId) -> Use {
        let tape = session.tape();
        let is_tracked = session.is_tracked(&tape.object(py, id));
        Use { operand: Operand::of(&tape, id), window: tape.window_of(id), is_tracked, is_literal: id >= first_literal }
    }
}

impl Origin {
    /// A call that is about to be made, unless it can make no node. Stand-ins from `first_literal` on were made for it.
    pub fn begin(
        session: &Session,
        py: Python<'_>,
        maker: Maker,
        args: &[Arg<Operand>],
        first_literal: TensorId,
    ) -> PyResult<Option<Origin>> {
        let is_tracked = |operand: &Operand| session.is_tracked(&session.tape().object(py, operand.id));
        // Autograd detaches what it saves, and gives the copy an old node when it unpacks it.
        let detaches = matches!(maker, Maker::Operator(operator) if operator.detaches());
        if detaches || !session.torch.grad_enabled() || !operands(args).into_iter().any(is_tracked) {
            return Ok(None);
        }
        let mut base = None;
        if let (Maker::Operator(operator), [Arg::Tensor(target), ..]) = (maker, args)
            && operator.is_in_place()
        {
            let object = session.tape().object(py, target.id).getattr(intern!(py, "_base"))?;
            let id = session.tape().find(&object);
            base = id.map(|id| Use::of(session, py, id, first_literal));
        }
        let mut as_use = |operand: &Operand| Use::of(session, py, operand.id, first_literal);
        let args: Vec<_> = args.iter().map(|arg| arg.map_tensors(&mut as_use)).collect();
        uses(&args).iter().filter(|it| it.is_tracked).for_each(|it| session.tape().note_tracked_use(it.operand.id));
        Ok(Some(Origin { maker, args, returns: Vec::new(), base, checkpoint: session.tape().open_checkpoint() }))
    }

    /// Notes the call, with one object for each of its returns.
    pub fn end(mut self, session: &Session, py: Python<'_>, returned: &[Obj<'_>]) {
        let mut other = |object: &Obj<'_>| {
            let tape = session.tape();
            match (tape.find_with_shells(object), from_python(&session.symbols, object)) {
                (Some(id), _) => Some(Arg::Tensor(Operand::of(&tape, id))),
                (None, Some(Number::Int(size))) => Some(Arg::Int(size)),
                _ => None,
            }
        };
        for object in returned {
            let arg = plain_argument(session.torch, object, &mut other).unwrap_or(Arg::None);
            let as_use = |operand: &Operand| Use::of(session, py, operand.id, TensorId(u32::MAX));
            self.returns.push(arg.map_tensors(&mut |operand| Use { is_tracked: false, ..as_use(operand) }));
        }
        session.tape().draft().origins.calls.push(self);
    }

    pub fn is_view(&self) -> bool {
        matches!(self.maker, Maker::Operator(operator) if matches!(operator.kind, Kind::View(_)))
    }
}

/// Asks the results of the latest calls for their nodes.
pub fn settle(session: &Session, py: Python<'_>) -> Result<(), Failure> {
    let mut asked = Vec::new();
    {
        let mut tape = session.tape();
        let origins = &mut tape.draft().origins;
        let first = std::mem::replace(&mut origins.first_unasked, origins.calls.len());
        // A view that was written gets the node of a later call, which takes the view again.
        for (origin, call) in origins.calls.iter().enumerate().skip(first).rev() {
            let results = if let Some(base) = &call.base { vec![base] } else { uses(&call.returns) };
            asked.extend(results.iter().enumerate().map(|(position, result)| (origin, position, result.operand.id)));
        }
    }
    for (origin, position, id) in asked {
        let object = session.tape().object(py, id);
        let node = object.getattr(intern!(py, "grad_fn"))?;
        if !node.is_none() {
            let number = object.getattr(intern!(py, "output_nr"))?.extract()?;
            let mut tape = session.tape();
            let made = tape.draft().origins.nodes.entry(node.as_ptr() as usize);
            let made = made.or_insert_with(|| Made { _node: node.unbind(), origin, results: Vec::new() });
            made.results.extend((made.origin == origin).then_some((number, position)));
        }
    }
    Ok(())
}
