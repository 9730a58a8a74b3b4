//! Writes the nodes of a chunked head: all chunks where the loss was, and a scaling where each gradient was made.

use rustc_hash::FxHashMap;
use stoker_ir::Operator::{self, *};
use stoker_ir::graph::{Arg, Node, Op, Value, View};
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size, TensorType};

use super::find::{Head, MEAN, NO_REDUCTION, Sink};
use crate::rewrite::{Edits, cast_arguments};
use crate::survey::Survey;
use crate::writer::Writer;

const ONE: Arg<Value> = Arg::Int(Size::ONE);
const SUM: Arg<Value> = Arg::Int(Size::Const(2));

fn with(mut node: Node, changes: impl IntoIterator<Item = (Parameter, Arg<Value>)>) -> Node {
    for (parameter, arg) in changes {
        if let Some(position) = node.operator().and_then(|operator| operator.position(parameter)) {
            node.args[position] = arg;
        }
    }
    node
}

struct Chunker<'a, 'g> {
    survey: &'a Survey<'g>,
    head: &'a Head,
    writer: Writer<'a>,
    /// The current chunk's first row, and how many it has.
    start: Size,
    rows: Size,
    /// The current chunk of each wide value.
    chunks: FxHashMap<Value, Value>,
}

impl Chunker<'_, '_> {
    fn node(&self, position: usize) -> Node {
        self.survey.graph.nodes[position].clone()
    }

    /// A contiguous tensor on the device of the logits.
    fn tensor_type(&self, dtype: DType, sizes: Vec<Size>) -> TensorType {
        let loss = &self.survey.graph.nodes[self.head.loss];
        TensorType::contiguous(dtype, self.survey.ty(loss.operands()[0]).device, sizes)
    }

    fn call(&mut self, operator: Operator, args: Vec<Arg<Value>>, dtype: DType, sizes: Vec<Size>) -> Value {
        self.writer.push(Op::pure(operator), args, self.tensor_type(dtype, sizes))
    }

    fn number(&mut self, number: i64, dtype: DType) -> Arg<Value> {
        let device = Arg::Device(self.tensor_type(dtype, Vec::new()).device);
        let args = vec![Arg::Int(number.into()), Arg::DType(dtype), Arg::None, device, Arg::None];
        Arg::Tensor(self.call(ScalarTensor, args, dtype, Vec::new()))
    }

    fn own_rows(&mut self, whole: Value, dim: usize) -> Arg<Value> {
        let TensorType { mut sizes, strides, .. } = self.writer.ty(whole);
        sizes[dim] = self.rows.clone();
        let slice = View::Slice { dim, start: self.start.clone(), step: Size::ONE };
        Arg::Tensor(self.writer.view(whole, slice, sizes, strides))
    }

    /// A backward's view of a value of the forward, taken now.
    fn early(&mut self, value: Value) -> Value {
        match self.survey.position_of_maker(value).filter(|maker| *maker > self.head.loss) {
            Some(maker) => {
                let source = self.early(self.node(maker).operands()[0]);
                self.writer.push(self.node(maker).op, vec![Arg::Tensor(source)], self.writer.ty(value))
            }
            None => value,
        }
    }

    fn reading_chunks(&self, position: usize) -> Node {
        let mut node = self.node(position);
        let chunk = |arg: &Arg<Value>| arg.map_tensors(&mut |value| *self.chunks.get(value).unwrap_or(value));
        node.args = node.args.iter().map(chunk).collect();
        node
    }

    /// Adds a node that makes a wide value, for the current rows.
    fn add_wide(&mut self, node: Node) {
        let whole = node.result().expect("a wide node has one result");
        let TensorType { dtype, sizes, .. } = self.writer.ty(whole);
        let chunk = match node.op {
            Op::View(View::Reshape) => node.operands()[0],
            Op::View(_) => self.writer.permute(node.operands()[0], vec![1, 0]),
            _ => {
                let ty = self.tensor_type(dtype, vec![self.rows.clone(), sizes[sizes.len() - 1].clone()]);
                let node = with(node, [(DIM, ONE)]);
                self.writer.push(node.op, node.args, ty)
            }
        };
        self.chunks.insert(whole, chunk);
    }

