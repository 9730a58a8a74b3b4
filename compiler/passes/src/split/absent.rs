//! Prunes a backward for gradients that do not arrive or are not wanted.
//!
//! An absent gradient is not zero: eager skips the formulas that it would feed, so `0 * inf` never happens.

use stoker_ir::graph::{Arg, Backward, Graph, Node, Op, Value};
use stoker_ir::{Size, TensorType};

use super::live_nodes;

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    /// Does not depend on any tangent.
    Independent,
    /// Nor does this, but it comes from zeros, which some formulas give as their gradient.
    FromZeros,
    Arrives,
    Absent,
}

pub fn prune(graph: &Graph, backward: &Backward, arrived: &[bool], wanted: &[bool]) -> Graph {
    let mut flow = vec![Flow::Independent; graph.types.len()];
    for (tangent, arrived) in backward.tangents.iter().zip(arrived) {
        tangent.iter().for_each(|value| flow[value.index()] = if *arrived { Flow::Arrives } else { Flow::Absent });
    }
    let mut zeroed = vec![false; graph.types.len()];
    let mut nodes = Vec::new();
    for node in &graph.nodes {
        let operands = node.operands();
        let any = |wanted: Flow| operands.iter().any(|value| flow[value.index()] == wanted);
        let from_zeros = any(Flow::FromZeros) || matches!(&node.op, Op::Aten(op) if op.name.contains("zeros"));
        let constant = if from_zeros { Flow::FromZeros } else { Flow::Independent };
        let mut outcome = if any(Flow::Arrives) { Flow::Arrives } else { constant };
        if !any(Flow::Absent) {
            nodes.push(node.clone());
        } else if let Some(addend) = only_addend(graph, node, &flow) {
            nodes.push(aten("aten.clone.default", vec![Arg::Tensor(addend), Arg::None], node.results.clone()));
        } else if outcome == Flow::Arrives {
            // Eager also fills in zeros for a formula that gets some of its gradients.
            for value in operands.iter().filter(|value| flow[value.index()] == Flow::Absent) {
                if !std::mem::replace(&mut zeroed[value.index()], true) {
                    nodes.push(zeros(graph.ty(*value), *value));
                }
            }
            nodes.push(node.clone());
        } else {
            outcome = Flow::Absent;
        }
        node.results.iter().flatten().for_each(|value| flow[value.index()] = outcome);
    }

    let gradient = |(input, gradient): (usize, &Option<Value>)| {
        let is_reached =
            backward.sources.get(input).is_none_or(|results| results.iter().any(|result| arrived[*result]));
        gradient.filter(|value| wanted[input] && is_reached && flow[value.index()] != Flow::Absent)
    };
    let gradients: Vec<Option<Value>> = backward.gradients.iter().enumerate().map(gradient).collect();
    let tangents: Vec<Option<Value>> =
        backward.tangents.iter().map(|tangent| tangent.filter(|value| flow[value.index()] == Flow::Arrives)).collect();
    let mut pruned = Graph { types: graph.types.clone(), ..Graph::default() };
    for input in &graph.inputs {
        // An absent tangent keeps its place among the inputs, but its value may now name zeros.
        let absent = flow[input.index()] == Flow::Absent;
        let input = if absent { pruned.add_value(graph.ty(*input).clone()) } else { *input };
        pruned.inputs.push(input);
    }
    pruned.nodes = live_nodes(&nodes, gradients.iter().flatten().copied(), pruned.types.len(), false);
    pruned.backward = Some(Backward { first_node: 0, tangents, gradients, sources: Vec::new() });
    pruned
}

/// Where the node adds up two gradients of which one is absent, the other. A value of the forward is no gradient.
fn only_addend(graph: &Graph, node: &Node, flow: &[Flow]) -> Option<Value> {
    let Op::Aten(op) = &node.op else { return None };
    let [Arg::Tensor(a), Arg::Tensor(b), Arg::Int(Size::Const(1))] = node.args.as_slice() else { return None };
    let addend = [*a, *b].into_iter().find(|value| matches!(flow[value.index()], Flow::Arrives | Flow::FromZeros))?;
    let (own, sum) = (graph.ty(addend), graph.ty(node.results.first().copied()??));
    let adds = matches!(op.name.as_str(), "aten.add.Tensor" | "aten.add_.Tensor");
    (adds && (own.dtype, own.device, &own.sizes) == (sum.dtype, sum.device, &sum.sizes)).then_some(addend)
}

fn zeros(ty: &TensorType, value: Value) -> Node {
    let sizes = Arg::List(ty.sizes.iter().cloned().map(Arg::Int).collect());
    let args = vec![sizes, Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device), Arg::None];
    aten("aten.zeros.default", args, vec![Some(value)])
}

fn aten(name: &str, args: Vec<Arg<Value>>, results: Vec<Option<Value>>) -> Node {
    Node { op: Op::Aten(super::rewrite::pure(name)), args, results }
}
