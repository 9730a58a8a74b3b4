//! Turns a traced graph into schedules of fused kernels.
//!
//! The joint graph is split into a forward and a backward (`split`). Each is translated to primitives
//! (`translate`, `decompose`), whose loops are grouped (`fuse`) and written out as kernels (`emit`). Then the
//! steps get their memory (`schedule`). Nothing here knows about Python or does I/O.

mod attention;
mod decompose;
mod device;
mod emit;
mod facts;
mod freeze;
mod fuse;
mod index;
mod patterns;
mod prim;
mod schedule;
mod split;
mod translate;

use stoker_ir::graph::{Backward, Graph, Write};
use stoker_ir::program::{Lowered, LoweredBackward, Program, Variant};
use stoker_ir::{Bindings, DType, Device, Size, TensorType};

pub use crate::device::kernel_device;
use crate::facts::Facts;
pub use crate::freeze::{lower_frozen, weights_of};
pub use crate::patterns::handed_on;
use crate::schedule::Kernels;
use crate::translate::Returns;

#[derive(Clone, Debug)]
pub struct Options {
    /// Without kernels every step is an ATen call.
    pub kernels: bool,
    /// Kernels compute only tensors on this device: see [`kernel_device`]. ATen computes the others.
    pub device: Device,
    /// The results that later graphs of the plan differentiate: see [`handed_on`].
    pub handed_on: Vec<usize>,
}

impl Default for Options {
    fn default() -> Options {
        Options { kernels: true, device: Device::Cpu, handed_on: Vec::new() }
    }
}

impl Options {
    /// Whether kernels may compute a tensor of this type.
    fn fuses(&self, ty: &TensorType) -> bool {
        self.fuses_elements(ty.dtype, ty.device, &ty.sizes)
    }

    /// Whether a matrix product, a convolution or attention of this type may run on our own prebuilt kernels.
    /// Those are for the CPU. On a GPU these operators stay with ATen.
    fn has_prebuilt(&self, ty: &TensorType) -> bool {
        self.fuses(ty) && ty.device == Device::Cpu
    }

    fn fuses_elements(&self, dtype: DType, device: Device, sizes: &[Size]) -> bool {
        self.kernels && device == self.device && dtype.fits_kernels() && !sizes.contains(&Size::ZERO)
    }
}

/// A fault of ours: the user's program cannot cause one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the graph is malformed: {0}")]
    Malformed(String),
}

/// `hints` has the values that symbols had during the trace. They steer choices, and bind nothing.
pub fn lower(graph: &Graph, hints: &Bindings, options: &Options) -> Result<Lowered, Error> {
    graph.verify().map_err(Error::Malformed)?;
    let graph = &attention::recognise(split::rewrite::for_saving(graph, options), hints, options);
    let facts = Facts::of(graph, hints).on(options.device);
    let mut kernels = Kernels::default();
    let Some(backward) = &graph.backward else {
        let forward = forward_program(graph, &facts, options, &mut kernels)?;
        return Ok(Lowered { kernels: kernels.into_list(), forward, backward: None, frozen: None });
    };
    let halves = split::split(graph, backward, &facts, options);
    let forward = forward_program(&halves.forward, &facts, options, &mut kernels)?;
    let wanted = vec![true; graph.inputs.len()];
    let mut variants = Vec::new();
    for arrived in patterns::likely(graph, backward, &options.handed_on) {
        let program = backward_program(&halves.backward, &arrived, &wanted, &facts, options, &mut kernels)?;
        variants.push(Variant { arrived, program });
    }
    let backward = LoweredBackward { saved: halves.saved, graph: halves.backward, variants };
    Ok(Lowered { kernels: kernels.into_list(), forward, backward: Some(backward), frozen: None })
}

/// A backward of ATen steps for a pattern that was not prebuilt. `arrived` goes by the graph's results, and
/// `wanted` by its inputs.
pub fn variant(backward: &LoweredBackward, arrived: &[bool], wanted: &[bool]) -> Result<Program, Error> {
    let facts = Facts::of(&backward.graph, &Bindings::default());
    backward_program(
        &backward.graph,
        arrived,
        wanted,
        &facts,
        &Options { kernels: false, ..Options::default() },
        &mut Kernels::default(),
    )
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

fn backward_program(
    graph: &Graph,
    arrived: &[bool],
    wanted: &[bool],
    facts: &Facts,
    options: &Options,
    kernels: &mut Kernels,
) -> Result<Program, Error> {
    let fits =
        |backward: &&Backward| (arrived.len(), wanted.len()) == (backward.tangents.len(), backward.gradients.len());
    let Some(backward) = graph.backward.as_ref().filter(fits) else {
        return Err(Error::Malformed("a pattern of gradients does not fit the backward".into()));
    };
    let pruned = split::rewrite::for_accumulating(split::prune(graph, backward, arrived, wanted), options);
    let gradients = pruned.backward.as_ref().map_or(&[][..], |backward| &backward.gradients);
    let prims = translate::translate(&pruned, Returns::Gradients(gradients), facts, options)?;
    Ok(schedule::schedule(prims, &pruned, facts, options, kernels))
}
