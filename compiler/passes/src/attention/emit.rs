//! Writes the nodes for an attention that was found.
//!
//! Operands are taken from before the copies that eager makes to merge batch and heads, and results are laid out as
//! their readers want them.

use stoker_ir::Operator;
use stoker_ir::attention::{Attention, HEAD_DIMS, Pass};
use stoker_ir::graph::{Arg, Node, Op, Value, View};
use stoker_ir::scalar::RealBinary;
use stoker_ir::types::contiguous_strides;
use stoker_ir::{DType, Device, Real, Size, TensorType};

use super::places::Place;
use super::{Change, Changed, Found, FoundBackward, step};
use crate::index::exact_quotient;
use crate::prim::{Kind, is_dense};
use crate::survey::{Oriented, Survey, combined, one, swapping_last};
use crate::writer::Writer;

/// A mask that broadcasts to the scores as they are at this place.
type Placed<'b> = (Value, Place<'b>);

struct Emitter<'a, 'b> {
    survey: &'a Survey<'a>,
    found: &'a Found<'b>,
    writer: Writer<'a>,
    /// The leading dims of all the step's tensors.
    heads: Vec<Size>,
}

fn inverse(dims: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; dims.len()];
    dims.iter().enumerate().for_each(|(new, old)| inverse[*old] = new);
    inverse
}

/// The views, copies and multiplications by numbers that lead from `root` to a value, the last first.
struct Ancestry<'g> {
    root: Value,
    nodes: Vec<&'g Node>,
    scale: Real,
}

fn ancestry<'g>(survey: &Survey<'g>, mut value: Value, scales: bool) -> Ancestry<'g> {
    let (mut chain, mut scale) = (Vec::new(), one());
    while let Some(node) = survey.maker(value) {
        if survey.rearranges(node) || node.op == Op::View(View::Expand) {
            value = node.operands()[0];
        } else if let Some((source, factor)) = survey.scaling(node).filter(|_| scales) {
            (value, scale) = (source, combined(RealBinary::Mul, scale, factor));
        } else {
            break;
        }
        chain.push(node);
    }
    Ancestry { root: value, nodes: chain, scale }
}

/// Cuts the count of heads wherever one of these shapes does, so that strides can express each of them.
fn head_dims(count: &Size, shapes: impl Iterator<Item = Vec<Size>>) -> Vec<Size> {
    let mut cuts = vec![Size::ONE, count.clone()];
    for sizes in shapes {
        let products: Vec<Size> = (1..=sizes.len()).map(|dims| Size::product(&sizes[..dims])).collect();
        for cut in &products[..products.iter().position(|product| product == count).unwrap_or(0)] {
            let divides = |pair: &[Size]| exact_quotient(cut, &pair[0]).and(exact_quotient(&pair[1], cut)).is_some();
            if let Some(before) =
                cuts.windows(2).position(divides).filter(|_| !cuts.contains(cut) && cuts.len() <= HEAD_DIMS)
            {
                cuts.insert(before + 1, cut.clone());
            }
        }
    }
    cuts.windows(2).map(|pair| exact_quotient(&pair[1], &pair[0]).unwrap_or_else(|| pair[1].clone())).collect()
}

/// The sizes of keys or values, with a dim for the heads that share them.
fn grouped(sizes: &[Size], group: &Size) -> Vec<Size> {
    let (heads, matrix) = sizes.split_at(sizes.len() - 2);
    [heads, std::slice::from_ref(group), matrix].concat()
}

/// The nodes for the forward, and those for the backward.
pub fn emit(survey: &Survey<'_>, found: &Found<'_>, types: &mut Vec<TensorType>) -> Option<[Vec<Node>; 2]> {
    let operands = [(found.query, true), (found.key, true), (found.value, false)];
    let chains = operands.map(|(operand, scales)| ancestry(survey, operand.value, scales));
    let places = found.changes.iter().map(|changed| changed.place.sizes());
    let viewed = chains
        .iter()
        .flat_map(|chain| &chain.nodes)
        .map(|node| node.results.iter().flatten().copied().chain(node.operands()));
    let shapes = [grouped(&survey.ty(found.key.value).sizes, &found.group)].into_iter().chain(places);
    let shapes = shapes.chain(viewed.flatten().map(|value| survey.ty(value).sizes.clone()));
    let heads = head_dims(&found.extents()[0], shapes);
    let mut emitter = Emitter { survey, found, writer: Writer { types, nodes: Vec::new() }, heads };
    let attention = emitter.forward(&chains)?;
    let forward = std::mem::take(&mut emitter.writer.nodes);
    if let Some(backward) = &found.backward {
        emitter.backward(attention, backward, &chains);
    }
    Some([forward, emitter.writer.nodes])
}

