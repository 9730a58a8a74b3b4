//! Puts casts around torch's flash operator in a half type, so that it is recognised as one in `F32`.

use rustc_hash::FxHashMap;
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Graph, Node, Value};
use stoker_ir::{DType, TensorType};

use super::flash::{is_backward, is_forward};
use crate::Options;
use crate::facts::Facts;
use crate::rewrite::{Rewriter, cast_arguments};

/// Where the backward operator takes the forward's result.
const RESULT_IN_BACKWARD: usize = 4;

pub fn flash_operators(graph: &mut Graph, facts: &Facts, options: &Options) {
    let is_half = |graph: &Graph, value: Value| matches!(graph.ty(value).dtype, DType::BF16 | DType::F16);
    let applies = |graph: &Graph, node: &Node| {
        (is_forward(node) || is_backward(node)) && {
            // The queries, or their result's gradient.
            let (first, ty) = (node.operands()[0], graph.ty(node.operands()[0]));
            let leaves = options.backend.processor.leaves_to_aten(ty.dtype, facts.hint(&ty.sizes[2]));
            is_half(graph, first) && !leaves && node.operands().iter().all(|it| options.has_prebuilt(graph.ty(*it)))
        }
    };
    if !graph.nodes.iter().any(|node| applies(graph, node)) {
        return;
    }
    let nodes = std::mem::take(&mut graph.nodes);
    let (mut rewriter, mut moved_to) = (Rewriter { graph: std::mem::take(graph) }, vec![0]);
    // A backward must be given the very values that its forward had. Another forward must get the rounded result.
    let (mut casts, mut sums) = (FxHashMap::<Value, Value>::default(), FxHashMap::default());
    for mut node in nodes {
        let mut rounded = Vec::new();
        if applies(&rewriter.graph, &node) {
            let widened = |ty: &TensorType| TensorType { dtype: DType::F32, ..dense(ty) };
            let is_first = is_forward(&node);
            for (position, arg) in node.args.iter_mut().enumerate() {
                if let Arg::Tensor(value) = arg
                    && is_half(&rewriter.graph, *value)
                {
                    let (half, ty) = (*value, widened(rewriter.graph.ty(*value)));
                    let own_result = sums.get(&half).filter(|_| !is_first && position == RESULT_IN_BACKWARD);
                    let known = own_result.or(casts.get(&half)).copied();
                    *value = known.unwrap_or_else(|| rewriter.cast(half, ty));
                    casts.extend((is_first && known.is_none()).then_some((half, *value)));
                }
            }
            for result in node.results.iter_mut().flatten() {
                if is_half(&rewriter.graph, *result) {
                    let (half, ty) = (*result, TensorType { dtype: DType::F32, ..rewriter.graph.ty(*result).clone() });
                    *result = rewriter.graph.add_value(ty);
                    sums.insert(half, *result);
                    rounded.push((half, *result));
                }
            }
        }
        rewriter.graph.nodes.push(node);
        for (half, sums) in rounded {
            let args = cast_arguments(sums, rewriter.graph.ty(half).dtype);
            rewriter.define(half, Aten::pure(Operator::ToCopy), args);
        }
        moved_to.push(rewriter.graph.nodes.len());
    }
    rewriter.graph.move_ranges(&moved_to);
    *graph = rewriter.graph;
}

/// The layout that a cast gives.
fn dense(ty: &TensorType) -> TensorType {
    let is_dense = crate::prim::is_dense(&ty.sizes, &ty.strides);
    if is_dense { ty.clone() } else { TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone()) }
}
