//! How the inputs get their final contents, with as little copying as is safe.
//!
//! - A part of a large input whose old contents nothing reads is replaced at once. If a later check fails, eager runs
//!   the call again and writes the same there.
//! - All else is written after the commit. Elementwise updates are computed only then, straight into the input.

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Operator;
use stoker_ir::Size;
use stoker_ir::graph::{Arg, Aten, Effect, Graph, Node, Op, Value, Write};
use stoker_ir::operators::Trait;

use super::{Operands, Translator, apply, root, traced_position};
use crate::facts::Facts;
use crate::prim::{Call, Id, Kind, Piece, Tensor, is_dense, same_layout};

/// Copying fewer elements costs less than a call to ATen.
const LARGE: i64 = 1 << 13;

/// The positions of the nodes that are to write into their input.
pub fn early_writes(graph: &Graph, results: &[Value], facts: &Facts) -> FxHashSet<usize> {
    let mut candidates = graph.partial_writes();
    candidates.retain(|(input, _)| {
        let ty = graph.ty(graph.inputs[*input]);
        facts.hint_product(&ty.sizes) >= LARGE && is_dense(&ty.sizes, &ty.strides)
    });
    if candidates.is_empty() {
        return FxHashSet::default();
    }
    let writers: FxHashSet<usize> = candidates.iter().map(|(_, node)| *node).collect();
    let mut read: FxHashSet<Value> = results.iter().copied().collect();
    let other_write = |write: &Write| match *write {
        Write::Direct { input, value, .. } => candidates.iter().all(|(own, _)| *own != input).then_some(value),
        Write::Tracked { .. } => None,
    };
    read.extend(graph.writes.iter().filter_map(other_write));
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let ignores_first = match &node.op {
            Op::View(_) => !node.results.iter().flatten().any(|view| read.contains(view)),
            Op::Aten(aten) if aten.operator.has(Trait::Overwrites) => true,
            _ => writers.contains(&position),
        };
        read.extend(node.operands().into_iter().skip(usize::from(ignores_first)));
    }
    // A slice that nothing reads afterwards can be stored after the commit, with no copy either.
    let is_needed =
        |node: &Node| matches!(node.op, Op::Aten(_)) || node.results[0].is_some_and(|new| read.contains(&new));
    candidates.retain(|(input, node)| !read.contains(&graph.inputs[*input]) && is_needed(&graph.nodes[*node]));
    candidates.into_iter().map(|(_, node)| node).collect()
}

/// One input's write after the commit.
struct Late<'b> {
    input: Id,
    pieces: Vec<Piece>,
    /// The new value, if it is not in memory yet.
    computed: Option<Tensor<'b>>,
    /// The other written inputs from which that is computed.
    reads: FxHashSet<Id>,
}

