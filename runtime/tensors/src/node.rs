//! The autograd node of one call.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};
use stoker_ir::Bindings;
use stoker_ir::graph::Base;
use stoker_ir::program::Saved;
use stoker_torch::{Obj, State, Torch};

use crate::Executable;
use crate::failure::Failure;
use crate::generators::Snapshot;
use crate::gradients::Gradients;
use crate::inner_results::InnerResults;
use crate::replay::{Originals, Replay};
use crate::views::{Layout, detach, tensor, version};

/// What autograd offers only as Python objects.
pub(crate) struct Autograd {
    attach: Py<PyAny>,
    keeps_graph: Py<PyAny>,
    pub saved_tensor_hooks: Py<PyAny>,
    pub unsafe_view: Py<PyAny>,
    pub is_watched: Py<PyAny>,
    pub warn_of_hidden_gradient: Py<PyAny>,
}

pub(crate) fn autograd(py: Python<'_>) -> PyResult<&'static Autograd> {
    static AUTOGRAD: PyOnceLock<Autograd> = PyOnceLock::new();
    AUTOGRAD.get_or_try_init(py, || {
        let torch = Torch::get(py)?;
        let native = torch.module(py).getattr("_C")?.getattr("_autograd")?;
        let skin = py.import("stoker._autograd")?;
        Ok(Autograd {
            attach: skin.getattr("attach")?.unbind(),
            is_watched: skin.getattr("is_watched")?.unbind(),
            warn_of_hidden_gradient: skin.getattr("warn_of_hidden_gradient")?.unbind(),
            keeps_graph: native.getattr("_get_current_graph_task_keep_graph")?.unbind(),
            saved_tensor_hooks: native.getattr("_top_saved_tensors_default_hooks")?.unbind(),
            unsafe_view: torch.operator(py, "aten._unsafe_view.default._op")?.unbind(),
        })
    })
}

/// Does the imports that linking needs.
pub fn preload(py: Python<'_>) -> PyResult<()> {
    autograd(py).map(drop)
}

pub(crate) fn already_freed() -> PyErr {
    PyRuntimeError::new_err(
        "Trying to backward through the graph a second time, after its saved tensors were freed. \
         Pass retain_graph=True to the earlier backward.",
    )
}

/// A saved tensor that outlives a backward, with its version then.
type Survivor = Option<(Py<PyAny>, i64)>;

/// What the node holds beside autograd's saved tensors. A backward lets go of it, unless the graph is retained.
struct Held {
    originals: Option<Originals>,
    /// Once autograd has freed the saved tensors, those that other results' gradients still need.
    survivors: Option<Vec<Survivor>>,
}

#[pyclass(frozen, module = "stoker")]
pub(crate) struct Node {
    executable: Arc<Executable>,
    bindings: Bindings,
    objects: Vec<Py<PyAny>>,
    /// The generators before the forward.
    random: Snapshot,
    inner_results: InnerResults,
    /// Locked only under the GIL, and never across a call into Python.
    held: Mutex<Held>,
}

/// Makes the results that require grad into outputs of a new node. `outputs` are the forward program's.
pub(crate) fn attach<'py>(
    py: Python<'py>,
    mut node: Node,
    inputs: &[Obj<'py>],
    outputs: &mut [Obj<'py>],
) -> PyResult<()> {
    let executable = node.executable.clone();
    let gradients = node_gradients(&executable);
    let _tracked = executable.torch.pristine();
    for &(output, base) in &gradients.saved_aliases {
        let base = match base {
            Base::Input(position) => &inputs[position],
            Base::Result(position) => &outputs[position],
        };
        outputs[output] = versioned_with(&outputs[output], base)?;
    }
    let saved = gradients.saved().iter().map(|saved| match *saved {
        Saved::Input(position) => &inputs[position],
        Saved::Output(position) => &outputs[position],
    });
    let originals = &node.held.get_mut().unwrap_or_else(PoisonError::into_inner).originals;
    let also_saved = originals.iter().flat_map(|originals| &originals.also_saved).map(|position| &inputs[*position]);
    let saved = PyTuple::new(py, saved.chain(also_saved).collect::<Vec<_>>())?;
    let results = PyTuple::new(py, gradients.results.iter().map(|position| &outputs[*position]))?;

    node.inner_results = InnerResults::of(&gradients.inner_results, outputs)?;
    let call = (node, saved, results).into_pyobject(py)?.into_any();
    let arguments = std::iter::once(&call).chain(gradients.inputs.iter().map(|position| &inputs[*position]));
    let attached = autograd(py)?.attach.bind(py).call1(PyTuple::new(py, arguments.collect::<Vec<_>>())?)?;
    for (position, result) in gradients.results.iter().zip(attached.cast_into::<PyTuple>()?) {
        outputs[*position] = result;
    }
    Ok(())
}

fn node_gradients(executable: &Executable) -> &Gradients {
    executable.gradients.as_ref().expect("only a graph with a backward has a node")
}

/// The window again, sharing the version counter of the tensor that it lies in, so that a write there is noticed.
fn versioned_with<'py>(window: &Obj<'py>, base: &Obj<'py>) -> PyResult<Obj<'py>> {
    let (found, owner) = (tensor(window)?, tensor(base)?);
    let (Some(dtype), Some(device)) = (found.dtype(), found.device()) else { return Ok(window.clone()) };
    if window.is(base) || found.storage_id() != owner.storage_id() {
        return Ok(window.clone());
    }
    let layout = Layout { dtype, device, sizes: found.sizes().to_vec(), strides: found.strides().to_vec() };
    detach(&layout.view_of(&detach(base)?, found.storage_offset() - owner.storage_offset())?)
}

impl Node {
    pub fn new(
        executable: Arc<Executable>,
        bindings: Bindings,
        objects: &[Obj<'_>],
        random: Snapshot,
        originals: Originals,
    ) -> Node {
        let objects = objects.iter().map(|object| object.clone().unbind()).collect();
        Node {
            executable,
            bindings,
            objects,
            random,
            inner_results: InnerResults::default(),
            held: Mutex::new(Held { originals: Some(originals), survivors: None }),
        }
    }

    fn held<T>(&self, read: impl FnOnce(&mut Held) -> T) -> T {
        read(&mut self.held.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs the version checks and the unpack hooks.
    fn unpack<'py>(&self, context: &Obj<'py>) -> PyResult<Vec<Option<Obj<'py>>>> {
        let py = context.py();
        let (survivors, saved_more) = self.held(|held| {
            let bind = |survivor: &Survivor| survivor.as_ref().map(|(tensor, then)| (tensor.bind(py).clone(), *then));
            let saved_more = held.originals.as_ref().is_some_and(|originals| !originals.also_saved.is_empty());
            (held.survivors.as_ref().map(|all| all.iter().map(bind).collect::<Vec<_>>()), saved_more)
        });
        if let Some(survivors) = survivors {
            let unchanged =
                |(tensor, then): (Obj<'py>, i64)| if version(&tensor)? == then { Ok(tensor) } else { Err(modified()) };
            return survivors.into_iter().map(|survivor| survivor.map(unchanged).transpose()).collect();
        }
        // With nothing saved a second backward works, as in eager.
        if node_gradients(&self.executable).saved().is_empty() && !saved_more {
            return Ok(Vec::new());
        }
        Ok(context.getattr(intern!(py, "saved_tensors"))?.cast_into::<PyTuple>()?.iter().map(Some).collect())
    }

    /// Frees the saved tensors now, so that each goes as soon as the program has done with it.
    fn release(&self, context: &Obj<'_>, saved: &[Option<Obj<'_>>], surviving: &[bool]) -> PyResult<()> {
        let py = context.py();
        if autograd(py)?.keeps_graph.call0(py)?.is_truthy(py)? {
            return Ok(());
        }
        // A result refers to its node, so holding it as it is would make a cycle.
        let keep = |tensor: &Obj<'_>| Ok((detach(tensor)?.unbind(), version(tensor)?));
        let survivors = saved
            .iter()
            .zip(surviving)
            .map(|(tensor, survives)| tensor.as_ref().filter(|_| *survives).map(keep).transpose());
        let survivors = surviving.contains(&true).then(|| survivors.collect::<PyResult<_>>()).transpose()?;
        drop(self.held(|held| std::mem::replace(held, Held { originals: None, survivors })));
        context.call_method0(intern!(py, "maybe_clear_saved_tensors")).map(drop)
    }

    /// The parameters, when none of their gradients is asked for, as in saliency maps and adversarial examples.
    ///
    /// A pruned backward runs unfused, which pays only where it leaves out large products. Otherwise autograd
    /// just drops what it did not ask for.
    fn unwanted(&self, context: &Obj<'_>) -> PyResult<Vec<usize>> {
        const WORTH_PRUNING: i64 = 32 << 20;
        let (py, torch, gradients) = (context.py(), self.executable.torch, node_gradients(&self.executable));
        let mut unwanted = Vec::new();
        if !torch.backward_is_selective() || gradients.product_work.eval(&self.bindings.ints) < WORTH_PRUNING {
            return Ok(unwanted);
        }
        let will_run =
            torch.module(py).getattr(intern!(py, "_C"))?.getattr(intern!(py, "_will_engine_execute_node"))?;
        for (input, edge) in gradients.inputs.iter().zip(context.getattr(intern!(py, "next_functions"))?.try_iter()?) {
            let next = edge?.get_item(0)?;
            let leaf = next.getattr_opt(intern!(py, "variable"))?;
            if leaf.is_some_and(|leaf| leaf.get_type().is(torch.parameter_type(py))) {
                // It raises for a leaf whose gradient `torch.autograd.grad` returns.
                if will_run.call1((next,)).and_then(|runs| runs.is_truthy()).unwrap_or(true) {
                    return Ok(Vec::new());
                }
                unwanted.push(*input);
            }
        }
        Ok(unwanted)
    }

    /// By the graph's inputs. `tangents` goes by its results.
    fn gradients<'py>(
        &self,
        context: &Obj<'py>,
        tangents: &[Option<Obj<'py>>],
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (py, gradients) = (context.py(), node_gradients(&self.executable));
        let unwanted = self.unwanted(context)?;
        let variant = gradients.variant(py, &tangents.iter().map(Option::is_some).collect::<Vec<_>>(), &unwanted)?;
        let objects: Vec<_> = self.objects.iter().map(|object| object.bind(py).clone()).collect();
        let mut saved = self.unpack(context)?;
        let compiled = |mut saved: Vec<_>| {
            saved.truncate(gradients.saved().len());
            gradients.run(py, &variant, saved, tangents, &objects, &mut self.bindings.clone())
        };

        let state = State::capture(py)?;
        let ordinary = tangents.iter().flatten().all(|tangent| tensor(tangent).is_ok_and(|found| !found.is_wrapper()));
        let originals = (state.grad_enabled() || !ordinary || !state.allows_plans())
            .then(|| self.held(|held| held.originals.as_ref().map(|originals| originals.clone_ref(py))));
        let replay =
            Replay { executable: &self.executable, objects: &objects, bindings: &self.bindings, random: &self.random };
        let replayed = match originals {
            None => None,
            Some(originals) => {
                match replay.forward(py, &originals.ok_or_else(already_freed)?, &saved) {
                    Ok(replayed) => Some(replayed),
                    // Only a dispatch mode wanted to watch, and the gradients do not depend on that.
                    Err(_) if ordinary && !state.grad_enabled() => None,
                    Err(error) => return Err(error.into()),
                }
            }
        };
        if let Some(replayed) = replayed {
            let found = replayed.backward(py, gradients, &variant, &unwanted, tangents, state.grad_enabled())?;
            if ordinary && state.allows_plans() {
                let recorded = || replay.recorded_gradients(py, &replayed, &unwanted, tangents);
                crate::replay::check_once(gradients, &found, || compiled(saved.clone()), recorded)?;
            }
            self.release(context, &saved, &variant.survivors)?;
            return Ok(found);
        }
        saved.truncate(gradients.saved().len());
        self.release(context, &saved, &variant.survivors)?;
        compiled(saved)
    }
}

pub(crate) fn modified() -> PyErr {
    PyRuntimeError::new_err("a tensor needed for gradient computation has been modified by an inplace operation")
}

#[pymethods]
impl Node {
    /// Takes a gradient or `None` for each output of the node, and returns one for each argument of `attach`.
    fn backward<'py>(&self, context: &Obj<'py>, arrived: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let (py, gradients) = (context.py(), node_gradients(&self.executable));
        let mut tangents = vec![None; self.executable.graph.results.len()];
        for (position, tangent) in gradients.results.iter().zip(arrived).filter(|(_, tangent)| !tangent.is_none()) {
            let sparse = tensor(&tangent)?.storage_id() == 0 && !tensor(&tangent)?.is_wrapper();
            tangents[*position] = Some(if sparse { tangent.call_method0("to_dense")? } else { tangent });
        }
        self.inner_results.warn_if_watched(py, &self.executable.graph, &tangents)?;
        let mut found = if tangents.iter().all(Option::is_none) {
            vec![None; self.executable.graph.inputs.len()]
        } else {
            self.gradients(context, &tangents).map_err(Failure::into_exception)?
        };
        let returned = std::iter::once(None).chain(gradients.inputs.iter().map(|position| found[*position].take()));
        PyTuple::new(py, returned.collect::<Vec<_>>())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.objects.iter().try_for_each(|object| visit.call(object))?;
        let Ok(held) = self.held.try_lock() else { return Ok(()) };
        held.originals.iter().flat_map(Originals::objects).try_for_each(|object| visit.call(object))
    }
}
