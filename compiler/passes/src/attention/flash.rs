//! Attention as torch's flash operator for the CPU.

use stoker_ir::Operator;
use stoker_ir::attention::Softmax;
use stoker_ir::graph::{Arg, Node, Value};
use stoker_ir::scalar::{RealBinary, RealUnary};
use stoker_ir::{Real, Size};

use super::places::Place;
use super::{Change, Changed, Found, FoundBackward};
use crate::index::exact_quotient;
use crate::prim::Builder;
use crate::survey::{Survey, combined, one};

pub fn is_forward(node: &Node) -> bool {
    node.calls(Operator::FlashAttentionForCpu)
}

pub fn is_backward(node: &Node) -> bool {
    node.calls(Operator::FlashAttentionForCpuBackward)
}

pub fn find<'b>(survey: &Survey<'_>, builder: &'b Builder<'b>, position: usize) -> Option<Found<'b>> {
    let node = Some(&survey.graph.nodes[position]).filter(|node| is_forward(node))?;
    let [Arg::Tensor(query), Arg::Tensor(key), Arg::Tensor(value), dropout, Arg::Bool(causal), mask, scale] =
        &node.args[..]
    else {
        return None;
    };
    let [Some(output), Some(logsumexp)] = node.results[..] else { return None };
    let (ty, key_sizes) = (survey.ty(*query), &survey.ty(*key).sizes);
    let ([batch, heads, queries, width], [_, key_heads, keys, _]) = (&ty.sizes[..], &key_sizes[..]) else {
        return None;
    };
    let is_plain = *dropout == Arg::Real(0.0.into()) && !survey.leaves_graph[logsumexp.index()];
    if !is_plain || !node.operands().into_iter().all(|operand| survey.suits_kernel(operand)) {
        return None;
    }
    let scale = match scale {
        Arg::None => {
            combined(RealBinary::Div, one(), Real::Unary(RealUnary::Sqrt, Real::FromInt(width.clone()).into()))
        }
        given => survey.number(given)?,
    };
    let backward = match survey.users[logsumexp.index()][..] {
        [] => None,
        [user] => Some(backward(survey, node, user, &scale)?),
        _ => return None,
    };
    let scores = Place::new(builder, ty, vec![batch.clone(), heads.clone(), queries.clone(), keys.clone()]);
    let bias = if let Arg::Tensor(mask) = mask { Some(Change::Add(*mask)) } else { None };
    let changes = [Change::Scale(scale)].into_iter().chain(bias);
    Some(Found {
        scores,
        query: (*query).into(),
        key: (*key).into(),
        value: (*value).into(),
        group: if heads == key_heads { Size::ONE } else { exact_quotient(heads, key_heads)? },
        changes: changes.map(|change| Changed { change, by: None, place: scores }).collect(),
        causal: *causal,
        softmax: Softmax::Flash,
        dropout: None,
        output: output.into(),
        node: position,
        backward,
    })
}

fn backward(survey: &Survey<'_>, forward: &Node, position: usize, scale: &Real) -> Option<FoundBackward> {
    let node = &survey.graph.nodes[position];
    let [Arg::Tensor(upstream), rest @ ..] = &node.args[..] else { return None };
    let results: Vec<Arg<Value>> = forward.results.iter().flatten().copied().map(Arg::Tensor).collect();
    let is_its_own = is_backward(node) && rest == [&forward.args[..3], &results, &forward.args[3..]].concat();
    let [query, key, value] = node.results[..] else { return None };
    let gradient = |(gradient, scale): (Option<Value>, Real)| {
        gradient.filter(|gradient| survey.is_used(*gradient)).map(|gradient| (gradient.into(), scale))
    };
    let gradients = [(query, scale.clone()), (key, scale.clone()), (value, one())].map(gradient);
    (is_its_own && position >= survey.first_backward && survey.suits_kernel(*upstream)).then_some(FoundBackward {
        upstream: (*upstream).into(),
        gradients,
        node: position,
    })
}
