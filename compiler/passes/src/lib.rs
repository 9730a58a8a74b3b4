//! Turns a traced graph into schedules of fused kernels.
//!
//! The joint graph is split into a forward and backwards (`split`). Each is translated to primitives
//! (`translate`, `decompose`), whose loops are grouped (`fuse`) and written out as kernels (`emit`). Then the
//! steps get their memory (`schedule`). Nothing here knows about Python or does I/O.

mod attention;
mod backend;
mod checkpoints;
mod chunks;
mod decompose;
mod dropout;
mod emit;
mod facts;
mod freeze;
mod fuse;
mod index;
mod job;
mod prim;
mod rewrite;
mod schedule;
mod split;
mod survey;
mod translate;
mod writer;

use stoker_ir::graph::{Graph, Write};
use stoker_ir::program::{Lowered, LoweredPart, Program};
use stoker_ir::{Bindings, DType, Device, Size, TensorType};

pub use crate::backend::{Backend, Processor};
use crate::facts::Facts;
pub use crate::job::{Job, VERSION};
use crate::schedule::Kernels;
use crate::split::{Local, PartHalf};
use crate::translate::Returns;

#[derive(Clone, Debug)]
pub struct Options {
    /// Without kernels every step is an ATen call.
    pub kernels: bool,
    pub backend: Backend,
}

impl Default for Options {
    fn default() -> Options {
        Options { kernels: true, backend: Backend::default() }
    }
}

impl Options {
    /// Whether kernels may compute a tensor of this type.
    fn fuses(&self, ty: &TensorType) -> bool {
        self.fuses_elements(ty.dtype, ty.device, &ty.sizes)
    }

    /// Whether a matrix product, a convolution or attention of this type may run on our own prebuilt kernels.
    fn has_prebuilt(&self, ty: &TensorType) -> bool {
        self.fuses(ty) && self.backend.has_prebuilt
    }

    fn fuses_elements(&self, dtype: DType, device: Device, sizes: &[Size]) -> bool {
        self.kernels && device == self.backend.device && dtype.fits_kernels() && !sizes.contains(&Size::ZERO)
    }
}

/// A fault of ours: the user's program cannot cause one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the graph is malformed: {0}")]
    Malformed(String),
    #[error("{pass} left something malformed: {complaint}")]
    Broken { pass: &'static str, complaint: String },
}

fn after(pass: &'static str, verdict: Result<(), String>) -> Result<(), Error> {
    verdict.map_err(|complaint| Error::Broken { pass, complaint })
}

/// `hints` has the values that symbols had during the trace. They steer choices, and bind nothing.
///
/// A verifier follows each pass, in released builds too, so that a fault of ours leaves a call to eager.
pub fn lower(graph: &Graph, hints: &Bindings, options: &Options) -> Result<Lowered, Error> {
    graph.verify().map_err(Error::Malformed)?;
    let mut graph = graph.clone();
    let mut retired = chunks::cut_losses(&mut graph, hints, options);
    after("cutting losses into chunks", graph.verify())?;
    retired.extend(dropout::draw_in_kernels(&mut graph, hints, options));
    after("drawing dropout in kernels", graph.verify())?;
    let mut graph = rewrite::for_saving(&graph, options);
    after("rewriting", graph.verify())?;
    checkpoints::repeat_for_inner_backwards(&mut graph, hints);
    after("repeating checkpoints", graph.verify())?;
    retired.extend(attention::recognise(&mut graph, hints, options));
    after("recognising attention", graph.verify())?;

    let (facts, mut kernels) = (Facts::of(&graph, hints).on(options.backend), Kernels::default());
    let halves = graph.backward.as_ref().map(|backward| split::split(&graph, backward, &retired, &facts, options));
    let forward = halves.as_ref().map_or(&graph, |halves| &halves.forward);
    let (forward, mut parts) = (forward_program(forward, &facts, options, &mut kernels)?, Vec::new());
    for PartHalf { saved, formulas, restore, restored, reruns } in halves.into_iter().flat_map(|halves| halves.parts) {
        let programs =
            formulas.iter().map(|formula| backward_program(formula, saved.len(), &facts, options, &mut kernels));
        parts.push(LoweredPart { programs: programs.collect::<Result<_, _>>()?, saved, restore, restored, reruns });
    }
    let lowered =
        Lowered { device: options.backend.device, kernels: kernels.into_list(), forward, parts, frozen: None };
    after("scheduling", lowered.verify()).map(|()| lowered)
}

fn forward_program(graph: &Graph, facts: &Facts, options: &Options, kernels: &mut Kernels) -> Result<Program, Error> {
    let written = graph.writes.iter().filter_map(|write| match write {
        Write::Direct { value, .. } => Some(*value),
        Write::Tracked { .. } => None,
    });
    let nodes = split::live_nodes(&graph.nodes, graph.results.iter().copied().chain(written), graph.types.len(), true);
    let (types, inputs, writes) = (graph.types.clone(), graph.inputs.clone(), graph.writes.clone());
    let live = Graph { types, inputs, nodes, writes, ..Graph::default() };
    let prims = translate::translate(&live, Returns::Results(&graph.results), facts, options)?;
    Ok(schedule::schedule(prims, &live, facts, options, kernels))
}

/// The formula's first `saved` inputs are the saved tensors.
fn backward_program(
    formula: &Local,
    saved: usize,
    facts: &Facts,
    options: &Options,
    kernels: &mut Kernels,
) -> Result<Program, Error> {
    let graph = rewrite::for_accumulating(&formula.graph, options);
    let returns = Returns::Gradients { gradients: &formula.outputs, tangents: &graph.inputs[saved..] };
    let prims = translate::translate(&graph, returns, facts, options)?;
    let mut program = schedule::schedule(prims, &graph, facts, options, kernels);
    formula.rename_in(&mut program);
    Ok(program)
}
