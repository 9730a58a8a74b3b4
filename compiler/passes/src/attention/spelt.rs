//! Attention as a product, changes to its scores, a softmax, perhaps dropout, and another product.
//!
//! Every reader of every value between the products must belong to it or to its backward. The backward is checked
//! too, since hooks and custom functions can make it something else than the derivative.
//!
//! The search starts at each product and walks forward, through any views. A [`Place`] follows where each score lies.
//!
//! ```text
//! s = bmm(q, k.mT)               first_product      dv = bmm(d.mT, g)                contractions
//! t = masked_fill(s / 8, m, -inf) changes           dd = bmm(g, v.mT)                source_of
//! w = softmax(t, -1)             softmax_of         dt = softmax_backward(dd * n, w) backward
//! d = w * n                      dropout            ds = masked_fill(dt, m, 0) / 8   scale_under_same_masks
//! o = bmm(d, v)                  contractions       dq, dk = bmm(ds, k), bmm(ds.mT, q)
//! ```

use stoker_ir::Operator;
use stoker_ir::attention::Softmax;
use stoker_ir::graph::{Arg, Node, Value};
use stoker_ir::scalar::RealBinary;
use stoker_ir::{DType, Real, Size};

use super::places::{Place, Reader};
use super::{Change, Changed, Dropout, Found, FoundBackward};
use crate::prim::Builder;
use crate::survey::{Oriented, Survey, combined, one};

/// Its kind and its dim.
pub fn softmax_of(node: &Node) -> Option<(Softmax, i64)> {
    match (node.operator()?, &node.args[..]) {
        (Operator::Softmax, [_, Arg::Int(Size::Const(dim)), Arg::Bool(false)]) => Some((Softmax::Plain, *dim)),
        (Operator::SafeSoftmax, [_, Arg::Int(Size::Const(dim)), Arg::None | Arg::DType(DType::F32)]) => {
            Some((Softmax::Safe, *dim))
        }
        _ => None,
    }
}

fn factors(node: &Node) -> Option<[Value; 2]> {
    match (node.operator()?, &node.args[..]) {
        (Operator::Mm | Operator::Bmm, [Arg::Tensor(left), Arg::Tensor(right)]) => Some([*left, *right]),
        _ => None,
    }
}

/// The factors of a product, and what it does to their result.
fn first_product(survey: &Survey<'_>, node: &Node) -> Option<([Value; 2], Vec<Change>)> {
    let (
        Operator::Addmm | Operator::Baddbmm,
        [Arg::Tensor(addend), Arg::Tensor(left), Arg::Tensor(right), beta, alpha],
    ) = (node.operator()?, &node.args[..])
    else {
        return Some((factors(node)?, Vec::new()));
    };
    let bias = match survey.number(beta)? {
        beta if beta == one() => Some(Change::Add(*addend)),
        beta if beta == Real::Const(0.0.into()) => None,
        _ => return None,
    };
    Some(([*left, *right], [Change::Scale(survey.number(alpha)?)].into_iter().chain(bias).collect()))
}

/// The operand of a multiplication that is not the reader's own.
fn other_factor(reader: Reader<'_, '_>) -> Option<Value> {
    let (Operator::MulTensor, [Arg::Tensor(left), Arg::Tensor(right)]) =
        (reader.node.operator()?, &reader.node.args[..])
    else {
        return None;
    };
    [*left, *right].into_iter().find(|factor| *factor != reader.operand)
}

/// A product of something shaped like the scores with another matrix.
struct Contraction {
    over_keys: bool,
    /// With a row for each key if it is over keys, and otherwise for each query.
    other: Oriented,
    result: Oriented,
    node: usize,
}

struct Finder<'s, 'g>(&'s Survey<'g>);

