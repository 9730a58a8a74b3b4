//! Saves what follows from a convolution in the channels-last order in which it is computed and will be read.

use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Graph, Node, Op, Value};
use stoker_ir::{DType, TensorType};

use super::usage::Usage;
use crate::Options;
use crate::decompose::{Class, channels_last};

/// By value.
pub fn images(usage: &Usage<'_>, options: &Options) -> Vec<bool> {
    let graph = usage.graph;
    let mut is_image = vec![false; graph.types.len()];
    for (node, class) in graph.forward_nodes().iter().zip(&usage.classes) {
        let from_images = node.operands().iter().any(|value| is_image[value.index()]);
        let keeps_order = from_images && matches!(class, Class::Elementwise(_) | Class::Fused);
        let convolves = node.calls(Operator::Convolution);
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
pub fn clone(source: Value, result: Value) -> Node {
    Node {
        op: Op::pure(Operator::CloneTensor),
        args: vec![Arg::Tensor(source), Arg::None],
        results: vec![Some(result)],
    }
}

/// A value of the forward that equals this image, and is stored channels-last.
pub fn as_computed(forward: &mut Graph, image: Value) -> Value {
    let traced = forward.ty(image);
    let stored = forward.add_value(TensorType { strides: channels_last(&traced.sizes), ..traced.clone() });
    forward.nodes.push(clone(image, stored));
    stored
}
