//! Writes that autograd does not see. The tensor gets new contents, and keeps the history that it had.

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::graph::{UnseenWrite, Value};
use stoker_torch::TensorRef;

use crate::arguments::Operand;
use crate::schema::Schema;
use crate::session::Session;
use crate::tape::{StorageId, Tape, WindowId};
use crate::{Obj, TensorId};

/// Such a write, before it is made.
pub struct Pending {
    window: WindowId,
    before: Value,
}

pub fn start(session: &Session, py: Python<'_>, operator: &Schema, target: &Operand) -> Option<Pending> {
    let mut tape = session.tape();
    let storage = tape.storage(tape.storage_of(target.id));
    let (owner, before) = (tape.object(py, storage.owner.unwrap_or(target.id)), storage.value);
    if tape.in_backward || !TensorRef::of(&owner).is_some_and(TensorRef::requires_grad) {
        return None;
    }
    // Autograd has no formula for the logical operators, and lets them pass.
    if !operator.is_logical() && session.is_tracked(&tape.object(py, target.id)) {
        return None;
    }
    tape.input_around(target.id).into_iter().for_each(|input| input.has_unseen_write = true);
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
    Ok(tensor.as_ref().map(version).transpose()?.flatten().unwrap_or(writes))
}

/// An inference tensor has none.
pub fn version(tensor: &Obj<'_>) -> PyResult<Option<u32>> {
    let counts = TensorRef::of(tensor).is_some_and(|tensor| !tensor.is_inference());
    counts.then(|| tensor.getattr(intern!(tensor.py(), "_version"))?.extract()).transpose()
}

/// The position of the first of `others`, which are on the same memory, whose version counts the writes to `tensor`.
pub fn counted_by(py: Python<'_>, tape: &Tape, tensor: TensorId, others: &[TensorId]) -> PyResult<Option<usize>> {
    let own = tape.object(py, tensor);
    let Some(before) = version(&own)?.filter(|_| tensor != others[0]) else { return Ok(Some(0)) };
    // Only a write shows it.
    let versions = || others.iter().map(|other| version(&tape.object(py, *other))).collect::<PyResult<Vec<_>>>();
    let set_version = py.import("torch._C._autograd")?.getattr("_unsafe_set_version_counter")?;
    let unwritten = versions()?;
    set_version.call1(((&own,), (before + 1,)))?;
    let written = versions();
    set_version.call1(((&own,), (before,)))?;
    Ok(written?.iter().zip(unwritten).position(|(now, then)| *now != then))
}
