//! A graph linked for this process, and the order of things in one call.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use stoker_executor::{Halt, KernelCode, Kernels};
use stoker_ir::graph::{Base, Graph, Output, Root, ViewMaker, Write};
use stoker_ir::program::Lowered;
use stoker_ir::{Bindings, Device};
use stoker_tensors::views::{Layout, detach, tensor};
use stoker_tensors::{
    Effects, Failure, Frozen, Inputs, Interpreter, Pools, Results, RunError, Schedule, Snapshot, is_capturing, undo,
};
use stoker_torch::{Obj, Torch};

use crate::LinkedPart;
use crate::verify::Verifier;

pub struct Executable {
    pub(crate) torch: &'static Torch,
    pub graph: Graph,
    pub(crate) forward: Schedule,
    pub(crate) lowered: Arc<Lowered>,
    code: Vec<KernelCode>,
    pub(crate) parts: Vec<LinkedPart>,
    frozen: Option<Frozen>,
    pub(crate) effects: Effects,
    verifier: OnceLock<Verifier>,
    /// Set until CUDA graphs are turned on, which waits for the verified calls.
    wants_cuda_graphs: AtomicBool,
}

impl Executable {
    /// `code` goes by [`Lowered::kernels`].
    pub fn link(
        py: Python<'_>,
        graph: &Graph,
        lowered: &Arc<Lowered>,
        code: Vec<KernelCode>,
    ) -> PyResult<Arc<Executable>> {
        let kernels = Kernels { kernels: &lowered.kernels, code: &code };
        let forward = Schedule::link(py, &lowered.forward, kernels)?;
        let frozen =
            lowered.frozen.as_ref().map(|frozen| Frozen::link(py, frozen, kernels, forward.steps.packed_weights));
        Ok(Arc::new(Executable {
            torch: Torch::get(py)?,
            graph: graph.clone(),
            forward,
            frozen: frozen.transpose()?,
            parts: crate::link(py, graph, lowered, kernels)?,
            lowered: lowered.clone(),
            code,
            effects: Effects::of(graph),
            verifier: OnceLock::new(),
            wants_cuda_graphs: AtomicBool::new(false),
        }))
    }

    /// Checks the first `calls` runs against `reference`, the same graph lowered with no kernels. A mismatch is a
    /// [`RunError::Fault`], found before the run has done anything.
    pub fn verify_against(&self, reference: Arc<Executable>, calls: u32) {
        self.verifier.get_or_init(|| Verifier::new(reference, calls));
    }

    /// Lets the programs that suit it be recorded as CUDA graphs, once they have run a few times.
    pub fn use_cuda_graphs(&self) {
        self.wants_cuda_graphs.store(true, Ordering::Relaxed);
    }

    #[cold]
    fn turn_on_cuda_graphs(&self, py: Python<'_>) -> PyResult<()> {
        self.wants_cuda_graphs.store(false, Ordering::Relaxed);
        let Device::Cuda(device) = self.lowered.device else { return Ok(()) };
        // Gradients are often still held during the next forward, which so could not use their pool.
        let pools: [Arc<Pools>; 2] = Default::default();
        for (position, (schedule, program)) in self.schedules().zip(self.lowered.programs()).enumerate() {
            let are_gradients = position > 0;
            let count = if are_gradients { program.outputs.len() } else { self.graph.results.len() };
            let (results, pools) = (Results { count, are_gradients }, &pools[usize::from(are_gradients)]);
            schedule.use_cuda_graphs(py, (program, self.kernels()), device, results, pools)?;
        }
        Ok(())
    }

    /// By [`Lowered::programs`].
    pub fn schedules(&self) -> impl Iterator<Item = &Schedule> {
        let backwards = self.parts.iter().flat_map(|part| &part.programs.whole);
        [&self.forward].into_iter().chain(backwards.map(|program| &program.schedule))
    }

