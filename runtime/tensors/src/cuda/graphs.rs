//! Decides when a schedule is recorded as a CUDA graph, and which recording serves a call.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use stoker_cuda::Stream;
use stoker_ir::Bindings;
use stoker_ir::loops::Kernel;
use stoker_ir::program::Program;
use stoker_torch::{Obj, TensorRef};

use super::capturable::Capturable;
use super::pool::{Pool, Pools};
use super::recording::Recording;
use crate::failure::Failure;
use crate::schedule::Schedule;

/// Each recording keeps the outputs of one run, so their number is bounded.
const MOST_RECORDINGS: usize = 8;
const MOST_CASES: usize = 64;
/// By this call a case is recorded, even if the inputs that stay in place keep changing.
const LAST_WARM_UP: u32 = 8;

type Outputs<'py> = Vec<Option<Obj<'py>>>;

/// The outputs that the user may get hold of, which come first.
#[derive(Clone, Copy)]
pub struct Results {
    pub count: usize,
    /// Gradients are mostly gone by the next step, so they are lent. Other results are copied out.
    pub are_gradients: bool,
}

pub(crate) struct Graphs {
    program: Capturable,
    results: Results,
    pools: Arc<Pools>,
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
    recordings: Vec<Arc<Recording>>,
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
    pub fn of(
        program: &Program,
        kernels: &[Kernel],
        device: u8,
        results: Results,
        pools: &Arc<Pools>,
    ) -> Option<Graphs> {
        let program = Capturable::of(program, kernels, device)?;
        Some(Graphs { program, results, pools: pools.clone(), state: Mutex::default() })
    }

    /// The outputs, if a graph made them. Otherwise nothing has been done, and the steps must run one by one.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        schedule: &Schedule,
        inputs: Vec<Obj<'py>>,
        bindings: &Bindings,
        committed: &mut bool,
    ) -> Result<Option<Outputs<'py>>, Failure> {
        let (Some(mut pools), Ok(mut state)) = (self.pools.try_lock(), self.state.try_lock()) else {
            return Ok(None);
        };
        let (current, stream) = super::enter(&schedule.host, self.program.device)?;
        // A hook may read a saved tensor on another stream, after it has let go of it.
        let has_hooks = || crate::has_saved_tensor_hooks(py);
        if current.is_capturing(stream)? || (self.results.count < schedule.steps.outputs.len() && has_hooks()?) {
            return Ok(None);
        }
        drop(current);
        let _below = schedule.torch.below_autograd();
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
        let (case, pool) = (&mut cases[known], Pool::of_stream(&mut pools, stream));
        let fits = |recording: &&Arc<Recording>| recording.misplaced(&addresses).next().is_none();
        let serves = |recording: &Arc<Recording>| fits(&recording) && pool.may_replay(recording);
        let recording = match case.recordings.iter().position(serves) {
            Some(position) => {
                case.addresses = addresses;
                &case.recordings[position]
            }
            None => {
                // Gradients that were still held, as they are while they accumulate, would be held again.
                let lends_all = self.results.are_gradients && !case.recordings.iter().any(|it| fits(&it));
                let copied = if lends_all { 0 } else { self.results.count };
                let is_due = case.observe(addresses) && *recordings_made < MOST_RECORDINGS;
                let in_place: Vec<bool> =
                    case.stayed.iter().zip(&case.wanders).map(|(stayed, wanders)| *stayed && !wanders).collect();
                // A write to a copy would be lost.
                if !is_due || !self.program.written.iter().all(|input| in_place[*input]) {
                    return Ok(None);
                }
                *recordings_made += 1;
                match Recording::make(py, (schedule, &self.program), pool, &inputs, &in_place, bindings, copied) {
                    Ok(recording) => {
                        case.recordings.push(Arc::new(recording));
                        pool.recordings.extend(case.recordings.last().cloned());
                    }
                    Err(failure) => {
                        pool.recorder.take_if(|_| pool.recordings.is_empty());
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
