//! What running a graph's forward does besides making tensors, and how that is taken back.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use stoker_executor::Halt;
use stoker_ir::Device;
use stoker_ir::graph::{Effect, Graph, Op};
use stoker_ir::operators::Trait;
use stoker_torch::{Obj, Torch};

use crate::{Failure, RunError, Snapshot};

pub struct Effects {
    /// The devices whose generators it may draw from.
    random_devices: Vec<Device>,
    /// Whether it calls an operator that may not be run twice.
    pub are_lasting: bool,
    /// Whether a GPU's attention leaves its backward a tensor on the CPU. During a capture torch puts that on the GPU.
    pub has_seed_on_host: bool,
}

impl Effects {
    pub fn of(graph: &Graph) -> Effects {
        let with_effect = |effect| {
            graph.forward_nodes().iter().filter(move |node| matches!(&node.op, Op::Aten(op) if op.effect == effect))
        };
        let mut random_devices = Vec::new();
        for value in with_effect(Effect::Random).flat_map(|node| node.results.iter().flatten()) {
            if !random_devices.contains(&graph.ty(*value).device) {
                random_devices.push(graph.ty(*value).device);
            }
        }
        let attentions =
            graph.nodes.iter().filter(|node| node.operator().is_some_and(|it| it.has(Trait::GpuAttention)));
        let has_seed_on_host = attentions.flat_map(|node| node.operands()).any(|it| graph.ty(it).device == Device::Cpu);
        Effects { random_devices, are_lasting: with_effect(Effect::Opaque).next().is_some(), has_seed_on_host }
    }

    pub fn draws(&self) -> bool {
        !self.random_devices.is_empty()
    }

    #[inline]
    pub fn random_state(&self, py: Python<'_>, objects: &[Obj<'_>]) -> PyResult<Snapshot> {
        if self.draws() {
            Snapshot::take(py, Torch::get(py)?, &self.random_devices, objects)
        } else {
            Ok(Snapshot::default())
        }
    }
}

/// For a failure before the commit point.
#[cold]
pub fn undo(py: Python<'_>, failure: Failure, random: &Snapshot) -> RunError {
    match (random.restore(py), failure) {
        (Err(error), _) => RunError::Raise(error),
        (_, Failure::Halt(Halt::Fault(reason))) => RunError::Fault(reason),
        // Such as `KeyboardInterrupt`, which a rerun would swallow.
        (_, Failure::Python(error)) if !error.is_instance_of::<PyException>(py) => RunError::Raise(error),
        (_, Failure::Python(error)) => {
            tracing::debug!(%error, "an operator raised, so the call runs again eagerly");
            RunError::Retry
        }
        _ => RunError::Retry,
    }
}
