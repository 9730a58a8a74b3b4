//! The backward programs of one graph, by which of its results' gradients arrive.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::graph::{Base, Effect, Graph, Op, Value};
use stoker_ir::program::{Lowered, LoweredBackward, Place, Program, Saved};
use stoker_ir::{Bindings, Size, TensorType};
use stoker_torch::{Obj, Tensor, Torch};

use crate::aten::same_places;
use crate::failure::Failure;
use crate::frame::Inputs;
use crate::schedule::{Kernels, Schedule, malformed};
use crate::views::{Layout, tensor};

/// What must be done to a program's output before autograd, which may keep it as a `.grad`, can have it.
enum Sharing {
    /// Eager gives both inputs one tensor too.
    SameAs(usize),
    /// Copied if it overlaps one of these earlier outputs.
    MayOverlap(Vec<usize>),
    /// Copied unless it is this very tangent.
    InTangent(usize),
    InSaved,
}

pub(crate) struct Variant {
    arrived: Vec<bool>,
    /// The inputs whose gradients it leaves out.
    unwanted: Vec<usize>,
    pub schedule: Schedule,
    sharing: Vec<(usize, Sharing)>,
    /// By saved tensor: whether a later backward through the other results may still use it, as in eager.
    pub survivors: Vec<bool>,
}

pub(crate) struct Gradients {
    torch: &'static Torch,
    lowered: LoweredBackward,
    /// By input of the graph.
    recorded: Vec<Option<Value>>,
    /// The inputs and results that the autograd node has.
    pub inputs: Vec<usize>,
    pub results: Vec<usize>,
    /// Those of the results that another was computed from.
    pub inner_results: Vec<usize>,
    /// By input: its position among the saved tensors.
    pub saved_inputs: Vec<Option<usize>>,
    /// Extra outputs of the forward that lie in a tensor that the user can write to.
    pub saved_aliases: Vec<(usize, Base)>,
    /// The multiplications in the matrix products and convolutions of the whole backward.
    pub product_work: Size,
    /// Whether a replay has been seen to give the compiled gradients.
    pub replay_checked: AtomicBool,
    /// Locked only under the GIL, and never across a call into Python.
    variants: Mutex<Vec<Arc<Variant>>>,
}

fn present<T>(items: &[Option<T>]) -> Vec<usize> {
    (0..items.len()).filter(|position| items[*position].is_some()).collect()
}

fn saved_aliases(forward: &Program, results: usize) -> Vec<(usize, Base)> {
    let buffer = |output: usize| forward.outputs[output].as_ref().map(|window| window.buffer);
    let owner = |output| match forward.buffers[buffer(output)?.index()].place {
        Place::Input(position) => Some(Base::Input(position)),
        _ => (0..results).find(|result| buffer(*result) == buffer(output)).map(Base::Result),
    };
    (results..forward.outputs.len()).filter_map(|output| Some((output, owner(output)?))).collect()
}

fn product_work(graph: &Graph) -> Size {
    let first = graph.backward.as_ref().map_or(0, |backward| backward.first_node);
    graph.nodes[first..].iter().fold(Size::ZERO, |work, node| {
        let (Op::Aten(op), operands) = (&node.op, node.operands()) else { return work };
        let sizes = |operand: usize| &graph.ty(operands[operand]).sizes;
        work + match op.name.as_str() {
            "aten.mm.default" | "aten.bmm.default" => Size::product(sizes(0).iter().chain(sizes(1).last())),
            "aten.convolution_backward.default" => Size::product(sizes(0).iter().chain(&sizes(2)[1..])),
            _ => Size::ZERO,
        }
    })
}

impl Gradients {
    pub fn link(py: Python<'_>, graph: &Graph, lowered: &Lowered, kernels: Kernels<'_>) -> PyResult<Option<Gradients>> {
        let (Some(recorded), Some(backward)) = (&graph.backward, &lowered.backward) else { return Ok(None) };
        if backward.graph.inputs.len() != backward.saved.len() + graph.results.len() {
            return Err(malformed("a backward does not take the saved tensors and one tangent for each result"));
        }
        let mut saved_inputs = vec![None; graph.inputs.len()];
        for (position, saved) in backward.saved.iter().enumerate() {
            if let Saved::Input(input) = saved {
                saved_inputs[*input] = Some(position);
            }
        }
        // A formula may give no gradient at all, as the 0-norm's does, and its result still requires one.
        let is_in_history = |input: &usize| {
            recorded.gradients[*input].is_some()
                || recorded.sources.get(*input).is_some_and(|results| !results.is_empty())
        };
        let results = present(&recorded.tangents);
        let mut gradients = Gradients {
            torch: Torch::get(py)?,
            lowered: LoweredBackward {
                saved: backward.saved.clone(),
                graph: backward.graph.clone(),
                variants: Vec::new(),
            },
            recorded: recorded.gradients.clone(),
            inputs: (0..graph.inputs.len()).filter(is_in_history).collect(),
            inner_results: crate::inner_results::feeding(graph, &results, &results),
            results,
            saved_inputs,
            saved_aliases: saved_aliases(&lowered.forward, graph.results.len()),
            product_work: product_work(graph),
            replay_checked: AtomicBool::new(false),
            variants: Mutex::default(),
        };
        let variants = backward
            .variants
            .iter()
            .map(|built| gradients.link_variant(py, &built.arrived, &[], &built.program, kernels));
        gradients.variants = Mutex::new(variants.collect::<PyResult<_>>()?);
        crate::node::preload(py)?;
        Ok(Some(gradients))
    }

