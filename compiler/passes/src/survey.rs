//! Who makes and who reads each value of a graph, and the small patterns that attention is built from.

use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Graph, Node, Op, Value, View, Write};
use stoker_ir::scalar::{RealBinary, RealUnary};
use stoker_ir::{Bindings, DType, Real, Size, TensorType};

use crate::Options;

/// A batch of matrices, or of their transposes.
#[derive(Clone, Copy, PartialEq)]
pub struct Oriented {
    pub value: Value,
    pub transposed: bool,
}

impl From<Value> for Oriented {
    fn from(value: Value) -> Oriented {
        Oriented { value, transposed: false }
    }
}

pub struct Survey<'g> {
    pub graph: &'g Graph,
    options: &'g Options,
    pub first_backward: usize,
    /// By node.
    pub is_live: Vec<bool>,
    /// The rest go by value. A live node is listed once for each time that it reads the value.
    pub users: Vec<Vec<usize>>,
    pub leaves_graph: Vec<bool>,
    makers: Vec<Option<usize>>,
}

pub fn one() -> Real {
    Real::Const(1.0.into())
}

/// Works the answer out if it can.
pub fn combined(op: RealBinary, left: Real, right: Real) -> Real {
    let is_known = matches!((&left, &right), (Real::Const(_), Real::Const(_)));
    let real = Real::Binary(op, left.into(), right.into());
    if is_known { Real::Const(real.eval(&Bindings::default()).into()) } else { real }
}

pub fn swapping_last(rank: usize) -> Vec<usize> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

fn leaving(graph: &Graph) -> Vec<bool> {
    let written = graph.writes.iter().filter_map(|write| match write {
        Write::Direct { value, .. } => Some(value),
        Write::Tracked { .. } => None,
    });
    let gradients = graph.backward.iter().flat_map(|backward| backward.gradients());
    let mut leaves = vec![false; graph.types.len()];
    graph.results.iter().chain(written).copied().chain(gradients).for_each(|value| leaves[value.index()] = true);
    leaves
}

/// By node: whether it has an effect or leads to something that leaves the graph.
pub fn live(graph: &Graph) -> Vec<bool> {
    let (mut needed, mut is_live) = (leaving(graph), vec![false; graph.nodes.len()]);
    for (node, is_live) in graph.nodes.iter().zip(&mut is_live).rev() {
        *is_live = node.has_effect(true) || node.results.iter().flatten().any(|value| needed[value.index()]);
        if *is_live {
            node.operands().into_iter().for_each(|value| needed[value.index()] = true);
        }
    }
    is_live
}

