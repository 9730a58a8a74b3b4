//! Runs a graph for a call ([`Executable`]), and gives its results their history: a node for each part of [`Backward`].
//!
//! `node` is what autograd calls, `kept` what a node holds until then, `programs` its compiled backward, and `unfold`
//! the way round that for second derivatives.

mod closeness;
mod executable;
mod kept;
mod node;
mod programs;
mod unfold;
mod verify;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use stoker_ir::graph::Write;
use stoker_ir::history::{Backward, Edge, Kind, Part};
use stoker_ir::program::{Lowered, LoweredPart};
use stoker_ir::{Bindings, TensorType};
use stoker_torch::{Obj, Tensor, Torch};

pub use self::executable::Executable;
use crate::kept::Keeping;
use crate::node::Node;
pub(crate) use crate::programs::Programs;
use crate::unfold::Calls;
use stoker_executor::Kernels;
use stoker_tensors::Failure;
use stoker_tensors::views::{Layout, copy_into, tensor};
use stoker_tensors::{has_saved_tensor_hooks, malformed};

/// What autograd offers only as Python objects.
struct Autograd {
    skin: Py<PyModule>,
    attach: Py<PyAny>,
    keeps_graph: Py<PyAny>,
    current_task: Py<PyAny>,
    will_run: Py<PyAny>,
}

fn autograd(py: Python<'_>) -> PyResult<&'static Autograd> {
    static AUTOGRAD: PyOnceLock<Autograd> = PyOnceLock::new();
    AUTOGRAD.get_or_try_init(py, || {
        let native = Torch::get(py)?.module(py).getattr("_C")?;
        let (engine, skin) = (native.getattr("_autograd")?, py.import("stoker._autograd")?);
        Ok(Autograd {
            attach: skin.getattr("attach")?.unbind(),
            keeps_graph: engine.getattr("_get_current_graph_task_keep_graph")?.unbind(),
            current_task: native.getattr("_current_graph_task_id")?.unbind(),
            will_run: native.getattr("_will_engine_execute_node")?.unbind(),
            skin: skin.unbind(),
        })
    })
}

/// Does the imports that linking needs.
pub fn preload(py: Python<'_>) -> PyResult<()> {
    autograd(py).map(drop)
}

/// A part, linked for this process.
pub(crate) struct LinkedPart {
    pub programs: Programs,
    keeping: Keeping,
    calls: Calls,
}

pub(crate) fn link(
    py: Python<'_>,
    graph: &stoker_ir::graph::Graph,
    lowered: &Lowered,
    kernels: Kernels<'_>,
) -> PyResult<Vec<LinkedPart>> {
    let Some(backward) = &graph.backward else { return Ok(Vec::new()) };
    if backward.parts.len() != lowered.parts.len() {
        return Err(malformed("a history and its programs have different parts"));
    }
    preload(py)?;
    let linked = |(position, keeping): (usize, Keeping)| {
        let programs = Programs::link(py, &backward.parts[position], &lowered.parts[position], kernels)?;
        Ok(LinkedPart { programs, keeping, calls: Calls::default() })
    };
    Keeping::of_each_part(graph, backward, lowered).into_iter().enumerate().map(linked).collect()
}

/// One part of an executable, in all its forms.
#[derive(Clone, Copy)]
pub(crate) struct PartOf<'a> {
    pub executable: &'a Executable,
    pub part: &'a Part,
    pub lowered: &'a LoweredPart,
    pub linked: &'a LinkedPart,
}

impl Executable {
    pub(crate) fn part(&self, position: usize) -> PartOf<'_> {
        let part = &self.graph.backward.as_ref().expect("only a graph with a history has parts").parts[position];
        PartOf { executable: self, part, lowered: &self.lowered.parts[position], linked: &self.parts[position] }
    }
}

/// What the nodes of one call share.
struct Call {
    executable: Arc<Executable>,
    bindings: Bindings,
}

/// A tensor of this size with next to no memory. Autograd looks only at its size, dtype and device.
fn token<'py>(py: Python<'py>, torch: &'static Torch, ty: &TensorType, symbols: &[i64]) -> PyResult<Obj<'py>> {
    let Layout { dtype, device, sizes, .. } = Layout::of(ty, symbols);
    let made = Tensor::empty(torch, dtype, device, &sizes, &vec![0; sizes.len()]);
    made.ok_or_else(|| Failure::no_room_on(device).into_exception())?.to_python(py)
}

