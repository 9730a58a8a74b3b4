//! Backward by running the forward again on ATen with autograd on, which gives eager's own formulas.
//!
//! This serves what a compiled backward cannot: `create_graph=True`, batched gradients and tensor subclasses.
//! It needs the forward's inputs as they were. Where one is gone the backward raises, and never guesses.

use std::sync::atomic::Ordering;

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::Bindings;
use stoker_torch::{Obj, Torch};

use crate::Executable;
use crate::executable::written_input;
use crate::failure::Failure;
use crate::generators::Snapshot;
use crate::gradients::{Gradients, Variant};
use crate::interpret::Interpreter;
use crate::node::{already_freed, autograd};
use crate::verify::{first_mismatch, replay_noise};
use crate::views::{detach, tensor, version};

/// Inputs that the forward overwrites are copied up to this size, which covers the statistics of norms.
const LARGEST_COPY: usize = 64 << 10;

/// How to get an input back.
enum Original {
    /// By position among the node's saved tensors.
    Saved(usize),
    /// Good while `watched` has this version.
    Held {
        tensor: Py<PyAny>,
        watched: Py<PyAny>,
        version: Option<i64>,
    },
    Overwritten,
}

pub(crate) struct Originals {
    inputs: Vec<Original>,
    /// Inputs that are saved for this alone, after the backward's own tensors.
    pub also_saved: Vec<usize>,
}

fn held(tensor: &Obj<'_>, watched: &Obj<'_>) -> PyResult<Original> {
    let version = (!crate::views::tensor(watched)?.is_inference()).then(|| version(watched)).transpose()?;
    Ok(Original::Held { tensor: tensor.clone().unbind(), watched: watched.clone().unbind(), version })
}

impl Originals {
    pub fn keep(executable: &Executable, gradients: &Gradients, inputs: &[Obj<'_>]) -> PyResult<Originals> {
        let _tracked = executable.torch.pristine();
        let mut originals = Originals { inputs: Vec::with_capacity(inputs.len()), also_saved: Vec::new() };
        let mut written = vec![false; inputs.len()];
        executable.graph.writes.iter().for_each(|write| written[written_input(write)] = true);
        for (position, input) in inputs.iter().enumerate() {
            let (py, found) = (input.py(), tensor(input)?);
            let original = if written[position] && found.byte_span().len() > LARGEST_COPY {
                Original::Overwritten
            } else if written[position] {
                let copy = input.call_method0(intern!(py, "clone"))?;
                held(&copy, &copy)?
            } else if let Some(saved) = gradients.saved_inputs[position] {
                Original::Saved(saved)
            } else if found.requires_grad() && input.getattr(intern!(py, "is_leaf"))?.is_truthy()? {
                held(input, input)?
            } else if !found.is_inference() && !autograd(py)?.saved_tensor_hooks.call1(py, (false,))?.is_none(py) {
                // Checkpointing and offloading save memory only if they see all that the node holds.
                originals.also_saved.push(position);
                Original::Saved(gradients.saved().len() + originals.also_saved.len() - 1)
            } else if found.requires_grad() {
                // After `x += f(x)` the input itself would lead back to this node, in a cycle that nothing collects.
                held(&autograd(py)?.unsafe_view.bind(py).call1((input, found.sizes()))?, &detach(input)?)?
            } else {
                let alias = detach(input)?;
                held(&alias, &alias)?
            };
            originals.inputs.push(original);
        }
        Ok(originals)
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Originals {
        let inputs = self.inputs.iter().map(|original| match original {
            Original::Saved(position) => Original::Saved(*position),
            Original::Held { tensor, watched, version } => {
                Original::Held { tensor: tensor.clone_ref(py), watched: watched.clone_ref(py), version: *version }
            }
            Original::Overwritten => Original::Overwritten,
        });
        Originals { inputs: inputs.collect(), also_saved: self.also_saved.clone() }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let pairs = self.inputs.iter().filter_map(|original| match original {
            Original::Held { tensor, watched, .. } => Some([tensor, watched]),
            Original::Saved(_) | Original::Overwritten => None,
        });
        pairs.flatten()
    }
}

/// A reshape makes up strides for dims of size 1, and on some of those ATen's batch norm gives wrong gradients.
fn with_strides_of<'py>(object: &Obj<'py>, model: &Obj<'py>) -> PyResult<Obj<'py>> {
    let model = tensor(model)?;
    if tensor(object)?.strides() == model.strides() {
        return Ok(object.clone());
    }
    object.call_method1("as_strided", (model.sizes(), model.strides()))
}

fn cannot_replay(reason: &str) -> PyErr {
    PyRuntimeError::new_err(format!(
        "stoker cannot run this backward with create_graph=True or with batched or subclass gradients: {reason}. \
         Call this part of the model without compiling it."
    ))
}

/// One call of a graph, to be run again.
pub(crate) struct Replay<'a, 'py> {
    pub executable: &'a Executable,
    pub objects: &'a [Obj<'py>],
    pub bindings: &'a Bindings,
    pub random: &'a Snapshot,
}

/// The inputs and results of a forward that autograd has recorded.
pub(crate) struct Replayed<'py> {
    inputs: Vec<Obj<'py>>,
    results: Vec<Obj<'py>>,
}

