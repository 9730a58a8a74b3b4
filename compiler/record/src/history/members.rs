//! Writes a node down as the call that made it, with what it saved.

use std::collections::BTreeSet;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use stoker_ir::graph::Base;
use stoker_ir::history::{Callee, Member, Slot, Source, WayBack, Within};

use super::Memory;
use super::nodes::{Node, Target};
use super::origins::{Maker, Use, uses};
use crate::arguments::requires_grad;
use crate::checkpoints::Checkpoint;
use crate::session::Session;
use crate::tape::{Tape, Window, WindowId};
use crate::{Failure, TensorId, unseen, unsupported};

/// By the call of a checkpoint, the views from outside it on which its second run fails after a write.
pub type FragileViews = FxHashMap<u64, Vec<TensorId>>;

pub fn fragile_views(this: &Bound<'_, Session>, nodes: &[Node<'_>]) -> PyResult<FragileViews> {
    let mut found = FragileViews::default();
    for node in nodes.iter().rev() {
        let Some(Checkpoint { restart, .. }) = &node.origin.checkpoint else { continue };
        // The second run stops at the last node that saved something.
        let Some(call) = restart.call.filter(|call| !node.saved.is_empty() || found.contains_key(call)) else {
            continue;
        };
        let views = found.entry(call).or_default();
        for id in uses(&node.origin.args).iter().map(|it| it.operand.id).filter(|id| id.index() < restart.first_tensor)
        {
            let object = this.get().tape().object(this.py(), id);
            if requires_grad(&object)? && stoker_torch::is_fragile_view(&object)? {
                views.push(id);
            }
        }
    }
    Ok(found)
}

/// [`Member::watches`] and [`Member::peeks`].
fn exposed(
    py: Python<'_>,
    tape: &Tape,
    node: &Node<'_>,
    rerun: Option<&Checkpoint>,
    shown: &Memory,
    fragile: &FragileViews,
) -> Result<[Vec<Base>; 2], Failure> {
    let (mut watches, mut peeks) = (BTreeSet::new(), BTreeSet::new());
    let (mut checked, base_of) = (node.saved.clone(), |tensor: &TensorId| shown.get(&tape.storage_of(*tensor)));
    if let Some(Checkpoint { restart, .. }) = rerun {
        // Eager keeps only a checkpoint's arguments. It makes its results again, from whatever the rest then hold.
        let older = checked.iter().filter(|it| tape.precedes(tape.storage_of(**it), restart));
        peeks.extend(older.filter_map(base_of).map(|it| it.0));
        checked = restart.call.and_then(|call| fragile.get(&call)).cloned().unwrap_or_default();
        for &(argument, version) in &restart.arguments {
            if unseen::version(&tape.object(py, argument))? != Some(version) {
                return unsupported("an argument of a checkpoint is written before the backward");
            }
            checked.push(argument);
        }
    }
    for tensor in checked {
        let Some((base, counters)) = base_of(&tensor) else { continue };
        match unseen::counted_by(py, tape, tensor, counters)? {
            None => peeks.insert(*base),
            Some(0) => watches.insert(*base),
            Some(_) => return unsupported("a `.data` that is both returned and saved for the backward"),
        };
    }
    let peeks: Vec<Base> = peeks.difference(&watches).copied().collect();
    Ok([watches.into_iter().collect(), peeks])
}

