//! A program linked for this process, with its operators looked up.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;
use stoker_executor::{Foreign, Kernels, Mask, Steps};
use stoker_ir::graph::{Arg, Binds};
use stoker_ir::program::{Place, Program, Step};
use stoker_ir::{Bindings, Operator};
use stoker_torch::Torch;

use crate::aten::{Call, Overload};
use crate::host::{DefaultGenerator, Libtorch};
use crate::{Failure, cuda};

pub struct Schedule {
    pub(crate) torch: &'static Torch,
    pub(crate) host: Libtorch,
    pub steps: Steps<Call>,
    /// How many ints and reals its bindings must have room for. The passes may add to those of the trace.
    symbols: (usize, usize),
    pub(crate) gpu_constants: Vec<(usize, cuda::Constant)>,
    /// Set once CUDA graphs are turned on, if they suit it.
    pub(crate) replays: OnceLock<cuda::Replays>,
}

fn symbols_bound(program: &Program) -> (usize, usize) {
    let binds =
        program.steps.iter().flat_map(|step| if let Step::Aten { op, .. } = step { &op.binds[..] } else { &[] });
    binds.fold((0, 0), |(ints, reals), binds| match binds {
        Binds::Int(sym) | Binds::Dim { sym, .. } => (ints.max(sym.index() + 1), reals),
        Binds::Real(sym) => (ints, reals.max(sym.index() + 1)),
    })
}

impl Schedule {
    pub fn link(py: Python<'_>, program: &Program, kernels: Kernels<'_>) -> PyResult<Schedule> {
        let (torch, mut overloads) = (Torch::get(py)?, FxHashMap::<Operator, Arc<Overload>>::default());
        let steps = Steps::link(program, kernels, |linker, op, args, results| {
            if let (Operator::BernoulliInPlaceFloat, [Arg::Tensor(window), Arg::Real(probability), Arg::None]) =
                (op.operator, args)
                && let Some(bernoulli) = torch.bernoulli(py, window.dtype)?
                && let Some(mask) = Mask::link(window, probability, Box::new(DefaultGenerator(bernoulli)), linker)
            {
                return Ok(Foreign::Mask(mask));
            }
            if let Entry::Vacant(unknown) = overloads.entry(op.operator) {
                if matches!(op.operator, Operator::Other(name) if name.starts_with("stoker.")) {
                    py.import("stoker._dropout")?;
                }
                unknown.insert(Arc::new(Overload::find(py, torch, op.operator)?));
            }
            let mut call = Call::link(py, (op, overloads[&op.operator].clone()), args, results, linker)?;
            // What `verify` compares with has no kernels, and makes eager's own calls.
            call.product = cuda::Product::link(op, args, results, linker).filter(|_| !kernels.kernels.is_empty());
            Ok(Foreign::Call(call))
        });
        let mut steps = steps.map_err(Failure::into_exception)?;
        steps.calls.iter_mut().for_each(|call| call.find_stale_numbers(&steps.numbers));
        let constant = |index: &usize| match &program.buffers[*index].place {
            Place::Constant(bytes) => Some((*index, cuda::Constant::new(bytes, program.buffers[*index].device))),
            _ => None,
        };
        let gpu_constants = steps.foreign_constants.iter().filter_map(constant).collect();
        let (symbols, replays) = (symbols_bound(program), OnceLock::new());
        Ok(Schedule { torch, host: Libtorch(torch), steps, symbols, gpu_constants, replays })
    }

    #[inline]
    pub(crate) fn make_room(&self, bindings: &mut Bindings) {
        bindings.ints.resize(bindings.ints.len().max(self.symbols.0), 0);
        bindings.reals.resize(bindings.reals.len().max(self.symbols.1), 0.0);
    }

    /// Lets as much of it as suits that be recorded as CUDA graphs. `source` is what it was linked from.
    pub fn use_cuda_graphs(
        &self,
        py: Python<'_>,
        source: (&Program, Kernels<'_>),
        device: u8,
        results: cuda::Results,
        pools: &Arc<cuda::Pools>,
    ) -> PyResult<()> {
        cuda::Replays::link(py, source, device, results, pools)?.into_iter().for_each(|it| self.replay_with(it));
        Ok(())
    }

    pub(crate) fn replay_with(&self, replays: cuda::Replays) {
        self.replays.get_or_init(|| replays);
    }
}

pub fn has_saved_tensor_hooks(py: Python<'_>) -> PyResult<bool> {
    static TOP_HOOKS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(!TOP_HOOKS.import(py, "torch._C._autograd", "_top_saved_tensors_default_hooks")?.call1((false,))?.is_none())
}