    /// Gives the log-probability of each row's target.
    fn add_chunk(&mut self) -> Value {
        let (product, loss) = (self.node(self.head.product), self.node(self.head.loss));
        let left = if product.calls(Mm) { SELF } else { MAT1 };
        let rows = self.own_rows(product.tensor(left).expect("a factor is a tensor"), 0);
        let targets = self.own_rows(loss.tensor(TARGET).expect("targets are a tensor"), 0);
        let dtype = self.writer.ty(loss.operands()[0]).dtype;
        self.add_wide(with(product, [(left, rows)]));
        let (before, after) = self.head.wide.split_at(self.head.wide.partition_point(|node| *node < self.head.loss));
        before.iter().for_each(|position| self.add_wide(self.reading_chunks(*position)));

        let mut losses =
            with(self.reading_chunks(self.head.loss), [(TARGET, targets.clone()), (REDUCTION, NO_REDUCTION)]);
        let each = self.writer.add_value(self.tensor_type(dtype, vec![self.rows.clone()]));
        losses.results = vec![Some(each), Some(self.writer.add_value(self.tensor_type(dtype, Vec::new())))];
        self.writer.nodes.push(losses);
        let picked = self.call(Neg, vec![Arg::Tensor(each)], dtype, vec![self.rows.clone()]);
        // A step of its own. A later kernel would otherwise compute it, and keep this chunk alive until then.
        let picked = self.call(AliasCopy, vec![Arg::Tensor(picked)], dtype, vec![self.rows.clone()]);

        for &position in after {
            let mut node = self.reading_chunks(position);
            if Some(position) == self.head.derivative {
                let one = self.number(1, dtype);
                let unscaled = [(GRAD_OUTPUT, one.clone()), (TOTAL_WEIGHT, one), (REDUCTION, SUM)];
                node = with(with(node, unscaled), [(TARGET, targets.clone())]);
            }
            self.add_wide(node);
        }
        picked
    }

    /// The current chunk's share of a gradient, in float32. A sum over rows includes the `earlier` chunks.
    fn add_share(&mut self, position: usize, sink: Sink, earlier: Option<Value>) -> Value {
        let mut node = self.reading_chunks(position);
        let TensorType { dtype, mut sizes, .. } = self.writer.ty(node.result().expect("a sink has one result"));
        let (operands, in_float32) = (node.operands(), (dtype != DType::F32).then_some(Arg::DType(DType::F32)));
        let earlier = match sink {
            Sink::ColumnSum => {
                let node = with(node, [(DTYPE, Arg::DType(DType::F32))]);
                let own = self.call(SumDims, node.args, DType::F32, sizes.clone());
                let Some(earlier) = earlier else { return own };
                return self.call(AddTensor, vec![Arg::Tensor(earlier), Arg::Tensor(own), ONE], DType::F32, sizes);
            }
            Sink::OverClasses => {
                (node.args[1], sizes[0]) = (Arg::Tensor(self.early(operands[1])), self.rows.clone());
                None
            }
            Sink::OverRows { other } => {
                let factor = self.early(operands[other]);
                node.args[other] = self.own_rows(factor, 1 - other);
                earlier
            }
        };
        let operator = match (earlier, &in_float32) {
            (None, None) => Mm,
            (None, Some(_)) => MmDtype,
            (Some(_), None) => Addmm,
            (Some(_), Some(_)) => AddmmDtype,
        };
        let weights = earlier.into_iter().flat_map(|_| [ONE, ONE]);
        let args = earlier.map(Arg::Tensor).into_iter().chain(node.args).chain(in_float32).chain(weights);
        self.call(operator, args.collect(), DType::F32, sizes)
    }

    fn joined(&mut self, pieces: &[Value], sizes: Vec<Size>) -> Value {
        let args = vec![Arg::List(pieces.iter().copied().map(Arg::Tensor).collect()), Arg::Int(Size::ZERO)];
        self.call(Cat, args, self.writer.ty(pieces[0]).dtype, sizes)
    }

