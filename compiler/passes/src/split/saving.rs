//! Chooses what the forward saves and what the backward computes again, as a minimum cut.
//!
//! Costs are in bytes moved. An input or a result is saved as it is only if eager's backward reads it too:
//! the caller may change any other before the backward runs.

use stoker_ir::graph::{Backward, Effect, Graph, Node, Op, Value, Write};
use stoker_ir::program::Saved;

use super::flow::{Network, UNCUTTABLE};
use crate::Options;
use crate::decompose::{Class, classify};
use crate::facts::Facts;

/// About this many vector instructions on an element take as long as moving one byte of it.
const INSTRUCTIONS_PER_BYTE: i64 = 16;
/// What it costs just to keep one more tensor for the backward.
const BYTES_PER_TENSOR: i64 = 2048;
/// Keeps sums of costs far from [`UNCUTTABLE`].
const LARGEST: i64 = 1 << 36;

pub struct Choice {
    /// Each value with the input or result that holds it, or `None` if it needs an output of its own.
    pub saved: Vec<(Value, Option<Saved>)>,
    /// Positions of forward nodes.
    pub recomputed: Vec<usize>,
}

/// What is known about a value. Uses of a view count for its base.
#[derive(Clone, Default)]
struct Usage {
    base: Option<Value>,
    in_forward: bool,
    /// How many library calls lie on the longest path to it. Values of unequal depth are rarely in one kernel.
    depth: u32,
    user_depth: Option<u32>,
    stored_by_forward: bool,
    stored_by_backward: bool,
    read_by_backward: bool,
    held_by: Option<Saved>,
    /// The user's `checkpoint` under which it was made, by number, and whether anything outside that uses it.
    checkpoint: Option<usize>,
    leaves_checkpoint: bool,
}

pub fn choose(graph: &Graph, backward: &Backward, facts: &Facts, options: &Options) -> Choice {
    let classes: Vec<Class> = graph.nodes.iter().map(|node| classify(graph, node, facts, options)).collect();
    let usage = survey(graph, backward, &classes);
    let count = graph.types.len();
    // A vertex for each value as computed and as available, and one for each node.
    let (computed, available) = (|value: Value| value.index(), |value: Value| count + value.index());
    let (source, sink, first_node) = (2 * count, 2 * count + 1, 2 * count + 2);
    let mut network = Network::new(first_node + backward.first_node);
    let elements = |value: Value| facts.hint_product(&graph.ty(value).sizes).clamp(0, LARGEST);
    let bytes = |value: Value| elements(value) * graph.ty(value).dtype.bytes() as i64;

    for (value, usage) in (0..count).map(Value::new).zip(&usage).filter(|(_, usage)| usage.in_forward) {
        let cost = match usage {
            Usage { base: Some(_), .. } => UNCUTTABLE,
            Usage { held_by: Some(_), .. } => 1,
            Usage { stored_by_forward: true, .. } => bytes(value) + BYTES_PER_TENSOR,
            _ => 2 * bytes(value) + BYTES_PER_TENSOR,
        };
        network.connect(computed(value), available(value), cost);
    }
    graph.inputs.iter().for_each(|input| network.connect(source, computed(*input), UNCUTTABLE));
    for (position, node) in graph.nodes[..backward.first_node].iter().enumerate() {
        let vertex = first_node + position;
        let recomputing = |value: &Value| match classes[position] {
            Class::View => 0,
            // What leaves one checkpoint is where the next starts from.
            _ if usage[value.index()].checkpoint.is_some() => {
                if can_repeat(node) && !usage[value.index()].leaves_checkpoint { 0 } else { UNCUTTABLE }
            }
            Class::Elementwise(cost) => {
                let storing = if usage[value.index()].stored_by_backward { bytes(*value) * 3 / 2 } else { 0 };
                elements(*value) * cost.min(1 << 12) / INSTRUCTIONS_PER_BYTE + storing
            }
            Class::Fused | Class::Library => UNCUTTABLE,
        };
        let cost = node.results.iter().flatten().map(recomputing).max().unwrap_or(0);
        network.connect(source, vertex, cost);
        if cost < UNCUTTABLE {
            node.operands().into_iter().for_each(|value| network.connect(available(value), vertex, UNCUTTABLE));
        }
        node.results.iter().flatten().for_each(|value| network.connect(vertex, computed(*value), UNCUTTABLE));
    }
    let read = graph.nodes[backward.first_node..].iter().flat_map(|node| node.operands());
    for value in read.chain(backward.gradients.iter().flatten().copied()) {
        if usage[value.index()].in_forward {
            network.connect(available(value), sink, UNCUTTABLE);
        }
    }

    let in_backward = network.sink_side(source, sink);
    let recomputed: Vec<usize> = (0..backward.first_node).filter(|node| in_backward[first_node + node]).collect();
    let mut made_again = vec![false; count];
    let results = recomputed.iter().flat_map(|node| graph.nodes[*node].results.iter().flatten());
    results.for_each(|value| made_again[value.index()] = true);
    let is_saved = |value: &Value| in_backward[available(*value)] && !made_again[value.index()];
    let saved = (0..count).map(Value::new).filter(is_saved).map(|value| (value, usage[value.index()].held_by));
    Choice { saved: saved.collect(), recomputed }
}

