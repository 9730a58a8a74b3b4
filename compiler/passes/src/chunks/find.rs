//! Finds a product whose result only a cross entropy and its backward read, row by row.

use rustc_hash::FxHashMap;
use stoker_ir::Operator::*;
use stoker_ir::graph::{Arg, Node, Op, Value, View};
use stoker_ir::operators::Lowering;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use crate::Options;
use crate::facts::Facts;
use crate::survey::Survey;

pub const NO_REDUCTION: Arg<Value> = Arg::Int(Size::Const(0));
pub const MEAN: Arg<Value> = Arg::Int(Size::Const(1));

/// What a value with a row for each target is.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It follows from the logits alone.
    Scores,
    /// It is linear in the loss's gradient.
    Slopes,
    TransposedSlopes,
}

/// A reader of the logits' gradient whose result has no place for each class of each row.
#[derive(Clone, Copy)]
pub enum Sink {
    /// `slopes @ weights`
    OverClasses,
    /// A product that sums over the rows. They are this dim of its other factor, which is this argument.
    OverRows { other: usize },
    /// The bias's gradient.
    ColumnSum,
}

/// Nodes go by position.
pub struct Head {
    pub product: usize,
    pub loss: usize,
    /// The loss's backward.
    pub derivative: Option<usize>,
    /// The other nodes that make a value with a place for each class of each row, in order.
    pub wide: Vec<usize>,
    pub sinks: Vec<(usize, Sink)>,
}

fn product_behind(survey: &Survey<'_>, mut value: Value) -> Option<usize> {
    loop {
        let maker = survey.maker(value)?;
        if maker.calls(Mm) || maker.calls(Addmm) && survey.ty(maker.tensor(SELF)?).sizes.len() == 1 {
            return survey.position_of_maker(value);
        }
        [value] = maker.operands()[..].try_into().ok()?;
    }
}

/// Whether each row of the node's result follows from the same row of its operands.
fn works_by_row(survey: &Survey<'_>, facts: &Facts, node: &Node) -> Option<bool> {
    let sizes = &survey.ty(node.result().filter(|_| node.results.len() == 1)?).sizes;
    let operands: Vec<&Vec<Size>> = node.operands().iter().map(|operand| &survey.ty(*operand).sizes).collect();
    if node.op == Op::View(View::Reshape) {
        return Some(operands[0].last() == sizes.last());
    }
    let is_last = |dim: &Arg<Value>| [-1, sizes.len() as i64 - 1].map(|it| Arg::Int(it.into())).contains(dim);
    let is_by_row = match node.operator()? {
        LogSoftmax | LogSoftmaxBackwardData => is_last(node.arg(DIM)?),
        ToCopy | CloneTensor => true,
        Tril | Triu | Glu => false,
        other => matches!(other.lowering(), Lowering::Arithmetic | Lowering::Activation),
    };
    let is_late = |arg: &Arg<Value>| match arg {
        Arg::Real(real) => facts.is_late_real(real),
        Arg::Int(size) => facts.is_late(size),
        _ => false,
    };
    Some(is_by_row && operands.iter().all(|own| *own == sizes) && !node.args.iter().any(is_late))
}

/// Hooks and custom functions can make a backward anything, so only what is known to be linear passes.
fn is_linear(node: &Node, roles: &[Option<Role>]) -> bool {
    matches!(
        (node.operator(), roles),
        (None | Some(ToCopy | CloneTensor | MulScalar | MulTensor | DivScalar | DivTensor), [Some(Role::Slopes)])
            | (Some(TanhBackward | LogSoftmaxBackwardData | MulTensor), [Some(Role::Slopes), Some(Role::Scores)])
    )
}

/// Whether the value, or what it is a view of, exists before this node.
fn precedes(survey: &Survey<'_>, value: Value, position: usize) -> bool {
    match survey.position_of_maker(value) {
        Some(maker) if maker > position => {
            let node = &survey.graph.nodes[maker];
            matches!(node.op, Op::View(_)) && precedes(survey, node.operands()[0], position)
        }
        Some(_) => true,
        None => survey.graph.inputs.contains(&value),
    }
}

