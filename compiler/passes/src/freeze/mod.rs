//! Freezing: what depends on weights alone is taken out of a graph, to be worked out once.
//!
//! The plan still holds no weights. The runtime runs the folding program for each set of them that it meets.

mod norms;
mod weights;

use stoker_ir::graph::{Arg, Effect, Graph, Node, Op, Value, View, Write};
use stoker_ir::program::{Frozen, Lowered};
use stoker_ir::{Bindings, Real, Size, TensorType};

pub use self::weights::weights_of;
use crate::split::live_nodes;
use crate::{Error, Options, lower};

/// A result of up to this many bytes is kept even if it is larger than what it was made from.
const SMALL_BYTES: i64 = 256 << 10;

/// As [`lower`], with these inputs taken to be constant. A graph with a backward is training them, so it is not frozen.
pub fn lower_frozen(graph: &Graph, weights: &[usize], hints: &Bindings, options: &Options) -> Result<Lowered, Error> {
    let is_written = |position: &usize| graph.writes.iter().any(|write| write.input() == *position);
    let is_fixed = |position: &usize| !is_written(position) && is_static(graph.ty(graph.inputs[*position]));
    let inputs: Vec<usize> = weights.iter().copied().filter(is_fixed).collect();
    if inputs.is_empty() || graph.backward.is_some() || !options.kernels {
        return lower(graph, hints, options);
    }
    graph.verify().map_err(Error::Malformed)?;
    let mut rest = norms::fold_into_weights(graph, &constants(graph, &inputs));
    let constants = constants(&rest, &inputs);

    let is_folded = |node: &Node| node.results.iter().flatten().any(|value| constants[value.index()] == Known::Folded);
    let is_constant = |node: &&Node| node.results.iter().flatten().any(|value| constants[value.index()] != Known::No);
    let constant_nodes: Vec<Node> = rest.nodes.iter().filter(is_constant).cloned().collect();
    let written = rest.writes.iter().filter_map(|write| match write {
        Write::Direct { value, .. } => Some(*value),
        Write::Tracked { .. } => None,
    });
    let wanted: Vec<Value> = rest.results.iter().copied().chain(written).collect();
    rest.nodes.retain(|node| !is_folded(node));
    rest.nodes = live_nodes(&rest.nodes, wanted.iter().copied(), rest.types.len(), true);
    let mut results: Vec<Value> = rest.nodes.iter().flat_map(Node::operands).chain(wanted).collect();
    results.retain(|value| constants[value.index()] == Known::Folded);
    results.sort_unstable();
    results.dedup();
    rest.inputs.extend(&results);

    let nodes = live_nodes(&constant_nodes, results.iter().copied(), rest.types.len(), true);
    let fold = Graph { types: rest.types.clone(), inputs: graph.inputs.clone(), nodes, results, ..Graph::default() };
    // It runs once, so it is not worth a build.
    let fold = lower(&fold, hints, &Options { kernels: false, ..options.clone() })?.forward;
    let mut lowered = lower(&rest, hints, options)?;
    lowered.forward.constant_inputs = inputs.iter().copied().chain(graph.inputs.len()..rest.inputs.len()).collect();
    Ok(Lowered { frozen: Some(Frozen { inputs, fold }), ..lowered })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Known {
    No,
    /// Made of literals alone, which costs a kernel less than a load would.
    Literal,
    /// A weight, or a view of one or of something folded.
    Stored,
    Folded,
}

fn constants(graph: &Graph, inputs: &[usize]) -> Vec<Known> {
    let mut known = vec![Known::No; graph.types.len()];
    inputs.iter().for_each(|position| known[graph.inputs[*position].index()] = Known::Stored);
    for node in graph.nodes.iter().filter(|node| is_repeatable(graph, node)) {
        let operands = node.operands();
        let each = || operands.iter().map(|value| known[value.index()]);
        let results = || node.results.iter().flatten();
        let result = match (each().min(), each().max()) {
            (Some(Known::No), _) => Known::No,
            (_, None | Some(Known::Literal)) => Known::Literal,
            _ if matches!(node.op, Op::View(_)) => Known::Stored,
            // Weights that are kept small on purpose, as quantised ones are, must stay small.
            _ if bytes(graph, results()) > bytes(graph, operands.iter()).max(SMALL_BYTES) => Known::No,
            _ => Known::Folded,
        };
        results().for_each(|value| known[value.index()] = result);
    }
    known
}

fn bytes<'a>(graph: &Graph, values: impl Iterator<Item = &'a Value>) -> i64 {
    let of = |ty: &TensorType| ty.numel().as_const().unwrap_or(0).saturating_mul(ty.dtype.bytes() as i64);
    values.fold(0, |total, value| total.saturating_add(of(graph.ty(*value))))
}

fn is_static(ty: &TensorType) -> bool {
    ty.sizes.iter().chain(&ty.strides).all(|size| size.as_const().is_some())
}

/// Whether equal operands always give it equal results.
fn is_repeatable(graph: &Graph, node: &Node) -> bool {
    fn is_fixed(arg: &Arg<Value>) -> bool {
        match arg {
            Arg::List(items) => items.iter().all(is_fixed),
            Arg::Int(size) => size.as_const().is_some(),
            Arg::Real(real) => matches!(real, Real::Const(_)),
            other => !matches!(other, Arg::Object(_)),
        }
    }
    let fixed = |size: &Size| size.as_const().is_some();
    let op_is = match &node.op {
        Op::Aten(aten) => matches!(aten.effect, Effect::Pure | Effect::Checks) && aten.binds.is_empty(),
        Op::View(View::Slice { start, step, .. }) => fixed(start) && fixed(step),
        Op::View(View::Select { index: at, .. } | View::AsStrided { offset: at }) => fixed(at),
        Op::View(View::Reshape | View::Permute(_) | View::Expand) | Op::Constant(_) => true,
        _ => false,
    };
    op_is && node.args.iter().all(is_fixed) && node.results.iter().flatten().all(|value| is_static(graph.ty(*value)))
}
