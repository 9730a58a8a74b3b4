//! The calls of torch that a stretch of code makes, kept to tell whether a second run of it makes the same.

use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice, PyTuple};
use rustc_hash::FxHashMap;
use stoker_record::{Symbolic, TensorId};

use crate::Obj;
use crate::outside::rereads::is_same;
use crate::tracer::{Args, Tracer};

pub struct Transcript<'py> {
    /// Stand-ins from this one on were made or first seen during the run.
    first_tensor: TensorId,
    /// Each callee, and then its arguments with sequences laid out flat.
    words: Vec<Obj<'py>>,
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn with_transcript<T>(&self, run: impl FnOnce() -> T) -> (T, Transcript<'py>) {
        let first_tensor = self.recorder.next_tensor();
        self.torch.transcript.replace(Some(Vec::new()));
        let result = run();
        (result, Transcript { first_tensor, words: self.torch.transcript.take().unwrap_or_default() })
    }

    /// `args` are as torch gets them.
    pub(super) fn transcribe(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<()> {
        let Some(words) = &mut *self.torch.transcript.borrow_mut() else { return Ok(()) };
        words.push(callee.clone());
        words.extend(args.keywords.iter().map(|(name, _)| self.text(name)));
        let mut waiting: Vec<Obj<'py>> = args.values().cloned().collect();
        while let Some(value) = waiting.pop() {
            if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
                words.push(value.len()?.into_pyobject(self.py)?.into_any());
                waiting.extend(value.extract::<Vec<Obj<'py>>>()?);
            } else if value.is_instance_of::<PySlice>() {
                waiting.extend([value.getattr("start")?, value.getattr("stop")?, value.getattr("step")?]);
            } else {
                words.push(value);
            }
        }
        Ok(())
    }

    /// Whether they differ only in the tensors that each run has made for itself.
    pub(super) fn are_alike(&self, first: &Transcript<'py>, second: &Transcript<'py>) -> bool {
        let (mut twins, mut originals) = (FxHashMap::default(), FxHashMap::default());
        let is_alike = |(left, right): (&Obj<'py>, &Obj<'py>)| {
            let is_made_here = || self.origin(left).is_none() && self.origin(right).is_none();
            match (self.recorder.symbolic(left), self.recorder.symbolic(right)) {
                (Some(Symbolic::Tensor(left)), Some(Symbolic::Tensor(right))) if left != right => {
                    let is_own = left >= first.first_tensor && right >= second.first_tensor && is_made_here();
                    is_own
                        && *twins.entry(left).or_insert(right) == right
                        && *originals.entry(right).or_insert(left) == left
                }
                (None, None) => is_same(left, right),
                (left, right) => left == right,
            }
        };
        first.words.len() == second.words.len() && first.words.iter().zip(&second.words).all(is_alike)
    }
}
