//! The last step for each graph: drops unused inputs, and writes every size in its simplest form.

use rustc_hash::FxHashSet;
use stoker_ir::graph::{Arg, Backward, Base, Graph, Node, Op, Output, UnseenWrite, Value, View, Write};
use stoker_ir::{Compare, Cond, Sym};

use crate::Segment;
use crate::numbers::{Replacements, Substitute, solve};

pub fn drop_unused_inputs(segment: &mut Segment) {
    let graph = &mut segment.graph;
    let mut used: FxHashSet<Value> = graph.nodes.iter().flat_map(Node::operands).collect();
    used.extend(&graph.results);
    let mut positions = Vec::new();
    for output in &mut graph.outputs {
        if let Output::Is(Base::Input(input)) | Output::Alias { base: Base::Input(input), .. } = output {
            positions.push(input);
        }
    }
    for write in &mut graph.writes {
        if let Write::Direct { value, .. } = write {
            used.insert(*value);
        }
        let (Write::Direct { input, .. } | Write::Tracked { input, .. }) = write;
        positions.push(input);
    }
    used.extend(positions.iter().map(|position| graph.inputs[**position]));
    let kept: Vec<usize> = (0..graph.inputs.len()).filter(|&position| used.contains(&graph.inputs[position])).collect();
    for position in positions {
        *position = kept.partition_point(|other| other < position);
    }
    graph.inputs = kept.iter().map(|&position| graph.inputs[position]).collect();
    segment.inputs = kept.iter().map(|&position| segment.inputs[position]).collect();
    if let Some(backward) = &mut graph.backward {
        backward.gradients = kept.iter().map(|&position| backward.gradients[position]).collect();
        backward.sources = kept.iter().filter_map(|&position| backward.sources.get(position).cloned()).collect();
    }
}

/// Copies graphs in the order in which they run.
pub struct Renumberer {
    /// What guards prove holds from the start. What an assertion proves holds from there on.
    pub known: Replacements,
    pub late: FxHashSet<Sym>,
}

struct Copy<'a> {
    state: &'a mut Renumberer,
    old: &'a Graph,
    new: Graph,
    values: Vec<Option<Value>>,
}

impl Renumberer {
    pub fn copy(&mut self, old: &Graph) -> Graph {
        let mut copy = Copy { state: self, old, new: Graph::default(), values: vec![None; old.types.len()] };
        copy.new.inputs = old.inputs.iter().map(|&input| copy.define(input)).collect();
        let (forward, backward) = old.nodes.split_at(old.backward.as_ref().map_or(old.nodes.len(), |b| b.first_node));
        let mut untracked = old.untracked.iter().filter(|_| old.backward.is_some()).peekable();
        let mut starts = vec![0];
        for (position, node) in forward.iter().enumerate() {
            copy.node(node);
            starts.push(copy.new.nodes.len());
            while let Some((_, value)) = untracked.next_if(|(user, _)| *user == position) {
                copy.new.untracked.extend(copy.values[value.index()].map(|value| (copy.new.nodes.len() - 1, value)));
            }
            for write in old.unseen_writes_at(position).filter(|_| old.backward.is_some()) {
                let (before, after) = (copy.operand(write.before), copy.operand(write.after));
                copy.new.unseen_writes.push(UnseenWrite { node: copy.new.nodes.len() - 1, before, after });
            }
        }
        copy.new.recompute = old.recompute.iter().map(|&(start, end)| (starts[start], starts[end])).collect();
        (copy.new.has_hidden_write, copy.new.inference) = (old.has_hidden_write, old.inference.clone());
        copy.new.results = old.results.iter().map(|&result| copy.operand(result)).collect();
        copy.new.outputs = old.outputs.clone();
        for output in &mut copy.new.outputs {
            if let Output::Alias { ty, offset, .. } = output {
                ty.replace(&copy.state.known);
                offset.replace(&copy.state.known);
            }
        }
        for write in &old.writes {
            let write = match *write {
                Write::Direct { input, value, counted } => Write::Direct { input, value: copy.operand(value), counted },
                Write::Tracked { .. } => write.clone(),
            };
            copy.new.writes.push(write);
        }
        if let Some(Backward { tangents, gradients, sources, .. }) = &old.backward {
            let (first_node, known) = (copy.new.nodes.len(), copy.state.known.clone());
            let tangents = tangents.iter().map(|tangent| tangent.map(|value| copy.define(value))).collect();
            backward.iter().for_each(|node| copy.node(node));
            let gradients = gradients.iter().map(|gradient| gradient.map(|value| copy.operand(value))).collect();
            copy.new.backward = Some(Backward { first_node, tangents, gradients, sources: sources.clone() });
            // Later graphs run before this backward, if it ever does.
            copy.state.known = known;
        }
        copy.new
    }
}

impl Copy<'_> {
    fn define(&mut self, old: Value) -> Value {
        let new = self.new.add_value(self.old.ty(old).replaced(&self.state.known));
        self.values[old.index()] = Some(new);
        if !self.old.lines.is_empty() {
            self.new.lines.push(self.old.lines.get(old.index()).cloned().flatten());
        }
        new
    }

    /// A value from before an assertion is reshaped to the sizes that the assertion gave it.
    fn operand(&mut self, old: Value) -> Value {
        let value = self.values[old.index()].expect("a value is defined before it is used");
        if self.state.late.is_empty() || *self.new.ty(value) == self.old.ty(old).replaced(&self.state.known) {
            return value;
        }
        let reshaped = self.define(old);
        let op = Op::View(View::Reshape);
        self.new.nodes.push(Node { op, args: vec![Arg::Tensor(value)], results: vec![Some(reshaped)] });
        reshaped
    }

    fn node(&mut self, old: &Node) {
        let mut args: Vec<_> = old.args.iter().map(|arg| arg.map_tensors(&mut |value| self.operand(*value))).collect();
        if !self.state.known.is_empty() {
            args.replace(&self.state.known);
        }
        let op = old.op.replaced(&self.state.known);
        if let Op::Assert(Cond::Ints(Compare::Eq, left, right)) = &op
            && let Some((sym, formula)) = solve(&(left - right), &|sym| self.state.late.contains(&sym))
        {
            self.state.known.insert(sym, &formula);
        }
        let results = old.results.iter().map(|result| result.map(|value| self.define(value))).collect();
        self.new.nodes.push(Node { op, args, results });
    }
}
