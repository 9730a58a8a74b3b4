//! Goes on after a graph break: the broken instruction for real, then each frame's rest, from the inside out.
//!
//! The frames are on a stack of our own, so a loop with a break in it does not recurse.

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use stoker_cpython::Obj;
use stoker_cpython::hook::with_hook;

use crate::callees::calls_modules;
use crate::callers::under_callers;
use crate::frame::Frame;
use crate::step::Flow;
use crate::{Outcome, Resume, compiling_callees};

/// The frames that a plan left unfinished.
pub struct Continuation<'py> {
    /// Outermost first.
    pub(crate) frames: Vec<Frame<'py>>,
    pub(crate) handling: Option<Obj<'py>>,
    pub(crate) rest_eagerly: bool,
    /// False where the plan stopped only to let the user's code raise, or a loop turn.
    pub(crate) is_break: bool,
}

/// What to do with the innermost frame.
enum Task<'py> {
    /// Run its next instruction for real. If only CPython can, this says whether to compile its callees.
    Step {
        is_break: bool,
    },
    /// Look for a plan for its rest.
    Offer,
    Finish {
        compile_callees: bool,
    },
    /// Hand it the outcome of the call that it waits for.
    Deliver(PyResult<Obj<'py>>),
}

struct Driver<'a, 'py> {
    py: Python<'py>,
    resume: Resume<'a, 'py>,
    frames: Vec<Frame<'py>>,
    handling: Option<Handling<'py>>,
}

/// While an `except` block of traced code is open, CPython must see its exception as the one being handled.
/// No plan knows of that, so the frames up to and including the one at `depth` finish eagerly.
struct Handling<'py> {
    depth: usize,
    earlier: Option<Obj<'py>>,
}

/// Runs the rest of a call, and gives its result.
pub fn drive<'py>(py: Python<'py>, continuation: Continuation<'py>, resume: Resume<'_, 'py>) -> PyResult<Obj<'py>> {
    let mut driver = Driver { py, resume, frames: Vec::new(), handling: None };
    let mut task = driver.enter(continuation);
    while let Some(frame) = driver.frames.pop() {
        task = driver.perform(task, frame);
    }
    match task {
        Task::Deliver(result) => result,
        _ => Err(PyRuntimeError::new_err("a plan of stoker's stopped in no frame")),
    }
}

/// The error for a fault that came too late to be hidden by running eagerly.
pub(crate) fn late_fault(message: &str) -> PyErr {
    PyRuntimeError::new_err(format!("stoker failed after it had begun to change the program's state: {message}"))
}