    pub(crate) fn kernels(&self) -> Kernels<'_> {
        Kernels { kernels: &self.lowered.kernels, code: &self.code }
    }

    /// Returns the graph's outputs, with their history attached and the writes done.
    ///
    /// The inputs must have the graph's types under `bindings`, which gains the symbols that the graph binds.
    /// `committed` says whether the call has done something that cannot be undone, and is kept up to date.
    pub fn run<'py>(
        self: &Arc<Self>,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Obj<'py>>, RunError> {
        // Inside the user's own CUDA graph, neither a generator nor a result can be read.
        let verifier = self.verifier.get().filter(|verifier| verifier.is_due());
        let captured = (verifier.is_some() || self.effects.draws() || self.effects.has_seed_on_host)
            && matches!(self.lowered.device, Device::Cuda(device) if is_capturing(self.torch, device));
        if captured && self.effects.has_seed_on_host && !*committed {
            return Err(RunError::Retry);
        }
        let random = if captured { Snapshot::default() } else { self.effects.random_state(py, objects)? };
        match verifier {
            Some(verifier) if !captured => verifier.check(py, self, inputs, objects, bindings, &random)?,
            None if self.wants_cuda_graphs.load(Ordering::Relaxed) => self.turn_on_cuda_graphs(py)?,
            _ => {}
        }
        let mut results = match self.run_forward(py, inputs, objects, bindings, committed) {
            Ok(results) => results,
            Err(failure) if *committed => return Err(self.explain(py, failure, inputs, objects, bindings, &random)),
            Err(failure) => return Err(undo(py, failure, &random)),
        };
        *committed |= !self.graph.writes.is_empty();
        for write in &self.graph.writes {
            if let Write::Direct { input, counted: true, .. } = write {
                tensor(&inputs[*input])?.bump_version();
            }
        }
        if !self.graph.inference.is_empty() {
            // What the backward saves is never an inference tensor.
            let saved = (self.graph.results.len()..results.len()).map(|position| (position, false));
            for (position, inference) in self.graph.inference.iter().copied().chain(saved) {
                results[position] = self.in_mode(&results[position], inference)?;
            }
        }
        let mut outputs = vec![None; self.graph.outputs.len()];
        for (position, output) in self.graph.outputs.iter().enumerate() {
            if let Output::Alias { precedes_write: true, .. } = output {
                let alias = self.output(output, inputs, &results, &outputs, bindings)?;
                tensor(&alias)?.bump_version();
                outputs[position] = Some(alias);
            }
        }
        if let Some(backward) = &self.graph.backward {
            let views = crate::attach(py, self, backward, (inputs, objects, &results), bindings)?;
            views.into_iter().for_each(|(output, view)| outputs[output] = Some(view));
        }
        for (position, output) in self.graph.outputs.iter().enumerate() {
            if outputs[position].is_none() {
                outputs[position] = Some(self.output(output, inputs, &results, &outputs, bindings)?);
            }
        }
        Ok(outputs.into_iter().flatten().collect())
    }

    /// Returns the graph's results, then what else the backward needs.
    pub(crate) fn run_forward<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Obj<'py>>, Failure> {
        for write in &self.graph.writes {
            tensor(&inputs[write.input()])?.data_ptr_mut().ok_or(Halt::OutOfMemory)?;
        }
        let outputs = match &self.frozen {
            None => self.forward.run(py, Inputs::Borrowed(inputs), objects, bindings, committed)?,
            Some(frozen) => {
                let derived = frozen.derive(py, inputs, bindings)?;
                let all: Vec<_> = inputs.iter().chain(derived.folded.iter().map(|it| it.bind(py))).cloned().collect();
                self.forward.run(py, Inputs::Frozen(&all, &derived.packed), objects, bindings, committed)?
            }
        };
        outputs.into_iter().collect::<Option<_>>().ok_or_else(|| Failure::fault("a forward output is absent"))
    }

    /// Turns a failure after the commit point into an exception.
    #[cold]
    fn explain<'py>(
        &self,
        py: Python<'py>,
        failure: Failure,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        random: &Snapshot,
    ) -> RunError {
        match failure {
            Failure::Halt(Halt::Fault(reason)) => RunError::Fault(reason),
            // Inputs are written only after the last check, so ATen meets the same bad value and words it as eager.
            Failure::Halt(Halt::Check(..)) if !self.effects.are_lasting => {
                let _below = self.torch.below_autograd();
                let rerun = random
                    .restore(py)
                    .and_then(|()| Interpreter::new(py, self.torch, &self.graph, objects, bindings).run(inputs));
                RunError::Raise(rerun.err().unwrap_or_else(|| failure.into_exception()))
            }
            _ => RunError::Raise(failure.into_exception()),
        }
    }

    /// The same memory as an inference tensor, or as a normal one.
    fn in_mode<'py>(&self, result: &Obj<'py>, inference: bool) -> PyResult<Obj<'py>> {
        let found = tensor(result)?;
        if found.is_inference() == inference {
            return Ok(result.clone());
        }
        let _mode = self.torch.with_inference(inference);
        let made = found.window(self.torch, found.sizes(), found.strides(), 0);
        made.ok_or_else(|| Failure::Halt(Halt::OutOfMemory).into_exception())?.to_python(result.py())
    }

    fn output<'py>(
        &self,
        output: &Output,
        inputs: &[Obj<'py>],
        results: &[Obj<'py>],
        made: &[Option<Obj<'py>>],
        bindings: &Bindings,
    ) -> PyResult<Obj<'py>> {
        let existing = |base: &Base| match *base {
            Base::Input(position) => &inputs[position],
            Base::Result(position) => &results[position],
        };
        match output {
            Output::Is(base) => Ok(existing(base).clone()),
            Output::Alias { base, ty, offset, claims_grad, counts_apart, root, maker, .. } => {
                let _mode = self.torch.with_grad(!claims_grad && *maker != ViewMaker::NoGrad);
                let (base, layout, offset) =
                    (existing(base), Layout::of(ty, &bindings.ints), offset.eval(&bindings.ints));
                let apart =
                    || if *counts_apart { base.getattr(pyo3::intern!(base.py(), "data")) } else { detach(base) };
                let view = match root {
                    Root::Shared if *claims_grad || !tensor(base)?.requires_grad() => layout.view_of(base, offset),
                    Root::Shared | Root::Hidden => layout.view_of(&apart()?, offset),
                    Root::Itself => detach(&layout.view_of(&apart()?, offset)?),
                    Root::Output(position) => match &made[*position] {
                        Some(other) => layout.view_of(other, offset),
                        None => Err(Failure::fault("a view comes before its root").into_exception()),
                    },
                }?;
                if !matches!(maker, ViewMaker::Ordinary | ViewMaker::NoGrad) {
                    stoker_torch::set_view_maker(&view, *maker)?;
                }
                Ok(view)
            }
        }
    }
}

impl Drop for Executable {
    /// The memory that was kept for this plan's steps may now be far more than the others need.
    fn drop(&mut self) {
        stoker_torch::release_memory();
    }
}
