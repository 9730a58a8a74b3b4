//! Gradients that the traced code itself asks for, and tensors that start or stop requiring them.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};

use super::Recorder;
use crate::arguments::Operand;
use crate::changing;
use crate::nested::Swaps;
use crate::segments::Tracking;
use crate::session::Session;
use crate::{Failure, Obj, history, unsupported};

impl Recorder {
    /// The interpreter's name for a stand-in, which for an input of this segment may be an earlier one.
    pub(super) fn handle_of<'py>(&self, object: &Obj<'py>) -> Obj<'py> {
        let tape = self.session.get().tape();
        let input = tape.find(object).and_then(|id| tape.input(id));
        input.map_or_else(|| object.clone(), |input| tape.object(object.py(), input.handle))
    }

    /// The segment in which a tensor was made, unless it came from outside the graphs.
    pub fn maker(&self, tensor: &Obj<'_>) -> Option<usize> {
        let tape = self.session.get().tape();
        let id = tape.find(tensor)?;
        let segment = tape.storage(tape.storage_of(id)).segment;
        tape.drafts[segment].inputs.iter().all(|input| input.stand_in != id).then_some(segment)
    }

    pub fn segment(&self) -> usize {
        self.session.get().tape().segment
    }

    /// The segment's inputs to which these tensors' histories lead, each with whether its own goes further back.
    pub fn gradient_ends<'py>(&self, tensors: &Bound<'py, PyTuple>) -> Result<Vec<(Obj<'py>, bool)>, Failure> {
        let (py, this) = (tensors.py(), self.session.bind(tensors.py()));
        let _prepared = this.get().prepare_thread(py)?;
        let (tensors, _) = self.current_arguments(tensors, None, &mut Swaps::new())?;
        let (mut histories, mut leaves) = (Vec::new(), Vec::new());
        for tensor in tensors.iter().filter(|tensor| this.get().torch.is_stand_in(tensor)) {
            let history = Session::record(this, || tensor.getattr(intern!(py, "grad_fn")))?;
            if history.is_none() { leaves.push(tensor) } else { histories.push(history) }
        }
        leaves.extend(history::leaves(histories)?);
        let tape = this.get().tape();
        let reached: rustc_hash::FxHashSet<_> = leaves.iter().filter_map(|leaf| tape.find(leaf)).collect();
        let inputs = tape.drafts[tape.segment].inputs.iter();
        let ends = inputs.filter(|input| input.leaf.is_some_and(|leaf| reached.contains(&leaf)));
        Ok(ends.map(|input| (tape.object(py, input.handle), input.leaf != Some(input.stand_in))).collect())
    }

    /// Runs autograd's engine now, so that the backward becomes part of the segment's forward. The arguments are the
    /// engine's first six.
    pub fn differentiate<'py>(&self, args: &Bound<'py, PyTuple>) -> Result<Obj<'py>, Failure> {
        let (py, this) = (args.py(), self.session.bind(args.py()));
        let session = this.get();
        let _prepared = session.prepare_thread(py)?;
        let (args, _) = self.current_arguments(args, None, &mut Swaps::new())?;
        let accumulates = PyBool::new(py, false).to_owned().into_any();
        let args = PyTuple::new(py, args.iter().chain([accumulates]).collect::<Vec<_>>())?;
        let _here = session.torch.switch(py, "_is_multithreading_enabled", "_set_multithreading_enabled", false)?;
        // The engine's nodes hold the hints of changing floats, and nothing puts the symbols back.
        let held: Vec<_> = session.tape().draft().origins.calls.iter().flat_map(changing::in_backward_of).collect();
        session.tape().changing = held;
        changing::settle(session)?;
        session.tape().draft().is_differentiated = true;
        session.tape().start_call();
        let first_node = session.tape().draft().graph.nodes.len();
        let found = Session::record(this, || session.torch.engine.bind(py).call_method1("run_backward", args))?;
        let mut tape = session.tape();
        let graph = &mut tape.draft().graph;
        graph.inner_backwards.push(first_node..graph.nodes.len());
        drop(tape);
        let found = found.extract::<Vec<Obj<'py>>>()?;
        Ok(PyTuple::new(py, found.iter().map(|gradient| self.handle_of(gradient)))?.into_any())
    }

    /// Notes that a tensor has been given a hook. One of the caller's may be a view, whatever its stand-in is.
    pub fn note_hook(&self, tensor: &Obj<'_>, is_callers: bool) {
        let mut tape = self.session.get().tape();
        if let Some(id) = tape.find(tensor).filter(|id| is_callers || tape.is_view(*id)) {
            // After a write, eager's gradients go round such a hook.
            tape.unwritable_views.push((id, "a write to a view that has a hook"));
        }
    }

    /// Makes a tensor of an earlier segment a leaf that does or does not require grad, as the script has just done.
    pub fn retrack(&self, tensor: &Obj<'_>, wanted: bool) -> Result<(), Failure> {
        let this = self.session.bind(tensor.py());
        let _prepared = this.get().prepare_thread(tensor.py())?;
        let handle = self.keep_apart(tensor)?.0;
        self.handles.borrow_mut().renew(this, handle, if wanted { Tracking::Leaf } else { Tracking::Untracked })
    }

    /// Makes a tensor of an earlier segment share the memory of another of its type, as the script has just done.
    pub fn share_memory(&self, tensor: &Obj<'_>, data: &Obj<'_>) -> Result<(), Failure> {
        let (handle, _) = self.keep_apart(tensor)?;
        let mut tape = self.session.get().tape();
        let family = tape.family_of(tape.find(data).ok_or_else(|| Failure::Fault("the data is no stand-in".into()))?);
        if tape.overlapping.contains(&family) {
            return unsupported("giving a tensor the memory of an input that overlaps another");
        }
        // Earlier views keep the old memory, but no harm comes of taking them for rivals.
        let own = tape.family_of(handle);
        tape.merge_families(&[family].into_iter().collect(), own);
        Ok(())
    }

    /// Guards that a tensor shares memory with no other of the caller's. Gives it, and a number for its memory.
    pub fn keep_apart(&self, tensor: &Obj<'_>) -> Result<(crate::TensorId, usize), Failure> {
        let mut tape = self.session.get().tape();
        let Some(id) = tape.find(tensor) else { return unsupported("this, on a tensor of a torch.func transform") };
        let family = tape.family_of(id);
        tape.written.insert(family);
        Ok((id, family.index()))
    }

    /// Whether two tensors have the same sizes, strides, dtype and device, whatever the symbols are.
    pub fn have_one_type(&self, left: &Obj<'_>, right: &Obj<'_>) -> bool {
        let tape = self.session.get().tape();
        let ty = |tensor| tape.find(tensor).map(|id| Operand::of(&tape, id).ty);
        ty(left).is_some() && ty(left) == ty(right)
    }
}