impl<'py> Driver<'_, 'py> {
    fn enter(&mut self, continuation: Continuation<'py>) -> Task<'py> {
        let Continuation { frames, handling, rest_eagerly, is_break } = continuation;
        self.handling = handling.map(|exception| Handling::start(&exception, self.frames.len()));
        self.frames.extend(frames);
        match (&self.handling, rest_eagerly) {
            (Some(_), _) => Task::Finish { compile_callees: false },
            (None, true) => Task::Finish { compile_callees: is_break },
            (None, false) => Task::Step { is_break },
        }
    }

    /// Puts the frame back unless it has ended.
    fn perform(&mut self, task: Task<'py>, mut frame: Frame<'py>) -> Task<'py> {
        let flow = match task {
            // The break may lie in a wrapper or a hook, as with DDP and FSDP, and the modules inside can still compile.
            Task::Step { is_break: true } if calls_modules(&frame) => {
                under_callers(&self.frames, || compiling_callees(self.py, self.resume, || frame.step()))
            }
            Task::Step { is_break: true } => under_callers(&self.frames, || frame.step()),
            Task::Step { .. } => frame.step(),
            Task::Offer if frame.is_at_plain_step() => frame.step(),
            Task::Offer if self.handling.is_none() => return self.offer(frame),
            Task::Finish { compile_callees } if frame.current().offset.is_some() => {
                return self.finish(frame, compile_callees);
            }
            Task::Finish { .. } => frame.step(),
            Task::Offer => Ok(Flow::NeedsCPython),
            Task::Deliver(Ok(result)) => return self.advance(with_pushed(frame, result), Ok(Flow::Next), Task::Offer),
            Task::Deliver(Err(error)) => {
                let error = frame.add_to_traceback(error);
                return self.advance(frame, Err(error), Task::Offer);
            }
        };
        match (flow, task) {
            (Ok(Flow::NeedsCPython), task) => self.finish(frame, matches!(task, Task::Step { is_break: true })),
            (flow, task @ Task::Finish { .. }) => self.advance(frame, flow, task),
            (flow, _) => self.advance(frame, flow, Task::Offer),
        }
    }

    fn advance(&mut self, mut frame: Frame<'py>, flow: PyResult<Flow<'py>>, next: Task<'py>) -> Task<'py> {
        match flow {
            Ok(Flow::Next) => frame.state.at += 1,
            Ok(Flow::Jump(target)) => frame.state.at = target,
            Ok(Flow::NeedsCPython) => return self.finish(frame, false),
            Ok(Flow::Return(result)) => return self.ended(Ok(result)),
            Err(error) => {
                if let Err(error) = frame.catch(error) {
                    return self.ended(Err(error));
                }
            }
        }
        self.frames.push(frame);
        next
    }

    fn offer(&mut self, frame: Frame<'py>) -> Task<'py> {
        // A loop made of plans alone would never see Ctrl-C.
        let entry = match self.py.check_signals().and_then(|()| frame.entry()) {
            Ok(entry) => entry,
            Err(error) => return self.advance(frame, Err(error), Task::Offer),
        };
        let outcome = (self.resume)(&entry.0, &entry.1);
        drop(entry);
        match outcome {
            Outcome::Return(result) => self.ended(Ok(result)),
            Outcome::Raise(error) => self.ended(Err(error)),
            Outcome::Resume(mut continuation) => {
                match continuation.frames.first_mut().map_or(Ok(()), |advanced| advanced.succeed(frame)) {
                    Ok(()) => self.enter(continuation),
                    Err(error) => self.ended(Err(error)),
                }
            }
            Outcome::Eager | Outcome::Fault { committed: false, .. } => self.finish(frame, false),
            Outcome::Uncaptured => self.finish(frame, true),
            Outcome::Fault { message, committed: true } => self.ended(Err(late_fault(&message))),
        }
    }

    fn finish(&mut self, frame: Frame<'py>, compile_callees: bool) -> Task<'py> {
        let result = under_callers(&self.frames, || match compile_callees {
            true => compiling_callees(self.py, self.resume, || frame.finish()),
            false => with_hook(self.py, None, || frame.finish()),
        });
        self.ended(result)
    }

    fn ended(&mut self, result: PyResult<Obj<'py>>) -> Task<'py> {
        self.handling.take_if(|handling| handling.depth == self.frames.len());
        Task::Deliver(result)
    }
}

fn with_pushed<'py>(mut frame: Frame<'py>, value: Obj<'py>) -> Frame<'py> {
    frame.push(value);
    frame
}

impl<'py> Handling<'py> {
    fn start(exception: &Obj<'py>, depth: usize) -> Handling<'py> {
        // SAFETY: the GIL is held, the first gives a new reference or null, and the second only borrows.
        unsafe {
            let earlier = Bound::from_owned_ptr_or_opt(exception.py(), ffi::PyErr_GetHandledException());
            ffi::PyErr_SetHandledException(exception.as_ptr());
            Handling { depth, earlier }
        }
    }
}

impl Drop for Handling<'_> {
    fn drop(&mut self) {
        // SAFETY: the GIL is held for as long as the lifetime lasts.
        unsafe { ffi::PyErr_SetHandledException(self.earlier.as_ref().map_or_else(|| ffi::Py_None(), Bound::as_ptr)) }
    }
}