fn sink(survey: &Survey<'_>, node: &Node, roles: &[Option<Role>], loss: usize) -> Option<Sink> {
    let is_ready = |other: usize| precedes(survey, node.operands()[other], loss);
    match (node.operator()?, roles) {
        (Mm, [Some(Role::Slopes), None]) if is_ready(1) => Some(Sink::OverClasses),
        (Mm, [Some(Role::TransposedSlopes), None]) if is_ready(1) => Some(Sink::OverRows { other: 1 }),
        (Mm, [None, Some(Role::Slopes)]) if is_ready(0) => Some(Sink::OverRows { other: 0 }),
        (SumDims, [Some(Role::Slopes)]) => {
            let is_matrix = survey.ty(node.tensor(SELF)?).sizes.len() == 2;
            (is_matrix && *node.arg(DIM)? == Arg::List(vec![Arg::Int(Size::ZERO)])).then_some(Sink::ColumnSum)
        }
        _ => None,
    }
}

fn differentiates(node: &Node, loss: &Node) -> bool {
    let agrees = [SELF, TARGET, WEIGHT, REDUCTION, IGNORE_INDEX].map(|name| node.arg(name) == loss.arg(name));
    node.calls(NllLossBackward) && !agrees.contains(&false) && node.tensor(TOTAL_WEIGHT) == loss.results[1]
}

pub fn head(survey: &Survey<'_>, facts: &Facts, options: &Options, loss: usize) -> Option<Head> {
    let (graph, loss_node) = (survey.graph, &survey.graph.nodes[loss]);
    let scores = loss_node.tensor(SELF).filter(|_| loss_node.calls(NllLossForward))?;
    let is_plain = *loss_node.arg(WEIGHT)? == Arg::None && *loss_node.arg(REDUCTION)? != NO_REDUCTION;
    let product = product_behind(survey, scores).filter(|_| is_plain && survey.ty(scores).sizes.len() == 2)?;
    let logits = graph.nodes[product].result()?;
    // Float16 needs the scale of the loss's gradient from the start, or small slopes would vanish.
    let suits = |value| options.fuses(survey.ty(value)) && matches!(survey.ty(value).dtype, DType::F32 | DType::BF16);
    let is_recomputed = graph.recompute.iter().any(|range| range.start <= loss && product < range.end);
    if is_recomputed || facts.is_late(&survey.ty(logits).numel()) {
        return None;
    }

    let mut head = Head { product, loss, derivative: None, wide: Vec::new(), sinks: Vec::new() };
    let mut found = FxHashMap::from_iter([(logits, Role::Scores)]);
    for (position, node) in graph.nodes.iter().enumerate().skip(product + 1) {
        let roles: Vec<Option<Role>> = node.operands().iter().map(|operand| found.get(operand).copied()).collect();
        if position == loss || !survey.is_live[position] || roles.iter().all(Option::is_none) {
            continue;
        }
        if let Some(sink) = sink(survey, node, &roles, loss) {
            head.sinks.push((position, sink));
            continue;
        }
        let role = if differentiates(node, loss_node) && head.derivative.replace(position).is_none() {
            Role::Slopes
        } else if node.op == Op::View(View::Permute(vec![1, 0])) && roles == [Some(Role::Slopes)] {
            Role::TransposedSlopes
        } else if node.has_effect(false) || !works_by_row(survey, facts, node)? {
            return None;
        } else if roles.iter().all(|role| *role == Some(Role::Scores)) {
            Role::Scores
        } else {
            is_linear(node, &roles).then_some(Role::Slopes)?
        };
        found.insert(node.result()?, role);
        head.wide.push(position);
    }
    found.keys().all(|value| suits(*value) && !survey.leaves_graph[value.index()]).then_some(head)
}
