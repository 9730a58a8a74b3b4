//! ATen operators in terms of primitives.
//!
//! A family has `decompose` for operators with one result, and `decompose_several` for the others. Each answers
//! `None` for an operator or a case that it does not cover, and the ATen call stays. So do cases in which eager
//! raises. As in eager, half types are computed in `F32` and rounded once at the end of each operator.

mod activations;
mod args;
mod convolution;
mod factories;
mod indexing;
mod losses;
mod matmul;
mod narrowed;
mod norms;
mod pointwise;
mod pooling;
mod reductions;
mod resampling;
mod shapes;

use stoker_ir::Size;
use stoker_ir::graph::{Effect, Graph, Node, Op, Value};

use self::args::Args;
pub use self::convolution::channels_last;
use crate::Options;
use crate::facts::Facts;
use crate::prim::{Builder, Id, Kind, Tensor};
use crate::translate::Operands;

/// By the node's results. They are then cast and broadcast to their traced types.
type Results<'b> = Vec<Option<Tensor<'b>>>;

pub fn decompose<'b>(
    builder: &'b Builder<'b>,
    graph: &Graph,
    node: &Node,
    operands: &dyn Operands<'b>,
    options: &Options,
) -> Option<Results<'b>> {
    if let Some(results) = crate::attention::step::decompose(builder, graph, node, operands) {
        return Some(results);
    }
    let Op::Aten(aten) = &node.op else { return None };
    let name = aten.name.strip_prefix("aten.")?;
    let first = graph.ty(*node.results.iter().flatten().next()?);
    if name == "clone.default" {
        return Some(vec![Some(operands.tensor(*node.operands().first()?))]);
    }
    let mutates = !aten.mutated.is_empty() && !norms::updates_statistics(name);
    if !options.fuses(first) || mutates || !aten.binds.is_empty() || aten.effect == Effect::Opaque {
        return None;
    }
    let args = Args { builder, graph, node, operands, options, name: name.trim_end_matches(".default"), result: first };
    let single = [
        pointwise::decompose,
        activations::decompose,
        matmul::decompose,
        factories::decompose,
        shapes::decompose,
        indexing::decompose,
        reductions::decompose,
        norms::decompose,
        losses::decompose,
        pooling::decompose,
        resampling::decompose,
    ];
    let several = [
        convolution::decompose_several,
        norms::decompose_several,
        reductions::decompose_several,
        losses::decompose_several,
        pooling::decompose_several,
        activations::decompose_several,
    ];
    builder.attempt(|| {
        let only = single.iter().find_map(|family| family(&args)).map(|tensor| vec![Some(tensor)]);
        let results = only.or_else(|| several.iter().find_map(|family| family(&args)))?;
        let typed = |(value, tensor): (&Option<Value>, Option<Tensor<'b>>)| match value.map(|value| graph.ty(value)) {
            None => Some(None),
            Some(ty) if ty.sizes.contains(&Size::ZERO) => Some(Some(builder.memory(Kind::Empty, ty))),
            Some(ty) => Some(Some(tensor.filter(|_| options.fuses(ty))?.cast(ty.dtype).expand(&ty.sizes))),
        };
        (results.len() == node.results.len()).then(|| node.results.iter().zip(results).map(typed).collect())?
    })
}

/// How a node will run.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    View,
    /// Inside whatever kernel needs it, at about this many instructions for each element.
    Elementwise(i64),
    /// In a kernel, with loops of its own.
    Fused,
    /// As a step of its own, on operands in memory.
    Library,
}

/// Finds out by decomposing the node on its own.
pub fn classify(graph: &Graph, node: &Node, facts: &Facts, options: &Options) -> Class {
    struct Unknown<'b>(&'b Builder<'b>, &'b Graph);

    impl<'b> Operands<'b> for Unknown<'b> {
        fn tensor(&self, value: Value) -> Tensor<'b> {
            self.0.memory(Kind::Empty, self.1.ty(value))
        }

        fn in_memory(&self, value: Value) -> Tensor<'b> {
            self.tensor(value)
        }
    }

    match &node.op {
        Op::View(_) => return Class::View,
        Op::Update(_) | Op::Assert(_) => return Class::Fused,
        Op::Constant(_) => return Class::Elementwise(0),
        Op::Aten(_) => {}
    }
    let builder = Builder::new(facts);
    if decompose(&builder, graph, node, &Unknown(&builder, graph), options).is_none() {
        return Class::Library;
    }
    (0..builder.node_count()).fold(Class::Elementwise(0), |class, number| {
        match (class, &builder.tensor(Id::new(number)).node().kind) {
            (_, Kind::MatMul { .. } | Kind::Convolution { .. } | Kind::Attention(_)) => Class::Library,
            (Class::Elementwise(cost), Kind::Map(op, _)) => Class::Elementwise(cost + op.cost()),
            (
                Class::Elementwise(_),
                Kind::Fold { .. } | Kind::Partial { .. } | Kind::Join(_) | Kind::Assemble { .. },
            ) => Class::Fused,
            _ => class,
        }
    })
}
