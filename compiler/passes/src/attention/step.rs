//! The node that stands for an attention step in a graph, and its primitives.

use stoker_ir::Size;
use stoker_ir::attention::{Attention, Pass, Softmax};
use stoker_ir::graph::{Arg, Graph, Node, Op, Value};
use stoker_ir::types::contiguous_strides;

use crate::prim::{Builder, Kind, Tensor};
use crate::split::rewrite::pure;
use crate::translate::Operands;

/// No operator of torch's, so it must never become a call.
const NAME: &str = "stoker.attention.step";
const SOFTMAXES: [Softmax; 3] = [Softmax::Plain, Softmax::Safe, Softmax::Flash];

pub(super) fn node(attention: &Attention<Value>) -> Node {
    let tensor = |value: Option<Value>| value.map_or(Arg::None, Arg::Tensor);
    let scaled = |pair: &Option<_>| pair.clone().map_or(Arg::None, |(_, scale)| Arg::Real(scale));
    let softmax = SOFTMAXES.iter().take_while(|softmax| **softmax != attention.softmax).count();
    let mut args = vec![
        Arg::Tensor(attention.query),
        Arg::Tensor(attention.key),
        Arg::Tensor(attention.value),
        Arg::Real(attention.scale.clone()),
        tensor(attention.bias),
        tensor(attention.shown),
        Arg::Bool(attention.causal),
        Arg::Int(Size::Const(softmax as i64)),
        tensor(attention.kept.as_ref().map(|(kept, _)| *kept)),
        scaled(&attention.kept),
    ];
    let results = match &attention.pass {
        Pass::Forward(output) => vec![Some(*output)],
        Pass::Backward { upstream, gradients } => {
            args.extend([Arg::Tensor(*upstream)].into_iter().chain(gradients.iter().map(scaled)));
            gradients.iter().map(|gradient| gradient.as_ref().map(|(value, _)| *value)).collect()
        }
    };
    Node { op: Op::Aten(pure(NAME)), args, results }
}

pub fn is_step(node: &Node) -> bool {
    matches!(&node.op, Op::Aten(aten) if aten.name == NAME)
}

fn parse(node: &Node) -> Option<Attention<Value>> {
    let ([query, key, value, Arg::Real(scale), bias, shown, causal, Arg::Int(softmax), kept, divisor], rest) =
        node.args.split_first_chunk().filter(|_| is_step(node))?
    else {
        return None;
    };
    let tensor = |arg: &Arg<Value>| if let Arg::Tensor(value) = arg { Some(*value) } else { None };
    let real = |arg: &Arg<Value>| if let Arg::Real(real) = arg { Some(real.clone()) } else { None };
    let pass = match rest {
        [] => Pass::Forward(node.results[0]?),
        [upstream, scales @ ..] => Pass::Backward {
            upstream: tensor(upstream)?,
            gradients: [0, 1, 2].map(|which| node.results[which].zip(real(&scales[which]))),
        },
    };
    Some(Attention {
        query: tensor(query)?,
        key: tensor(key)?,
        value: tensor(value)?,
        scale: scale.clone(),
        bias: tensor(bias),
        shown: tensor(shown),
        causal: *causal == Arg::Bool(true),
        softmax: SOFTMAXES[softmax.as_const()? as usize],
        kept: tensor(kept).zip(real(divisor)),
        pass,
    })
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

/// By the node's results. `None` for any other node.
pub fn decompose<'b>(
    builder: &'b Builder<'b>,
    graph: &Graph,
    node: &Node,
    operands: &dyn Operands<'b>,
) -> Option<Vec<Option<Tensor<'b>>>> {
    let attention = parse(node)?;
    let masks = [attention.bias, attention.shown, attention.kept.as_ref().map(|(kept, _)| *kept)];
    let windows = attention.map(|value| match Some(*value) {
        written if node.results.contains(&written) => builder.memory(Kind::Empty, graph.ty(*value)).id,
        mask if masks.contains(&mask) => with_unit_columns(in_memory(operands.tensor(*value))).id,
        _ => in_memory(operands.tensor(*value)).id,
    });
    let written: Vec<Tensor<'b>> = windows.written().into_iter().map(|id| builder.tensor(*id)).collect();
    let mut roots = written.into_iter().map(|window| window.position().expect("a window is in memory").root);
    let after = Some(builder.action(Kind::Attention(Box::new(windows))));
    let mut result = |value: Value| Some(builder.memory(Kind::Reuse { memory: roots.next()?, after }, graph.ty(value)));
    Some(node.results.iter().map(|value| value.and_then(&mut result)).collect())
}
