//! Writes that replace only a part of an input, as those to a key-value cache do.

use crate::Operator;
use crate::graph::{Arg, Graph, Node, Op, Value, Write};
use crate::operators::parameters::ACCUMULATE;

impl Graph {
    /// Each input whose final contents one node makes by replacing some of its first ones, with that node's position.
    ///
    /// A program may make such a write early, since making it again changes nothing. So no earlier graph that read the
    /// input can be run again afterwards.
    pub fn partial_writes(&self) -> Vec<(usize, usize)> {
        let written = |node: &Node, (old, new): (Value, Value)| {
            node.results == [Some(new)] && node.args.first() == Some(&Arg::Tensor(old)) && self.ty(old) == self.ty(new)
        };
        let replacing: Vec<_> = self.nodes.iter().enumerate().filter(|(_, node)| replaces_elements(node)).collect();
        let find = |write: &Write| match *write {
            Write::Direct { input, value, .. } => {
                let found = replacing.iter().find(|(_, node)| written(node, (self.inputs[input], value)));
                found.map(|(position, _)| (input, *position))
            }
            Write::Tracked { .. } => None,
        };
        self.writes.iter().filter_map(find).collect()
    }
}

fn replaces_elements(node: &Node) -> bool {
    match node.operator() {
        Some(Operator::IndexCopy | Operator::ScatterSrc) => true,
        Some(Operator::IndexPut) => node.arg(ACCUMULATE) == Some(&Arg::Bool(false)),
        _ => matches!(node.op, Op::Update(_)),
    }
}
