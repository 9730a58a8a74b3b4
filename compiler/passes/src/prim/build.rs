//! Makes primitive nodes, sharing equal ones.

use std::cell::{Cell, Ref, RefCell};

use rustc_hash::FxHashMap;
use stoker_ir::{Compare, Cond, DType, Device, Size};

use super::layout::{dense_pace, settle_joins};
use super::{Id, Kind, Node, Prims};
use crate::facts::Facts;

/// What makes two nodes equal. The last part is a layout that was settled from the start.
type Identity = (Kind, DType, Vec<Size>, Option<Vec<Size>>);

pub struct Builder<'f> {
    pub facts: &'f Facts,
    pub(super) prims: RefCell<Prims>,
    known: RefCell<FxHashMap<Identity, Id>>,
    origin: Cell<Option<usize>>,
    refused: Cell<bool>,
}

/// A node under construction. Arithmetic on these makes further nodes.
#[derive(Clone, Copy)]
pub struct Tensor<'b> {
    pub builder: &'b Builder<'b>,
    pub id: Id,
}

impl<'b> Builder<'b> {
    pub fn new(facts: &'b Facts) -> Builder<'b> {
        let prims = Prims { nodes: Vec::new(), effects: Vec::new(), preconditions: Vec::new(), outputs: Vec::new() };
        Builder {
            facts,
            prims: RefCell::new(prims),
            known: RefCell::default(),
            origin: Cell::new(None),
            refused: Cell::new(false),
        }
    }

    pub fn finish(self, outputs: Vec<Option<Id>>) -> Prims {
        let mut prims = Prims { outputs, ..self.prims.into_inner() };
        settle_joins(&mut prims.nodes);
        prims
    }

    pub fn set_origin(&self, origin: Option<usize>) {
        self.origin.set(origin);
    }

    pub fn tensor(&'b self, id: Id) -> Tensor<'b> {
        Tensor { builder: self, id }
    }

    /// Runs a decomposition. If it gives up or is refused, all that it leaves behind is dead nodes.
    pub fn attempt<T>(&self, decompose: impl FnOnce() -> Option<T>) -> Option<T> {
        let (effects, preconditions) = {
            let prims = self.prims.borrow();
            (prims.effects.len(), prims.preconditions.len())
        };
        self.refused.set(false);
        let result = decompose().filter(|_| !self.refused.get());
        if result.is_none() {
            let mut prims = self.prims.borrow_mut();
            prims.effects.truncate(effects);
            prims.preconditions.truncate(preconditions);
        }
        result
    }

    /// Fails the current [`Builder::attempt`].
    pub fn refuse(&self) {
        self.refused.set(true);
    }

    /// Makes the run fail before its first step if this size is zero.
    pub fn require_positive(&self, size: &Size) {
        let cond = Cond::Ints(Compare::Gt, size.clone(), Size::ZERO);
        let preconditions = &mut self.prims.borrow_mut().preconditions;
        match size.as_const() {
            Some(1..) => {}
            None if !self.facts.is_late(size) && self.facts.hint(size) > 0 => {
                if !preconditions.contains(&cond) {
                    preconditions.push(cond);
                }
            }
            _ => self.refuse(),
        }
    }

    /// Adds a node that is shared with no other.
    pub fn unique(&'b self, node: Node) -> Tensor<'b> {
        let nodes = &mut self.prims.borrow_mut().nodes;
        nodes.push(Node { origin: self.origin.get(), ..node });
        self.tensor(Id::new(nodes.len() - 1))
    }

    pub fn shared(&'b self, node: Node) -> Tensor<'b> {
        let identity = (node.kind.clone(), node.dtype, node.sizes.clone(), node.strides.clone());
        let id = *self.known.borrow_mut().entry(identity).or_insert_with(|| self.unique(node).id);
        self.tensor(id)
    }

    /// A node on the kernels' device that has no memory yet.
    pub fn computed(&'b self, kind: Kind, dtype: DType, sizes: Vec<Size>, pace: Vec<i64>) -> Tensor<'b> {
        self.shared(Node { kind, dtype, device: self.facts.backend.device, sizes, strides: None, pace, origin: None })
    }

    /// A node that is not a tensor.
    pub fn action(&'b self, kind: Kind) -> Id {
        let (dtype, device) = (DType::Bool, Device::Cpu);
        self.unique(Node { kind, dtype, device, sizes: Vec::new(), strides: None, pace: Vec::new(), origin: None }).id
    }

    pub fn keep(&self, effect: Id) {
        self.prims.borrow_mut().effects.push(effect);
    }

    pub fn set_results(&self, call: Id, results: Vec<Option<Id>>) {
        if let Kind::Call(call) = &mut self.prims.borrow_mut().nodes[call.index()].kind {
            call.results = results;
        }
    }

    pub fn node_count(&self) -> usize {
        self.prims.borrow().nodes.len()
    }

    /// The pace of a dense tensor whose dims lie in the same order as those of `like`.
    pub fn dense_pace(&self, sizes: &[Size], like: &[i64]) -> Vec<i64> {
        dense_pace(self.facts, sizes, like)
    }
}

impl<'b> Tensor<'b> {
    /// Nothing may be built while this is held.
    pub fn node(self) -> Ref<'b, Node> {
        Ref::map(self.builder.prims.borrow(), |prims| &prims[self.id])
    }

    pub fn kind(self) -> Kind {
        self.node().kind.clone()
    }

    pub fn dtype(self) -> DType {
        self.node().dtype
    }

    pub fn sizes(self) -> Vec<Size> {
        self.node().sizes.clone()
    }

    pub fn size(self, dim: usize) -> Size {
        self.node().sizes[dim].clone()
    }

    pub fn rank(self) -> usize {
        self.node().sizes.len()
    }

    pub fn numel(self) -> Size {
        Size::product(&self.node().sizes)
    }

    pub fn pace(self) -> Vec<i64> {
        self.node().pace.clone()
    }
}
