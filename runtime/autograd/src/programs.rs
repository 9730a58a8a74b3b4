//! The compiled backward of a part, for the gradients that arrive and those that are wanted.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::history::{Formula, Part};
use stoker_ir::program::{LoweredPart, Place, Program};
use stoker_ir::{Bindings, TensorType};
use stoker_torch::{Obj, Tensor};

use crate::PartOf;
use crate::kept::find;
use stoker_executor::Kernels;
use stoker_tensors::Failure;
use stoker_tensors::Inputs;
use stoker_tensors::aten::same_places;
use stoker_tensors::views::{Layout, tensor};
use stoker_tensors::{Schedule, malformed};

/// A model whose gradients are asked for in ever new combinations must not fill the memory.
const MOST_PRUNED: usize = 64;

/// What must be done to a program's output before autograd, which may keep it as a `.grad`, can have it.
enum Sharing {
    /// Eager gives both edges one tensor too.
    SameAs(usize),
    /// Copied if it overlaps one of these earlier outputs.
    MayOverlap(Vec<usize>),
    /// Copied unless it is this very tangent.
    InTangent(usize),
    InSaved,
}

pub(crate) struct Linked {
    pub formula: usize,
    pub schedule: Schedule,
    sharing: Vec<(usize, Sharing)>,
}

/// A program for only some edges, with those.
type Pruned = (Vec<bool>, Arc<Linked>);

pub(crate) struct Programs {
    /// By formula.
    pub whole: Vec<Arc<Linked>>,
    /// Locked only under the GIL, and never across a call into Python.
    pruned: Mutex<Vec<Pruned>>,
}

impl Linked {
    fn new(
        py: Python<'_>,
        (formula, recorded): (usize, &Formula),
        program: &Program,
        saved: usize,
        kernels: Kernels<'_>,
    ) -> PyResult<Linked> {
        let mut on_buffer = vec![Vec::new(); program.buffers.len()];
        let mut sharing = Vec::new();
        for (output, window) in program.outputs.iter().enumerate() {
            let Some(window) = window else { continue };
            let earlier: &mut Vec<usize> = &mut on_buffer[window.buffer.index()];
            let same = earlier.iter().find(|other| recorded.gradients[**other] == recorded.gradients[output]);
            sharing.extend(match (same, &program.buffers[window.buffer.index()].place) {
                (Some(other), _) => Some((output, Sharing::SameAs(*other))),
                (_, Place::Input(input)) => {
                    Some((output, input.checked_sub(saved).map_or(Sharing::InSaved, Sharing::InTangent)))
                }
                _ => (!earlier.is_empty()).then(|| (output, Sharing::MayOverlap(earlier.clone()))),
            });
            earlier.push(output);
        }
        Ok(Linked { formula, schedule: Schedule::link(py, program, kernels)?, sharing })
    }
}

impl Programs {
    pub fn link(py: Python<'_>, part: &Part, lowered: &LoweredPart, kernels: Kernels<'_>) -> PyResult<Programs> {
        if part.formulas().len() != lowered.programs.len() || lowered.saved.len() != lowered.restore.inputs.len() {
            return Err(malformed("a part and its programs do not fit"));
        }
        let linked = |(formula, program)| Linked::new(py, formula, program, lowered.saved.len(), kernels).map(Arc::new);
        let whole = part.formulas().iter().enumerate().zip(&lowered.programs).map(linked).collect::<PyResult<_>>()?;
        Ok(Programs { whole, pruned: Mutex::default() })
    }
}

