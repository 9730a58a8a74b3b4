//! The history that a graph leaves for autograd: eager's own, with runs of its nodes merged.
//!
//! A *part* is one of eager's nodes, its *root*, with the nodes that a backward can reach only through that one. Each
//! tensor that code outside the graph can get hold of is an output of a root. So a part runs exactly when eager's
//! nodes would, and every hook, `retain_grad` and `autograd.grad` sees all of its gradient.
//!
//! ```text
//! hidden = (x @ w).tanh()      part 0: mm, tanh     edges to x and w
//! loss = hidden.exp().sum()    part 1: exp, sum     an edge to part 0
//! return loss, hidden
//! ```

use std::ops::Range;

use bincode::{Decode, Encode};

use crate::graph::{Arg, Base, Value};
use crate::{Operator, Size, TensorType};

/// Where a gradient goes when it leaves a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Edge {
    /// To the history that an input had when the graph began.
    Input(usize),
    /// To an earlier part, by position in [`Part::outlets`].
    Part { part: usize, outlet: usize },
}

/// Where the gradient of a member's operand goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Source {
    /// By position in [`Part::edges`].
    Edge(usize),
    /// To an earlier member, by position among the tensors that it returns.
    Member { member: usize, result: usize },
}

/// A tensor that a member takes or returns.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Slot {
    pub ty: TensorType,
    pub source: Option<Source>,
    /// Its contents, if eager's node saved it.
    pub saved: Option<Value>,
    /// The caller's tensor in whose memory that lay, by position in [`Member::watches`].
    pub watch: Option<usize>,
    /// It is a view of that tensor, and so stays on this memory if the tensor's `.data` is assigned.
    pub is_view: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Callee {
    /// An operator that computes new tensors, and may write the arguments at these positions.
    Operator {
        operator: Operator,
        mutated: Vec<usize>,
    },
    /// An operator that leaves its result in its first argument. If that is a view, the node is its base's.
    /// One that `restrides` changes only sizes and strides, as `t_` does.
    InPlace {
        operator: Operator,
        within: Option<Box<Within>>,
        restrides: bool,
    },
    View(Operator),
    /// An `autograd.Function`, as this one of the graph's objects describes it.
    Function(u32),
    /// A call on one of torch's own tensor subclasses. It cannot be made again, as the plan has only their insides.
    OnSubclass,
}

/// The base of a view that is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Within {
    pub base: Slot,
    /// Of the view, from the base's first element.
    pub offset: Size,
    pub way_back: WayBack,
}

/// Where a second derivative goes on from the saved result of a write through a view. Eager holds the view's node weakly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum WayBack {
    /// Straight to the operator's own node, as the view is gone or the caller cannot tell.
    Operator,
    /// To the base, through the view's node, which a later node holds.
    Base,
    /// To the view, which is this output of the graph.
    View(usize),
}

/// One of eager's nodes, as the call that makes it. Making that call again gives eager's own formula.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Member {
    pub callee: Callee,
    pub args: Vec<Arg<Slot>>,
    /// One for each return of the callee.
    pub returns: Vec<Arg<Slot>>,
    /// It has saved something, and so cannot run after a backward has freed it.
    pub holds: bool,
    /// The inputs and results that it, or a checkpoint around it, has saved. It cannot run after a write to one of them.
    pub watches: Vec<Base>,
    /// Those that it reads as they are by then, written or not: saved as `.data`, or a weight inside a checkpoint.
    pub peeks: Vec<Base>,
    /// The ranges of [`crate::graph::Graph::recompute`], by number, that eager runs again to get what it saved.
    pub checkpoint: Option<Range<usize>>,
}

impl Member {
    /// Its operands, then its results.
    pub fn slots(&self) -> Vec<&Slot> {
        let mut slots = Vec::new();
        if let Callee::InPlace { within: Some(within), .. } = &self.callee {
            slots.push(&within.base);
        }
        self.args.iter().chain(&self.returns).for_each(|arg| arg.visit_tensors(&mut |slot| slots.push(slot)));
        slots
    }

    /// Set for a write through a view.
    pub fn way_back(&self) -> Option<WayBack> {
        match &self.callee {
            Callee::InPlace { within, .. } => within.as_ref().map(|within| within.way_back),
            _ => None,
        }
    }
}

/// A tensor of a part's root that gets a gradient.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Outlet {
    /// By position among the tensors that the root returns.
    pub returned: usize,
    pub ty: TensorType,
    /// The result of the graph that it is. Otherwise only later parts know of it.
    pub result: Option<usize>,
}