/// Puts an input's new contents in its own memory. Eager's nodes read that, and so see a later write through `.data`.
fn move_into(input: &Obj<'_>, contents: &Obj<'_>) -> PyResult<()> {
    let data = pyo3::intern!(input.py(), "data");
    if tensor(input)?.strides() == tensor(contents)?.strides() {
        let memory = input.getattr(data)?;
        copy_into(&memory, contents)?;
        contents.setattr(data, memory)?;
    }
    Ok(())
}

/// Makes the nodes, and the writes that belong to the inputs' histories. `outputs` are the forward program's.
/// Gives the tensors of [`Backward::views`], each with its position among the graph's outputs.
pub(crate) fn attach<'py>(
    py: Python<'py>,
    executable: &Arc<Executable>,
    backward: &Backward,
    (inputs, objects, outputs): (&[Obj<'py>], &[Obj<'py>], &[Obj<'py>]),
    bindings: &Bindings,
) -> PyResult<Vec<(usize, Obj<'py>)>> {
    let (torch, _tracked) = (executable.torch, executable.torch.pristine());
    let call = Arc::new(Call { executable: executable.clone(), bindings: bindings.clone() });
    let has_hooks = has_saved_tensor_hooks(py)?;
    let tracked_writes = || {
        executable.graph.writes.iter().filter_map(|write| match *write {
            Write::Tracked { input, result } => Some((input, result)),
            Write::Direct { .. } => None,
        })
    };
    // A part that read an input before it was written may be attached after the write.
    let mut as_they_were = std::borrow::Cow::Borrowed(inputs);
    for (input, _) in tracked_writes() {
        if tensor(&inputs[input])?.requires_grad() {
            as_they_were.to_mut()[input] = torch.with_history(&inputs[input], &torch.history_of(&inputs[input])?)?;
        }
    }

    let (mut made, mut nodes) = (Vec::<Vec<Obj<'py>>>::with_capacity(backward.parts.len()), Vec::new());
    for (position, part) in backward.parts.iter().enumerate() {
        let of = executable.part(position);
        let ends = part.edges.iter().map(|edge| match *edge {
            Edge::Input(input) => as_they_were[input].clone(),
            Edge::Part { part, outlet } => made[part][outlet].clone(),
        });
        let ends: Vec<Obj<'py>> = ends.collect();
        if part.kind == Kind::View {
            made.push(unfold::take_view(of, &ends[0], bindings)?);
            continue;
        }
        for (input, result) in tracked_writes() {
            if part.outlets.iter().any(|outlet| outlet.result == Some(result)) {
                move_into(&inputs[input], &outputs[result])?;
            }
        }
        let outlets = part.outlets.iter().map(|outlet| match outlet.result {
            Some(result) => Ok(outputs[result].clone()),
            None => token(py, torch, &outlet.ty, &bindings.ints),
        });
        let outlets = PyTuple::new(py, outlets.collect::<PyResult<Vec<_>>>()?)?;
        let (in_context, saves_all) = of.linked.keeping.for_context(py, inputs, outputs, has_hooks)?;
        let node = Bound::new(py, Node::new(call.clone(), position, objects, &ends)?)?;
        let first = (&node, in_context, outlets).into_pyobject(py)?.into_any();
        let arguments = PyTuple::new(py, std::iter::once(first).chain(ends).collect::<Vec<_>>())?;
        let mut attached: Vec<Obj<'py>> = autograd(py)?.attach.bind(py).call1(arguments)?.extract()?;
        of.linked.keeping.hollow_out(&attached[0])?;
        for (input, result) in tracked_writes() {
            if let Some(outlet) = part.outlets.iter().position(|outlet| outlet.result == Some(result)) {
                torch.overwrite(&inputs[input], &attached[outlet])?;
                attached[outlet] = inputs[input].clone();
            }
        }
        made.push(attached);
        nodes.push((node, saves_all));
    }
    // Only now do the inputs have their final versions.
    nodes.iter().try_for_each(|(node, saves_all)| node.get().keep(inputs, outputs, *saves_all))?;
    let view = |&(output, edge): &(usize, Edge)| match edge {
        Edge::Part { part, outlet } => (output, made[part][outlet].clone()),
        Edge::Input(input) => (output, inputs[input].clone()),
    };
    let views: Vec<_> = backward.views.iter().map(view).collect();
    nodes.iter().try_for_each(|(node, _)| node.get().keep_view(&views))?;
    Ok(views)
}