impl<'b> Translator<'b> {
    /// Gives the input's memory once the node has written to it.
    pub(super) fn write_early(&self, node: &Node) -> Tensor<'b> {
        let operands = node.operands();
        let (input, ty) = (self.tensor(operands[0]), self.graph.ty(operands[0]));
        let (operator, args) = match &node.op {
            Op::Aten(aten) => {
                let args = node.args.iter().map(|arg| arg.map_tensors(&mut |value| self.as_traced(*value).id));
                (aten.operator.in_place(), args.collect())
            }
            Op::Update(path) => {
                let target = path.iter().fold(input, |target, (view, ty)| apply(target, view, ty));
                let (at, source) = (target.position(), self.in_memory(operands[1]));
                let at = at.unwrap_or_else(|| traced_position(input, path));
                let target = self.builder.window(at, source.dtype(), source.sizes());
                (Operator::CopyInPlace, vec![Arg::Tensor(target.id), Arg::Tensor(source.id), Arg::Bool(false)])
            }
            Op::Attention(_) | Op::View(_) | Op::Constant(_) | Op::Assert(_) => {
                unreachable!("these replace no elements")
            }
        };
        let op = Aten { effect: Effect::Checks, ..Aten::in_place(operator) };
        let call = self.builder.action(Kind::Call(Box::new(Call { op, args, results: Vec::new() })));
        self.builder.keep(call);
        self.builder.memory(Kind::Reuse { memory: root(input), after: Some(call) }, ty)
    }

    pub(super) fn write_late(&self) {
        let late = |write: &Write| match *write {
            Write::Direct { input, value, .. } if !self.written_early.contains(&self.graph.inputs[input]) => {
                let (input, value) = (self.tensor(self.graph.inputs[input]), self.tensor(value));
                let (pieces, computed) = (changed_pieces(input, value), self.is_elementwise(input, value));
                Some(Late {
                    input: root(input),
                    pieces,
                    computed: computed.then_some(value),
                    reads: FxHashSet::default(),
                })
            }
            Write::Direct { .. } | Write::Tracked { .. } => None,
        };
        let mut writes: Vec<Late<'b>> = self.graph.writes.iter().filter_map(late).collect();
        let written: FxHashMap<Id, Option<Tensor<'b>>> =
            writes.iter().map(|write| (write.input, write.computed)).collect();
        for write in &mut writes {
            match write.computed.and_then(|value| self.elementwise_reads(value, write.input, &written)) {
                Some(reads) => write.reads = reads,
                None => write.computed = None,
            }
        }
        // What is not computed in place is complete before the commit, and so sees no input change.
        let settled = |piece: Piece| {
            let source = self.builder.tensor(piece.source).stored_anyhow();
            let strides = stoker_ir::types::contiguous_strides(&source.sizes());
            Piece {
                source: if written.contains_key(&root(source)) { source.copied(&strides) } else { source }.id,
                ..piece
            }
        };
        let store = |Late { input, pieces, computed, .. }| Kind::Write {
            input,
            pieces: if computed.is_some() { pieces } else { pieces.into_iter().map(settled).collect() },
        };
        let writes: Vec<Kind> = readers_first(writes).into_iter().map(store).collect();
        if !writes.is_empty() {
            // A second barrier after an opaque operator still keeps the writes behind all the reads.
            self.builder.keep(self.builder.action(Kind::Commit));
        }
        writes.into_iter().for_each(|write| self.builder.keep(self.builder.action(write)));
    }

    fn is_elementwise(&self, input: Tensor<'b>, value: Tensor<'b>) -> bool {
        let strides = input.position().expect("an input is in memory").strides;
        matches!(value.node().kind, Kind::Map(..)) && is_dense(&input.sizes(), &strides)
    }

    /// The other written inputs that computing `value` reads, if it reads each only at the place that it is for.
    fn elementwise_reads(
        &self,
        value: Tensor<'b>,
        target: Id,
        written: &FxHashMap<Id, Option<Tensor<'b>>>,
    ) -> Option<FxHashSet<Id>> {
        let (sizes, strides) = (value.sizes(), self.builder.tensor(target).position()?.strides);
        let (mut reads, mut seen, mut waiting) = (FxHashSet::default(), FxHashSet::default(), vec![(value.id, true)]);
        while let Some((id, in_step)) = waiting.pop() {
            match self.builder.tensor(id).kind() {
                _ if !seen.insert((id, in_step)) => {}
                Kind::Map(_, operands) => waiting.extend(operands.into_iter().map(|operand| (operand, in_step))),
                view @ Kind::View { .. } => waiting.extend(view.operands().into_iter().map(|operand| (operand, false))),
                Kind::Window(at) if written.contains_key(&at.root) => {
                    // Only a write of the same shape goes through the memory in the same order.
                    let (theirs, memory) = (written[&at.root]?, self.builder.tensor(at.root));
                    let alike = theirs.sizes() == sizes
                        && (memory.dtype(), &at.offset) == (self.builder.tensor(id).dtype(), &Size::ZERO)
                        && same_layout(&sizes, &at.strides, &strides)
                        && same_layout(&sizes, &memory.position()?.strides, &strides);
                    reads.insert((in_step && alike).then_some(at.root)?);
                }
                _ => {}
            }
        }
        reads.remove(&target);
        Some(reads)
    }
}

/// Orders the writes so that none reads an input that an earlier one has changed. Where they read each other's in a
/// ring, one is computed before the commit after all.
fn readers_first(mut writes: Vec<Late<'_>>) -> Vec<Late<'_>> {
    let mut readers: FxHashMap<Id, usize> = FxHashMap::default();
    writes.iter().flat_map(|write| &write.reads).for_each(|input| *readers.entry(*input).or_default() += 1);
    let mut ordered = Vec::new();
    while !writes.is_empty() {
        let free = writes.iter().position(|write| readers.get(&write.input).is_none_or(|count| *count == 0));
        let next = free.or_else(|| writes.iter().position(|write| !write.reads.is_empty())).expect("some write reads");
        for input in std::mem::take(&mut writes[next].reads) {
            readers.entry(input).and_modify(|count| *count -= 1);
        }
        match free {
            Some(_) => ordered.push(writes.remove(next)),
            None => writes[next].computed = None,
        }
    }
    ordered
}

/// What must be stored to turn `input` into `value`. If that only updates parts of it, just those.
fn changed_pieces(input: Tensor<'_>, value: Tensor<'_>) -> Vec<Piece> {
    let strides = input.position().expect("an input is in memory").strides;
    let (mut layers, mut below) = (Vec::new(), value);
    while below.id != input.id {
        let whole = below.already_stored(&strides).map(|window| input.builder.tensor(root(window)));
        match whole.filter(|whole| whole.whole().id == below.id).map(Tensor::kind) {
            Some(Kind::Assemble { pieces, layered: true }) if pieces.len() == 2 => {
                below = input.builder.tensor(pieces[0].source);
                layers.push(pieces[1].clone());
            }
            _ => return vec![value.without_repeats(&strides).piece(strides, Size::ZERO)],
        }
    }
    layers.into_iter().rev().collect()
}
