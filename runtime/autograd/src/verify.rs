//! Checks a plan's first calls against its graph run on ATen, forward and backward.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::graph::{Effect, Graph, Op, Write};
use stoker_ir::operators::Trait;
use stoker_ir::{Bindings, DType, Device};
use stoker_torch::Obj;

use crate::Executable;
use crate::closeness::{agree, has_values, largest};
use stoker_tensors::views::{Layout, tensor};
use stoker_tensors::{Failure, OutOfMemoryError, RunError, Snapshot};

/// Sums of values near one that cancel leave about this much, in units of the tolerance.
const SMALLEST_SCALE: f64 = 1e-2;
/// A gradient may be off by this part of its own largest value. Rounding at other places, as in a deep network of half
/// types, can move it by several hundredths.
const OWN_TOLERANCE: f64 = 1.0 / 3.0;
/// Tangents that are larger by this factor give the same gradients, scaled, but rounded differently.
const OTHER_ROUNDING: f64 = 3.0;
/// How many times ATen's own rounding a gradient that cancels may be off by.
const ROUNDING_MARGIN: f64 = 32.0;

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
        let attempt =
            |executable, gain| random.rewound(py, || trial(py, executable, inputs, objects, bindings.clone(), gain));
        let differs = |what: String| Err(RunError::Fault(format!("the compiled graph differs from ATen: {what}")));
        let (found, wanted) = match (attempt(executable, 1.0)?, attempt(&self.reference, 1.0)?) {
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
            for (position, (found, wanted)) in found.iter().zip(wanted).enumerate() {
                let (bound, scale) = (bound(found, wanted, noise)?, magnitude(wanted)?.max(SMALLEST_SCALE));
                if !agree(found.as_ref(), wanted.as_ref(), bound, bound * scale)? {
                    return differs(format!("in {what} {position}"));
                }
            }
        }
        let mut doubtful = Vec::new();
        for (formula, (found, wanted)) in found.gradients.into_iter().zip(wanted.gradients).enumerate() {
            let magnitudes = wanted.iter().map(magnitude).collect::<PyResult<Vec<_>>>()?;
            let scale = magnitudes.iter().copied().fold(SMALLEST_SCALE, f64::max);
            for (edge, ((found, wanted), own)) in found.into_iter().zip(wanted).zip(magnitudes).enumerate() {
                let bound = bound(&found, &wanted, noise)?;
                let close = (own * OWN_TOLERANCE).max(bound * scale * SMALLEST_SCALE).min(bound * scale);
                if agree(found.as_ref(), wanted.as_ref(), bound, close)? {
                    continue;
                }
                if !agree(found.as_ref(), wanted.as_ref(), bound, bound * scale)? {
                    return differs(format!("in gradient {edge} of backward {formula}"));
                }
                doubtful.extend(wanted.map(|wanted| (formula, edge, found, wanted, bound)));
            }
        }
        // Each of these is small beside the others, and far off. It is either wrong, or only what cancelling leaves.
        let Some(Ok(again)) = doubtful.first().map(|_| attempt(&self.reference, OTHER_ROUNDING)).transpose()? else {
            return Ok(());
        };
        for (formula, edge, found, wanted, bound) in doubtful {
            let Some(again) = &again.gradients[formula][edge] else { continue };
            let rounding = largest(&again.div(OTHER_ROUNDING)?.sub(&wanted)?)?;
            if !agree(found.as_ref(), Some(&wanted), bound, ROUNDING_MARGIN * rounding)? {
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

/// Runs on copies of the inputs that the graph writes, with the same made-up tangents each time, times `gain`.
fn trial<'py>(
    py: Python<'py>,
    executable: &Executable,
    inputs: &[Obj<'py>],
    objects: &[Obj<'py>],
    mut bindings: Bindings,
    gain: f64,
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
                let sizes = Layout::of(graph.ty(value), &bindings.ints).sizes;
                module.call_method("rand", (sizes,), Some(&options))?.call_method1("mul_", (gain,))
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

/// The tolerance for a pair of tensors. Integers have none.
fn bound(found: &Option<Obj<'_>>, wanted: &Option<Obj<'_>>, noise: f64) -> PyResult<f64> {
    let own = tolerance(found.as_ref().or(wanted.as_ref()).map(tensor).transpose()?.and_then(|it| it.dtype()));
    Ok(if own > 0.0 { own.max(noise) } else { own })
}

fn magnitude(object: &Option<Obj<'_>>) -> PyResult<f64> {
    object.as_ref().filter(has_values).map_or(Ok(0.0), largest)
}
