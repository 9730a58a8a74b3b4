//! Checks a plan's first calls against its graph run on ATen, forward and backward.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::graph::{Effect, Graph, Op, Write};
use stoker_ir::operators::Trait;
use stoker_ir::{Bindings, DType, Device};
use stoker_torch::{Obj, Torch};

use crate::Executable;
use stoker_tensors::views::{Layout, tensor};
use stoker_tensors::{Failure, OutOfMemoryError, RunError, Snapshot};

pub(crate) struct Verifier {
    reference: Arc<Executable>,
    calls_left: AtomicU32,
}

/// All that one forward and backward make.
struct Trial<'py> {
    results: Vec<Option<Obj<'py>>>,
    written: Vec<Option<Obj<'py>>>,
    /// By formula, through all the parts.
    gradients: Vec<Vec<Option<Obj<'py>>>>,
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
            Err(RunError::Raise(error)) if error.is_instance_of::<OutOfMemoryError>(py) => Ok(()),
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
        if !due || executable.effects.are_lasting {
            return Ok(());
        }
        let _below = executable.torch.below_autograd();
        let attempt = |executable| random.rewound(py, || trial(py, executable, inputs, objects, bindings.clone()));
        let differs = |what: String| Err(RunError::Fault(format!("the compiled graph differs from ATen: {what}")));
        let (found, wanted) = match (attempt(executable)?, attempt(&self.reference)?) {
            (Ok(found), Ok(wanted)) => (found, wanted),
            (Err(_), Err(_)) => return Ok(()),
            (Err(failure), _) | (_, Err(failure)) if failure.is_out_of_memory(py) => return Ok(()),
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
        for (formula, (found, wanted)) in found.gradients.iter().zip(&wanted.gradients).enumerate() {
            if let Some(edge) = first_mismatch(found, wanted, noise)? {
                return differs(format!("in gradient {edge} of backward {formula}"));
            }
        }
        Ok(())
    }
}

/// The least tolerance for any float that a graph makes. On a GPU, float32 results often come from narrower
/// arithmetic: under autocast, and wherever cuDNN or cuBLAS may round their operands to TF32.
fn noise(py: Python<'_>, graph: &Graph) -> PyResult<f64> {
    if graph.device() == Device::Cpu {
        return Ok(0.0);
    }
    let matmul = py.import("torch.backends.cuda")?.getattr("matmul")?;
    let is_narrow = graph.types.iter().any(|ty| ty.dtype.is_float() && ty.dtype.bytes() < 4)
        || graph.nodes.iter().any(|node| node.operator().is_some_and(|operator| operator.has(Trait::UsesCudnn)))
        || matmul.getattr("fp32_precision")?.eq("tf32")?;
    Ok(if is_narrow { tolerance(Some(DType::BF16)) } else { 0.0 })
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
    for input in graph.writes.iter().map(Write::input) {
        inputs[input] = Layout::of(graph.ty(graph.inputs[input]), &bindings.ints).copy_of(&inputs[input])?;
    }
    let outputs = executable.run_forward(py, &inputs, objects, &mut bindings, &mut false)?;
    let mut trial = Trial {
        results: outputs[..graph.results.len()].iter().cloned().map(Some).collect(),
        written: graph.writes.iter().map(|write| Some(inputs[write.input()].clone())).collect(),
        gradients: Vec::new(),
    };
    if graph.nodes.iter().any(|node| matches!(&node.op, Op::Aten(op) if op.effect == Effect::Opaque)) {
        return Ok(trial);
    }
    let module = executable.torch.module(py);
    let options =
        [("generator", module.call_method0("Generator")?.call_method1("manual_seed", (0,))?)].into_py_dict(py)?;
    for of in (0..executable.parts.len()).map(|position| executable.part(position)) {
        for (formula, program) in of.part.formulas().iter().zip(&of.linked.programs.whole) {
            let random = |value| {
                module.call_method("rand", (Layout::of(graph.ty(value), &bindings.ints).sizes,), Some(&options))
            };
            let tangents = formula.tangents.iter().map(|tangent| tangent.map(random).transpose());
            let (saved, tangents) = (of.saved_among(&inputs, &outputs), tangents.collect::<PyResult<Vec<_>>>()?);
            trial.gradients.push(of.run(py, program, saved, &tangents, objects, &mut bindings)?);
        }
    }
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
fn first_mismatch(found: &[Option<Obj<'_>>], wanted: &[Option<Obj<'_>>], noise: f64) -> PyResult<Option<usize>> {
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
