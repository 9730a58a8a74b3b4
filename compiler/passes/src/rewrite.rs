//! Rewrites of the ATen graph that leave better things to save, or less memory to fill.

use rustc_hash::FxHashMap;
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Graph, Node, Op, Value, View};
use stoker_ir::{DType, Size, TensorType};

use crate::prim::is_dense;
use crate::{Backend, Options, Processor};

/// A graph whose nodes are being replaced one by one.
pub struct Rewriter {
    pub graph: Graph,
}

/// Nodes to add to a graph and to take out of it, gathered while the graph is still as it was.
pub struct Edits {
    pub types: Vec<TensorType>,
    /// By the node that they go before.
    pub added: FxHashMap<usize, Vec<Node>>,
    /// By node: whether added nodes make its results, or nothing needs them any more.
    pub removed: Vec<bool>,
}

impl Edits {
    pub fn for_graph(graph: &Graph) -> Edits {
        Edits { types: graph.types.clone(), added: FxHashMap::default(), removed: vec![false; graph.nodes.len()] }
    }

    /// Gives the nodes that it has taken out.
    pub fn apply(mut self, graph: &mut Graph) -> Vec<Node> {
        if self.added.is_empty() {
            return Vec::new();
        }
        graph.types = self.types;
        let replaced = splice(graph, |at| (self.added.remove(&at).unwrap_or_default(), !self.removed[at]));
        // What is saved for the backward goes by what its nodes read, needed or not.
        let is_live = crate::survey::live(graph);
        [splice(graph, |at| (Vec::new(), is_live[at])), replaced].concat()
    }
}

/// `edit` gives the nodes that go before one, and whether that stays. Gives those that do not.
fn splice(graph: &mut Graph, mut edit: impl FnMut(usize) -> (Vec<Node>, bool)) -> Vec<Node> {
    let (mut moved_to, mut taken_out) = (vec![0], Vec::new());
    for (position, node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        let (before, stays) = edit(position);
        graph.nodes.extend(before);
        if stays { &mut graph.nodes } else { &mut taken_out }.push(node);
        moved_to.push(graph.nodes.len());
    }
    graph.move_ranges(&moved_to);
    taken_out
}

fn ints(sizes: &[Size]) -> Arg<Value> {
    Arg::List(sizes.iter().cloned().map(Arg::Int).collect())
}

pub fn cast_arguments(value: Value, dtype: DType) -> Vec<Arg<Value>> {
    vec![Arg::Tensor(value), Arg::DType(dtype), Arg::None, Arg::None, Arg::None, Arg::Bool(false), Arg::None]
}

/// Before the joint graph is split.
pub fn for_saving(graph: &Graph, options: &Options) -> Graph {
    let mut rewriter = Rewriter { graph: Graph { nodes: Vec::new(), ..graph.clone() } };
    let mut moved_to = vec![0];
    // The traced code may have run the backward itself.
    let is_differentiated =
        graph.backward.is_some() || graph.nodes.iter().any(|node| node.calls(Operator::LogSoftmaxBackwardData));
    for node in &graph.nodes {
        let result = node.results.first().copied().flatten().filter(|value| options.fuses(graph.ty(*value)));
        let replaced = result.and_then(|result| match node.operator()? {
            Operator::BernoulliInPlaceFloat if options.backend.eager.draws_masks_alike => {
                rewriter.mask_as_bools(node, result)
            }
            Operator::LogSoftmax if is_differentiated => rewriter.log_softmax_in_steps(node, result),
            _ => None,
        });
        if replaced.is_none() {
            rewriter.graph.nodes.push(node.clone());
        }
        moved_to.push(rewriter.graph.nodes.len());
    }
    rewriter.graph.move_ranges(&moved_to);
    rewriter.graph
}

/// On a backward alone.
pub fn for_accumulating(graph: &Graph, options: &Options) -> Graph {
    let (mut makers, mut uses) = (vec![None; graph.types.len()], vec![0; graph.types.len()]);
    for node in &graph.nodes {
        node.results.iter().flatten().for_each(|value| makers[value.index()] = Some(node));
        node.operands().into_iter().for_each(|value| uses[value.index()] += 1);
    }
    let mut rewriter = Rewriter { graph: Graph { nodes: Vec::new(), ..graph.clone() } };
    for node in &graph.nodes {
        let rows = |value: Value| {
            let is_rows = |maker: &&Node| maker.calls(Operator::EmbeddingDenseBackward);
            makers[value.index()].filter(is_rows).filter(|_| uses[value.index()] == 1 && options.fuses(graph.ty(value)))
        };
        let replaced = match (node.operator(), &node.args[..], &node.results[..]) {
            (Some(Operator::AddTensor), [Arg::Tensor(a), Arg::Tensor(b), Arg::Int(Size::Const(1))], [Some(sum)]) => {
                let either = rows(*b).map(|rows| (*a, rows)).or(rows(*a).map(|rows| (*b, rows)));
                either.and_then(|(dense, rows)| rewriter.add_rows(dense, rows, *sum))
            }
            _ => None,
        };
        if replaced.is_none() {
            rewriter.graph.nodes.push(node.clone());
        }
    }
    rewriter.graph
}