    /// By position in [`LoweredBackward::variants`].
    pub fn built(&self, position: usize) -> Option<Arc<Variant>> {
        self.variants.lock().ok()?.get(position).cloned()
    }

    pub fn saved(&self) -> &[Saved] {
        &self.lowered.saved
    }

    pub fn graph(&self) -> &Graph {
        &self.lowered.graph
    }

    pub fn turn_on_cuda_graphs(&self) {
        let variants = self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        variants.iter().flat_map(|variant| &variant.schedule.graphs).for_each(|graphs| graphs.turn_on(usize::MAX));
    }

    /// Whether the backward calls an operator that may not be run twice.
    pub fn has_effects(&self) -> bool {
        self.lowered.graph.nodes.iter().any(|node| matches!(&node.op, Op::Aten(op) if op.effect == Effect::Opaque))
    }

    fn link_variant(
        &self,
        py: Python<'_>,
        arrived: &[bool],
        unwanted: &[usize],
        program: &Program,
        kernels: Kernels<'_>,
    ) -> PyResult<Arc<Variant>> {
        let mut on_buffer = vec![Vec::new(); program.buffers.len()];
        let mut sharing = Vec::new();
        for (output, window) in program.outputs.iter().enumerate() {
            let Some(window) = window else { continue };
            let earlier: &mut Vec<usize> = &mut on_buffer[window.buffer.index()];
            let same = earlier.iter().find(|other| self.recorded[**other] == self.recorded[output]);
            sharing.extend(match (same, &program.buffers[window.buffer.index()].place) {
                (Some(other), _) => Some((output, Sharing::SameAs(*other))),
                (_, Place::Input(input)) => {
                    Some((output, input.checked_sub(self.saved().len()).map_or(Sharing::InSaved, Sharing::InTangent)))
                }
                _ => (!earlier.is_empty()).then(|| (output, Sharing::MayOverlap(earlier.clone()))),
            });
            earlier.push(output);
        }
        let (schedule, survivors) = (Schedule::link(py, program, kernels)?, self.survivors(arrived));
        Ok(Arc::new(Variant { arrived: arrived.to_vec(), unwanted: unwanted.to_vec(), schedule, sharing, survivors }))
    }

    /// Marks each value of the backward that is computed from one of the chosen inputs.
    fn reached_from(&self, chosen: impl Iterator<Item = usize>) -> Vec<bool> {
        let graph = &self.lowered.graph;
        let mut reached = vec![false; graph.types.len()];
        chosen.for_each(|input| reached[graph.inputs[input].index()] = true);
        for node in &graph.nodes {
            if node.operands().iter().any(|operand| reached[operand.index()]) {
                node.results.iter().flatten().for_each(|result| reached[result.index()] = true);
            }
        }
        reached
    }