impl<'b> Emitter<'_, 'b> {
    fn forward(&mut self, chains: &[Ancestry<'_>; 3]) -> Option<Attention<Value>> {
        let found = self.found;
        let scores = found.scores.reshaped(&self.by_head(&found.scores.sizes()))?;
        let [query, key, value] = [(0, found.query), (1, found.key), (2, found.value)].map(|(which, operand)| {
            let value = self.without_copies(&chains[which]);
            self.operand(Oriented { value, ..operand }, which > 0)
        });
        let mut scale = combined(RealBinary::Mul, chains[0].scale.clone(), chains[1].scale.clone());
        let (mut bias, mut shown) = (None, None);
        for changed in &found.changes {
            bias = self.changed_bias(bias, changed)?;
            match &changed.change {
                Change::Scale(factor) => scale = combined(RealBinary::Mul, scale, factor.clone()),
                Change::Keep(mask, when) => shown = Some(self.also_shown(shown, (*mask, changed.place), *when)?),
                Change::Add(_) | Change::Shift => {}
            }
        }
        let kept = found.dropout.as_ref().map(|dropout| (dropout.kept, dropout.place));
        let [bias, shown, kept] =
            [bias, shown, kept].map(|mask| mask.map_or(Some(None), |mask| self.mask(mask, scores).map(Some)));
        let output = self.target(found.output, false);
        let attention = Attention {
            query,
            key,
            value,
            scale,
            bias: bias?,
            shown: shown?,
            causal: found.causal,
            softmax: found.softmax,
            kept: kept?.zip(found.dropout.as_ref().map(|dropout| dropout.divisor.clone())),
            pass: Pass::Forward(output),
        };
        self.writer.nodes.push(step::node(&attention));
        self.define(found.output, output, false);
        Some(attention)
    }

    fn backward(&mut self, forward: Attention<Value>, backward: &FoundBackward, chains: &[Ancestry<'_>; 3]) {
        // Each gradient is a product with the other operand as it was after its scaling.
        let other_scales = [chains[1].scale.clone(), chains[0].scale.clone(), one()];
        let gradients = [0, 1, 2].map(|which| {
            let (gradient, scale) = backward.gradients[which].clone()?;
            Some((self.target(gradient, which > 0), combined(RealBinary::Mul, scale, other_scales[which].clone())))
        });
        let pass = Pass::Backward { upstream: self.operand(backward.upstream, false), gradients: gradients.clone() };
        self.writer.nodes.push(step::node(&Attention { pass, ..forward }));
        for (which, pair) in backward.gradients.iter().zip(gradients).enumerate() {
            if let (Some((gradient, _)), Some((target, _))) = pair {
                self.define(*gradient, target, which > 0);
            }
        }
    }

    fn by_head(&self, sizes: &[Size]) -> Vec<Size> {
        [&self.heads, &sizes[sizes.len() - 2..]].concat()
    }

    fn without_copies(&mut self, chain: &Ancestry<'_>) -> Value {
        let views = chain.nodes.iter().rev().filter(|node| matches!(node.op, Op::View(_)));
        let typed: Vec<_> = views.filter_map(|view| Some((view.op.clone(), self.writer.ty(view.result()?)))).collect();
        typed.into_iter().fold(chain.root, |source, (op, ty)| self.writer.push(op, vec![Arg::Tensor(source)], ty))
    }

    fn operand(&mut self, Oriented { mut value, transposed }: Oriented, is_shared: bool) -> Value {
        if transposed {
            value = self.writer.permute(value, swapping_last(self.writer.ty(value).sizes.len()));
        }
        let sizes = self.writer.ty(value).sizes;
        if is_shared && self.found.group != Size::ONE {
            value = self.writer.reshape(value, &grouped(&sizes, &Size::ONE));
            value = self.writer.expand(value, &grouped(&sizes, &self.found.group));
        }
        self.writer.reshape(value, &self.by_head(&sizes))
    }

    /// The same mask for the scores as they are at another place.
    fn moved(&mut self, (mask, from): Placed<'b>, to: Place<'b>) -> Option<Value> {
        if from == to {
            return Some(mask);
        }
        let (whole, order) = (self.writer.expand(mask, &from.sizes()), to.order()?);
        let sorted = self.writer.permute(whole, from.order()?);
        let reshaped = self.writer.reshape(sorted, &to.permuted(&order).sizes());
        Some(self.writer.permute(reshaped, inverse(&order)))
    }

    fn mask(&mut self, (mask, from): Placed<'b>, scores: Place<'b>) -> Option<Value> {
        let mask = self.moved((mask, from), scores)?;
        Some(self.writer.expand(mask, &scores.sizes()))
    }

    /// The bias is what all the changes make of a product that is zero.
    fn changed_bias(&mut self, bias: Option<Placed<'b>>, changed: &Changed<'b>) -> Option<Option<Placed<'b>>> {
        let so_far = match (bias, &changed.change) {
            (None, Change::Scale(_)) => return Some(None),
            (None, Change::Add(mask)) => return Some(Some((*mask, changed.place))),
            (None, Change::Shift | Change::Keep(..)) => {
                let args =
                    vec![Arg::Real(0.0.into()), Arg::DType(DType::F32), Arg::None, Arg::Device(Device::Cpu), Arg::None];
                self.writer.elementwise(Op::pure(Operator::ScalarTensor), args, DType::F32)
            }
            (Some(bias), _) => self.moved(bias, changed.place)?,
        };
        let (position, scores) = changed.by?;
        let node = &self.survey.graph.nodes[position];
        let mut replace = |value: &Value| if *value == scores { so_far } else { *value };
        let args = node.args.iter().map(|arg| arg.map_tensors(&mut replace)).collect();
        Some(Some((self.writer.elementwise(node.op.clone(), args, DType::F32), changed.place)))
    }

    fn also_shown(
        &mut self,
        shown: Option<Placed<'b>>,
        (mut mask, place): Placed<'b>,
        when: bool,
    ) -> Option<Placed<'b>> {
        if !when {
            mask = self.writer.elementwise(Op::pure(Operator::LogicalNot), vec![Arg::Tensor(mask)], DType::Bool);
        }
        if let Some(shown) = shown {
            let args = vec![Arg::Tensor(self.moved(shown, place)?), Arg::Tensor(mask)];
            mask = self.writer.elementwise(Op::pure(Operator::LogicalAnd), args, DType::Bool);
        }
        Some((mask, place))
    }

    /// A value for the step to write in place of this one.
    fn target(&mut self, replaced: Oriented, is_shared: bool) -> Value {
        let mut ty = self.writer.ty(replaced.value);
        if replaced.transposed {
            let rank = ty.sizes.len();
            ty.sizes.swap(rank - 2, rank - 1);
        }
        let sizes = self.by_head(&ty.sizes);
        let is_summed = is_shared && self.found.group != Size::ONE;
        let wanted = if is_summed { None } else { self.wanted_strides(replaced, &sizes) };
        self.writer.add_value(TensorType { strides: wanted.unwrap_or_else(|| contiguous_strides(&sizes)), sizes, ..ty })
    }

    /// The strides under which the views and copies that follow a value need move nothing.
    fn wanted_strides(&self, replaced: Oriented, sizes: &[Size]) -> Option<Vec<Size>> {
        let (survey, builder) = (self.survey, self.found.scores.builder());
        let follower = |value: &Value| {
            let mut users = survey.users[value.index()].iter().map(|user| &survey.graph.nodes[*user]);
            let scales = |node| survey.scaling(node).is_some_and(|(scaled, _)| scaled == *value);
            users.find(|node| survey.rearranges(node) || scales(node)).and_then(Node::result)
        };
        let chain: Vec<Value> = std::iter::successors(Some(replaced.value), follower).collect();
        // Where eager's own layout has its columns far apart, the next best is a contiguous one.
        let layouts = |last: usize| {
            let ty = survey.ty(chain[last]);
            [ty.clone(), TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone())].map(|ty| (last, ty))
        };
        (0..chain.len()).rev().flat_map(layouts).find_map(|(last, ty)| {
            let mut tensor = builder.memory(Kind::Empty, &ty);
            for pair in chain[..=last].windows(2).rev() {
                tensor = match &survey.maker(pair[1])?.op {
                    Op::View(View::Permute(dims)) => tensor.permute(&inverse(dims)),
                    _ => tensor.reshape(&survey.ty(pair[0]).sizes),
                };
            }
            if replaced.transposed {
                tensor = tensor.permute(&swapping_last(tensor.rank()));
            }
            let strides = tensor.reshape(sizes).position()?.strides;
            (strides.last() == Some(&Size::ONE) && is_dense(sizes, &strides)).then_some(strides)
        })
    }

    /// Makes the replaced value from what the step wrote.
    fn define(&mut self, replaced: Oriented, mut written: Value, is_shared: bool) {
        let sizes = self.writer.ty(replaced.value).sizes;
        let (op, args) = if is_shared && self.found.group != Size::ONE {
            let by_group = Arg::Tensor(self.writer.reshape(written, &grouped(&sizes, &self.found.group)));
            let dims = Arg::List(vec![Arg::Int(Size::Const(-3))]);
            (Op::pure(Operator::SumDims), vec![by_group, dims, Arg::Bool(false), Arg::None])
        } else {
            if replaced.transposed {
                written = self.writer.permute(written, swapping_last(self.heads.len() + 2));
            }
            (Op::View(View::Reshape), vec![Arg::Tensor(written)])
        };
        self.writer.nodes.push(Node { op, args, results: vec![Some(replaced.value)] });
    }
}
