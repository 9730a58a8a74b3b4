//! Inputs, and the stand-ins that outlive their segment.
//!
//! Each segment has an autograd graph of its own. So a stand-in from an earlier one is only a *handle*: in every call
//! it is swapped for an input of the current segment, and swapped back in the result.
//!
//! A graph takes its inputs for separate memory. Where two may not be, a write to one gets a segment in which the
//! other has no part.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::TensorType;

use crate::arguments::{Operand, requires_grad};
use crate::session::Session;
use crate::tape::{Input, StorageId, Tape};
use crate::{Failure, Obj, TensorId, unsupported};

const ENTANGLED: &str = "a write among several groups of inputs that share memory";

/// How autograd sees an input.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracking {
    Untracked,
    /// Requires grad, and may not be written while autograd is on.
    Leaf,
    WithHistory,
}

impl Tracking {
    /// Needs the mode for a stand-in: a view may rebuild its history when asked for it.
    pub fn of(tensor: &Obj<'_>) -> PyResult<Tracking> {
        Ok(if !requires_grad(tensor)? {
            Tracking::Untracked
        } else if tensor.getattr(intern!(tensor.py(), "is_leaf"))?.is_truthy()? {
            Tracking::Leaf
        } else {
            Tracking::WithHistory
        })
    }
}

#[derive(Default)]
pub struct Handles {
    /// For each handle, what stood for it last.
    latest: FxHashMap<TensorId, TensorId>,
    /// What stood for it in each segment, since a backward is recorded after the later segments.
    earlier: FxHashMap<(TensorId, usize), TensorId>,
    /// The caller's tensors, with the addresses that they spanned.
    pub callers: Vec<(TensorId, Range<usize>)>,
    /// Those that must share memory with no other, though nothing writes them.
    apart: FxHashSet<TensorId>,
    pub exported: FxHashSet<TensorId>,
}

/// Whether that holds for an input of this family. Nothing says which of the others are its views, and so have one too.
fn has_got_a_history(py: Python<'_>, tape: &Tape, family: StorageId) -> bool {
    let has_it = |input: &Input| {
        let is_written = tape.storage(input.storage).family == family && tape.storage(input.storage).version > 0;
        is_written && input.leaf.is_none() && requires_grad(&tape.object(py, input.stand_in)).unwrap_or(true)
    };
    tape.written.contains(&family) && tape.drafts.iter().flat_map(|draft| &draft.inputs).any(has_it)
}

/// A new input of the current segment. Without a handle, it is its own.
pub fn add_input<'py>(
    this: &Bound<'py, Session>,
    ty: TensorType,
    tracking: Tracking,
    handle: Option<TensorId>,
    family: Option<StorageId>,
) -> Result<(Obj<'py>, TensorId), Failure> {
    let (py, session) = (this.py(), this.get());
    if let Some(family) = family {
        let mut tape = session.tape();
        if tracking == Tracking::Untracked && has_got_a_history(py, &tape, family) {
            return unsupported("a tensor that shares memory with one which a write has given a history");
        }
        let mut inputs = tape.drafts[tape.segment].inputs.iter().map(|input| tape.storage(input.storage));
        // The write must reach memory before this tensor is read.
        if inputs.any(|other| other.family == family && other.version > 0) {
            if tape.in_backward {
                return unsupported("a backward that reads a tensor which shares memory with a written one");
            }
            tape.start_segment();
        }
    }
    let _outside = session.outside_transforms(py)?;
    let (mut object, first, value) = session.placeholder(py, ty)?;
    if tracking != Tracking::Untracked {
        object.setattr(intern!(py, "requires_grad"), true)?;
    }
    if tracking == Tracking::WithHistory {
        let _grad = session.torch.with_grad(true);
        session.tape().next_clone_aliases = true;
        object = Session::record(this, || object.call_method0(intern!(py, "clone")))?;
    }
    let history = object.getattr(intern!(py, "grad_fn"))?.unbind();
    let mut tape = session.tape();
    let stand_in = tape.find(&object).ok_or_else(|| Failure::Fault("an input lost its stand-in".into()))?;
    let (storage, position) = (tape.storage_of(stand_in), tape.draft().inputs.len());
    tape.storage_mut(storage).input = Some(position);
    if let Some(family) = family {
        tape.storage_mut(storage).family = family;
    }
    let leaf = (tracking != Tracking::Untracked).then_some(first);
    let (handle, has_stale_use, has_unseen_write) = (handle.unwrap_or(stand_in), false, false);
    tape.draft().inputs.push(Input {
        handle,
        stand_in,
        leaf,
        history,
        storage,
        value,
        has_stale_use,
        has_unseen_write,
    });
    Ok((object, stand_in))
}

