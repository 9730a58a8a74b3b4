//! A *stage* is one anchor's loops, with everything that is not an anchor inlined.

use rustc_hash::FxHashMap;
use stoker_ir::loops::Reduce;
use stoker_ir::{DType, Size};

use super::anchors::Anchors;
use crate::facts::Facts;
use crate::index::{Ranges, axis, dot};
use crate::prim::{Id, Kind, Map, Prims, Scalar, dim_order};

/// The axis that counts a kernel's rows. A stage's own axes follow it.
pub const ROW: usize = 0;

/// Operands are positions of earlier operations.
#[derive(Clone, Debug)]
pub enum Op {
    Load {
        root: Id,
        index: Size,
    },
    Scalar(Scalar),
    Index(Size),
    Map(Map, Vec<usize>),
    /// Checks a value against the extent of this axis, and makes it the axis's value.
    Lookup {
        value: usize,
        axis: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sink {
    Store,
    /// With `across`, each lane has a result of its own. Otherwise lanes share the folded axis.
    Fold {
        op: Reduce,
        across: bool,
    },
    /// Accumulates rows in blocks, whose results lie `stride` apart.
    Partial {
        op: Reduce,
        rows: Size,
        block: i64,
        stride: Size,
    },
    Check,
}

#[derive(Clone, Debug)]
pub struct Stage {
    pub node: Id,
    pub ops: Vec<(Op, DType)>,
    /// The operation whose value goes to the sink.
    pub value: usize,
    pub sink: Sink,
    /// Where in the node's memory the result goes.
    pub index: Size,
    /// By axis.
    pub extents: Vec<Size>,
    /// Outermost first.
    pub kept: Vec<usize>,
    /// Each with its limit, which is at most its extent.
    pub folded: Vec<(usize, Size)>,
    pub origins: Vec<usize>,
}

impl Stage {
    pub fn loads(&self) -> impl Iterator<Item = (Id, &Size, DType)> {
        self.ops.iter().filter_map(|(op, dtype)| match op {
            Op::Load { root, index } => Some((*root, index, *dtype)),
            _ => None,
        })
    }

    pub fn indices(&self) -> impl Iterator<Item = &Size> {
        let in_ops = self.ops.iter().filter_map(|(op, _)| match op {
            Op::Load { index, .. } | Op::Index(index) => Some(index),
            _ => None,
        });
        in_ops.chain([&self.index]).chain(self.folded.iter().map(|(_, limit)| limit))
    }

    /// Replaces axes in every index. `extents` already describes the new ones.
    pub fn substitute(&mut self, facts: &Facts, replace: &dyn Fn(usize) -> Size) {
        let ranges = Ranges { facts, extents: &self.extents };
        let in_ops = self.ops.iter_mut().filter_map(|(op, _)| match op {
            Op::Load { index, .. } | Op::Index(index) => Some(index),
            _ => None,
        });
        for index in in_ops.chain([&mut self.index]).chain(self.folded.iter_mut().map(|(_, limit)| limit)) {
            *index = ranges.substitute(index, replace);
        }
    }

    pub fn dtype(&self) -> DType {
        self.ops[self.value].1
    }

    pub fn results(&self) -> Size {
        Size::product(self.kept.iter().map(|axis| &self.extents[*axis]))
    }

    pub fn iterations(&self) -> Size {
        self.results() * Size::product(self.folded.iter().map(|(axis, _)| &self.extents[*axis]))
    }

    /// Roughly the scalar operations in all.
    pub fn work(&self) -> Size {
        let cost = |(op, _): &(Op, DType)| match op {
            Op::Map(map, _) => map.cost(),
            Op::Load { .. } | Op::Lookup { .. } | Op::Index(_) => 1,
            Op::Scalar(_) => 0,
        };
        self.iterations() * (1 + self.ops.iter().map(cost).sum::<i64>())
    }
}

/// The stages of an anchor: one, or one for each piece. Every anchor's layout is settled.
pub fn stages_of(id: Id, prims: &Prims, anchors: &Anchors, facts: &Facts) -> Vec<Stage> {
    let node = &prims[id];
    let strides = node.strides.as_deref().unwrap_or_default();
    let build = |source: Id, sink: Sink, strides: &[Size], offset: &Size, limits: &[Size]| {
        let sizes = &prims[source].sizes;
        let rank = sizes.len() - limits.len();
        let moves = |dim: usize| dim >= rank || sizes[dim] != Size::ONE;
        let position = |dim: usize| if moves(dim) { axis(dim + 1) } else { Size::ZERO };
        let index: Vec<Size> = (0..sizes.len()).map(position).collect();
        let order = match sink {
            Sink::Store | Sink::Fold { .. } => dim_order(&strides.iter().map(|s| facts.hint(s)).collect::<Vec<_>>()),
            Sink::Partial { .. } => (0..rank).collect(),
            Sink::Check => dim_order(&prims[source].pace),
        };
        let extents = [&[Size::ONE], sizes.as_slice()].concat();
        let limit = |limit: &Size| Ranges { facts, extents: &extents }.substitute(limit, &position);
        let folded = limits.iter().enumerate().map(|(number, size)| (rank + number + 1, limit(size))).collect();
        let stage = Stage {
            node: id,
            ops: Vec::new(),
            value: 0,
            sink,
            index: dot(&index, strides) + offset,
            extents,
            kept: order.into_iter().filter(|dim| moves(*dim)).map(|dim| dim + 1).collect(),
            folded,
            origins: node.origin.into_iter().collect(),
        };
        let mut inliner = Inliner { prims, anchors, facts, stage, known: FxHashMap::default() };
        inliner.stage.value = inliner.value(source, index);
        inliner.stage
    };
    let stage = match &node.kind {
        Kind::Assemble { pieces, .. } | Kind::Write { pieces, .. } => {
            let filled = pieces.iter().filter(|piece| !prims[piece.source].sizes.contains(&Size::ZERO));
            return filled.map(|piece| build(piece.source, Sink::Store, &piece.strides, &piece.offset, &[])).collect();
        }
        Kind::Copy(source) => build(*source, Sink::Store, strides, &Size::ZERO, &[]),
        Kind::Check(source) => build(*source, Sink::Check, &[], &Size::ZERO, &[]),
        Kind::Fold { op, source, limits } => {
            build(*source, Sink::Fold { op: *op, across: false }, strides, &Size::ZERO, limits)
        }
        Kind::Partial { op, source, block } => {
            let sizes = &prims[*source].sizes;
            let leading = sizes.len() + 1 - node.sizes.len();
            let rows = Size::product(&sizes[..leading]);
            let sink = Sink::Partial { op: *op, rows, block: *block, stride: strides[0].clone() };
            build(*source, sink, &[vec![Size::ZERO; leading], strides[1..].to_vec()].concat(), &Size::ZERO, &[])
        }
        _ => build(id, Sink::Store, strides, &Size::ZERO, &[]),
    };
    vec![stage]
}

struct Inliner<'a> {
    prims: &'a Prims,
    anchors: &'a Anchors,
    facts: &'a Facts,
    stage: Stage,
    known: FxHashMap<(Id, Vec<Size>), usize>,
}

impl Inliner<'_> {
    fn push(&mut self, op: Op, dtype: DType) -> usize {
        self.stage.ops.push((op, dtype));
        self.stage.ops.len() - 1
    }

