//! Folds a batch norm with constant statistics into the weights of the convolution or product before it.

use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Graph, Node, Op, Value, View, Write};
use stoker_ir::{DType, Real, Size, TensorType};

use super::Known;
use crate::rewrite::Rewriter;

pub fn fold_into_weights(graph: &Graph, known: &[Known]) -> Graph {
    let (mut makers, mut uses) = (vec![None; graph.types.len()], vec![0; graph.types.len()]);
    for node in &graph.nodes {
        node.results.iter().flatten().for_each(|value| makers[value.index()] = Some(node));
    }
    let written = graph.writes.iter().filter_map(|write| match write {
        Write::Direct { value, .. } => Some(*value),
        Write::Tracked { .. } => None,
    });
    let used = graph.nodes.iter().flat_map(Node::operands).chain(graph.results.iter().copied()).chain(written);
    used.for_each(|value| uses[value.index()] += 1);

    // Positions of nodes change, and what refers to them concerns only a backward.
    let emptied = Graph { nodes: Vec::new(), recompute: Vec::new(), untracked: Vec::new(), ..graph.clone() };
    let mut rewriter = Rewriter { graph: emptied };
    for node in &graph.nodes {
        let folded = Norm::of(node, known, &uses).and_then(|norm| {
            let layer = makers[norm.input.index()].filter(|_| uses[norm.input.index()] == 1)?;
            norm.fold(layer, known, &mut rewriter)
        });
        if folded.is_none() {
            rewriter.graph.nodes.push(node.clone());
        }
    }
    rewriter.graph
}

struct Norm<'a> {
    input: Value,
    result: Value,
    /// Its weight, bias, mean and variance.
    vectors: &'a [Arg<Value>],
    epsilon: &'a Arg<Value>,
}

fn is_constant(arg: &Arg<Value>, known: &[Known]) -> bool {
    matches!(arg, Arg::None) || matches!(arg, Arg::Tensor(value) if known[value.index()] != Known::No)
}

impl<'a> Norm<'a> {
    fn of(node: &'a Node, known: &[Known], uses: &[u32]) -> Option<Norm<'a>> {
        let (input, epsilon) = match (node.operator()?, &node.args[..]) {
            (Operator::BatchNorm, [Arg::Tensor(x), _, _, _, _, Arg::Bool(false), _, epsilon])
            | (Operator::BatchNormEvaluating, [Arg::Tensor(x), _, _, _, _, _, epsilon]) => (*x, epsilon),
            _ => return None,
        };
        let vectors = &node.args[1..5];
        let is_fixed = matches!(epsilon, Arg::Real(Real::Const(_))) && !vectors[2..].contains(&Arg::None);
        let alone = node.results[1..].iter().flatten().all(|value| uses[value.index()] == 0);
        let foldable = is_fixed && alone && vectors.iter().all(|arg| is_constant(arg, known));
        Some(Norm { input, result: node.results[0]?, vectors, epsilon }).filter(|_| foldable)
    }

    fn fold(&self, layer: &Node, known: &[Known], rewriter: &mut Rewriter) -> Option<()> {
        // The weight's position, its dim of output channels, and the bias.
        let (position, dim, bias) = match (layer.operator()?, &layer.args[..]) {
            (Operator::Convolution, [_, _, bias, _, _, _, Arg::Bool(false), ..]) => (1, 0, bias),
            (Operator::Addmm, [bias, _, _, Arg::Int(Size::Const(1)), Arg::Int(Size::Const(1))]) => (2, 1, bias),
            (Operator::Mm, _) => (1, 1, &Arg::None),
            _ => return None,
        };
        let weight @ Arg::Tensor(value) = &layer.args[position] else { return None };
        let TensorType { dtype, device, sizes, .. } = rewriter.graph.ty(*value).clone();
        let vector = TensorType::contiguous(dtype, device, vec![sizes[dim].clone()]);
        let is_vector = |arg: &Arg<Value>| match arg {
            Arg::Tensor(value) => {
                (rewriter.graph.ty(*value).dtype, &rewriter.graph.ty(*value).sizes) == (dtype, &vector.sizes)
            }
            _ => true,
        };
        // Scaled weights of a half type would be rounded once more than eager's.
        let suits = matches!(dtype, DType::F32 | DType::F64) && self.vectors.iter().chain([bias]).all(is_vector);
        if !suits || !is_constant(weight, known) || !is_constant(bias, known) {
            return None;
        }

        let ([gain, shift, mean, variance], one) = (self.vectors.first_chunk::<4>()?.clone(), Arg::Int(Size::ONE));
        let mut call = |operator, args: Vec<Arg<Value>>| rewriter.call(operator, args, &vector);
        let spread = call(Operator::AddTensor, vec![variance, self.epsilon.clone(), one.clone()]);
        let mut scale = call(Operator::Rsqrt, vec![spread]);
        if gain != Arg::None {
            scale = call(Operator::MulTensor, vec![scale, gain]);
        }
        let centred = match bias {
            Arg::None => call(Operator::Neg, vec![mean]),
            bias => call(Operator::SubTensor, vec![bias.clone(), mean, one.clone()]),
        };
        let mut bias = call(Operator::MulTensor, vec![centred, scale.clone()]);
        if shift != Arg::None {
            bias = call(Operator::AddTensor, vec![bias, shift, one.clone()]);
        }
        let mut along = vec![Size::ONE; sizes.len()];
        along[dim] = sizes[dim].clone();
        let scale = rewriter.push(Op::View(View::Reshape), vec![scale], TensorType::contiguous(dtype, device, along));
        let scaled = TensorType::contiguous(dtype, device, sizes);
        let weight = rewriter.call(Operator::MulTensor, vec![weight.clone(), Arg::Tensor(scale)], &scaled);

        if dim == 0 {
            let args = [&[layer.args[0].clone(), weight, bias], &layer.args[3..]].concat();
            return rewriter.define(self.result, Aten::pure(layer.operator()?), args);
        }
        let left = layer.args[position - 1].clone();
        rewriter.define(self.result, Aten::pure(Operator::Addmm), vec![bias, left, weight, one.clone(), one])
    }
}
