//! Computes checkpoints again for a backward that the traced code runs itself.
//!
//! Such a backward is more of the forward, so nothing is saved for it: what it reads just stays alive. Here it gets
//! copies of the checkpoint's nodes instead, placed before their first use.

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Graph, Node, Op, Value};
use stoker_ir::{Bindings, TensorType};

use crate::facts::Facts;
use crate::split::usage::can_repeat;

/// A copy that stays a step of its own. What is computed from it is neither shared with the first pass nor moved there.
const BARRIER: Operator = Operator::AliasCopy;

/// The values that a backward is to compute again, with the positions of their nodes.
fn repeatable(graph: &Graph, in_backward: &[bool]) -> FxHashMap<Value, usize> {
    let mut checkpoints = vec![None; graph.nodes.len()];
    graph.recompute.iter().enumerate().for_each(|(number, range)| checkpoints[range.clone()].fill(Some(number)));
    // For each value, the one that it is a view of, and the checkpoint under which that was made.
    let mut bases: Vec<(Value, Option<usize>)> =
        (0..graph.types.len()).map(|value| (Value::new(value), None)).collect();
    let mut kept = FxHashSet::default();
    for (node, position) in graph.nodes.iter().zip(0..) {
        let read: Vec<_> = node.operands().iter().map(|operand| bases[operand.index()]).collect();
        let viewed = read.first().copied().filter(|_| matches!(node.op, Op::View(_)));
        node.results.iter().flatten().for_each(|it| bases[it.index()] = viewed.unwrap_or((*it, checkpoints[position])));
        // Values that are tested for equality must come from the same code.
        let keeps = |checkpoint| {
            if in_backward[position] { node.calls(Operator::EqTensor) } else { checkpoint != checkpoints[position] }
        };
        kept.extend(
            read.iter().filter(|(_, checkpoint)| viewed.is_none() && keeps(*checkpoint)).map(|(base, _)| *base),
        );
        kept.extend(node.results.iter().flatten().filter(|_| !can_repeat(node)));
    }
    kept.extend(graph.results.iter().map(|result| bases[result.index()].0));
    let is_repeated = |value: &&Value| matches!(bases[value.index()], (base, Some(_)) if !kept.contains(&base));
    let first_pass = graph.forward_nodes().iter().enumerate().filter(|(position, _)| !in_backward[*position]);
    first_pass
        .flat_map(|(at, node)| node.results.iter().flatten().filter(is_repeated).map(move |it| (*it, at)))
        .collect()
}

struct Repeater<'g> {
    old: &'g [Node],
    facts: &'g Facts,
    makers: FxHashMap<Value, usize>,
    /// What the current backward reads in place of a value.
    copies: FxHashMap<Value, Value>,
}

impl Repeater<'_> {
    fn repeat_for(&mut self, graph: &mut Graph, reader: &Node) {
        let (mut wanted, mut needed) = (reader.operands(), FxHashSet::default());
        while let Some(value) = wanted.pop() {
            if let Some(&maker) =
                self.makers.get(&value).filter(|maker| !self.copies.contains_key(&value) && needed.insert(**maker))
            {
                wanted.extend(self.old[maker].operands());
            }
        }
        let mut needed: Vec<usize> = needed.into_iter().collect();
        needed.sort_unstable();
        needed.into_iter().for_each(|position| self.repeat(graph, &self.old[position]));
    }

    fn repeat(&mut self, graph: &mut Graph, node: &Node) {
        let mut operands = node.operands();
        if !operands.iter().any(|operand| self.copies.contains_key(operand)) {
            // One operand is enough to tell the node from its twin, and a bias costs nothing to copy.
            operands.sort_by_key(|operand| self.facts.hint_product(&graph.ty(*operand).sizes));
            let computed: Vec<Value> = operands.iter().copied().filter(|it| !graph.inputs.contains(it)).collect();
            for operand in if computed.is_empty() { &operands[..operands.len().min(1)] } else { &computed } {
                let TensorType { dtype, device, sizes, .. } = graph.ty(*operand).clone();
                let copy = graph.add_value(TensorType::contiguous(dtype, device, sizes));
                let laid_out = graph.add_value(graph.ty(*operand).clone());
                graph.nodes.push(Node {
                    op: Op::pure(BARRIER),
                    args: vec![Arg::Tensor(*operand)],
                    results: vec![Some(copy)],
                });
                graph.nodes.push(crate::split::layouts::clone(copy, laid_out));
                self.copies.insert(*operand, laid_out);
            }
        }
        let mut copy = self.reading_copies(node);
        for result in copy.results.iter_mut().flatten() {
            let own = graph.add_value(graph.ty(*result).clone());
            if self.makers.contains_key(result) {
                self.copies.insert(*result, own);
            }
            *result = own;
        }
        graph.nodes.push(copy);
    }

    fn reading_copies(&self, node: &Node) -> Node {
        let args = node.args.iter().map(|arg| arg.map_tensors(&mut |value| *self.copies.get(value).unwrap_or(value)));
        Node { op: node.op.clone(), args: args.collect(), results: node.results.clone() }
    }
}

pub fn repeat_for_inner_backwards(graph: &mut Graph, hints: &Bindings) {
    if graph.recompute.is_empty() || graph.inner_backwards.is_empty() {
        return;
    }
    let facts = &Facts::of(graph, hints);
    let mut in_backward = vec![false; graph.nodes.len()];
    graph.inner_backwards.iter().for_each(|range| in_backward[range.clone()].fill(true));
    let (makers, old) = (repeatable(graph, &in_backward), std::mem::take(&mut graph.nodes));
    let (mut repeater, mut moved_to) = (Repeater { old: &old, facts, makers, copies: FxHashMap::default() }, vec![0]);
    for (node, in_backward) in old.iter().zip(in_backward) {
        if in_backward {
            repeater.repeat_for(graph, node);
        } else {
            repeater.copies.clear();
        }
        graph.nodes.push(repeater.reading_copies(node));
        moved_to.push(graph.nodes.len());
    }
    graph.move_ranges(&moved_to);
}