    /// What eager's derivative gives each row that counts.
    fn scale(&mut self, derivative: &Node) -> Value {
        let mut widened = |parameter| {
            let value = derivative.tensor(parameter).expect("it is a tensor");
            self.call(ToCopy, cast_arguments(value, DType::F32), DType::F32, Vec::new())
        };
        let (gradient, count) = (widened(GRAD_OUTPUT), widened(TOTAL_WEIGHT));
        if derivative.arg(REDUCTION) != Some(&MEAN) {
            return gradient;
        }
        // With no row that counts, eager's gradients are zeros.
        let count = self.call(ClampMin, vec![Arg::Tensor(count), ONE], DType::F32, Vec::new());
        self.call(DivTensor, vec![Arg::Tensor(gradient), Arg::Tensor(count)], DType::F32, Vec::new())
    }
}

pub fn in_chunks(survey: &Survey<'_>, head: &Head, count: i64, edits: &mut Edits) {
    let (nodes, writer) = (&survey.graph.nodes, Writer { types: &mut edits.types, nodes: Vec::new() });
    let mut chunker =
        Chunker { survey, head, writer, start: Size::ZERO, rows: Size::ZERO, chunks: FxHashMap::default() };
    let whole = survey.ty(nodes[head.loss].operands()[0]).sizes.clone();
    let usual = whole[0].floor_div(&count.into());
    let (mut picked, mut shares) = (Vec::new(), vec![Vec::new(); head.sinks.len()]);
    for chunk in 0..count {
        chunker.start = &usual * chunk;
        chunker.rows = if chunk + 1 < count { usual.clone() } else { &whole[0] - &chunker.start };
        picked.push(chunker.add_chunk());
        for (&(position, sink), shares) in head.sinks.iter().zip(&mut shares) {
            shares.push(chunker.add_share(position, sink, shares.last().copied()));
        }
    }
    let unscaled = |(&(position, sink), shares): (&(usize, Sink), &Vec<Value>)| match (sink, nodes[position].result()) {
        (Sink::OverClasses, Some(result)) => chunker.joined(shares, survey.ty(result).sizes.clone()),
        _ => shares[shares.len() - 1],
    };
    let gradients: Vec<Value> = head.sinks.iter().zip(&shares).map(unscaled).collect();

    // The loss reads only each row's target, so it gets that number in every column, and counts and sums as before.
    let picked = chunker.joined(&picked, whole[..1].to_vec());
    let column = chunker.writer.reshape(picked, &[whole[0].clone(), Size::ONE]);
    let scores = Arg::Tensor(chunker.writer.expand(column, &whole));
    chunker.writer.nodes.push(with(nodes[head.loss].clone(), [(SELF, scores)]));
    edits.added.insert(head.loss, std::mem::take(&mut chunker.writer.nodes));

    if let Some(derivative) = head.derivative {
        let scale = chunker.scale(&nodes[derivative]);
        edits.added.insert(derivative, std::mem::take(&mut chunker.writer.nodes));
        for (&(position, _), gradient) in head.sinks.iter().zip(gradients) {
            let TensorType { dtype, sizes, .. } = survey.ty(nodes[position].result().expect("a sink has one result"));
            let scaled =
                chunker.call(MulTensor, vec![Arg::Tensor(gradient), Arg::Tensor(scale)], DType::F32, sizes.clone());
            let rounded =
                Node { op: Op::pure(ToCopy), args: cast_arguments(scaled, *dtype), ..nodes[position].clone() };
            chunker.writer.nodes.push(rounded);
            edits.added.insert(position, std::mem::take(&mut chunker.writer.nodes));
        }
    }
    let sinks = head.sinks.iter().map(|(position, _)| position);
    head.wide
        .iter()
        .chain(sinks)
        .chain([&head.product, &head.loss])
        .for_each(|position| edits.removed[*position] = true);
}
