//! Sharing the interpreter between callers and our own threads.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use stoker_process::{forks, pace};

/// How often a parked caller looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static PARKED: Cell<bool> = const { Cell::new(false) };
}

/// State that only the holder of the GIL touches. Its lock is therefore never contended, nor held across a fork.
#[derive(Default)]
pub struct GilCell<T>(Mutex<T>);

impl<T> GilCell<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `change` must run no Python code. Dropping an object can, so return what is to be dropped.
    pub fn with<R>(&self, _: Python<'_>, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut lock(&self.0))
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits without the GIL until `done`, which is given a time to block for, says so. False if `timeout` came first.
pub fn park(py: Python<'_>, timeout: Option<Duration>, done: impl Fn(Duration) -> bool + Sync) -> PyResult<bool> {
    let start = Instant::now();
    let outer = PARKED.replace(true);
    let result = loop {
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        if py.detach(|| pace::awaiting(|| done(left.min(SIGNAL_INTERVAL)))) {
            break Ok(true);
        }
        if let Err(interrupt) = py.check_signals() {
            break Err(interrupt);
        }
        if left.is_zero() {
            break Ok(false);
        }
    };
    PARKED.set(outer);
    result
}

/// False where a compile may be waiting for this very thread: in a stage, a parked caller's signal handler, or a fork.
pub fn may_park() -> bool {
    !PARKED.get() && !stoker_actors::on_actor_thread() && !forks::is_forking()
}

/// The only way by which our threads take the GIL. Once it is shut, none touches the interpreter again.
#[derive(Default)]
pub struct Gate {
    state: Mutex<GateState>,
    emptied: Condvar,
}

#[derive(Default)]
struct GateState {
    shut: bool,
    inside: usize,
}

struct Inside<'a>(&'a Gate);

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).inside -= 1;
        self.0.emptied.notify_all();
    }
}

impl Gate {
    /// `None` if the process is exiting.
    pub fn attach<T>(&self, work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
        let _inside = {
            let mut state = lock(&self.state);
            if state.shut {
                return None;
            }
            state.inside += 1;
            Inside(self)
        };
        Some(Python::attach(work))
    }

    pub fn is_shut(&self) -> bool {
        lock(&self.state).shut
    }

    pub fn shut(&self) {
        lock(&self.state).shut = true;
    }

    /// Call it without the GIL, which those inside need in order to leave.
    pub fn wait_until_empty(&self, timeout: Duration) {
        drop(self.emptied.wait_timeout_while(lock(&self.state), timeout, |state| state.inside > 0));
    }
}