pub fn find<'b>(survey: &Survey<'_>, builder: &'b Builder<'b>, position: usize) -> Option<Found<'b>> {
    let (finder, node) = (Finder(survey), &survey.graph.nodes[position]);
    let ([left, right], own_changes) = first_product(survey, node)?;
    let product = node.result().filter(|_| node.operands().into_iter().all(|operand| survey.suits_kernel(operand)))?;
    let place = Place::new(builder, survey.ty(product), survey.ty(product).sizes.clone());
    let (later_changes, readers) = finder.changes(product, place)?;
    let [normalising] = readers[..] else { return None };
    let (softmax, dim) = softmax_of(normalising.node)?;
    let keys = normalising.place.along(dim).filter(|(size, _)| *size != Size::ONE)?;
    let (left, right) = (survey.oriented(left, false), survey.oriented(right, true));
    let mut orientations = [(place, left, right), (place.transposed(), right, left)].into_iter();
    let (scores, query, key) = orientations.find(|(scores, ..)| scores.along(-1).as_ref() == Some(&keys))?;

    let readers = survey.readers(normalising.node.result()?, normalising.place)?;
    let (derivatives, mut readers): (Vec<_>, Vec<_>) =
        readers.into_iter().partition(|reader| reader.node.calls(Operator::SoftmaxBackwardData));
    let mut dropout = None;
    if let [reader] = readers[..]
        && let Some(noise) = other_factor(reader)
    {
        dropout = Some((noise, finder.dropout(noise, reader.place)?));
        readers = survey.readers(finder.result_in_place(reader)?, reader.place)?;
    }
    let [Some(forward), for_values] = finder.contractions(&readers, scores)? else { return None };
    let is_backward = |node: usize| node >= survey.first_backward;
    if is_backward(forward.node) || for_values.as_ref().is_some_and(|product| !is_backward(product.node)) {
        return None;
    }
    let (noise, dropout) = dropout.unzip();
    let own_changes = own_changes.into_iter().map(|change| Changed { change, by: None, place });
    let mut found = Found {
        scores,
        query,
        key,
        value: forward.other,
        group: Size::ONE,
        changes: own_changes.chain(later_changes).collect(),
        causal: false,
        softmax,
        dropout,
        output: forward.result,
        node: forward.node,
        backward: for_values.map(|product| FoundBackward {
            upstream: product.other,
            gradients: [None, None, Some((product.result, one()))],
            node: product.node,
        }),
    };
    match derivatives[..] {
        [] => {}
        [derivative] => found.backward = Some(finder.backward(&found, derivative, noise)?),
        _ => return None,
    }
    Some(found)
}