/// A part's backward for one pattern of arriving gradients.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Formula {
    /// By outlet, the value that stands for its gradient if that arrives.
    pub tangents: Vec<Option<Value>>,
    /// The graph's nodes that were recorded for it. They may also read views that were taken for another formula.
    pub nodes: Range<usize>,
    /// By edge.
    pub gradients: Vec<Option<Value>>,
    /// The members to which no gradient comes.
    pub idle: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Kind {
    /// In the first formula every gradient arrives. With `fills`, eager takes zeros for one that does not.
    Computed { formulas: Vec<Formula>, fills: bool },
    /// A view that the caller gets. Its one member is really called, so that autograd knows it for a view.
    View,
    /// A backward inside the graph has freed its root.
    Spent,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Part {
    pub kind: Kind,
    /// In the order that eager made them, so the root is last.
    pub members: Vec<Member>,
    pub outlets: Vec<Outlet>,
    pub edges: Vec<Edge>,
}

impl Part {
    pub fn formulas(&self) -> &[Formula] {
        if let Kind::Computed { formulas, .. } = &self.kind { formulas } else { &[] }
    }

    pub fn formulas_mut(&mut self) -> &mut [Formula] {
        if let Kind::Computed { formulas, .. } = &mut self.kind { formulas } else { &mut [] }
    }

    pub fn can_unfold(&self) -> bool {
        self.members.iter().all(|member| member.callee != Callee::OnSubclass)
    }

    /// The values that eager's nodes saved, each once and in order.
    pub fn saved_by_eager(&self) -> Vec<Value> {
        let mut values: Vec<Value> =
            self.members.iter().flat_map(Member::slots).filter_map(|slot| slot.saved).collect();
        values.sort_unstable();
        values.dedup();
        values
    }

    /// By outlet, the graph's result that it is, if the root has saved it.
    pub fn saved_results(&self) -> Vec<Option<usize>> {
        let is_direct = |root: &&Member| root.way_back() != Some(WayBack::Operator);
        let mut returned = Vec::new();
        let returns = self.members.last().filter(is_direct).into_iter().flat_map(|root| &root.returns);
        returns.for_each(|arg| arg.visit_tensors(&mut |slot| returned.push(slot)));
        let is_saved = |outlet: &Outlet| returned.get(outlet.returned).is_some_and(|slot| slot.saved.is_some());
        self.outlets.iter().map(|outlet| outlet.result.filter(|_| is_saved(outlet))).collect()
    }

    /// The formula for gradients that arrive at these outlets.
    pub fn formula_for(&self, arrived: &[bool]) -> Option<usize> {
        let Kind::Computed { formulas, fills } = &self.kind else { return None };
        let fits = |formula: &Formula| formula.tangents.iter().map(Option::is_some).eq(arrived.iter().copied());
        formulas.iter().position(fits).or((*fills && arrived.contains(&true)).then_some(0))
    }

    /// By member: whether eager looks at what it saved, if it is `running`. A node does even when no gradient comes,
    /// except that of a write through a view.
    pub fn looking(&self, running: Option<&[bool]>, arrived: &[bool]) -> Vec<bool> {
        let formula = self.formula_for(arrived).map(|formula| &self.formulas()[formula]);
        let is_idle = |at: usize| formula.map_or(!arrived.contains(&true), |formula| formula.idle.contains(&at));
        let looks = |(at, member): (usize, &Member)| {
            running.is_none_or(|runs| runs[at])
                && !(matches!(member.callee, Callee::InPlace { within: Some(_), .. }) && is_idle(at))
        };
        self.members.iter().enumerate().map(looks).collect()
    }

    /// By member: whether eager runs it when only the gradients of these edges are wanted.
    pub fn running(&self, wanted: &[bool]) -> Vec<bool> {
        let mut runs = Vec::with_capacity(self.members.len());
        for member in &self.members {
            let is_wanted = |slot: &&Slot| match slot.source {
                Some(Source::Edge(edge)) => wanted[edge],
                Some(Source::Member { member, .. }) => runs[member],
                None => false,
            };
            // `backward(inputs=...)` also runs the node of a tensor whose `grad` it fills.
            runs.push(runs.len() + 1 == self.members.len() || member.slots().iter().any(is_wanted));
        }
        runs
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Backward {
    /// Nodes before this one are the forward.
    pub first_node: usize,
    /// In the order that eager made their roots.
    pub parts: Vec<Part>,
    /// The graph's outputs that parts of [`Kind::View`] make, by position.
    pub views: Vec<(usize, Edge)>,
}

impl Backward {
    pub fn formulas(&self) -> impl Iterator<Item = &Formula> {
        self.parts.iter().flat_map(Part::formulas)
    }

    pub fn gradients(&self) -> impl Iterator<Item = Value> {
        self.formulas().flat_map(|formula| &formula.gradients).flatten().copied()
    }

    pub fn has_history(&self, result: usize) -> bool {
        self.parts.iter().flat_map(|part| &part.outlets).any(|outlet| outlet.result == Some(result))
    }
}