fn can_repeat(node: &Node) -> bool {
    let Op::Aten(aten) = &node.op else { return true };
    matches!(aten.effect, Effect::Pure | Effect::Checks) && aten.binds.is_empty()
}

fn survey(graph: &Graph, backward: &Backward, classes: &[Class]) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); graph.types.len()];
    let base = |usage: &[Usage], value: Value| usage[value.index()].base.unwrap_or(value);
    graph.inputs.iter().for_each(|input| usage[input.index()].in_forward = true);
    let mut checkpoints = vec![None; graph.nodes.len()];
    for (number, (start, end)) in graph.recompute.iter().enumerate() {
        checkpoints[*start..*end].fill(Some(number));
    }
    for (position, (node, class)) in graph.nodes.iter().zip(classes).enumerate() {
        let (in_forward, checkpoint) = (position < backward.first_node, checkpoints[position]);
        let operands: Vec<Value> = node.operands().into_iter().map(|value| base(&usage, value)).collect();
        let is_library = *class == Class::Library;
        let depth = operands.iter().map(|value| usage[value.index()].depth).max().unwrap_or(0) + u32::from(is_library);
        let viewed = operands.first().copied().filter(|_| matches!(node.op, Op::View(_)));
        for operand in &operands {
            let operand = &mut usage[operand.index()];
            if !in_forward {
                operand.read_by_backward = true;
                operand.stored_by_backward |= is_library;
            } else if viewed.is_none() {
                // Eager's backward runs a checkpoint's nodes again, so it reads their operands.
                operand.read_by_backward |= checkpoint.is_some();
                operand.leaves_checkpoint |= operand.checkpoint != checkpoint;
                operand.stored_by_forward |= is_library || *operand.user_depth.get_or_insert(depth) != depth;
            }
        }
        for result in node.results.iter().flatten() {
            usage[result.index()] = Usage {
                base: viewed,
                in_forward,
                depth,
                checkpoint,
                stored_by_forward: is_library,
                ..Usage::default()
            };
        }
    }

    let results = graph.results.iter().enumerate().map(|(position, value)| (*value, Saved::Output(position)));
    let inputs = graph.inputs.iter().enumerate().map(|(position, value)| (*value, Saved::Input(position)));
    for (value, place) in results.chain(inputs) {
        usage[value.index()].held_by = usage[value.index()].read_by_backward.then_some(place);
        // That memory is the caller's, so saving it otherwise takes a copy.
        let memory = base(&usage, value);
        usage[memory.index()].stored_by_forward = false;
        usage[memory.index()].leaves_checkpoint = true;
    }
    for write in &graph.writes {
        let (Write::Direct { input, .. } | Write::Tracked { input, .. }) = write;
        usage[graph.inputs[*input].index()].held_by = None;
    }
    usage
}
