//! What running on a GPU adds: constants in its memory, products and CUDA graphs.
//!
//! Linking, which happens in the background, calls neither the driver nor torch's allocator. Nothing here waits for
//! the GPU, except a constant's one upload.

mod capturable;
mod constant;
mod graphs;
mod pieces;
mod pool;
mod product;
mod recording;

use std::sync::Arc;

pub(crate) use constant::Constant;
use graphs::Graphs;
pub use graphs::Results;
use pieces::Pieces;
pub use pool::Pools;
pub(crate) use product::Product;
use pyo3::prelude::*;
use stoker_executor::Kernels;
use stoker_executor::cuda::enter;
use stoker_ir::Bindings;
use stoker_ir::program::Program;
use stoker_torch::{Obj, Torch};

use crate::host::Libtorch;
use crate::{Failure, Inputs, Schedule};

/// How a schedule uses CUDA graphs.
pub(crate) enum Replays {
    Whole(Graphs),
    InPieces(Pieces),
}

impl Replays {
    /// `None` if no part of the program suits a graph.
    pub fn link(
        py: Python<'_>,
        (program, kernels): (&Program, Kernels<'_>),
        device: u8,
        results: Results,
        pools: &Arc<Pools>,
    ) -> PyResult<Option<Replays>> {
        Ok(match Graphs::of(program, kernels.kernels, device, results, pools) {
            Some(graphs) => Some(Replays::Whole(graphs)),
            None => Pieces::link(py, (program, kernels), device, results, pools)?.map(Replays::InPieces),
        })
    }

    pub fn run<'py>(
        &self,
        (py, schedule): (Python<'py>, &Schedule),
        inputs: Inputs<'_, 'py>,
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let used = used_inputs(py, schedule, &inputs)?;
        match self {
            Replays::InPieces(pieces) => pieces.run(py, used, objects, bindings, committed),
            Replays::Whole(graphs) => match graphs.run(py, schedule, used, bindings, committed)? {
                Some(outputs) => Ok(outputs),
                None => schedule.run_steps(py, inputs, objects, bindings, committed),
            },
        }
    }
}

/// Whether the caller is recording a CUDA graph, during which nothing may read a tensor or a generator's state.
pub fn is_capturing(torch: &'static Torch, device: u8) -> bool {
    enter(&Libtorch(torch), device).is_ok_and(|(current, stream)| current.is_capturing(stream) == Ok(true))
}

/// By position, with `None` for those that the schedule does not touch.
fn used_inputs<'py>(py: Python<'py>, schedule: &Schedule, inputs: &Inputs<'_, 'py>) -> PyResult<Vec<Obj<'py>>> {
    let count = schedule.steps.inputs.iter().map(|(_, position)| position + 1).max().unwrap_or(0);
    let mut used = vec![py.None().into_bound(py); count];
    for &(_, position) in &schedule.steps.inputs {
        let found = match inputs {
            Inputs::Borrowed(objects) | Inputs::Frozen(objects, _) | Inputs::Recorded(objects, _) => {
                objects.get(position).cloned()
            }
            Inputs::Owned(tensors) => {
                tensors.get(position).and_then(Option::as_ref).map(|t| t.to_python(py)).transpose()?
            }
        };
        used[position] = found.ok_or_else(|| crate::malformed("an input is missing"))?;
    }
    Ok(used)
}
