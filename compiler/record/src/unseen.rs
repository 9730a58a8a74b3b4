//! Writes that autograd does not see. The tensor gets new contents, and keeps the history that it had.

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::graph::{Arg, UnseenWrite, Value};
use stoker_torch::TensorRef;

use crate::arguments::{Operand, operands};
use crate::operator::Operator;
use crate::session::Session;
use crate::tape::{StorageId, WindowId};

/// Such a write, before it is made.
pub struct Pending {
    window: WindowId,
    before: Value,
}

pub fn start(
    session: &Session,
    py: Python<'_>,
    operator: &Operator,
    target: &Operand,
    args: &[Arg<Operand>],
) -> Option<Pending> {
    let mut tape = session.tape();
    let storage = tape.storage(tape.storage_of(target.id));
    let (owner, before) = (tape.object(py, storage.owner.unwrap_or(target.id)), storage.value);
    if tape.in_backward || !TensorRef::of(&owner).is_some_and(TensorRef::requires_grad) {
        return None;
    }
    let is_tracked = |operand: &Operand| session.is_tracked(&tape.object(py, operand.id));
    // Autograd has no formula for these, and lets them pass.
    if !operator.base.starts_with("logical_") {
        if is_tracked(target) {
            return None;
        }
        // A detached alias gets a history of its own, so the same memory then has two.
        let forks_history = operands(args).into_iter().any(is_tracked);
        tape.draft().graph.has_hidden_write |= forks_history;
    }
    Some(Pending { window: tape.window_of(target.id), before })
}

impl Pending {
    pub fn finish(self, session: &Session) {
        let mut tape = session.tape();
        let storage = tape.window(self.window).storage;
        let (before, after) = (self.before, tape.storage(storage).value);
        if after != before {
            tape.forget_value(self.window);
            let draft = tape.draft();
            draft.graph.unseen_writes.push(UnseenWrite { node: draft.graph.nodes.len() - 1, before, after });
            draft.written_unseen.insert(storage);
        }
    }
}

/// How many of the writes to a storage its tensor's version counts. Those through `.data` are left out.
pub fn counted_writes(session: &Session, py: Python<'_>, storage: StorageId) -> PyResult<u32> {
    let tape = session.tape();
    let storage = tape.storage(storage);
    let input = storage.input.map(|position| tape.drafts[storage.segment].inputs[position].stand_in);
    let (tensor, writes) = (input.or(storage.owner).map(|tensor| tape.object(py, tensor)), storage.version);
    drop(tape);
    match tensor.filter(|tensor| TensorRef::of(tensor).is_some_and(|tensor| !tensor.is_inference())) {
        Some(tensor) => tensor.getattr(intern!(py, "_version"))?.extract(),
        None => Ok(writes),
    }
}

/// An uncounted write may have changed what an earlier operator saved, without the error that a counted one gets.
pub fn note_hidden_writes(session: &Session, py: Python<'_>) -> PyResult<()> {
    let written = std::mem::take(&mut session.tape().draft().written_unseen);
    for storage in written {
        let counted = counted_writes(session, py, storage)?;
        let mut tape = session.tape();
        tape.draft().graph.has_hidden_write |= counted < tape.storage(storage).version;
    }
    Ok(())
}