pub fn describe(
    this: &Bound<'_, Session>,
    node: &Node<'_>,
    source: impl Fn(Target) -> Source,
    shown: &Memory,
    fragile: &FragileViews,
    way_back: WayBack,
) -> Result<Member, Failure> {
    let (origin, mut tape) = (&node.origin, this.get().tape());
    let own = [uses(&origin.args), uses(&origin.returns)].concat();
    // An alias gets a window of its own if symbols have been found equal since the original was made.
    let place = |window| {
        let (Window { storage, ty, offset, .. }, symbols) = (tape.window(window), &this.get().symbols);
        (*storage, symbols.simplify(ty), symbols.simplify(offset))
    };
    let windows = || own.iter().map(|tensor| tensor.window);
    let original =
        |window| windows().find(|it| *it == window).or_else(|| windows().find(|it| place(*it) == place(window)));
    let saved: Vec<_> = node.saved.iter().map(|id| tape.window_of(*id)).map(|it| original(it).unwrap_or(it)).collect();
    let is_number = |window: &WindowId| uses(&origin.args).iter().any(|it| it.is_literal && it.window == *window);
    let rerun = origin.checkpoint.as_ref().filter(|_| !saved.iter().all(is_number));
    let [watches, peeks] = exposed(this.py(), &tape, node, rerun, shown, fragile)?;
    // A `.data` lies in its base's memory, but does not count the writes to that.
    let mut uncounted = Vec::new();
    for tensor in own.iter().map(|tensor| tensor.operand.id) {
        if let Some((_, counters)) = shown.get(&tape.storage_of(tensor)).filter(|(base, _)| watches.contains(base)) {
            uncounted.extend(unseen::counted_by(this.py(), &tape, tensor, counters)?.is_none().then_some(tensor));
        }
    }

    let is_in_place = matches!(origin.maker, Maker::Operator(operator) if operator.is_in_place());
    // An operator that works in place saves a copy of what its target held.
    let copy = saved.iter().find(|window| own.iter().all(|tensor| tensor.window != **window));
    if copy.is_some() && !is_in_place && !node.is_on_subclass() {
        return unsupported(format!("a {} that saves something other than its operands", node.object.get_type()));
    }
    let mut sources: FxHashMap<usize, Source> =
        node.edges.iter().flatten().map(|(to, at)| (*at, source(*to))).collect();
    let (target, mut position) = (usize::from(origin.base.is_some()), 0);
    let mut slot = |tensor: &Use| {
        let window = match position {
            _ if position < target || node.is_on_subclass() => None,
            _ if position == target && is_in_place => copy.copied(),
            _ => Some(tensor.window).filter(|window| tensor.is_literal || saved.contains(window)),
        };
        position += 1;
        Slot {
            ty: tensor.operand.ty.clone(),
            source: sources.remove(&(position - 1)),
            watch: window
                .filter(|_| !uncounted.contains(&tensor.operand.id))
                .and_then(|it| watches.binary_search(&shown.get(&tape.window(it).storage)?.0).ok()),
            is_view: rerun.is_none()
                && shown.get(&tape.storage_of(tensor.operand.id)).is_some_and(|(_, own)| own[0] != tensor.operand.id),
            saved: window.map(|it| tape.read(it)),
        }
    };
    let base = origin.base.as_ref().map(|base| (slot(base), &base.operand.offset));
    let within =
        base.map(|(base, offset)| Box::new(Within { base, offset: &own[0].operand.offset - offset, way_back }));
    let args = origin.args.iter().map(|arg| arg.map_tensors(&mut slot)).collect();
    let returns = origin.returns.iter().map(|arg| arg.map_tensors(&mut slot)).collect();
    let callee = match origin.maker {
        Maker::Function(object) => Callee::Function(object),
        Maker::OnSubclass | Maker::SubclassFunction => Callee::OnSubclass,
        Maker::Operator(operator) if operator.is_view() && !is_in_place => Callee::View(operator.id),
        Maker::Operator(operator) if is_in_place => {
            Callee::InPlace { operator: operator.id, within, restrides: operator.is_view() }
        }
        Maker::Operator(operator) => {
            let parameters = operator.parameters.iter().enumerate();
            let mutated = parameters.filter(|(_, parameter)| parameter.written).map(|(position, _)| position);
            Callee::Operator { operator: operator.id, mutated: mutated.collect() }
        }
    };
    Ok(Member {
        callee,
        args,
        returns,
        holds: node.holds,
        watches,
        peeks,
        checkpoint: rerun.map(|it| it.ranges.clone()),
    })
}