impl<'g> Finder<'_, 'g> {
    /// The reader's result, if it has the type of its operand.
    fn result_in_place(&self, reader: Reader<'_, '_>) -> Option<Value> {
        let survey = self.0;
        reader.node.result().filter(|result| {
            survey.suits_kernel(*result) && survey.ty(*result).sizes == survey.ty(reader.operand).sizes
        })
    }

    fn change(&self, reader: Reader<'_, '_>) -> Option<Change> {
        let (survey, node) = (self.0, reader.node);
        if let Some((scaled, factor)) = survey.scaling(node) {
            return (scaled == reader.operand).then_some(Change::Scale(factor));
        }
        let is_own = |arg: &Arg<Value>| *arg == Arg::Tensor(reader.operand);
        let is_plain = |value: &Value| {
            survey.suits_kernel(*value) || survey.is_on_cpu(*value) && !survey.ty(*value).dtype.is_float()
        };
        let is_bool = |value: &Value| survey.ty(*value).dtype == DType::Bool;
        match (node.operator()?, &node.args[..]) {
            _ if !node.operands().iter().all(is_plain) => None,
            (Operator::AddTensor, [Arg::Tensor(left), Arg::Tensor(right), Arg::Int(Size::Const(1))]) => {
                let other = if *left == reader.operand { *right } else { *left };
                Some(if survey.suits_kernel(other) { Change::Add(other) } else { Change::Shift })
            }
            (Operator::AddTensor | Operator::SubTensor, [own, ..]) if is_own(own) => Some(Change::Shift),
            (Operator::MaskedFillScalar | Operator::MaskedFillTensor, [own, Arg::Tensor(mask), _])
                if is_own(own) && is_bool(mask) =>
            {
                Some(Change::Keep(*mask, false))
            }
            (Operator::Where, [Arg::Tensor(mask), then, _]) if is_bool(mask) => Some(Change::Keep(*mask, is_own(then))),
            _ => None,
        }
    }

    /// All that is done in turn to the value alone, and the readers of what that gives.
    fn changes<'b>(&self, value: Value, place: Place<'b>) -> Option<(Vec<Changed<'b>>, Vec<Reader<'g, 'b>>)> {
        let (mut changes, mut readers) = (Vec::new(), self.0.readers(value, place)?);
        while let [reader] = readers[..]
            && let Some(change) = self.change(reader)
        {
            changes.push(Changed { change, by: Some((reader.position, reader.operand)), place: reader.place });
            readers = self.0.readers(self.result_in_place(reader)?, reader.place)?;
        }
        Some((changes, readers))
    }

    /// Dropout multiplies by its bools as floats, divided by the share that it keeps.
    fn dropout<'b>(&self, noise: Value, place: Place<'b>) -> Option<Dropout<'b>> {
        let division = self.0.maker(noise).filter(|_| self.0.suits_kernel(noise))?;
        let (Operator::DivScalar | Operator::DivTensor, [Arg::Tensor(floats), Arg::Real(divisor)]) =
            (division.operator()?, &division.args[..])
        else {
            return None;
        };
        let kept = self.0.maker(*floats).filter(|cast| cast.calls(Operator::ToCopy))?.operands()[0];
        let is_mask = self.0.ty(kept).dtype == DType::Bool && self.0.is_on_cpu(kept);
        is_mask.then(|| Dropout { kept, divisor: divisor.clone(), place })
    }

    /// If the readers are no more than that: the product over keys, and the one over queries.
    fn contractions(&self, readers: &[Reader<'_, '_>], scores: Place<'_>) -> Option<[Option<Contraction>; 2]> {
        let mut found = [None, None];
        for reader in readers {
            let [left, right] = factors(reader.node)?;
            let is_transposed = [scores, scores.transposed()].iter().position(|place| *place == reader.place)? == 1;
            let is_right = right == reader.operand;
            let other = self.0.oriented(if is_right { left } else { right }, is_right);
            let result = Oriented { value: reader.node.result()?, transposed: is_right };
            let product = Contraction { over_keys: is_right == is_transposed, other, result, node: reader.position };
            if found[usize::from(!product.over_keys)].replace(product).is_some() {
                return None;
            }
        }
        let nodes = found.each_ref().map(|product| product.as_ref().map(|product| product.node));
        (nodes[0].is_none() || nodes[0] != nodes[1]).then_some(found)
    }

    /// The product that the gradient of the weights comes from.
    fn source_of(&self, mut gradient: Value, noise: Option<Value>) -> Option<usize> {
        loop {
            let maker = self.0.maker(gradient)?;
            gradient = match maker.operands()[..] {
                _ if factors(maker).is_some() => return self.0.position_of_maker(gradient),
                [source] if self.0.rearranges(maker) => source,
                [source, factor] | [factor, source] if Some(factor) == noise => source,
                _ => return None,
            };
        }
    }

    /// `derivative` is the softmax's backward, as a reader of the weights.
    fn backward(&self, found: &Found<'_>, derivative: Reader<'_, '_>, noise: Option<Value>) -> Option<FoundBackward> {
        let survey = self.0;
        let [Arg::Tensor(gradient), _, Arg::Int(Size::Const(dim)), _] = derivative.node.args[..] else { return None };
        let source = self.source_of(gradient, noise).filter(|source| *source >= survey.first_backward)?;
        let [left, right] = factors(&survey.graph.nodes[source])?;
        let (left, right) = (survey.oriented(left, false), survey.oriented(right, true));
        let mut orientations = [(found.scores, left, right), (found.scores.transposed(), right, left)].into_iter();
        let (place, upstream, _) = orientations.find(|(.., value)| *value == found.value)?;
        let product = survey.graph.nodes[source].result().filter(|value| survey.ty(*value).sizes == place.sizes())?;
        let mut reader = survey.only_reader(product, place)?;
        if let Some(dropout) = &found.dropout {
            let drops_alike = other_factor(reader) == noise && reader.place == dropout.place;
            reader = survey.only_reader(self.result_in_place(reader).filter(|_| drops_alike)?, reader.place)?;
        }
        let meets_weights = (reader.position, reader.operand) == (derivative.position, gradient)
            && reader.place == derivative.place
            && reader.place.along(dim) == found.scores.along(-1);
        let (changes, readers) = self.changes(self.result_in_place(reader).filter(|_| meets_weights)?, reader.place)?;
        let scale = self.scale_under_same_masks(&changes, &found.changes)?;
        let [for_query, for_key] = self.contractions(&readers, found.scores)?;
        let gradient = |product: Option<Contraction>, other: Oriented| match product {
            Some(product) => (product.other == other).then(|| Some((product.result, scale.clone()))),
            None => Some(None),
        };
        let mut gradients = [gradient(for_query, found.key)?, gradient(for_key, found.query)?, None];
        let Some(for_value) = &found.backward else { return Some(FoundBackward { upstream, gradients, node: source }) };
        gradients[2] = for_value.gradients[2].clone();
        (for_value.upstream == upstream).then_some(FoundBackward {
            upstream,
            gradients,
            node: source.min(for_value.node),
        })
    }

    /// What the backward multiplies by, if all else that it does is to zero what the forward's masks replaced.
    fn scale_under_same_masks(&self, backward: &[Changed<'_>], forward: &[Changed<'_>]) -> Option<Real> {
        let mut masks = forward.iter().rev().filter(|changed| matches!(changed.change, Change::Keep(..)));
        let mut scale = one();
        for changed in backward {
            match &changed.change {
                Change::Scale(factor) => scale = combined(RealBinary::Mul, scale, factor.clone()),
                &Change::Keep(mask, when) => {
                    let (node, own) = changed.by?;
                    let fill = self.0.graph.nodes[node].args.iter().rfind(|arg| **arg != Arg::Tensor(own))?;
                    let twin = masks.next().filter(|twin| twin.place == changed.place)?;
                    let is_same = matches!(twin.change, Change::Keep(other, at) if (other, at) == (mask, when));
                    if !is_same || self.0.number(fill)? != Real::Const(0.0.into()) {
                        return None;
                    }
                }
                Change::Add(_) | Change::Shift => return None,
            }
        }
        masks.next().is_none().then_some(scale)
    }
}
