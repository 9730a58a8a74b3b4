//! Operators that only move elements. Each part of the result is written by a loop of its own, so nothing is masked.

use stoker_ir::Operator::*;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::*;
use stoker_ir::{DType, Size};

use super::args::{Args, wrap_dim};
use crate::index::{axis, identity};
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let (sizes, dtype) = (&args.result.sizes, args.result.dtype);
    let rank = sizes.len();
    match args.operator {
        Cat | Stack => {
            let dim = args.dim(DIM, rank)?;
            let is_empty =
                |arg: &&Arg<_>| matches!(arg, Arg::Tensor(value) if args.graph.ty(*value).numel() == Size::ZERO);
            let part = |arg| {
                let part = args.tensor_of(arg)?.cast(dtype);
                Some(if args.operator == Stack { part.unsqueeze(dim) } else { part }).filter(|part| part.rank() == rank)
            };
            Some(concatenate(
                args,
                &args.list(TENSORS)?.iter().filter(|arg| !is_empty(arg)).map(part).collect::<Option<Vec<_>>>()?,
                dim,
            ))
        }
        ConstantPadNd => {
            let mut before = vec![Size::ZERO; rank];
            for (dim, amounts) in (0..rank).rev().zip(args.sizes(PAD)?.chunks(2)) {
                amounts.iter().all(|amount| args.builder.facts.never_negative(amount)).then_some(())?;
                before[dim] = amounts[0].clone();
            }
            Some(pad(sizes, args.tensor(SELF)?, &before, args.exactly_as(VALUE, dtype)?))
        }
        SliceBackward | SelectBackward => {
            let (dim, grad) = (args.dim(DIM, rank)?, args.tensor(GRAD_OUTPUT)?);
            let (grad, step) =
                if args.operator == SliceBackward { (grad, args.int(STEP)?) } else { (grad.unsqueeze(dim), 1) };
            let mut before = vec![Size::ZERO; rank];
            before[dim] = match args.size(if args.operator == SliceBackward { START } else { INDEX })? {
                Size::Const(start @ ..0) => (&sizes[dim] + *start).maximum(&Size::ZERO),
                start @ Size::Const(_) => start.minimum(&sizes[dim]),
                _ => return None,
            };
            let zero = args.builder.int(&Size::ZERO, dtype);
            let chosen = || choose_half(sizes, grad, (dim, &before[dim]), zero);
            (step == 1).then(|| chosen().unwrap_or_else(|| pad(sizes, grad, &before, zero)))
        }
        Roll => {
            let (x, [shift], [dim]) = (args.tensor(SELF)?, &args.sizes(SHIFTS)?[..], &args.ints(DIMS)?[..]) else {
                return None;
            };
            let dim = wrap_dim(*dim, rank)?;
            let moved = shift.modulo(&sizes[dim]);
            let rest = &sizes[dim] - &moved;
            let parts = [x.slice(dim, &rest, &Size::ONE, &moved), x.slice(dim, &Size::ZERO, &Size::ONE, &rest)];
            Some(concatenate(args, &parts, dim))
        }
        Flip if !args.ints(DIMS)?.is_empty() => {
            let mut index = identity(sizes);
            args.dims(DIMS, rank)?.into_iter().for_each(|dim| index[dim] = &sizes[dim] - 1 - &index[dim]);
            Some(args.tensor(SELF)?.view(sizes.clone(), index))
        }
        Repeat => {
            let (x, ranges) = (args.tensor(SELF)?, args.builder.ranges(sizes));
            let added = rank.checked_sub(x.rank())?;
            Some(x.view(sizes.clone(), (0..x.rank()).map(|dim| ranges.rem(&axis(added + dim), &x.size(dim))).collect()))
        }
        _ => None,
    }
}

fn concatenate<'b>(args: &Args<'_, 'b>, parts: &[Tensor<'b>], dim: usize) -> Tensor<'b> {
    if let [only] = parts {
        return *only;
    }
    let (mut sizes, mut corner) = (args.result.sizes.clone(), vec![Size::ZERO; args.result.sizes.len()]);
    let mut placed = Vec::new();
    for part in parts.iter().filter(|part| part.size(dim) != Size::ZERO) {
        sizes[dim] = part.size(dim);
        placed.push((part.expand(&sizes), corner.clone()));
        corner[dim] = &corner[dim] + &sizes[dim];
    }
    args.builder.join(&args.result.sizes, placed)
}

/// `inner` at this corner of a tensor of these sizes, and `filler` in the slabs around it.
pub fn pad<'b>(whole: &[Size], inner: Tensor<'b>, before: &[Size], filler: Tensor<'b>) -> Tensor<'b> {
    if inner.sizes() == whole {
        return inner;
    }
    let mut parts = vec![(inner, before.to_vec())];
    let (mut corner, mut sizes) = (vec![Size::ZERO; whole.len()], whole.to_vec());
    for dim in 0..whole.len() {
        let end = &before[dim] + inner.size(dim);
        for (start, length) in [(Size::ZERO, before[dim].clone()), (end.clone(), &whole[dim] - &end)] {
            (corner[dim], sizes[dim]) = (start, length);
            if sizes[dim] != Size::ZERO {
                parts.push((filler.expand(&sizes), corner.clone()));
            }
        }
        (corner[dim], sizes[dim]) = (before[dim].clone(), inner.size(dim));
    }
    inner.builder.join(whole, parts)
}

/// As [`pad`], for one half of a dim, with no memory of its own. A GPU reads the half twice more cheaply than that.
fn choose_half<'b>(
    sizes: &[Size],
    x: Tensor<'b>,
    (dim, start): (usize, &Size),
    fill: Tensor<'b>,
) -> Option<Tensor<'b>> {
    let (builder, half) = (x.builder, x.size(dim));
    let suits = builder.facts.backend.lanes_are_threads
        && matches!(half, Size::Const(1..))
        && sizes[dim] == &half * 2
        && (*start == Size::ZERO || *start == half);
    suits.then(|| {
        let mut index = identity(sizes);
        index[dim] = index[dim].modulo(&half);
        let which =
            builder.index(axis(0).floor_div(&half), vec![sizes[dim].clone()]).view(sizes.to_vec(), vec![axis(dim)]);
        which.equals(builder.int(&start.floor_div(&half), DType::I64)).choose(x.view(sizes.to_vec(), index), fill)
    })
}
