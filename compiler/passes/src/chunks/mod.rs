//! Runs a linear layer and the cross entropy of its logits on a few rows at a time, so that the logits and their
//! gradient never exist whole.
//!
//! Computing the logits again in the backward would cost a fourth product beside the three of a step. So the forward
//! computes the layer's gradients too, for a loss whose own gradient is one, and the backward only scales them:
//!
//! ```text
//! for each chunk of rows:
//!     logits = x[rows] @ w
//!     losses[rows] = cross_entropy(logits)
//!     slopes = softmax(logits) - one_hot(targets[rows])
//!     for_x[rows] = slopes @ w.T
//!     for_w += x[rows].T @ slopes
//! backward: x.grad = for_x * scale, w.grad = for_w * scale
//! ```

mod emit;
mod find;

use stoker_ir::graph::{Graph, Node};
use stoker_ir::{Bindings, Operator};

use self::find::{Head, Sink};
use crate::Options;
use crate::facts::Facts;
use crate::rewrite::Edits;
use crate::survey::Survey;

/// Fewer bytes of logits are not worth more steps.
const LEAST_BYTES: i64 = 64 << 20;
/// Each chunk reads the weights, and adds to their gradient, so it needs rows enough to pay for that.
const LEAST_ROWS: i64 = 256;
const MOST_CHUNKS: i64 = 8;

/// How many chunks to cut the rows into, if that saves a good share of the memory.
fn chunks_for(head: &Head, survey: &Survey<'_>, facts: &Facts, options: &Options) -> Option<i64> {
    let bytes = |node: usize, element: Option<usize>| {
        let ty = survey.ty(survey.graph.nodes[node].result()?);
        Some(facts.hint_product(&ty.sizes).saturating_mul(element.unwrap_or(ty.dtype.bytes()) as i64))
    };
    let logits = survey.ty(survey.graph.nodes[head.product].result()?);
    let chunks = (facts.hint(&logits.sizes[0]) / LEAST_ROWS).min(MOST_CHUNKS);
    let is_left = options.has_prebuilt(logits) && options.backend.processor.leaves_to_aten(logits.dtype, LEAST_ROWS);
    if bytes(head.product, None)? < LEAST_BYTES || chunks < 2 || is_left {
        return None;
    }
    let whole = bytes(head.product, None)?.saturating_mul(1 + i64::from(head.derivative.is_some()));
    // A running sum is in float32, and the old one lives beside the new.
    let summed = head.sinks.iter().filter(|(_, sink)| matches!(sink, Sink::OverRows { .. }));
    let sums: i64 = summed.filter_map(|(node, _)| bytes(*node, Some(8))).sum();
    (whole / chunks + sums < whole * 2 / 3).then_some(chunks)
}

/// Gives the nodes that it has taken out.
pub fn cut_losses(graph: &mut Graph, hints: &Bindings, options: &Options) -> Vec<Node> {
    if !graph.nodes.iter().any(|node| node.calls(Operator::NllLossForward)) {
        return Vec::new();
    }
    let (survey, facts) = (Survey::of(graph, options), Facts::of(graph, hints));
    let mut edits = Edits::for_graph(graph);
    for loss in 0..survey.first_backward {
        if let Some(head) = find::head(&survey, &facts, options, loss)
            && let Some(chunks) = chunks_for(&head, &survey, &facts, options)
        {
            emit::in_chunks(&survey, &head, chunks, &mut edits);
        }
    }
    edits.apply(graph)
}
