//! Decides when a schedule is recorded as a CUDA graph, and which recording serves a call.

use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use stoker_cuda::Stream;
use stoker_ir::Bindings;
use stoker_ir::loops::Kernel;
use stoker_ir::program::Program;
use stoker_torch::{Obj, TensorRef};

use super::capturable::Capturable;
use super::recording::Recording;
use crate::failure::Failure;
use crate::frame::Inputs;
use crate::schedule::Schedule;

/// Each recording keeps all the memory of one run, so their number is bounded.
const MOST_RECORDINGS: usize = 8;
const MOST_CASES: usize = 64;
/// By this call a case is recorded, even if the inputs that stay in place keep changing.
const LAST_WARM_UP: u32 = 8;

type Outputs<'py> = Vec<Option<Obj<'py>>>;

pub(crate) struct Graphs {
    program: Capturable,
    /// Set to turn graphs on. It counts the outputs that the user may get hold of, which come first.
    visible_outputs: OnceLock<usize>,
    /// Held while Python runs, so nobody waits for it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cases: Vec<Case>,
    recordings_made: usize,
}

/// The calls on one stream, with one value for each symbol that is not read from the GPU's memory.
struct Case {
    stream: Stream,
    bindings: Bindings,
    calls: u32,
    /// By input: where it was in the last call, whether it was there in the call before too, and whether it has ever
    /// left a place where a recording expected it.
    addresses: Vec<usize>,
    stayed: Vec<bool>,
    wanders: Vec<bool>,
    recordings: Vec<Recording>,
}

impl Case {
    fn is_for(&self, stream: Stream, bindings: &Bindings, by_reals: bool) -> bool {
        let bits = |real: &f64| real.to_bits();
        (self.stream, &self.bindings.ints) == (stream, &bindings.ints)
            && (!by_reals || self.bindings.reals.iter().map(bits).eq(bindings.reals.iter().map(bits)))
    }

    /// Notes a call that no recording serves. Returns whether it is time to record.
    fn observe(&mut self, addresses: Vec<usize>) -> bool {
        if !self.recordings.iter().any(|recording| recording.misplaced(&addresses).next().is_none()) {
            let moved = self.recordings.last().into_iter().flat_map(|recording| recording.misplaced(&addresses));
            moved.for_each(|input| self.wanders[input] = true);
        }
        let stayed: Vec<bool> = addresses.iter().zip(&self.addresses).map(|(now, before)| now == before).collect();
        let settled = stayed == self.stayed || self.calls >= LAST_WARM_UP;
        (self.addresses, self.stayed, self.calls) = (addresses, stayed, self.calls.saturating_add(1));
        self.calls > 2 && settled
    }
}

impl Graphs {
    pub fn of(program: &Program, kernels: &[Kernel]) -> Option<Graphs> {
        let program = Capturable::of(program, kernels)?;
        Some(Graphs { program, visible_outputs: OnceLock::new(), state: Mutex::default() })
    }

    pub fn turn_on(&self, visible_outputs: usize) {
        self.visible_outputs.get_or_init(|| visible_outputs);
    }

    pub fn is_on(&self) -> bool {
        self.visible_outputs.get().is_some()
    }

    /// The outputs, if a graph made them. Otherwise nothing has been done, and the steps must run one by one.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        schedule: &Schedule,
        inputs: &Inputs<'_, 'py>,
        bindings: &Bindings,
        committed: &mut bool,
    ) -> Result<Option<Outputs<'py>>, Failure> {
        let (Some(&visible), Ok(mut state)) = (self.visible_outputs.get(), self.state.try_lock()) else {
            return Ok(None);
        };
        let (current, stream) = super::enter(&schedule.host, self.program.device)?;
        // A hook may read a saved tensor on another stream, after it has let go of it.
        let has_hooks = || crate::has_saved_tensor_hooks(py);
        if current.is_capturing(stream)? || (visible < schedule.steps.outputs.len() && has_hooks()?) {
            return Ok(None);
        }
        drop(current);
        let _below = schedule.torch.below_autograd();
        let inputs = used_inputs(py, schedule, inputs)?;
        let address = |input: &Obj<'_>| TensorRef::of(input).map_or(0, |tensor| tensor.data_ptr() as usize);
        let addresses: Vec<usize> = inputs.iter().map(address).collect();

        let State { cases, recordings_made } = &mut *state;
        let Some(known) = cases.iter().position(|case| case.is_for(stream, bindings, self.program.depends_on_reals))
        else {
            // Numbers that change with every call must not crowd out the cases that repeat.
            if cases.len() == MOST_CASES {
                cases.retain(|case| !case.recordings.is_empty());
            }
            let (wanders, bindings) = (vec![false; inputs.len()], bindings.clone());
            cases.push(Case {
                stream,
                bindings,
                calls: 1,
                addresses,
                stayed: Vec::new(),
                wanders,
                recordings: Vec::new(),
            });
            return Ok(None);
        };
        let case = &mut cases[known];
        let serves = |recording: &Recording| recording.misplaced(&addresses).next().is_none() && recording.is_free();
        let recording = match case.recordings.iter().position(serves) {
            Some(position) => {
                case.addresses = addresses;
                &case.recordings[position]
            }
            None => {
                let is_due = case.observe(addresses) && *recordings_made < MOST_RECORDINGS;
                let in_place: Vec<bool> =
                    case.stayed.iter().zip(&case.wanders).map(|(stayed, wanders)| *stayed && !wanders).collect();
                // A write to a copy would be lost.
                if !is_due || !self.program.written.iter().all(|input| in_place[*input]) {
                    return Ok(None);
                }
                *recordings_made += 1;
                match Recording::make(py, schedule, &self.program, &inputs, &in_place, bindings, visible) {
                    Ok(recording) => case.recordings.push(recording),
                    Err(failure) => {
                        // Memory may be free another time. Anything else would fail again.
                        if failure.is_out_of_memory(py) {
                            case.calls = 0;
                        } else {
                            *recordings_made = MOST_RECORDINGS;
                        }
                        py.import("stoker._cuda")?
                            .call_method1("warn_of_failed_capture", (failure.into_exception(),))?;
                        return Ok(None);
                    }
                }
                &case.recordings[case.recordings.len() - 1]
            }
        };
        recording.send_numbers(schedule, self.program.device, bindings)?;
        recording.launch(py, schedule.torch, &inputs, || *committed |= self.program.commits).map(Some)
    }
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