impl Rewriter {
    pub fn push(&mut self, op: Op, args: Vec<Arg<Value>>, ty: TensorType) -> Value {
        let value = self.graph.add_value(ty);
        self.graph.nodes.push(Node { op, args, results: vec![Some(value)] });
        value
    }

    pub fn call(&mut self, operator: Operator, args: Vec<Arg<Value>>, ty: &TensorType) -> Arg<Value> {
        Arg::Tensor(self.push(Op::pure(operator), args, ty.clone()))
    }

    pub fn cast(&mut self, value: Value, ty: TensorType) -> Value {
        self.push(Op::pure(Operator::ToCopy), cast_arguments(value, ty.dtype), ty)
    }

    pub fn define(&mut self, result: Value, op: Aten, args: Vec<Arg<Value>>) -> Option<()> {
        self.graph.nodes.push(Node { op: Op::Aten(op), args, results: vec![Some(result)] });
        Some(())
    }

    /// On the CPU the numbers drawn do not depend on the type, and a bool is a quarter of a float.
    fn mask_as_bools(&mut self, node: &Node, result: Value) -> Option<()> {
        let ty = self.graph.ty(result).clone();
        if !ty.dtype.is_float() || !is_dense(&ty.sizes, &ty.strides) {
            return None;
        }
        let bools = TensorType { dtype: DType::Bool, ..ty.clone() };
        let options = [Arg::DType(DType::Bool), Arg::None, Arg::Device(ty.device), Arg::None];
        let mut args = node.args.clone();
        args[0] =
            self.call(Operator::EmptyStrided, [&[ints(&ty.sizes), ints(&ty.strides)], &options[..]].concat(), &bools);
        let mask = self.push(node.op.clone(), args, bools);
        self.define(result, Aten::pure(Operator::ToCopy), cast_arguments(mask, ty.dtype))
    }

    /// With two numbers for each row, the backward can get the result from the operand.
    fn log_softmax_in_steps(&mut self, node: &Node, result: Value) -> Option<()> {
        let [x @ Arg::Tensor(_), Arg::Int(Size::Const(dim)), Arg::Bool(false)] = &node.args[..] else { return None };
        let whole = self.graph.ty(result).clone();
        let mut sizes = Some(whole.sizes.clone()).filter(|_| matches!(whole.dtype, DType::F32 | DType::F64))?;
        let position = if *dim < 0 { dim + sizes.len() as i64 } else { *dim };
        *sizes.get_mut(usize::try_from(position).ok()?)? = Size::ONE;
        let row = TensorType::contiguous(whole.dtype, whole.device, sizes);
        let (dims, keep, one) = (ints(&[Size::Const(*dim)]), Arg::Bool(true), Arg::Int(Size::ONE));
        let peak = self.call(Operator::Amax, vec![x.clone(), dims.clone(), keep.clone()], &row);
        let shifted = self.call(Operator::SubTensor, vec![x.clone(), peak, one.clone()], &whole);
        let grown = self.call(Operator::Exp, vec![shifted.clone()], &whole);
        let total = self.call(Operator::SumDims, vec![grown, dims, keep, Arg::None], &row);
        let log = self.call(Operator::Log, vec![total], &row);
        self.define(result, Aten::pure(Operator::SubTensor), vec![shifted, log, one])
    }

    /// Adds an embedding's few rows straight to the table's other gradient, as tied weights have one.
    fn add_rows(&mut self, dense: Value, rows: &Node, sum: Value) -> Option<()> {
        let [Arg::Tensor(grad), Arg::Tensor(indices), _, Arg::Int(Size::Const(..0)), Arg::Bool(false)] = &rows.args[..]
        else {
            return None;
        };
        let (table, count) = (self.graph.ty(sum).clone(), self.graph.ty(*indices).numel());
        let plain = matches!(table.dtype, DType::F32 | DType::F64) && self.graph.ty(*grad).dtype == table.dtype;
        let adds_in_order = Backend::of(table.device, Processor::default()).eager.adds_rows_in_order;
        if *self.graph.ty(dense) != table || !plain || !adds_in_order {
            return None;
        }
        let mut flat = |value: Value, sizes: Vec<Size>| {
            let ty = TensorType::contiguous(self.graph.ty(value).dtype, table.device, sizes);
            Arg::Tensor(self.push(Op::View(View::Reshape), vec![Arg::Tensor(value)], ty))
        };
        let (indices, grad) =
            (flat(*indices, vec![count.clone()]), flat(*grad, vec![count, table.sizes.get(1)?.clone()]));
        let args = vec![Arg::Tensor(dense), Arg::Int(Size::ZERO), indices, grad, Arg::Int(Size::ONE)];
        self.define(sum, Aten::in_place(Operator::IndexAddInPlace), args)
    }
}
