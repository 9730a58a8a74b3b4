//! The frame hook of PEP 523, for one thread at a time.
//!
//! CPython has one hook for all threads, and calls are slower while it is set. So it is set only while some thread
//! wants it, and the frames of other threads pass straight through.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, _PyFrameEvalFunction, _PyInterpreterFrame};
use pyo3::prelude::*;

use crate::Obj;
use crate::frame::RawFrame;
use crate::layout::Ptr;

unsafe extern "C" {
    fn _PyEval_EvalFrameDefault(thread: *mut ffi::PyThreadState, frame: *mut _PyInterpreterFrame, throw: c_int) -> Ptr;
}

/// A frame that has its arguments, and has not run yet.
pub struct Starting<'py> {
    pub function: Obj<'py>,
    pub code: Obj<'py>,
    pub locals: Vec<Option<Obj<'py>>>,
}

pub enum Decision<'py> {
    /// CPython runs the frame, and the hook sees its callees.
    Run,
    /// CPython runs the frame and all that it calls.
    RunUnhooked,
    /// The hook has done the frame's work.
    Done(PyResult<Obj<'py>>),
}

/// It is not called for the frames that it starts itself, nor for generators that go on.
pub type Hook<'a, 'py> = &'a dyn Fn(Starting<'py>) -> Decision<'py>;

thread_local! {
    static HOOK: Cell<Option<Hook<'static, 'static>>> = const { Cell::new(None) };
    /// The frame that this thread last handed to the next evaluator, while that runs.
    static HANDED_ON: Cell<*mut _PyInterpreterFrame> = const { Cell::new(std::ptr::null_mut()) };
}

/// How many threads have a hook, and what ran frames before the first did. Locked only under the GIL.
static INSTALLED: Mutex<(usize, Option<_PyFrameEvalFunction>)> = Mutex::new((0, None));

/// Puts this thread's earlier hook back.
struct Restore(Option<Hook<'static, 'static>>);

impl Drop for Restore {
    fn drop(&mut self) {
        set(self.0);
    }
}

/// Runs `body` with this thread's hook replaced.
pub fn with_hook<'py, R>(_py: Python<'py>, hook: Option<Hook<'_, 'py>>, body: impl FnOnce() -> R) -> R {
    // SAFETY: the hook is taken out again before this returns, and is called only on this thread, under the GIL.
    let hook = unsafe { std::mem::transmute::<Option<Hook<'_, 'py>>, Option<Hook<'static, 'static>>>(hook) };
    let _restore = Restore(set(hook));
    body()
}

fn set(hook: Option<Hook<'static, 'static>>) -> Option<Hook<'static, 'static>> {
    let earlier = HOOK.replace(hook);
    if earlier.is_some() == hook.is_some() {
        return earlier;
    }
    let (threads, next) = &mut *INSTALLED.lock().expect("nothing panics under this lock");
    *threads = if hook.is_some() { *threads + 1 } else { *threads - 1 };
    // SAFETY: every caller holds the GIL.
    unsafe {
        let interpreter = ffi::PyInterpreterState_Get();
        let current = ffi::_PyInterpreterState_GetEvalFrameFunc(interpreter);
        let is_ours = std::ptr::fn_addr_eq(current, evaluate as _PyFrameEvalFunction);
        if *threads == 1 && hook.is_some() && !is_ours {
            *next = Some(current);
            ffi::_PyInterpreterState_SetEvalFrameFunc(interpreter, Some(evaluate));
        } else if *threads == 0 && is_ours {
            ffi::_PyInterpreterState_SetEvalFrameFunc(interpreter, *next);
        }
    }
    earlier
}

unsafe extern "C" fn evaluate(thread: *mut ffi::PyThreadState, frame: *mut _PyInterpreterFrame, throw: c_int) -> Ptr {
    let next: _PyFrameEvalFunction = hand_on;
    // SAFETY: CPython hands over a frame, under the GIL.
    unsafe {
        // Dynamo's hook and ours can each have been installed over the other, and would pass it back for ever.
        if HANDED_ON.get() == frame {
            return _PyEval_EvalFrameDefault(thread, frame, throw);
        }
        let raw = frame.cast::<RawFrame>();
        let Some(hook) = HOOK.get().filter(|_| throw == 0 && RawFrame::is_new(raw)) else {
            return next(thread, frame, throw);
        };
        match decide(hook, raw) {
            Ok(result) => {
                // Up to 3.11, the caller frees the frame.
                #[cfg(Py_3_12)]
                discard(next, thread, frame);
                result
            }
            Err(Decision::Run) => next(thread, frame, throw),
            Err(_) => with_hook(Python::assume_attached(), None, || next(thread, frame, throw)),
        }
    }
}

unsafe extern "C" fn hand_on(thread: *mut ffi::PyThreadState, frame: *mut _PyInterpreterFrame, throw: c_int) -> Ptr {
    let next = INSTALLED.lock().ok().and_then(|installed| installed.1).expect("set before the hook is");
    let outer = HANDED_ON.replace(frame);
    // SAFETY: these are the arguments that CPython gave.
    let result = unsafe { next(thread, frame, throw) };
    HANDED_ON.set(outer);
    result
}

/// Frees a frame that will not run, and keeps any exception that is set.
///
/// CPython has no public function for that. But it unwinds a frame into which an exception is thrown, and one that
/// has not started has no handlers.
#[cfg(Py_3_12)]
unsafe fn discard(next: _PyFrameEvalFunction, thread: *mut ffi::PyThreadState, frame: *mut _PyInterpreterFrame) {
    // SAFETY: the caller holds the GIL, and does not use the frame again.
    unsafe {
        let raised = ffi::PyErr_GetRaisedException();
        ffi::PyErr_SetNone(ffi::PyExc_GeneratorExit);
        // Debuggers and profilers must not see this.
        ffi::PyThreadState_EnterTracing(thread);
        next(thread, frame, 1);
        ffi::PyThreadState_LeaveTracing(thread);
        ffi::PyErr_SetRaisedException(raised);
    }
}

/// The frame's result, or how CPython is to run it. Not inlined, to keep deep recursion light on the stack.
#[inline(never)]
unsafe fn decide(hook: Hook<'static, 'static>, frame: *mut RawFrame) -> Result<Ptr, Decision<'static>> {
    // SAFETY: the caller holds the GIL throughout, and the frame owns its function, code and arguments.
    Python::attach(|_| unsafe {
        let py = Python::assume_attached();

        let starting = Starting {
            function: Bound::from_borrowed_ptr(py, (*frame).function.object()),
            code: Bound::from_borrowed_ptr(py, (*frame).code.object()),
            locals: RawFrame::slots(frame)
                .iter()
                .map(|slot| Bound::from_borrowed_ptr_or_opt(py, slot.object()))
                .collect(),
        };
        let panicked = |_| Decision::Done(Err(PyRuntimeError::new_err("stoker's frame hook failed")));
        match catch_unwind(AssertUnwindSafe(|| with_hook(py, None, || hook(starting)))).unwrap_or_else(panicked) {
            Decision::Done(Ok(result)) => Ok(result.into_ptr()),
            Decision::Done(Err(error)) => {
                error.restore(py);
                Ok(std::ptr::null_mut())
            }
            run => Err(run),
        }
    })
}
