//! Saves what follows from a convolution in the channels-last order in which it is computed and will be read.

use stoker_ir::graph::{Arg, Graph, Node, Op, Value};
use stoker_ir::program::Saved;
use stoker_ir::{DType, TensorType};

use super::Halves;
use super::rewrite::pure;
use crate::Options;
use crate::decompose::{Class, channels_last, classify};
use crate::facts::Facts;

/// By value.
fn images(graph: &Graph, facts: &Facts, options: &Options) -> Vec<bool> {
    let mut is_image = vec![false; graph.types.len()];
    for node in &graph.nodes {
        let from_images = node.operands().iter().any(|value| is_image[value.index()]);
        let keeps_order =
            from_images && matches!(classify(graph, node, facts, options), Class::Elementwise(_) | Class::Fused);
        let convolves = matches!(&node.op, Op::Aten(aten) if aten.name == "aten.convolution.default");
        if keeps_order || convolves && node.operands().iter().all(|value| graph.ty(*value).dtype == DType::F32) {
            let rank = node.operands().first().map(|value| graph.ty(*value).sizes.len()).filter(|rank| *rank > 2);
            for value in node.results.iter().flatten() {
                is_image[value.index()] =
                    Some(graph.ty(*value).sizes.len()) == rank && options.has_prebuilt(graph.ty(*value));
            }
        }
    }
    is_image
}

/// Costs nothing: each user of a clone asks for the layout that it needs.
fn clone(source: Value, result: Value) -> Node {
    Node {
        op: Op::Aten(pure("aten.clone.default")),
        args: vec![Arg::Tensor(source), Arg::None],
        results: vec![Some(result)],
    }
}

/// The forward's first `results` are the caller's, and keep eager's strides.
pub fn save_images_as_computed(mut halves: Halves, results: usize, facts: &Facts, options: &Options) -> Halves {
    let is_image = images(&halves.forward, facts, options);
    let mut restoring = Vec::new();
    for (input, place) in halves.saved.iter().enumerate() {
        let Saved::Output(position) = *place else { continue };
        let value = halves.forward.results[position];
        if position < results || !is_image[value.index()] {
            continue;
        }
        let traced = halves.forward.ty(value);
        let ty = TensorType { strides: channels_last(&traced.sizes), ..traced.clone() };
        let (written, read) = (halves.forward.add_value(ty.clone()), halves.backward.add_value(ty));
        halves.forward.nodes.push(clone(value, written));
        halves.forward.results[position] = written;
        restoring.push(clone(read, std::mem::replace(&mut halves.backward.inputs[input], read)));
    }
    halves.backward.nodes.splice(..0, restoring);
    halves
}