    /// Eager frees only what the nodes that it ran had saved. So a result whose gradient did not arrive keeps
    /// its own part, unless its way back goes through a node that has just used up a saved tensor.
    fn survivors(&self, arrived: &[bool]) -> Vec<bool> {
        /// Each costs a walk of the graph. Beyond this many, a second backward needs `retain_graph`.
        const MOST_ABSENT: usize = 64;
        let (graph, saved) = (&self.lowered.graph, self.saved().len());
        let absent: Vec<usize> = self.results.iter().copied().filter(|result| !arrived[*result]).collect();
        if absent.is_empty() || absent.len() > MOST_ABSENT {
            return Vec::new();
        }
        let from_saved = self.reached_from(0..saved);
        let from_tangents = self.reached_from(saved..graph.inputs.len());
        let spent =
            self.reached_from(self.results.iter().filter(|result| arrived[**result]).map(|result| saved + result));
        let is_forward = |value: &Value| from_saved[value.index()] && !from_tangents[value.index()];
        let mut needed = vec![false; graph.types.len()];
        for result in absent {
            let own = self.reached_from(std::iter::once(saved + result));
            let touches = |marks: &[bool], operands: &[Value]| operands.iter().any(|operand| marks[operand.index()]);
            let readers = graph.nodes.iter().map(|node| node.operands());
            let readers: Vec<_> =
                readers.filter(|operands| touches(&own, operands) && operands.iter().any(is_forward)).collect();
            if !readers.iter().any(|operands| touches(&spent, operands)) {
                readers.into_iter().flatten().filter(is_forward).for_each(|value| needed[value.index()] = true);
            }
        }
        for node in graph.nodes.iter().rev() {
            if node.results.iter().flatten().any(|result| needed[result.index()]) {
                node.operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        graph.inputs[..saved].iter().map(|input| needed[input.index()]).collect()
    }

    /// A pattern that was not prebuilt gets a program of ATen steps, which is remembered.
    pub fn variant(&self, py: Python<'_>, arrived: &[bool], unwanted: &[usize]) -> Result<Arc<Variant>, Failure> {
        /// A model whose outputs are used in ever new combinations must not fill the memory.
        const MOST_VARIANTS: usize = 64;
        let variants = || self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) =
            variants().iter().find(|variant| variant.arrived == arrived && variant.unwanted == unwanted)
        {
            return Ok(known.clone());
        }
        let mut wanted: Vec<bool> = self.recorded.iter().map(Option::is_some).collect();
        unwanted.iter().for_each(|input| wanted[*input] = false);
        let program = py.detach(|| stoker_passes::variant(&self.lowered, arrived, &wanted));
        let program = program.map_err(|error| Failure::Fault(error.to_string()))?;
        let variant = self.link_variant(py, arrived, unwanted, &program, Kernels { kernels: &[], code: &[] })?;
        let mut variants = variants();
        if variants.len() < MOST_VARIANTS {
            variants.push(variant.clone());
        }
        Ok(variant)
    }

    /// An input of the backward, by position.
    pub fn input_type(&self, position: usize) -> &TensorType {
        self.lowered.graph.ty(self.lowered.graph.inputs[position])
    }

    /// Tangents come with any strides, and saved-tensor hooks may change a layout.
    fn conform(&self, position: usize, object: &Obj<'_>, symbols: &[i64]) -> PyResult<Tensor> {
        let (ty, found) = (self.input_type(position), tensor(object)?);
        let (sizes, strides) = (found.sizes(), found.strides());
        let dim_fits = |dim: usize| {
            ty.sizes[dim].eval(symbols) == sizes[dim]
                && same_places(&sizes[dim..=dim], &strides[dim..=dim], &[ty.strides[dim].eval(symbols)])
        };
        let same_kind =
            (found.dtype(), found.device(), sizes.len()) == (Some(ty.dtype), Some(ty.device), ty.sizes.len());
        if found.is_plain() && same_kind && (0..sizes.len()).all(dim_fits) {
            return Ok(found.to_owned(self.torch));
        }
        let (_below, _recycling) = (self.torch.below_autograd(), self.torch.recycling());
        Ok(tensor(&Layout::of(ty, symbols).copy_of(object)?)?.to_owned(self.torch))
    }

    /// Returns the gradient of each of the graph's inputs. `tangents` goes by its results.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        variant: &Variant,
        saved: Vec<Option<Obj<'py>>>,
        tangents: &[Option<Obj<'py>>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let mut inputs: Vec<Option<Tensor>> =
            std::iter::repeat_with(|| None).take(saved.len() + tangents.len()).collect();
        for &(_, position) in &variant.schedule.inputs {
            let object = saved.get(position).unwrap_or_else(|| &tangents[position - saved.len()]);
            let object = object.as_ref().ok_or_else(crate::node::already_freed)?;
            inputs[position] = Some(self.conform(position, object, &bindings.ints)?);
        }
        drop(saved);
        let mut gradients = variant.schedule.run(py, Inputs::Owned(inputs), objects, bindings, &mut true)?;
        for (output, sharing) in &variant.sharing {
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
            Sharing::InTangent(result) => !tangents[*result].as_ref().is_some_and(|tangent| tangent.is(gradient)),
            Sharing::InSaved => true,
        };
        if !shared {
            return Ok(Some(gradient.clone()));
        }
        let (_below, _recycling) = (self.torch.below_autograd(), self.torch.recycling());
        gradient.call_method0(intern!(gradient.py(), "clone")).map(Some)
    }
}
