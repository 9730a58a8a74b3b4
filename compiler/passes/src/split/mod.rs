//! Splits a joint graph into its forward and its backward.

mod absent;
mod flow;
mod layouts;
pub mod rewrite;
mod saving;

use stoker_ir::graph::{Backward, Effect, Graph, Node, Op, Value};
use stoker_ir::program::Saved;
use stoker_ir::{DType, Device, TensorType};

pub use absent::prune;

use crate::Options;
use crate::facts::Facts;

pub struct Halves {
    /// Its results are the joint graph's, then what else is saved.
    pub forward: Graph,
    pub saved: Vec<Saved>,
    /// Its inputs are the saved values, then a tangent for each result.
    pub backward: Graph,
}

/// Drops the nodes that have no effect and lead to nothing in `wanted`.
pub fn live_nodes(nodes: &[Node], wanted: impl IntoIterator<Item = Value>, values: usize, checks: bool) -> Vec<Node> {
    let mut live = vec![false; values];
    wanted.into_iter().for_each(|value| live[value.index()] = true);
    let mut kept = Vec::new();
    for node in nodes.iter().rev() {
        let has_effect = match &node.op {
            Op::Aten(aten) => match aten.effect {
                Effect::Pure => !aten.binds.is_empty(),
                Effect::Checks => checks || !aten.binds.is_empty(),
                Effect::Random | Effect::Opaque => true,
            },
            Op::Assert(_) => true,
            Op::View(_) | Op::Update(_) | Op::Constant(_) => false,
        };
        if has_effect || node.results.iter().flatten().any(|value| live[value.index()]) {
            node.operands().into_iter().for_each(|value| live[value.index()] = true);
            kept.push(node.clone());
        }
    }
    kept.reverse();
    kept
}

pub fn split(graph: &Graph, backward: &Backward, facts: &Facts, options: &Options) -> Halves {
    let (forward_nodes, backward_nodes) = graph.nodes.split_at(backward.first_node);
    let gradients = || backward.gradients.iter().flatten().copied();
    let choice = saving::choose(graph, backward, facts, options);

    let mut results = graph.results.clone();
    let mut save = |(value, place): &(Value, Option<Saved>)| {
        place.unwrap_or_else(|| {
            results.push(*value);
            Saved::Output(results.len() - 1)
        })
    };
    let saved = choice.saved.iter().map(&mut save).collect();
    let forward = Graph {
        types: graph.types.clone(),
        inputs: graph.inputs.clone(),
        nodes: forward_nodes.to_vec(),
        results,
        writes: graph.writes.clone(),
        ..Graph::default()
    };

    let mut alone = Graph { types: graph.types.clone(), ..Graph::default() };
    let unused = alone.add_value(TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new()));
    alone.inputs = choice.saved.iter().map(|(value, _)| *value).collect();
    for tangent in &backward.tangents {
        let input = tangent.unwrap_or_else(|| alone.add_value(alone.ty(unused).clone()));
        alone.inputs.push(input);
    }
    let nodes = interleave(graph, &choice.recomputed, backward_nodes, gradients().collect());
    alone.nodes = live_nodes(&nodes, gradients(), alone.types.len(), false);
    alone.backward = Some(Backward { first_node: 0, ..backward.clone() });
    let halves = Halves { forward, saved, backward: alone };
    layouts::save_images_as_computed(halves, graph.results.len(), facts, options)
}

/// The backward's nodes, with each recomputed one just before its first use.
fn interleave(graph: &Graph, recomputed: &[usize], backward: &[Node], gradients: Vec<Value>) -> Vec<Node> {
    let mut waiting = vec![None; graph.types.len()];
    for position in recomputed {
        graph.nodes[*position].results.iter().flatten().for_each(|value| waiting[value.index()] = Some(*position));
    }
    let mut nodes = Vec::new();
    for user in backward.iter().map(Some).chain([None]) {
        let mut wanted = user.map_or_else(|| gradients.clone(), Node::operands);
        let mut needed = Vec::new();
        while let Some(value) = wanted.pop() {
            let Some(position) = waiting[value.index()] else { continue };
            graph.nodes[position].results.iter().flatten().for_each(|value| waiting[value.index()] = None);
            wanted.extend(graph.nodes[position].operands());
            needed.push(position);
        }
        needed.sort_unstable();
        nodes.extend(needed.into_iter().map(|position| &graph.nodes[position]).chain(user).cloned());
    }
    nodes
}
