//! ATen operators in terms of primitives.

use stoker_ir::graph::{Graph, Node, Op};

use crate::Options;
use crate::facts::Facts;
use crate::prim::{Builder, Tensor};
use crate::translate::Operands;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    View,
    Elementwise(i64),
    Fused,
    Library,
}

pub fn classify(_: &Graph, node: &Node, _: &Facts, _: &Options) -> Class {
    if matches!(node.op, Op::View(_)) { Class::View } else { Class::Library }
}

pub fn decompose<'b>(
    _: &'b Builder<'b>,
    _: &Graph,
    node: &Node,
    operands: &dyn Operands<'b>,
    _: &Options,
) -> Option<Vec<Option<Tensor<'b>>>> {
    let is_clone = matches!(&node.op, Op::Aten(aten) if aten.name == "aten.clone.default");
    is_clone.then(|| vec![Some(operands.tensor(node.operands()[0]))])
}
