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

use stoker_ir::graph::{Effect, Graph, Node, Op, Value};
use stoker_ir::operators::{Lowering, Trait};
use stoker_ir::{Operator, Size};

use self::args::Args;
pub use self::convolution::channels_last;
use crate::facts::Facts;
use crate::prim::{Builder, Id, Kind, Tensor};
use crate::translate::Operands;
use crate::{Options, dropout};

/// By the node's results. They are then cast and broadcast to their traced types.
type Results<'b> = Vec<Option<Tensor<'b>>>;

fn by_family<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    let one = |tensor: Option<Tensor<'b>>| Some(vec![Some(tensor?)]);
    match args.operator.lowering() {
        Lowering::Arithmetic => one(pointwise::decompose(args)),
        Lowering::Activation => one(activations::decompose(args)).or_else(|| activations::decompose_several(args)),
        Lowering::Reduction => one(reductions::decompose(args)).or_else(|| reductions::decompose_several(args)),
        Lowering::Norm => one(norms::decompose(args)).or_else(|| norms::decompose_several(args)),
        Lowering::Loss => one(losses::decompose(args)).or_else(|| losses::decompose_several(args)),
        Lowering::Factory => one(factories::decompose(args)),
        Lowering::Shaping => one(shapes::decompose(args)),
        Lowering::Indexing => one(indexing::decompose(args)),
        Lowering::Pooling => one(pooling::decompose(args)).or_else(|| pooling::decompose_several(args)),
        Lowering::Resampling => one(resampling::decompose(args)),
        Lowering::Product => one(matmul::decompose(args)),
        Lowering::Convolution => convolution::decompose_several(args),
        Lowering::Aten if dropout::is_mask(args.operator) => {
            let stored = args.tensor_of(args.node.args.first()?)?;
            one(dropout::mask(args.builder, &args.node.args, stored, &args.result.sizes))
        }
        // An attention that the passes take has become a node of its own by now.
        Lowering::Attention | Lowering::View | Lowering::Aten => None,
    }
}

pub fn decompose<'b>(
    builder: &'b Builder<'b>,
    graph: &Graph,
    node: &Node,
    operands: &dyn Operands<'b>,
    options: &Options,
) -> Option<Results<'b>> {
    let Op::Aten(aten) = &node.op else { return None };
    let (operator, first) = (aten.operator, graph.ty(*node.results.iter().flatten().next()?));
    if operator == Operator::CloneTensor {
        return Some(vec![Some(operands.tensor(*node.operands().first()?))]);
    }
    let mutates = !aten.mutated.is_empty() && !operator.has(Trait::UpdatesStatistics);
    if !options.fuses(first) || mutates || !aten.binds.is_empty() || aten.effect == Effect::Opaque {
        return None;
    }
    let args = Args { builder, graph, node, operands, options, operator, result: first };
    builder.attempt(|| {
        let results = by_family(&args)?;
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
        Op::Attention(_) => return Class::Library,
        Op::Aten(_) => {}
    }
    let builder = Builder::new(facts);
    if decompose(&builder, graph, node, &Unknown(&builder, graph), options).is_none() {
        return Class::Library;
    }
    (0..builder.node_count()).fold(Class::Elementwise(0), |class, number| {
        match (class, &builder.tensor(Id::new(number)).node().kind) {
            (_, Kind::MatMul { .. } | Kind::Convolution { .. }) => Class::Library,
            (Class::Elementwise(cost), Kind::Map(op, _)) => Class::Elementwise(cost + op.cost()),
            (
                Class::Elementwise(_),
                Kind::Fold { .. } | Kind::Partial { .. } | Kind::Join(_) | Kind::Assemble { .. },
            ) => Class::Fused,
            _ => class,
        }
    })
}