impl<'g> Survey<'g> {
    pub fn of(graph: &'g Graph, options: &'g Options) -> Survey<'g> {
        let count = graph.types.len();
        let mut survey = Survey {
            graph,
            options,
            first_backward: graph.forward_nodes().len(),
            is_live: live(graph),
            users: vec![Vec::new(); count],
            leaves_graph: leaving(graph),
            makers: vec![None; count],
        };
        for (position, node) in graph.nodes.iter().enumerate() {
            node.results.iter().flatten().for_each(|value| survey.makers[value.index()] = Some(position));
            for value in node.operands() {
                survey.users[value.index()].extend(survey.is_live[position].then_some(position));
            }
        }
        survey
    }

    pub fn ty(&self, value: Value) -> &'g TensorType {
        self.graph.ty(value)
    }

    pub fn suits_kernel(&self, value: Value) -> bool {
        self.ty(value).dtype == DType::F32 && self.options.has_prebuilt(self.ty(value))
    }

    pub fn is_on_cpu(&self, value: Value) -> bool {
        self.options.has_prebuilt(self.ty(value))
    }

    pub fn is_used(&self, value: Value) -> bool {
        self.leaves_graph[value.index()] || !self.users[value.index()].is_empty()
    }

    pub fn position_of_maker(&self, value: Value) -> Option<usize> {
        self.makers[value.index()]
    }

    pub fn maker(&self, value: Value) -> Option<&'g Node> {
        Some(&self.graph.nodes[self.position_of_maker(value)?])
    }

    pub fn width(&self, matrix: Oriented) -> Size {
        let sizes = &self.ty(matrix.value).sizes;
        sizes[sizes.len() - 1 - usize::from(matrix.transposed)].clone()
    }

    /// Looks through transposes, so that equal matrices compare equal.
    pub fn oriented(&self, value: Value, transposed: bool) -> Oriented {
        match self.maker(value) {
            Some(node @ Node { op: Op::View(View::Permute(dims)), .. }) if *dims == swapping_last(dims.len()) => {
                self.oriented(node.operands()[0], !transposed)
            }
            _ => Oriented { value, transposed },
        }
    }

    /// Whether the node's result equals its only operand.
    pub fn copies(&self, node: &Node) -> bool {
        let ([operand], Some(result)) = (&node.operands()[..], node.result()) else { return false };
        let (from, to) = (self.ty(*operand), self.ty(result));
        (matches!(node.operator(), Some(Operator::CloneTensor | Operator::ToCopy)) || node.op == Op::View(View::Expand))
            && (from.dtype, from.device, &from.sizes) == (to.dtype, to.device, &to.sizes)
    }

    /// A number, or a tensor that is filled with one.
    pub fn number(&self, arg: &Arg<Value>) -> Option<Real> {
        let value = match arg {
            Arg::Real(real) => return Some(real.clone()),
            Arg::Int(Size::Const(int)) => return Some(Real::Const((*int as f64).into())),
            Arg::Int(size) => return Some(Real::FromInt(size.clone())),
            Arg::Tensor(value) => *value,
            _ => return None,
        };
        let (node, dtype) = (self.maker(value)?, self.ty(value).dtype);
        let is_float = matches!(dtype, DType::F32 | DType::F64);
        let known = |number: f64| Some(Real::Const(number.into()));
        match (&node.op, node.operator(), &node.args[..]) {
            (Op::Constant(bytes), ..) => match dtype {
                DType::F32 => known(f32::from_ne_bytes(bytes[..].try_into().ok()?).into()),
                DType::F64 => known(f64::from_ne_bytes(bytes[..].try_into().ok()?)),
                DType::I64 => known(i64::from_ne_bytes(bytes[..].try_into().ok()?) as f64),
                _ => None,
            },
            (Op::View(View::Reshape | View::Expand), _, [source])
            | (_, Some(Operator::CloneTensor | Operator::LiftFreshCopy), [source, ..]) => self.number(source),
            _ if !is_float => None,
            (_, Some(Operator::ScalarTensor | Operator::ToCopy), [source, ..])
            | (_, Some(Operator::Full), [_, source, ..]) => self.number(source),
            (_, Some(Operator::Sqrt), [source]) => Some(Real::Unary(RealUnary::Sqrt, self.number(source)?.into())),
            (_, Some(Operator::PowTensorScalar), [base, power]) => {
                Some(combined(RealBinary::Pow, self.number(base)?, self.number(power)?))
            }
            _ => None,
        }
    }

    /// Where the node multiplies or divides a tensor by a number: that tensor, and the factor.
    pub fn scaling(&self, node: &Node) -> Option<(Value, Real)> {
        let by = |tensor: &Arg<Value>, number: &Arg<Value>| {
            let Arg::Tensor(tensor) = *tensor else { return None };
            let (from, to) = (self.ty(tensor), self.ty(node.result()?));
            Some((tensor, self.number(number)?)).filter(|_| (from.dtype, &from.sizes) == (to.dtype, &to.sizes))
        };
        match (node.operator()?, &node.args[..]) {
            (Operator::MulTensor | Operator::MulScalar, [left, right]) => by(left, right).or_else(|| by(right, left)),
            (Operator::DivTensor | Operator::DivScalar, [left, right]) => {
                by(left, right).map(|(tensor, divisor)| (tensor, combined(RealBinary::Div, one(), divisor)))
            }
            _ => None,
        }
    }
}
