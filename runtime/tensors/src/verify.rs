//! Checks a plan's first calls against its graph run on ATen, forward and backward.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::graph::{Graph, Op};
use stoker_ir::program::Saved;
use stoker_ir::{Bindings, DType, Device};
use stoker_torch::{Obj, Torch};

use crate::executable::written_input;
use crate::failure::Failure;
use crate::generators::Snapshot;
use crate::views::{Layout, tensor};
use crate::{Executable, RunError};

pub(crate) struct Verifier {
    reference: Arc<Executable>,
    calls_left: AtomicU32,
}

/// All that one forward and backward make.
struct Trial<'py> {
    results: Vec<Option<Obj<'py>>>,
    written: Vec<Option<Obj<'py>>>,
    gradients: Vec<Option<Obj<'py>>>,
}

impl Verifier {
    pub fn new(reference: Arc<Executable>, calls: u32) -> Verifier {
        Verifier { reference, calls_left: AtomicU32::new(calls) }
    }

    pub fn is_due(&self) -> bool {
        self.calls_left.load(Ordering::Relaxed) > 0
    }

    pub fn check<'py>(
        &self,
        py: Python<'py>,
        executable: &Executable,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &Bindings,
        random: &Snapshot,
    ) -> Result<(), RunError> {
        match self.compare(py, executable, inputs, objects, bindings, random) {
            // A check holds more than the step does, and must not end a run that would have fitted.
            Err(RunError::Raise(error)) if is_out_of_memory(py, &error) => Ok(()),
            outcome => outcome,
        }
    }

    fn compare<'py>(
        &self,
        py: Python<'py>,
        executable: &Executable,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &Bindings,
        random: &Snapshot,
    ) -> Result<(), RunError> {
        // Custom operators and collectives may not run more often than in eager.
        let due =
            self.calls_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok();
        if !due || executable.has_effects {
            return Ok(());
        }
        let _below = executable.torch.below_autograd();
        let attempt = |executable| random.rewound(py, || trial(py, executable, inputs, objects, bindings.clone()));
        let differs = |what: String| Err(RunError::Fault(format!("the compiled graph differs from ATen: {what}")));
        let (found, wanted) = match (attempt(executable)?, attempt(&self.reference)?) {
            (Ok(found), Ok(wanted)) => (found, wanted),
            (Err(_), Err(_)) | (Err(Failure::OutOfMemory), _) | (_, Err(Failure::OutOfMemory)) => return Ok(()),
            (Err(Failure::Python(error)), _) | (_, Err(Failure::Python(error))) if is_out_of_memory(py, &error) => {
                return Ok(());
            }
            (Err(failure), Ok(_)) => return differs(format!("only it failed: {}", failure.into_exception())),
            (Ok(_), Err(failure)) => return differs(format!("only ATen failed: {}", failure.into_exception())),
        };
        let noise = noise(py, &executable.graph)?;
        for (what, found, wanted) in
            [("result", &found.results, &wanted.results), ("write", &found.written, &wanted.written)]
        {
            for position in 0..wanted.len() {
                if first_mismatch(&found[position..=position], &wanted[position..=position], noise)?.is_some() {
                    return differs(format!("in {what} {position}"));
                }
            }
        }
        first_mismatch(&found.gradients, &wanted.gradients, noise)?
            .map_or(Ok(()), |input| differs(format!("in the gradient of input {input}")))
    }
}

fn is_out_of_memory(py: Python<'_>, error: &PyErr) -> bool {
    let class = py.import("torch").and_then(|torch| torch.getattr("OutOfMemoryError"));
    class.is_ok_and(|class| error.is_instance(py, &class))
}

/// The least tolerance for any float that a graph makes. On a GPU, float32 results often come from narrower
/// arithmetic: under autocast, and wherever cuDNN or cuBLAS may round their operands to TF32.
fn noise(py: Python<'_>, graph: &Graph) -> PyResult<f64> {
    if stoker_passes::kernel_device(graph) == Device::Cpu {
        return Ok(0.0);
    }
    let matmul = py.import("torch.backends.cuda")?.getattr("matmul")?;
    let is_narrow = graph.types.iter().any(|ty| ty.dtype.is_float() && ty.dtype.bytes() < 4)
        || graph
            .nodes
            .iter()
            .any(|node| matches!(&node.op, Op::Aten(op) if op.name.contains("conv") || op.name.contains("cudnn")))
        || matmul.getattr("fp32_precision")?.eq("tf32")?;
    Ok(if is_narrow { tolerance(Some(DType::BF16)) } else { 0.0 })
}

/// As [`noise`], for a replay. A gradient is no more exact than the narrowest float that it passes through.
pub(crate) fn replay_noise(py: Python<'_>, graph: &Graph) -> PyResult<f64> {
    Ok(graph.types.iter().map(|ty| tolerance(Some(ty.dtype))).fold(noise(py, graph)?, f64::max))
}