impl PartOf<'_> {
    /// `None` if no formula was recorded for the outlets at which gradients have `arrived`. `wanted` goes by edge.
    pub fn program(&self, py: Python<'_>, arrived: &[bool], wanted: Option<&[bool]>) -> PyResult<Option<Arc<Linked>>> {
        let (formulas, Some(formula)) = (self.part.formulas(), self.part.formula_for(arrived)) else { return Ok(None) };
        let Programs { whole, pruned } = &self.linked.programs;
        let Some(wanted) = wanted else { return Ok(Some(whole[formula].clone())) };
        let pruned = || pruned.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = pruned().iter().find(|(own, known)| own == wanted && known.formula == formula) {
            return Ok(Some(known.clone()));
        }
        let kernels = self.executable.kernels();
        let program = self.lowered.programs[formula].for_outputs(wanted, kernels.kernels);
        let mut linked = Linked::new(py, (formula, &formulas[formula]), &program, self.lowered.saved.len(), kernels)?;
        linked.schedule.steps.identity = whole[formula].schedule.steps.identity;
        let (linked, mut pruned) = (Arc::new(linked), pruned());
        if pruned.len() < MOST_PRUNED {
            pruned.push((wanted.to_vec(), linked.clone()));
        }
        Ok(Some(linked))
    }

    /// The saved tensors, from the graph's inputs and the forward program's outputs.
    pub fn saved_among<'py>(&self, inputs: &[Obj<'py>], outputs: &[Obj<'py>]) -> Vec<Obj<'py>> {
        self.lowered.saved.iter().map(|saved| find(*saved, inputs, outputs).clone()).collect()
    }

    /// Tangents come with any strides or not at all, and saved-tensor hooks may change a layout.
    fn conform(&self, py: Python<'_>, ty: &TensorType, object: Option<&Obj<'_>>, symbols: &[i64]) -> PyResult<Tensor> {
        let torch = self.executable.torch;
        if let Some(found) = object.map(tensor).transpose()? {
            let (sizes, strides) = (found.sizes(), found.strides());
            let dim_fits = |dim: usize| {
                ty.sizes[dim].eval(symbols) == sizes[dim]
                    && same_places(&sizes[dim..=dim], &strides[dim..=dim], &[ty.strides[dim].eval(symbols)])
            };
            let same_kind =
                (found.dtype(), found.device(), sizes.len()) == (Some(ty.dtype), Some(ty.device), ty.sizes.len());
            if found.is_plain() && same_kind && (0..sizes.len()).all(dim_fits) {
                return Ok(found.to_owned(torch));
            }
        }
        let (_below, _recycling, layout) = (torch.below_autograd(), torch.recycling(), Layout::of(ty, symbols));
        let owned = |made: Obj<'_>| Ok(tensor(&made)?.to_owned(torch));
        match object {
            Some(object) => owned(layout.copy_of(object)?),
            None => owned(layout.empty(py)?.call_method0(intern!(py, "zero_"))?),
        }
    }

    /// Returns the gradient of each edge. `tangents` goes by outlet.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        program: &Linked,
        saved: Vec<Obj<'py>>,
        tangents: &[Option<Obj<'py>>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (formula, restore) = (&self.part.formulas()[program.formula], &self.lowered.restore);
        let mut inputs: Vec<Option<Tensor>> =
            std::iter::repeat_with(|| None).take(saved.len() + tangents.len()).collect();
        for &(_, position) in &program.schedule.steps.inputs {
            let (ty, object) = match position.checked_sub(saved.len()) {
                None => (restore.ty(restore.inputs[position]), Some(&saved[position])),
                Some(outlet) => {
                    let tangent = formula.tangents[outlet].ok_or_else(|| malformed("an absent tangent is read"))?;
                    (self.executable.graph.ty(tangent), tangents[outlet].as_ref())
                }
            };
            inputs[position] = Some(self.conform(py, ty, object, &bindings.ints)?);
        }
        drop(saved);
        let mut gradients = program.schedule.run(py, Inputs::Owned(inputs), objects, bindings, &mut true)?;
        for (output, sharing) in &program.sharing {
            gradients[*output] = self.unshared(&gradients, *output, sharing, tangents)?;
        }
        Ok(gradients)
    }

    fn unshared<'py>(
        &self,
        gradients: &[Option<Obj<'py>>],
        output: usize,
        sharing: &Sharing,
        tangents: &[Option<Obj<'py>>],
    ) -> PyResult<Option<Obj<'py>>> {
        let Some(gradient) = &gradients[output] else { return Ok(None) };
        let span = tensor(gradient)?.byte_span();
        let overlaps = |other: &Obj<'py>| {
            tensor(other)
                .map(|other| other.byte_span())
                .is_ok_and(|other| other.start < span.end && span.start < other.end)
        };
        let shared = match sharing {
            Sharing::SameAs(other) => return Ok(gradients[*other].clone()),
            Sharing::MayOverlap(others) => others.iter().filter_map(|other| gradients[*other].as_ref()).any(overlaps),
            Sharing::InTangent(outlet) => !tangents[*outlet].as_ref().is_some_and(|tangent| tangent.is(gradient)),
            Sharing::InSaved => true,
        };
        if !shared {
            return Ok(Some(gradient.clone()));
        }
        let (_below, _recycling) = (self.executable.torch.below_autograd(), self.executable.torch.recycling());
        gradient.call_method0(intern!(gradient.py(), "clone")).map(Some)
    }
}