impl<'py> Replay<'_, 'py> {
    pub fn forward(
        &self,
        py: Python<'py>,
        originals: &Originals,
        saved: &[Option<Obj<'py>>],
    ) -> PyResult<Replayed<'py>> {
        if self.executable.has_effects {
            return Err(cannot_replay("it would have to call a custom operator or a collective a second time"));
        }
        if self.executable.graph.has_hidden_write {
            return Err(cannot_replay("its forward writes to a tensor that requires grad through .data or .detach()"));
        }
        let _pristine = self.executable.torch.pristine();
        let recover = |original: &Original| {
            let input = match original {
                Original::Saved(position) => saved.get(*position).cloned().flatten().ok_or_else(already_freed)?,
                Original::Held { watched, version: Some(then), .. } if version(watched.bind(py))? != *then => {
                    return Err(cannot_replay("an input was modified by an inplace operation after the forward"));
                }
                Original::Held { tensor, watched, .. } => with_strides_of(tensor.bind(py), watched.bind(py))?,
                Original::Overwritten => return Err(cannot_replay("the forward overwrote a large input")),
            };
            // A view of its own stops the gradient here: short of the user's hooks, and of paths between inputs.
            input.get_item(py.Ellipsis())
        };
        let inputs = originals.inputs.iter().map(recover).collect::<PyResult<Vec<_>>>()?;
        let mut bindings = self.bindings.clone();
        let mut interpreter = Interpreter::new(py, self.executable, self.objects, &mut bindings);
        let results = self.random.rewound(py, || interpreter.run(&inputs))??;
        Ok(Replayed { inputs, results })
    }

    /// The first derivatives as they were recorded, from the very values that the replay has.
    pub fn recorded_gradients(
        &self,
        py: Python<'py>,
        replayed: &Replayed<'py>,
        unwanted: &[usize],
        tangents: &[Option<Obj<'py>>],
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let (_below, mut bindings) = (self.executable.torch.below_autograd(), self.bindings.clone());
        let mut interpreter = Interpreter::new(py, self.executable, self.objects, &mut bindings);
        let mut found = self.random.rewound(py, || interpreter.gradients(&replayed.inputs, tangents))??;
        unwanted.iter().for_each(|input| found[*input] = None);
        Ok(found)
    }
}

impl<'py> Replayed<'py> {
    /// By the graph's inputs. `tangents` goes by its results.
    pub fn backward(
        &self,
        py: Python<'py>,
        gradients: &Gradients,
        variant: &Variant,
        unwanted: &[usize],
        tangents: &[Option<Obj<'py>>],
        create_graph: bool,
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let tracked = |object: &Obj<'py>| tensor(object).is_ok_and(|found| found.requires_grad());
        let arrived = self.results.iter().zip(tangents).filter(|(result, _)| tracked(result));
        let (roots, seeds): (Vec<_>, Vec<_>) =
            arrived.filter_map(|(result, seed)| Some((result, seed.as_ref()?))).unzip();
        let wanted: Vec<usize> = gradients
            .inputs
            .iter()
            .copied()
            .filter(|input| tracked(&self.inputs[*input]) && !unwanted.contains(input))
            .collect();
        let mut found = vec![None; self.inputs.len()];
        if !roots.is_empty() && !wanted.is_empty() {
            // `torch.autograd.grad` would import sympy.
            let engine =
                Torch::get(py)?.module(py).getattr("autograd")?.getattr("Variable")?.getattr("_execution_engine")?;
            let options = PyDict::new(py);
            options.set_item("allow_unreachable", true)?;
            options.set_item("accumulate_grad", false)?;
            let leaves = PyTuple::new(py, wanted.iter().map(|input| &self.inputs[*input]))?;
            let arguments = (PyTuple::new(py, roots)?, PyTuple::new(py, seeds)?, create_graph, create_graph, leaves);
            let returned = engine.call_method("run_backward", arguments, Some(&options))?.cast_into::<PyTuple>()?;
            for (&input, gradient) in wanted.iter().zip(returned) {
                found[input] = Some(gradient).filter(|gradient| !gradient.is_none());
            }
        }
        // A comparison in place has a gradient of zeros, and the one that is replayed for it has none.
        for input in wanted {
            if found[input].is_none() && variant.schedule.outputs[input].is_some() {
                found[input] = Some(Torch::get(py)?.module(py).call_method1("zeros_like", (&self.inputs[input],))?);
            }
        }
        Ok(found)
    }
}

/// A graph holds values, not history. If a replay differentiates something else than eager did, as for an
/// operator with a formula of its own, the first derivatives differ too, which this catches.
///
/// Rounding can put a compiled value across a threshold such as ReLU's, so the slower `recorded` has the last word.
pub(crate) fn check_once<'py>(
    gradients: &Gradients,
    replayed: &[Option<Obj<'py>>],
    compiled: impl FnOnce() -> Result<Vec<Option<Obj<'py>>>, Failure>,
    recorded: impl FnOnce() -> PyResult<Vec<Option<Obj<'py>>>>,
) -> Result<(), Failure> {
    if !gradients.replay_checked.load(Ordering::Relaxed) {
        let noise = Python::attach(|py| replay_noise(py, gradients.graph()))?;
        let differs = |other: Vec<_>| first_mismatch(replayed, &other, noise).map(|input| input.is_some());
        if differs(compiled()?)? && (gradients.has_effects() || differs(recorded()?)?) {
            return Err(cannot_replay("running its forward again gives other gradients").into());
        }
        gradients.replay_checked.store(true, Ordering::Relaxed);
    }
    Ok(())
}