    fn ranges(&self) -> Ranges<'_> {
        Ranges { facts: self.facts, extents: &self.stage.extents }
    }

    fn value(&mut self, id: Id, index: Vec<Size>) -> usize {
        let key = (id, index);
        if let Some(known) = self.known.get(&key) {
            return *known;
        }
        let value = self.compute(id, &key.1);
        self.known.insert(key, value);
        value
    }

    fn compute(&mut self, id: Id, index: &[Size]) -> usize {
        let node = &self.prims[id];
        let op = match &node.kind {
            _ if self.anchors.contains(id) && id != self.stage.node => {
                let strides = node.strides.as_ref().expect("an anchor's layout is settled");
                Op::Load { root: id, index: self.ranges().tidy(dot(index, strides)) }
            }
            Kind::Window(at) => {
                Op::Load { root: at.root, index: self.ranges().tidy(dot(index, &at.strides) + &at.offset) }
            }
            Kind::Scalar(scalar) => Op::Scalar(scalar.clone()),
            Kind::Index(value) => Op::Index(self.ranges().substitute(value, &|dim| index[dim].clone())),
            Kind::Map(map, operands) => {
                self.stage.origins.extend(node.origin);
                Op::Map(*map, operands.iter().map(|operand| self.value(*operand, index.to_vec())).collect())
            }
            Kind::View { source, index: inner, lookups } => {
                let mut known = index.to_vec();
                for (values, bound) in lookups {
                    let (value, number) = (self.value(*values, index.to_vec()), self.stage.extents.len());
                    self.stage.extents.push(bound.clone());
                    self.stage.origins.extend(node.origin);
                    self.push(Op::Lookup { value, axis: number }, DType::I64);
                    known.push(axis(number));
                }
                let inner = inner.iter().map(|size| self.ranges().substitute(size, &|dim| known[dim].clone()));
                return self.value(*source, inner.collect());
            }
            other => unreachable!("{other:?} is read only through a window"),
        };
        self.push(op, node.dtype)
    }
}
