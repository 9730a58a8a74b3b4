//! Closes a segment: its outputs, its writes and its backward.

use std::collections::BTreeMap;

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use stoker_ir::Size;
use stoker_ir::graph::{Base, Graph, Output, Root, Write};

use crate::arguments::{Operand, requires_grad};
use crate::history::{self, Shown, ShownView};
use crate::numbers::eq;
use crate::session::Session;
use crate::tape::{Draft, Input, StorageId, Tape};
use crate::{Failure, Obj, Segment, TensorId, layout, unseen, unsupported};

struct Closer<'a, 'py> {
    this: &'a Bound<'py, Session>,
    session: &'a Session,
    /// The stand-ins behind the graph's results.
    results: Vec<Shown<'py>>,
    views: Vec<ShownView<'py>>,
    counters: history::Counters,
}

/// How the outputs on one storage are related, as far as they have been added.
struct Kin<'py> {
    /// See [`history::Counters`].
    counters: Vec<TensorId>,
    shared_root: Obj<'py>,
    /// Each other root, with the first output that has it and the position of that.
    detached: Vec<(Obj<'py>, TensorId, usize)>,
}

/// Closes the tape's current segment, with those of the `needed` tensors that it made as outputs. Its graph still
/// has every input, used or not.
pub fn close(this: &Bound<'_, Session>, needed: &FxHashSet<TensorId>) -> Result<Segment, Failure> {
    let session = this.get();
    let mut closer = Closer { this, session, results: Vec::new(), views: Vec::new(), counters: Default::default() };
    history::origins::settle(session, this.py())?;
    let mut by_storage: BTreeMap<StorageId, Vec<TensorId>> = BTreeMap::new();
    {
        let tape = session.tape();
        let inputs: FxHashSet<TensorId> = tape.drafts[tape.segment].inputs.iter().map(|input| input.stand_in).collect();
        for &tensor in needed.difference(&inputs) {
            if tape.storage(tape.storage_of(tensor)).segment == tape.segment {
                by_storage.entry(tape.storage_of(tensor)).or_default().push(tensor);
            }
        }
    }
    let is_doubtful = |storage: &StorageId| {
        let other = session.tape().storage(*storage).maybe_shared;
        other.is_some_and(|other| other != *storage && by_storage.contains_key(&other))
    };
    if by_storage.keys().any(is_doubtful) {
        return unsupported("results of which it depends on data whether they share memory");
    }
    let has_backward = closer.has_backward(by_storage.values().flatten().copied())?;
    let mut outputs = Vec::new();
    for (storage, mut tensors) in by_storage {
        tensors.sort();
        closer.add_outputs(storage, &tensors, has_backward)?;
        outputs.extend(tensors);
    }
    closer.add_writes()?;
    session.tape().flush_assertions();
    let backward = history::record(this, &closer.results, &closer.views, &closer.counters)?;
    session.tape().draft().graph.backward = backward;

    let touched = closer.touched_inputs()?;
    let bypassed = closer.bypassed_inputs(&touched)?;
    let mut draft = std::mem::take(session.tape().draft());
    let tape = session.tape();
    let members = || draft.graph.backward.iter().flat_map(|backward| &backward.parts).flat_map(|part| &part.members);
    // The script changes its sizes after the graph, which would spoil it for the backward.
    let mut held = members().flat_map(|member| member.watches.iter().chain(&member.peeks));
    if held.any(|base| matches!(base, Base::Input(input) if draft.inputs[*input].is_moved(&tape))) {
        return unsupported("an input whose sizes are changed in place is needed for the backward");
    }
    // The backward has a copy of what was written there, and would miss a later write.
    let is_peeked = |input: usize| members().any(|member| member.peeks.contains(&Base::Input(input)));
    if draft.graph.writes.iter().any(|write| matches!(write, Write::Tracked { input, .. } if is_peeked(*input))) {
        return unsupported("an input that is written with gradients, and that the backward reads unchecked");
    }
    let restrided = draft
        .inputs
        .iter()
        .filter(|input| input.is_moved(&tape))
        .map(|input| (input.handle, Operand::of(&tape, input.stand_in).ty))
        .collect();
    draft.graph.inputs = draft.inputs.iter().map(|input| input.value).collect();
    let inputs = draft.inputs.iter().map(|input| input.handle).collect();
    Ok(Segment { graph: draft.graph, inputs, objects: draft.objects, outputs, restrided, touched, bypassed })
}