impl Handles {
    /// The family of the caller's tensors that reach into these addresses.
    pub fn family_at(&mut self, tape: &mut Tape, span: &Range<usize>) -> Result<Option<StorageId>, Failure> {
        let meets = |other: &Range<usize>| other.start < span.end && span.start < other.end;
        let met = self.callers.iter().filter(|(_, other)| meets(other));
        let families: FxHashSet<StorageId> = met.map(|(tensor, _)| tape.family_of(*tensor)).collect();
        let Some(&family) = families.iter().min() else { return Ok(None) };
        let mut apart = self.apart.clone();
        // An earlier write counted on a guard that this family cannot have, so the other tensors get it instead.
        if families.iter().any(|family| tape.written.contains(family)) {
            if families.len() > 1 {
                return unsupported(ENTANGLED);
            }
            let others = self.callers.iter().map(|(tensor, _)| *tensor);
            apart.extend(others.filter(|tensor| tape.family_of(*tensor) != family));
        }
        // Refusing now, with nothing changed, lets the graph break here.
        let overlaps = |own: StorageId| families.contains(&own) || tape.overlapping.contains(&own);
        if apart.iter().any(|tensor| overlaps(tape.family_of(*tensor))) {
            return unsupported(ENTANGLED);
        }
        self.apart = apart;
        tape.merge_families(&families, family);
        tape.overlapping.insert(family);
        Ok(Some(family))
    }

    /// The caller's tensors that the plan needs to share memory with no other.
    pub fn exclusive(&self, tape: &Tape) -> Result<Vec<TensorId>, Failure> {
        let overlaps = |tensor: &TensorId| tape.overlapping.contains(&tape.family_of(*tensor));
        if self.apart.iter().any(overlaps) {
            return unsupported(ENTANGLED);
        }
        let needs_it =
            |tensor: &TensorId| self.apart.contains(tensor) || tape.written.contains(&tape.family_of(*tensor));
        Ok(self
            .callers
            .iter()
            .map(|(tensor, _)| *tensor)
            .filter(|tensor| needs_it(tensor) && !overlaps(tensor))
            .collect())
    }

    /// What stands for this handle in the current segment.
    pub fn current(&mut self, this: &Bound<'_, Session>, handle: TensorId) -> Result<TensorId, Failure> {
        let tape = this.get().tape();
        if tape.in_backward {
            let own =
                self.earlier.get(&(handle, tape.segment)).copied().or(Some(handle).filter(|it| tape.is_current(*it)));
            if let Some(own) = own {
                return Ok(own);
            }
        }
        drop(tape);
        if !this.get().tape().is_current(self.latest(handle)) {
            let object = this.get().tape().object(this.py(), self.latest(handle));
            let _outside = this.get().outside_transforms(this.py())?;
            self.renew(this, handle, Session::record(this, || Tracking::of(&object))?)?;
        }
        Ok(self.latest(handle))
    }

    fn latest(&self, handle: TensorId) -> TensorId {
        self.latest.get(&handle).copied().unwrap_or(handle)
    }

    /// Makes a tensor of an earlier segment an input of the current one.
    pub fn renew(&mut self, this: &Bound<'_, Session>, handle: TensorId, tracking: Tracking) -> Result<(), Failure> {
        let (latest, tape) = (self.latest(handle), this.get().tape());
        let (family, ty) = (tape.family_of(latest), Operand::of(&tape, latest).ty);
        drop(tape);
        let (_, stand_in) = add_input(this, ty, tracking, Some(handle), Some(family))?;
        self.latest.insert(handle, stand_in);
        self.earlier.insert((handle, this.get().tape().segment), stand_in);
        Ok(())
    }
}
