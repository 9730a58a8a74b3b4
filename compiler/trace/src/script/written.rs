//! What must hold of the caller's tensors that a plan writes.

use pyo3::prelude::*;
use stoker_ir::guard::{Access, Check, Guards, Literal, Path};
use stoker_record::Recording;
use stoker_torch::TensorRef;

use super::{Builder, Refusal};
use crate::{Obj, breaks};

fn is_leaf(tensor: &Obj<'_>) -> bool {
    stoker_torch::is_leaf(tensor).unwrap_or(false)
}

fn require(guards: &mut Guards, access: Access, value: Literal) {
    guards.checks.push((Path::new(guards.paths.len()), Check::Equals(value)));
    guards.paths.push(access);
}

/// Gives the inputs that the graphs write. Whether autograd allows that depends on their being leaves.
pub fn guard_inputs(builder: &Builder<'_>, recording: &Recording, guards: &mut Guards) -> Result<Vec<Path>, Refusal> {
    let span = |tensor: &Obj<'_>| TensorRef::of(tensor).map(TensorRef::byte_span).unwrap_or_default();
    let spans: Vec<_> = builder.inputs.values().map(|(path, tensor)| (*path, span(tensor))).collect();
    let mut paths = Vec::new();
    for (path, tensor) in recording.written.iter().filter_map(|id| builder.inputs.get(id)) {
        let own = span(tensor);
        if let Some((other, _)) =
            spans.iter().find(|(other, span)| other != path && span.start < own.end && own.start < span.end)
        {
            let (written, other) = (stoker_guards::describe(guards, *path), stoker_guards::describe(guards, *other));
            return Err((breaks::OVERLAP, format!("{written} and {other}")));
        }
        if TensorRef::of(tensor).is_some_and(TensorRef::requires_grad) {
            require(guards, Access::Field(*path, "is_leaf".to_owned()), Literal::Bool(is_leaf(tensor)));
        }
        paths.push(*path);
    }
    Ok(paths)
}

/// A graph takes no input for a view. After a write, autograd treats one with a history otherwise in these ways.
pub fn guard_views(builder: &Builder<'_>, recording: &Recording, guards: &mut Guards) -> Result<(), &'static str> {
    for segment in &recording.segments {
        let written = segment.graph.writes.iter().map(|write| &segment.inputs[write.input()]);
        for id in written.chain(&segment.touched) {
            // An optimizer writes hundreds of leaves, and should not pay a guard for each.
            let is_bypassed = segment.bypassed.contains(id);
            let Some((path, tensor)) = builder.inputs.get(id).filter(|(_, it)| is_bypassed || !is_leaf(it)) else {
                continue;
            };
            let lacks = |name: &str| tensor.getattr(name).is_ok_and(|value| value.is_none());
            let absent = if !is_bypassed && lacks("_backward_hooks") {
                // The recorder has refused to write one that is.
                require(guards, Access::FragileView(*path), Literal::Bool(false));
                "_backward_hooks"
            } else if lacks("_base") {
                "_base"
            } else if lacks("_backward_hooks") {
                return Err("a write to an input that is a view, after which gradients could go round it");
            } else {
                return Err("a write to a view that has a hook");
            };
            require(guards, Access::Field(*path, absent.to_owned()), Literal::None);
        }
    }
    Ok(())
}