/// Whether another input could be a part of the same base, and so get a history along with this one.
fn may_have_sibling(py: Python<'_>, tape: &Tape, input: &Input) -> bool {
    let is_untracked_float = |tensor: &TensorId| {
        let dtype = tape.window(tape.window_of(*tensor)).ty.dtype;
        (dtype.is_float() || dtype.is_complex()) && !requires_grad(&tape.object(py, *tensor)).unwrap_or(false)
    };
    // It has an offset for each of the caller's tensors, in whichever segment.
    tape.offsets.keys().filter(|other| **other != input.handle).any(is_untracked_float)
}

/// Whether the node of this result has saved more than masks and indices.
fn has_saving_root(graph: &Graph, result: usize) -> bool {
    let parts = graph.backward.iter().flat_map(|backward| &backward.parts);
    let own = parts.filter(|part| part.outlets.iter().any(|outlet| outlet.result == Some(result)));
    let mut slots = own.filter_map(|part| part.members.last()).flat_map(|root| root.slots());
    slots.any(|slot| slot.saved.is_some() && (slot.ty.dtype.is_float() || slot.ty.dtype.is_complex()))
}

impl<'py> Closer<'_, 'py> {
    fn object(&self, tensor: TensorId) -> Obj<'py> {
        self.session.tape().object(self.this.py(), tensor)
    }

    fn operand(&self, tensor: TensorId) -> Operand {
        Operand::of(&self.session.tape(), tensor)
    }

    fn history(&self, tensor: TensorId) -> Result<Obj<'py>, Failure> {
        let object = self.object(tensor);
        Session::record(self.this, || object.getattr(intern!(object.py(), "grad_fn")))
    }

    fn shown(&self, id: TensorId) -> Result<Shown<'py>, Failure> {
        Ok(Shown { id, history: self.history(id)? })
    }

    fn add_result(&mut self, tensor: TensorId) -> Result<usize, Failure> {
        self.results.push(self.shown(tensor)?);
        let mut tape = self.session.tape();
        let value = tape.read_tensor(tensor);
        tape.draft().graph.results.push(value);
        let is_inference = tape.storage(tape.storage_of(tensor)).is_inference;
        if is_inference != self.session.called_in_inference {
            tape.draft().graph.inference.push((self.results.len() - 1, is_inference));
        }
        Ok(self.results.len() - 1)
    }

    /// The tensor whose history a view's gradient joins, if it gets one.
    fn tracked_base(&self, tensor: TensorId) -> Result<Option<TensorId>, Failure> {
        if self.history(tensor)?.is_none() {
            return Ok(None);
        }
        let root = self.root(tensor)?;
        Ok(Some(self.session.tape().find(&root).unwrap_or(tensor)))
    }

    /// The tensor that autograd takes this one to be a view of, or else itself.
    fn root(&self, tensor: TensorId) -> PyResult<Obj<'py>> {
        let object = self.object(tensor);
        Ok(stoker_torch::base_of(&object)?.unwrap_or(object))
    }

    /// Whether one of the outputs has a history, or one of the inputs a new one.
    fn has_backward(&self, outputs: impl Iterator<Item = TensorId>) -> Result<bool, Failure> {
        let before = |input: &Input| (input.stand_in, input.history.as_ptr());
        let inputs: Vec<_> = self.session.tape().draft().inputs.iter().map(before).collect();
        let none = self.this.py().None();
        for (tensor, before) in outputs.map(|tensor| (tensor, none.as_ptr())).chain(inputs) {
            if self.history(tensor)?.as_ptr() != before {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add_outputs(&mut self, storage: StorageId, tensors: &[TensorId], has_backward: bool) -> Result<(), Failure> {
        let symbols = &self.session.symbols;
        let (input, whole) = {
            let tape = self.session.tape();
            (tape.storage(storage).input, tape.storage(storage).whole)
        };
        let bases = tensors.iter().map(|&tensor| self.tracked_base(tensor)).collect::<Result<Vec<_>, _>>()?;
        // A lone view needs none of the rest of its base, unless a backward reads that or goes through it.
        let is_elsewhere = |base: TensorId| self.session.tape().storage_of(base) != storage;
        if let (None, &[only]) = (input, tensors)
            && bases[0].map_or(!has_backward, is_elsewhere)
            && layout::is_dense(symbols, &self.operand(only).ty)
        {
            let output = self.lone(only, bases[0].is_some())?;
            self.session.tape().draft().graph.outputs.push(output);
            return Ok(());
        }

        let is_whole = |tensor: &&TensorId| {
            let window = self.session.tape().window_of(**tensor);
            window == whole && self.root(**tensor).is_ok_and(|root| root.is(self.object(**tensor)))
        };
        let (owner, counter) = match (input, bases.iter().flatten().next().or_else(|| tensors.iter().find(is_whole))) {
            (Some(position), _) => {
                let stand_in = self.session.tape().draft().inputs[position].stand_in;
                (stand_in, stand_in)
            }
            (None, Some(&owner)) => (owner, owner),
            // A base that is made only now has a count of writes that no other stand-in shares.
            (None, None) => (self.session.stand_in(self.this.py(), whole)?.1, tensors[0]),
        };
        let (own, (whole, _)) = (self.operand(owner), self.session.tape().geometry(whole));
        let covers = own.ty == whole
            || layout::is_dense(symbols, &own.ty)
                && own.ty.dtype == whole.dtype
                && symbols.holds(eq(own.ty.numel(), layout::span(&whole)));
        if !covers || bases.iter().flatten().any(|&base| base != owner) {
            return unsupported("results that share memory but not their autograd history");
        }
        let base = if let Some(input) = input { Base::Input(input) } else { Base::Result(self.add_result(owner)?) };
        let mut kin = Kin { counters: vec![counter], shared_root: self.root(counter)?, detached: Vec::new() };
        for (&tensor, tracked_base) in tensors.iter().zip(bases) {
            let position = self.session.tape().draft().graph.outputs.len();
            let output = if tensor == owner {
                Output::Is(base)
            } else {
                if tracked_base.is_some() {
                    self.session.tape().note_tracked_use(tensor);
                    self.views.push(ShownView {
                        output: position,
                        view: self.shown(tensor)?,
                        base: self.shown(owner)?,
                    });
                }
                self.alias(tensor, position, base, tracked_base.is_some(), &mut kin)?
            };
            self.session.tape().draft().graph.outputs.push(output);
        }
        self.counters.insert(storage, kin.counters);
        Ok(())
    }

    /// An output with memory of its own. Only a later write with gradients shows whether it is a view.
    fn lone(&mut self, tensor: TensorId, tracked: bool) -> Result<Output, Failure> {
        let (base, object) = (Base::Result(self.add_result(tensor)?), self.object(tensor));
        if tracked || !self.session.called_with_grad || self.root(tensor)?.is(&object) {
            return Ok(Output::Is(base));
        }
        Ok(Output::Alias {
            base,
            ty: self.operand(tensor).ty,
            offset: Size::ZERO,
            tracked,
            claims_grad: false,
            counts_apart: false,
            root: Root::Shared,
            maker: stoker_torch::view_maker(&object)?,
            precedes_write: false,
        })
    }

    fn alias(
        &self,
        tensor: TensorId,
        position: usize,
        base: Base,
        tracked: bool,
        kin: &mut Kin<'py>,
    ) -> Result<Output, Failure> {
        let (Operand { ty, offset, .. }, object) = (self.operand(tensor), self.object(tensor));
        let claims_grad = !tracked && requires_grad(&object)?;
        let (own_root, version) = (self.root(tensor)?, unseen::version(&object)?);
        let storage = self.session.tape().storage_of(tensor);
        let written_before = self.session.tape().storage(storage).written_before;
        let precedes_write = !tracked && !claims_grad && version > Some(0) && Some(tensor) < written_before;
        let maker = stoker_torch::view_maker(&object)?;
        let alias = |offset, root, counts_apart| {
            Ok(Output::Alias {
                base,
                ty: ty.clone(),
                offset,
                tracked,
                claims_grad,
                counts_apart,
                root,
                maker,
                precedes_write,
            })
        };
        if let Some(&(_, first, output)) = kin.detached.iter().find(|(root, ..)| root.is(&own_root)) {
            let first = self.operand(first);
            if first.ty.dtype != ty.dtype {
                return unsupported("real and complex views of one detached tensor");
            }
            return alias(offset - first.offset, Root::Output(output), false);
        }
        // Autograd knows nothing of the views of an inference tensor, which has no version.
        let root = if tracked || claims_grad || version.is_none() {
            Root::Shared
        } else if own_root.is(&object) {
            Root::Itself
        } else if own_root.is(&kin.shared_root) {
            Root::Shared
        } else {
            Root::Hidden
        };
        if root != Root::Shared {
            kin.detached.push((own_root, tensor, position));
        }
        let counts_apart = match unseen::counted_by(self.this.py(), &self.session.tape(), tensor, &kin.counters)? {
            None => true,
            Some(0) => false,
            Some(_) => return unsupported("several results that are views of one `.data`"),
        };
        kin.counters.extend(counts_apart.then_some(tensor));
        alias(offset, root, counts_apart)
    }

    /// The inputs whose versions have moved, though neither their contents nor their own sizes have changed.
    fn touched_inputs(&self) -> PyResult<Vec<TensorId>> {
        let (tape, mut touched) = (self.session.tape(), Vec::new());
        for input in &tape.drafts[tape.segment].inputs {
            let is_unchanged = tape.storage(input.storage).version == 0 && !input.is_moved(&tape);
            if is_unchanged && unseen::version(&tape.object(self.this.py(), input.stand_in))? > Some(0) {
                touched.push(input.handle);
            }
        }
        Ok(touched)
    }

    /// See [`Segment::bypassed`].
    fn bypassed_inputs(&self, touched: &[TensorId]) -> PyResult<Vec<TensorId>> {
        let (py, tape, mut bypassed) = (self.this.py(), self.session.tape(), Vec::new());
        let Draft { inputs, graph, .. } = &tape.drafts[tape.segment];
        for (position, input) in inputs.iter().enumerate() {
            let written = graph.writes.iter().find_map(|write| match *write {
                Write::Tracked { input, result } if input == position => Some(result),
                _ => None,
            });
            let is_at_risk = input.has_stale_use
                || input.has_unseen_write
                || touched.contains(&input.handle)
                || written.is_some_and(|result| has_saving_root(graph, result))
                || written.is_some() && input.leaf.is_none() && may_have_sibling(py, &tape, input);
            let has_history = written.is_some() || !input.history.is_none(py);
            if graph.backward.is_some()
                && has_history
                && is_at_risk
                && unseen::version(&tape.object(py, input.stand_in))? > Some(0)
            {
                bypassed.push(input.handle);
            }
        }
        Ok(bypassed)
    }

    fn add_writes(&mut self) -> Result<(), Failure> {
        let count = self.session.tape().draft().inputs.len();
        for input in 0..count {
            let tape = self.session.tape();
            let own = &tape.drafts[tape.segment].inputs[input];
            let (stand_in, before, storage) = (own.stand_in, own.history.as_ptr(), tape.storage(own.storage));
            let (id, value, is_written) = (own.storage, storage.value, storage.version > 0);
            drop(tape);
            let history = self.history(stand_in)?;
            if is_written {
                let write = if history.as_ptr() == before {
                    Write::Direct {
                        input,
                        value,
                        counted: unseen::counted_writes(self.session, self.this.py(), id)? > 0,
                    }
                } else {
                    Write::Tracked { input, result: self.add_result(stand_in)? }
                };
                self.session.tape().draft().graph.writes.push(write);
            } else if history.as_ptr() != before && !history.is_none() {
                return unsupported("an input gets a new history without being written");
            }
        }
        Ok(())
    }
}
