//! Finds attention in the joint graph, and puts one node in its place in the forward and one in the backward.
//!
//! It is found as torch's flash operator (`flash`) or as products around a softmax (`spelt`). `emit` writes the new
//! nodes, and `step` turns them into primitives.

mod emit;
mod flash;
mod places;
mod spelt;
pub mod step;
mod widen;

use stoker_ir::attention::Softmax;
use stoker_ir::graph::{Graph, Node, Value};
use stoker_ir::{Bindings, Real, Size};

use self::places::Place;
use crate::Options;
use crate::facts::Facts;
use crate::prim::Builder;
use crate::rewrite::Edits;
use crate::survey::{Oriented, Survey};

/// Past this, a thread's copies of the keys and values outgrow the scores that they save.
const WIDEST_HEAD: i64 = 256;
/// Threads share out heads and blocks of queries. With fewer of both than this, and more elements than
/// [`LARGE_KEYS`] in a head's keys, a matrix product uses them better.
const FEW_HEADS: i64 = 4;
const FEW_QUERIES: i64 = 256;
const LARGE_KEYS: i64 = 1 << 20;

/// Whether our kernel is expected to beat the operators as they were traced.
fn is_worthwhile(found: &Found<'_>, survey: &Survey<'_>, facts: &Facts) -> bool {
    let [heads, queries, keys] = found.extents().map(|size| facts.hint(&size));
    let width = facts.hint(&survey.width(found.key)).max(facts.hint(&survey.width(found.value)));
    let is_serial = heads < FEW_HEADS && queries < FEW_QUERIES && keys.saturating_mul(width) > LARGE_KEYS;
    width <= WIDEST_HEAD && (found.softmax == Softmax::Flash || !is_serial)
}

/// What one node does to the scores.
#[derive(Clone)]
enum Change {
    Scale(Real),
    /// Adds this tensor of floats.
    Add(Value),
    /// Any other addition or subtraction.
    Shift,
    /// Keeps the scores only where the mask is this.
    Keep(Value, bool),
}

#[derive(Clone)]
struct Changed<'b> {
    change: Change,
    /// The node that makes it, and its operand that holds the scores. `None` if it is part of a larger operator.
    by: Option<(usize, Value)>,
    place: Place<'b>,
}

struct Dropout<'b> {
    kept: Value,
    divisor: Real,
    place: Place<'b>,
}

struct Found<'b> {
    /// The scores by head, query and key. The heads may take any number of dims.
    scores: Place<'b>,
    query: Oriented,
    key: Oriented,
    value: Oriented,
    /// How many heads in a row share their keys and values.
    group: Size,
    changes: Vec<Changed<'b>>,
    causal: bool,
    softmax: Softmax,
    dropout: Option<Dropout<'b>>,
    output: Oriented,
    /// The node that makes the output.
    node: usize,
    backward: Option<FoundBackward>,
}

struct FoundBackward {
    upstream: Oriented,
    /// For the query, the key and the value: each with what the scores' gradient is multiplied by on its way there.
    gradients: [Option<(Oriented, Real)>; 3],
    /// The first node that reads `upstream`.
    node: usize,
}

impl Found<'_> {
    /// Heads, queries and keys.
    fn extents(&self) -> [Size; 3] {
        let sizes = self.scores.sizes();
        let (heads, [queries, keys]) = sizes.split_last_chunk().expect("scores are matrices");
        [Size::product(heads), queries.clone(), keys.clone()]
    }
}

/// Gives the nodes that it has taken out. Dropout's masks must be bools already.
pub fn recognise(graph: &mut Graph, hints: &Bindings, options: &Options) -> Vec<Node> {
    let has_softmax = |node: &Node| flash::is_forward(node) || spelt::softmax_of(node).is_some();
    if !options.kernels || !graph.nodes.iter().any(has_softmax) {
        return Vec::new();
    }
    widen::flash_operators(graph, &Facts::of(graph, hints), options);
    edits(&Survey::of(graph, options), &Facts::of(graph, hints)).apply(graph)
}

fn edits(survey: &Survey<'_>, facts: &Facts) -> Edits {
    let (graph, builder) = (survey.graph, Builder::new(facts));
    let Edits { mut types, mut added, mut removed } = Edits::for_graph(graph);
    for node in (0..survey.first_backward).filter(|node| survey.is_live[*node]) {
        let found = flash::find(survey, &builder, node).or_else(|| spelt::find(survey, &builder, node));
        let Some(found) = found.filter(|found| is_worthwhile(found, survey, facts)) else { continue };
        let gradients = found.backward.iter().flat_map(|backward| backward.gradients.iter().flatten());
        let made = gradients.map(|(gradient, _)| gradient).chain([&found.output]);
        let makers: Vec<usize> = made.filter_map(|made| survey.position_of_maker(made.value)).collect();
        // One product may belong to two attentions, and only the first gets it.
        if removed[node] || makers.iter().any(|maker| removed[*maker]) {
            continue;
        }
        let Some(halves) = emit::emit(survey, &found, &mut types) else { continue };
        makers.into_iter().for_each(|maker| removed[maker] = true);
        let positions = [found.node].into_iter().chain(found.backward.iter().map(|backward| backward.node));
        added.extend(positions.zip(halves));
    }
    Edits { types, added, removed }
}
