//! `torch.cond` and `torch.while_loop`. Each branch, test and body has graphs of its own, among which the script jumps.
//!
//! The models in `stoker._models.control` see to it that the values which meet at a label are new tensors of one type.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_ir::script::Var;

use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

/// What one side of a branch gives.
struct Side<'py> {
    results: Vec<Obj<'py>>,
    tracked: Vec<bool>,
    /// The tensors from before the branch that get gradients through it.
    sources: Vec<Obj<'py>>,
}

impl<'py> Tracer<'_, 'py> {
    /// Both sides take no arguments, and return lists of tensors.
    pub(super) fn either(
        &self,
        predicate: &Obj<'py>,
        sides: [&Obj<'py>; 2],
        operands: &Obj<'py>,
    ) -> PyResult<Obj<'py>> {
        let (otherwise, end, results) = (self.new_label(), self.new_label(), self.new_var());
        let mut sources = Vec::new();
        for operand in self.collect(operands)? {
            if self.grad_enabled()? && self.requires_grad(&operand)? {
                sources.push(operand);
            }
        }
        self.jump(otherwise, Some(predicate))?;
        let first = self.side(sides[0], results)?;
        self.jump(end, None)?;
        self.place(otherwise);
        let second = self.side(sides[1], results)?;
        self.place(end);
        self.require_same_types(&first.results, &second.results)?;

        let mut tracked: Vec<bool> = first.tracked.iter().zip(&second.tracked).map(|(a, b)| a | b).collect();
        for source in first.sources.iter().chain(&second.sources) {
            if !sources.iter().any(|known| known.is(source)) {
                sources.push(source.clone());
            }
        }
        let unreached = |side: &Side<'py>| {
            let others = sources.iter().filter(|source| !side.sources.iter().any(|own| own.is(*source)));
            self.tuple(&others.cloned().collect::<Vec<_>>())
        };
        let unreached = [unreached(&first)?, unreached(&second)?];
        // As in eager, the gradient of what only the other side uses is zero rather than absent.
        if unreached[0].is_truthy()? || unreached[1].is_truthy()? {
            let args = Args::of(&[&self.placeholder(results)?, predicate, &unreached[0], &unreached[1]]);
            self.assign_call(results, &Callee::Global("stoker._gradients", "tie"), &args)?;
            tracked = second.results.iter().map(|result| self.is_inexact(result)).collect::<PyResult<_>>()?;
        }
        self.end_graph()?;
        self.adopt_all(&first.results, &tracked, results)
    }

    fn side(&self, function: &Obj<'py>, var: Var) -> PyResult<Side<'py>> {
        self.end_graph()?;
        let first_segment = self.recorder.segment();
        self.enclosed(|| {
            let results = self.collect(&self.call(function, Args::default())?)?;
            self.assign_tuple(var, &results)?;
            let ends = self.recorded(self.recorder.gradient_ends(&PyTuple::new(self.py, &results)?))?;
            // After a call between graphs the history ends at tensors of this side's own.
            let is_whole = self.recorder.segment() == first_segment;
            let sources = ends.into_iter().map(|(end, _)| end).filter(|end| is_whole || self.origin(end).is_some());
            Ok(Side { tracked: self.which_require_grad(&results)?, sources: sources.collect(), results })
        })
    }

    /// `test` and `body` take a list like `start`.
    pub(super) fn repeat(&self, test: &Obj<'py>, body: &Obj<'py>, start: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (start, carried, end) = (self.collect(start)?, self.new_var(), self.new_label());
        let mut tracked = self.which_require_grad(&start)?;
        self.assign_tuple(carried, &start)?;
        // A turn after which more values require grad is followed by another version of the loop.
        loop {
            let head = self.new_label();
            self.place(head);
            self.end_graph()?;
            let next = self.enclosed(|| {
                let now = self.adopt_all(&start, &tracked, carried)?;
                self.jump(end, Some(&self.call(test, Args::of(&[&now]))?))?;
                self.end_graph()?;
                let next = self.collect(&self.call(body, Args::of(&[&now]))?)?;
                self.require_same_types(&start, &next)?;
                self.assign_tuple(carried, &next)?;
                self.which_require_grad(&next)
            })?;
            let next: Vec<bool> = next.iter().zip(&tracked).map(|(a, b)| a | b).collect();
            if next == tracked {
                self.jump(head, None)?;
                break;
            }
            tracked = next;
        }
        self.place(end);
        self.end_graph()?;
        self.adopt_all(&start, &tracked, carried)
    }

    fn which_require_grad(&self, tensors: &[Obj<'py>]) -> PyResult<Vec<bool>> {
        tensors.iter().map(|tensor| self.requires_grad(tensor)).collect()
    }

    fn require_same_types(&self, left: &[Obj<'py>], right: &[Obj<'py>]) -> PyResult<()> {
        if left.len() == right.len() && left.iter().zip(right).all(|(a, b)| self.recorder.have_one_type(a, b)) {
            return Ok(());
        }
        Err(self.unsupported(breaks::TENSOR_OPERATION, "the branches or turns give tensors of different layouts"))
    }

    fn adopt_all(&self, models: &[Obj<'py>], tracked: &[bool], var: Var) -> PyResult<Obj<'py>> {
        let adopt = |position: usize| self.adopt(&models[position], tracked[position], self.part_of(var, position));
        self.list(&(0..models.len()).map(adopt).collect::<PyResult<Vec<_>>>()?)
    }
}
