//! Closes a segment: its outputs, its writes and its backward.

use std::collections::BTreeMap;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashSet;
use stoker_ir::graph::{Arg, Backward, Base, Output, Write};

use crate::arguments::{Operand, requires_grad};
use crate::numbers::eq;
use crate::reach::Histories;
use crate::session::Session;
use crate::tape::{StorageId, pure};
use crate::{Failure, Obj, Segment, TensorId, layout, unseen, unsupported};

struct Closer<'a, 'py> {
    this: &'a Bound<'py, Session>,
    session: &'a Session,
    /// The stand-ins behind the graph's results.
    results: Vec<Obj<'py>>,
}

/// Closes the tape's current segment, with those of the `needed` tensors that it made as outputs. Its graph still
/// has every input, used or not.
pub fn close(this: &Bound<'_, Session>, needed: &FxHashSet<TensorId>) -> Result<Segment, Failure> {
    let session = this.get();
    let mut closer = Closer { this, session, results: Vec::new() };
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
    let mut outputs = Vec::new();
    for (storage, mut tensors) in by_storage {
        tensors.sort();
        closer.add_outputs(storage, &tensors)?;
        outputs.extend(tensors);
    }
    closer.add_writes()?;
    unseen::note_hidden_writes(session, this.py())?;

    let histories = outputs.iter().map(|&tensor| closer.history(tensor)).collect::<Result<Vec<_>, _>>()?;
    let spent = outputs.iter().zip(closer.spent(&histories)?).filter_map(|(tensor, spent)| spent.then_some(*tensor));
    let spent = spent.collect();
    closer.add_backward()?;

    let mut draft = std::mem::take(session.tape().draft());
    let tape = session.tape();
    let moved = draft.inputs.iter().filter(|input| tape.window_of(input.stand_in) != tape.storage(input.storage).whole);
    let restrided = moved.map(|input| (input.handle, Operand::of(&tape, input.stand_in).ty)).collect();
    draft.graph.inputs = draft.inputs.iter().map(|input| input.value).collect();
    let inputs = draft.inputs.iter().map(|input| input.handle).collect();
    Ok(Segment { graph: draft.graph, inputs, objects: draft.objects, outputs, restrided, spent })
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

    fn spent(&self, histories: &[Obj<'py>]) -> Result<Vec<bool>, Failure> {
        if !self.session.tape().draft().is_differentiated {
            return Ok(vec![false; histories.len()]);
        }
        Session::record(self.this, || Ok(Histories::of(histories)?.spent()))
    }

    fn add_result(&mut self, tensor: TensorId) -> usize {
        self.results.push(self.object(tensor));
        let mut tape = self.session.tape();
        let value = tape.read_tensor(tensor);
        tape.draft().graph.results.push(value);
        let is_inference = tape.storage(tape.storage_of(tensor)).is_inference;
        if is_inference != self.session.called_in_inference {
            tape.draft().graph.inference.push((self.results.len() - 1, is_inference));
        }
        self.results.len() - 1
    }

    /// The tensor whose history a view's gradient joins, if it gets one.
    fn tracked_base(&self, tensor: TensorId) -> Result<Option<TensorId>, Failure> {
        if self.history(tensor)?.is_none() {
            return Ok(None);
        }
        let base = self.object(tensor).getattr(intern!(self.this.py(), "_base"))?;
        Ok(Some(self.session.tape().find(&base).unwrap_or(tensor)))
    }

    fn add_outputs(&mut self, storage: StorageId, tensors: &[TensorId]) -> Result<(), Failure> {
        let symbols = &self.session.symbols;
        let (input, whole) = {
            let tape = self.session.tape();
            (tape.storage(storage).input, tape.storage(storage).whole)
        };
        if let (None, &[only]) = (input, tensors)
            && !self.session.tape().hooked_views.contains(&only)
            && layout::is_dense(symbols, &self.operand(only).ty)
        {
            let output = Output::Is(Base::Result(self.add_result(only)));
            self.session.tape().draft().graph.outputs.push(output);
            return Ok(());
        }

        let bases = tensors.iter().map(|&tensor| self.tracked_base(tensor)).collect::<Result<Vec<_>, _>>()?;
        let is_whole = |tensor: &&TensorId| self.session.tape().window_of(**tensor) == whole;
        let owner = match (input, bases.iter().flatten().next().or_else(|| tensors.iter().find(is_whole))) {
            (Some(position), _) => self.session.tape().draft().inputs[position].stand_in,
            (None, Some(&owner)) => owner,
            (None, None) => self.session.stand_in(self.this.py(), whole)?.1,
        };
        let (own, (whole, _)) = (self.operand(owner), self.session.tape().geometry(whole));
        let covers = own.ty == whole
            || layout::is_dense(symbols, &own.ty)
                && own.ty.dtype == whole.dtype
                && symbols.holds(eq(own.ty.numel(), layout::span(&whole)));
        if !covers || bases.iter().flatten().any(|&base| base != owner) {
            return unsupported("results that share memory but not their autograd history");
        }
        let base = input.map_or_else(|| Base::Result(self.add_result(owner)), Base::Input);
        for (&tensor, tracked_base) in tensors.iter().zip(bases) {
            let (Operand { ty, offset, .. }, tracked) = (self.operand(tensor), tracked_base.is_some());
            let claims_grad = !tracked && requires_grad(&self.object(tensor))?;
            let output = if tensor == owner {
                Output::Is(base)
            } else {
                Output::Alias { base, ty, offset, tracked, claims_grad }
            };
            self.session.tape().draft().graph.outputs.push(output);
        }
        Ok(())
    }

    fn add_writes(&mut self) -> Result<(), Failure> {
        let count = self.session.tape().draft().inputs.len();
        for input in 0..count {
            let tape = self.session.tape();
            let own = &tape.drafts[tape.segment].inputs[input];
            let (stand_in, before, storage) = (own.stand_in, own.history.as_ptr(), tape.storage(own.storage));
            let (id, value, is_written) = (own.storage, storage.value, storage.version > 0);
            drop(tape);
            if is_written {
                let write = if self.history(stand_in)?.as_ptr() == before {
                    Write::Direct {
                        input,
                        value,
                        counted: unseen::counted_writes(self.session, self.this.py(), id)? > 0,
                    }
                } else {
                    Write::Tracked { input, result: self.add_result(stand_in) }
                };
                self.session.tape().draft().graph.writes.push(write);
            }
        }
        Ok(())
    }

    fn add_backward(&mut self) -> Result<(), Failure> {
        let (py, session) = (self.this.py(), self.session);
        session.tape().flush_assertions();
        let (mut roots, mut seeds, mut tangents) = (Vec::new(), Vec::new(), Vec::new());
        let mut histories = Vec::new();
        for result in &self.results {
            // A view made with autograd off claims to require grad, but leads nowhere.
            histories.push(Session::record(self.this, || result.getattr(intern!(py, "grad_fn")))?);
        }
        for (position, (result, is_spent)) in self.results.iter().zip(self.spent(&histories)?).enumerate() {
            if is_spent {
                histories[position] = py.None().into_bound(py);
            }
            if histories[position].is_none() {
                tangents.push(None);
                continue;
            }
            let ty = {
                let mut tape = session.tape();
                let graph = &tape.draft().graph;
                graph.ty(graph.results[position]).clone()
            };
            let (seed, _, value) = session.placeholder(py, ty)?;
            roots.push(result);
            seeds.push(seed);
            tangents.push(Some(value));
        }
        let leaves: Vec<Option<TensorId>> = session.tape().draft().inputs.iter().map(|input| input.leaf).collect();
        let ends: Vec<Obj<'py>> = leaves.iter().flatten().map(|&leaf| self.object(leaf)).collect();
        if roots.is_empty() {
            return Ok(());
        }
        if ends.is_empty() || !ends.iter().map(requires_grad).collect::<PyResult<Vec<_>>>()?.iter().all(|wants| *wants)
        {
            return unsupported("a tensor that starts or stops requiring grad inside the graph");
        }

        let objects: Vec<_> = leaves.iter().map(|leaf| leaf.map(|leaf| self.object(leaf))).collect();
        let sources = Histories::of(&histories)?.sources(&objects);

        let first_node = session.tape().draft().graph.nodes.len();
        let args =
            (PyTuple::new(py, roots)?, PyTuple::new(py, seeds)?, false, false, PyTuple::new(py, ends)?, true, false);
        session.tape().in_backward = true;
        let found = {
            let _plain = session.torch.with_grad(false);
            let _here = session.torch.switch(py, "_is_multithreading_enabled", "_set_multithreading_enabled", false)?;
            Session::record(self.this, || session.torch.engine.bind(py).call_method1("run_backward", args))
        };
        session.tape().in_backward = false;
        let found = found.map_err(|failure| match failure {
            Failure::Fault(_) => failure,
            // Eager would raise only once the backward is asked for.
            _ => Failure::Unsupported(format!("the backward cannot be recorded: {failure}")),
        })?;

        let mut found = found.extract::<Vec<Obj<'py>>>()?.into_iter();
        let mut tape = session.tape();
        let mut gradients = Vec::new();
        for leaf in leaves {
            let gradient = leaf.and_then(|_| found.next()).filter(|gradient| !gradient.is_none());
            let Some(gradient) = gradient else {
                gradients.push(None);
                continue;
            };
            let Some(tensor) = tape.find(&gradient) else { return unsupported("a gradient that is a constant") };
            let (mut value, ty) = (tape.read_tensor(tensor), Operand::of(&tape, tensor).ty);
            if !layout::is_dense(&session.symbols, &ty) {
                let ty = layout::like(&session.symbols, &ty);
                value = tape.emit_one(pure("aten.clone.default"), vec![Arg::Tensor(value), Arg::None], ty);
            }
            gradients.push(Some(value));
        }
        tape.flush_assertions();
        tape.draft().graph.backward = Some(Backward { first_node, tangents, gradients, sources });
        Ok(())
    }
}