/// Runs on copies of the inputs that the graph writes, with the same made-up tangents each time.
fn trial<'py>(
    py: Python<'py>,
    executable: &Executable,
    inputs: &[Obj<'py>],
    objects: &[Obj<'py>],
    mut bindings: Bindings,
) -> Result<Trial<'py>, Failure> {
    let (graph, mut inputs) = (&executable.graph, inputs.to_vec());
    for input in graph.writes.iter().map(written_input) {
        inputs[input] = Layout::of(graph.ty(graph.inputs[input]), &bindings.ints).copy_of(&inputs[input])?;
    }
    let outputs = executable.run_forward(py, &inputs, objects, &mut bindings, &mut false)?;
    let mut trial = Trial {
        results: outputs[..graph.results.len()].iter().cloned().map(Some).collect(),
        written: graph.writes.iter().map(|write| Some(inputs[written_input(write)].clone())).collect(),
        gradients: Vec::new(),
    };
    let Some(gradients) = executable.gradients.as_ref().filter(|gradients| !gradients.has_effects()) else {
        return Ok(trial);
    };
    let saved = gradients.saved().iter().map(|saved| match *saved {
        Saved::Input(position) => Some(inputs[position].clone()),
        Saved::Output(position) => Some(outputs[position].clone()),
    });
    let module = executable.torch.module(py);
    let options =
        [("generator", module.call_method0("Generator")?.call_method1("manual_seed", (0,))?)].into_py_dict(py)?;
    let mut tangents = vec![None; graph.results.len()];
    for &result in &gradients.results {
        tangents[result] = Some(module.call_method("rand", (tensor(&outputs[result])?.sizes(),), Some(&options))?);
    }
    let variant = gradients.variant(py, &tangents.iter().map(Option::is_some).collect::<Vec<_>>(), &[])?;
    trial.gradients = gradients.run(py, &variant, saved.collect(), &tangents, objects, &mut bindings)?;
    Ok(trial)
}

/// Wide enough for sums taken in another order, and for half precision rounded at other places.
fn tolerance(dtype: Option<DType>) -> f64 {
    match dtype {
        Some(DType::F64 | DType::C128) => 1e-6,
        Some(DType::F32 | DType::C64) => 1e-3,
        Some(dtype) if dtype.is_float() || dtype.is_complex() => 5e-2,
        _ => 0.0,
    }
}

/// The first position at which the tensors differ. An absent one counts as zero.
///
/// Errors are measured against the largest of all the values, since a gradient that cancels to zero is only noise.
pub(crate) fn first_mismatch(
    found: &[Option<Obj<'_>>],
    wanted: &[Option<Obj<'_>>],
    noise: f64,
) -> PyResult<Option<usize>> {
    /// Sums of values near one that cancel leave about this much, in units of the tolerance.
    const SMALLEST_SCALE: f64 = 1e-2;
    let Some(any) = found.iter().chain(wanted).flatten().next() else { return Ok(None) };
    let (py, torch) = (any.py(), Torch::get(any.py())?);
    let _below = torch.below_autograd();
    let has_values =
        |object: &&Obj<'_>| tensor(object).is_ok_and(|found| found.numel() > 0 && found.device() != Some(Device::Meta));
    let widen = |object: &Obj<'_>| -> PyResult<Py<PyAny>> {
        let wide = if tensor(object)?.dtype().is_some_and(DType::is_complex) { DType::C128 } else { DType::F64 };
        Ok(object.call_method1("to", (torch.dtype_to_python(py, wide),))?.unbind())
    };
    let mut scale = SMALLEST_SCALE;
    for object in wanted.iter().flatten().filter(has_values) {
        let magnitudes =
            widen(object)?.into_bound(py).call_method0("abs")?.call_method1("nan_to_num", (0.0, 0.0, 0.0))?;
        scale = scale.max(magnitudes.call_method0("max")?.call_method0("item")?.extract()?);
    }
    for (position, (found, wanted)) in found.iter().zip(wanted).enumerate() {
        let Some(present) = found.as_ref().or(wanted.as_ref()).filter(has_values) else { continue };
        let side = |side: &Option<Obj<'_>>| match side {
            Some(object) => widen(object),
            None => widen(&torch.module(py).call_method1("zeros_like", (present,))?),
        };
        let own = tolerance(tensor(present)?.dtype());
        let bound = if own > 0.0 { own.max(noise) } else { own };
        let same_sizes = found
            .iter()
            .chain(wanted)
            .all(|object| tensor(object).is_ok_and(|t| tensor(present).is_ok_and(|p| p.sizes() == t.sizes())));
        let arguments = (side(found)?, side(wanted)?, bound, bound * scale, true);
        if !same_sizes || !torch.module(py).call_method1("allclose", arguments)?.is_truthy()? {
            return Ok(Some(position));
        }
    }
    Ok(None)
}
