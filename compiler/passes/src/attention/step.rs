//! The node that stands for an attention step in a graph, and its primitives.

use stoker_ir::Size;
use stoker_ir::attention::Attention;
use stoker_ir::graph::{Arg, Graph, Node, Op, Value};
use stoker_ir::types::contiguous_strides;

use crate::prim::{Builder, Kind, Tensor};
use crate::translate::Operands;

pub(super) fn node(attention: &Attention<Value>) -> Node {
    Node {
        op: Op::Attention(Box::new(attention.map(|_| ()))),
        args: attention.read().copied().map(Arg::Tensor).collect(),
        results: attention.written().into_iter().copied().map(Some).collect(),
    }
}

/// A window in which what is broadcast is stored only once.
fn in_memory(tensor: Tensor<'_>) -> Tensor<'_> {
    match tensor.kind() {
        Kind::Scalar(scalar) => {
            let sizes = tensor.sizes();
            return tensor.builder.filled(scalar, tensor.dtype(), Vec::new()).stored_anyhow().expand(&sizes);
        }
        Kind::View { source, lookups, .. } if lookups.is_empty() => {
            let source = tensor.builder.tensor(source);
            if source.position().is_none() {
                source.stored_anyhow();
            }
        }
        _ => {}
    }
    tensor.stored_anyhow()
}

fn with_unit_columns(window: Tensor<'_>) -> Tensor<'_> {
    let (sizes, strides) = (window.sizes(), window.position().expect("a window is in memory").strides);
    let last = sizes.len() - 1;
    if strides[last] == Size::ONE || sizes[last] == Size::ONE {
        return window;
    }
    let distinct = window.without_repeats(&[&strides[..last], &[Size::ONE]].concat());
    distinct.stored(&contiguous_strides(&distinct.sizes())).expand(&sizes)
}

/// By the node's results.
pub fn decompose<'b>(
    builder: &'b Builder<'b>,
    graph: &Graph,
    node: &Node,
    attention: &Attention<()>,
    operands: &dyn Operands<'b>,
) -> Vec<Tensor<'b>> {
    let mut values = node.operands().into_iter().chain(node.results.iter().flatten().copied());
    let attention = attention.map(|()| values.next().expect("the graph was verified"));
    let masks = [attention.bias, attention.shown, attention.kept.as_ref().map(|(kept, _)| *kept)];
    let windows = attention.map(|value| match Some(*value) {
        written if node.results.contains(&written) => builder.memory(Kind::Empty, graph.ty(*value)).id,
        mask if masks.contains(&mask) => with_unit_columns(in_memory(operands.tensor(*value))).id,
        _ => in_memory(operands.tensor(*value)).id,
    });
    let written: Vec<Tensor<'b>> = windows.written().into_iter().map(|id| builder.tensor(*id)).collect();
    let roots = written.into_iter().map(|window| window.position().expect("a window is in memory").root);
    let after = Some(builder.action(Kind::Attention(Box::new(windows))));
    let result = |(memory, value): (_, &Value)| builder.memory(Kind::Reuse { memory, after }, graph.ty(*value));
    roots.zip(attention.written()).map(result).collect()
}
