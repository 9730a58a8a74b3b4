//! Gives a stage the fewest loops over which its indices are simple.

use stoker_ir::{Size, TensorType};

use super::stage::{Op, Sink, Stage};
use crate::facts::Facts;
use crate::index::{axis, axis_number, axis_sym, dot, exact_quotient, linear, parts, visit_divisions};
use crate::prim::{Id, Kind, Node, Prims, Strided};

/// A strided operand is packed first if each of its elements is read at least this often.
const PACKING_REUSE: i64 = 32;
const PACKING_ITERATIONS: i64 = 1 << 16;
/// Splitting one axis can expose a division of another, but not many times over.
const MOST_SPLITS: usize = 8;

pub fn simplify(stage: &mut Stage, facts: &Facts) {
    for _ in 0..MOST_SPLITS {
        let Some((number, inner, outer)) = divided_axis(stage) else { break };
        split(stage, facts, number, inner, outer);
    }
    for position in (1..stage.kept.len()).rev() {
        if merge(stage, facts, stage.kept[position - 1], stage.kept[position]) {
            stage.kept.remove(position - 1);
        }
    }
    for position in (1..stage.folded.len()).rev() {
        let (outer, inner) = (stage.folded[position - 1].clone(), stage.folded[position].clone());
        let is_whole = |(number, limit): &(usize, Size)| stage.extents[*number] == *limit;
        if is_whole(&outer) && is_whole(&inner) && merge(stage, facts, outer.0, inner.0) {
            stage.folded[position].1 = stage.extents[inner.0].clone();
            stage.folded.remove(position - 1);
        }
    }
    if let (Sink::Fold { op, .. }, Some(kept), Some((folded, _))) =
        (&stage.sink, stage.kept.last(), stage.folded.last())
    {
        let extent = |number: usize| facts.hint(&stage.extents[number]);
        let scattered = |number: usize| stage.loads().filter(|(_, index, _)| is_scattered(index, number)).count();
        let too_short = extent(*folded) < 8 && extent(*kept) > extent(*folded);
        stage.sink = Sink::Fold { op: *op, across: scattered(*kept) < scattered(*folded) || too_short };
    }
}

/// Whether neighbours along an axis are neither the same element nor adjacent ones.
fn is_scattered(index: &Size, number: usize) -> bool {
    let rest = index - axis(number);
    index.mentions(axis_sym(number)) && rest.mentions(axis_sym(number))
}

/// A loop axis that some index divides by a factor of its extent: that factor, and the other.
fn divided_axis(stage: &Stage) -> Option<(usize, Size, Size)> {
    let is_loop = |number: &usize| {
        let whole_fold = |(folded, limit): &(usize, Size)| folded == number && *limit == stage.extents[*number];
        stage.kept.contains(number) || stage.folded.iter().any(whole_fold)
    };
    let mut found = None;
    let mut consider = |dividend: &Size, divisor: &Size| {
        for (varying, coefficient) in parts(dividend) {
            let number = crate::index::product_of(&varying).as_sym().and_then(axis_number).filter(is_loop);
            let factors = number.and_then(|number| {
                let inner = exact_quotient(divisor, &coefficient)?;
                let outer = exact_quotient(&stage.extents[number], &inner)?;
                let proper = |factor: &Size| factor.as_const().is_none_or(|factor| factor > 1);
                let positive = coefficient.terms().iter().all(|term| term.coefficient > 0);
                (positive && proper(&inner) && proper(&outer)).then_some((number, inner, outer))
            });
            found = found.take().or(factors);
        }
    };
    stage.indices().for_each(|index| visit_divisions(index, &mut consider));
    found
}

fn split(stage: &mut Stage, facts: &Facts, number: usize, inner: Size, outer: Size) {
    let added = stage.extents.len();
    stage.extents.push(outer.clone());
    stage.extents[number] = inner.clone();
    if let Some(position) = stage.kept.iter().position(|kept| *kept == number) {
        stage.kept.insert(position, added);
    }
    if let Some(position) = stage.folded.iter().position(|(folded, _)| *folded == number) {
        stage.folded[position].1 = inner.clone();
        stage.folded.insert(position, (added, outer));
    }
    stage.substitute(facts, &|other| if other == number { axis(added) * &inner + axis(number) } else { axis(other) });
}

/// Lets `inner` run over both axes, if every index treats them as one.
fn merge(stage: &mut Stage, facts: &Facts, outer: usize, inner: usize) -> bool {
    let joined = axis(outer) * &stage.extents[inner] + axis(inner);
    let mut as_one = |sym| match axis_number(sym) {
        Some(number) if number == outer => Size::ZERO,
        Some(number) if number == inner => joined.clone(),
        _ => Size::from(sym),
    };
    if !stage.indices().all(|index| index.substitute(&mut as_one) == *index) {
        return false;
    }
    stage.extents[inner] = &stage.extents[inner] * &stage.extents[outer];
    stage.substitute(facts, &|number| if number == outer { Size::ZERO } else { axis(number) });
    true
}

/// Makes operands that the vector loop reads often, and with a stride, come from packed copies. Returns the
/// copies, which are new anchors.
pub fn pack_operands(stage: &mut Stage, prims: &mut Prims, facts: &Facts) -> Vec<Id> {
    let mut loops: Vec<usize> = stage.kept.iter().copied().chain(stage.folded.iter().map(|fold| fold.0)).collect();
    let ragged = stage.folded.iter().any(|(number, limit)| stage.extents[*number] != *limit);
    let iterations = facts.hint(&stage.iterations());
    let across = matches!(stage.sink, Sink::Fold { across: true, .. });
    let Some(vector) = loops.pop().filter(|_| !ragged && !across && iterations >= PACKING_ITERATIONS) else {
        return Vec::new();
    };
    loops.push(vector);
    let mut copies = Vec::new();
    for (op, dtype) in &mut stage.ops {
        let Op::Load { root, index } = op else { continue };
        let Some((strides, offset)) = linear(index, stage.extents.len()) else { continue };
        let moving: Vec<usize> = loops.iter().copied().filter(|number| strides[*number] != Size::ZERO).collect();
        let sizes: Vec<Size> = moving.iter().map(|number| stage.extents[*number].clone()).collect();
        let only_loops = strides.iter().filter(|stride| **stride != Size::ZERO).count() == moving.len();
        if !only_loops || !is_scattered(index, vector) || iterations / PACKING_REUSE < facts.hint_product(&sizes) {
            continue;
        }
        let packed = TensorType::contiguous(*dtype, prims[*root].device, sizes);
        let at =
            Strided { root: *root, strides: moving.iter().map(|number| strides[*number].clone()).collect(), offset };
        let (pace, window) = (vec![1; moving.len()], Id::new(prims.nodes.len()));
        let (dtype, device, sizes) = (packed.dtype, packed.device, packed.sizes);
        let node = Node { kind: Kind::Window(at), dtype, device, sizes, strides: None, pace, origin: None };
        *index = dot(&moving.into_iter().map(axis).collect::<Vec<_>>(), &packed.strides);
        *root = Id::new(window.index() + 1);
        prims.nodes.push(node.clone());
        prims.nodes.push(Node { kind: Kind::Copy(window), strides: Some(packed.strides), ..node });
        copies.push(*root);
    }
    copies
}
