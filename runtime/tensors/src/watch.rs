//! Runs a schedule one step at a time, for torch's profiler and for `explain`. Otherwise none of this runs.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;
use stoker_executor::{Label, Stretch};

use crate::failure::Failure;
use crate::frame::Frame;
use crate::schedule::Schedule;

#[derive(Default)]
pub struct Times {
    /// The time spent in each step, by the identity of its schedule and its position in the program.
    steps: FxHashMap<(usize, usize), Duration>,
    /// Why backwards ran on eager's nodes and not on their programs.
    pub unfoldings: BTreeSet<&'static str>,
}

thread_local!(static TIMES: RefCell<Option<Times>> = const { RefCell::new(None) });

impl Times {
    /// Times the steps that `work` runs on this thread.
    pub fn during<T>(work: impl FnOnce() -> T) -> (T, Times) {
        struct Restore(Option<Times>);
        impl Drop for Restore {
            fn drop(&mut self) {
                TIMES.set(self.0.take());
            }
        }
        let _outer = Restore(TIMES.replace(Some(Times::default())));
        (work(), TIMES.take().unwrap_or_default())
    }

    /// `None` if the step did not run.
    pub fn of(&self, schedule: &Schedule, step: usize) -> Option<Duration> {
        self.steps.get(&(schedule.steps.identity, step)).copied()
    }
}

pub fn note_unfolding(reason: &'static str) {
    TIMES.with_borrow_mut(|times| times.iter_mut().for_each(|times| _ = times.unfoldings.insert(reason)));
}

fn is_profiling(py: Python<'_>) -> PyResult<bool> {
    static PROFILER: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let globals = PROFILER.get_or_try_init(py, || py.import("torch.autograd.profiler").map(|it| it.dict().unbind()))?;
    globals.bind(py).get_item(intern!(py, "_is_profiler_enabled"))?.map_or(Ok(false), |flag| flag.is_truthy())
}

#[inline]
pub(crate) fn is_wanted(py: Python<'_>) -> PyResult<bool> {
    Ok(TIMES.with_borrow(Option::is_some) || is_profiling(py)?)
}

/// Keeps the GIL throughout, as waiting to get it back would count as the step's time.
#[cold]
pub(crate) fn run(frame: &mut Frame<'_, '_>) -> Result<(), Failure> {
    let (py, schedule) = (frame.py, frame.schedule);
    let ranges =
        is_profiling(py)?.then(|| py.import("torch._C._profiler")?.getattr("_RecordFunctionFast")).transpose()?;
    let mut labels = schedule.steps.labels.iter().peekable();
    for (number, stretch) in schedule.steps.stretches.iter().enumerate() {
        let mut label_at = |within| labels.next_if(|label| (label.stretch, label.within) == (number, within));
        match stretch {
            // The profiler hears of an operator from torch itself.
            Stretch::Aten(call) => timed(schedule, label_at(0), || schedule.steps.calls[*call].run(frame))?,
            Stretch::Native { steps, .. } => {
                for (within, step) in steps.chunks(1).enumerate() {
                    let label = label_at(within);
                    let range = ranges.as_ref().zip(label).map(|(range, label)| range.call1((&label.name,)));
                    let range = range.transpose()?;
                    range.iter().try_for_each(|range| range.call_method0("__enter__").map(drop))?;
                    let outcome = timed(schedule, label, || frame.memory.run(step, &mut frame.tensors));
                    let no_error = (py.None(), py.None(), py.None());
                    range.map(|range| range.call_method1("__exit__", no_error)).transpose()?;
                    outcome?;
                }
            }
        }
    }
    Ok(())
}

fn timed<T>(schedule: &Schedule, label: Option<&Label>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let (outcome, spent) = (work(), start.elapsed());
    TIMES.with_borrow_mut(|times| {
        if let Some((times, label)) = times.as_mut().zip(label) {
            *times.steps.entry((schedule.steps.identity, label.step)).or_default() += spent;
        }
    });
    outcome
}
