//! Threads at low priority, fed through a bounded channel.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crossbeam::channel::{Sender, bounded};
use stoker_process::forks;

use crate::BuildError;
use crate::compiler::sweep_scratch;
use crate::process::lower_this_threads_priority;

const QUEUE_LENGTH: usize = 32;

type Job = Box<dyn FnOnce() + Send>;

pub struct Pool {
    size: usize,
    scratch: PathBuf,
    state: Mutex<State>,
}

enum State {
    Unstarted,
    Running { queue: Sender<Job>, threads: Vec<JoinHandle<()>> },
    Stopped,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { size, scratch: std::env::temp_dir(), state: Mutex::new(State::Unstarted) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn waiting(&self) -> usize {
        match &*self.state.lock().unwrap_or_else(PoisonError::into_inner) {
            State::Running { queue, .. } => queue.len(),
            State::Unstarted | State::Stopped => 0,
        }
    }

    /// Waits while the queue is full. A job that panics is dropped, with whatever it would have answered on.
    pub fn submit(&self, job: impl FnOnce() + Send + 'static) -> Result<(), BuildError> {
        let queue = self.queue()?;
        forks::resting(|| queue.send(Box::new(job))).map_err(|_| BuildError::Stopped)
    }

    fn queue(&self) -> Result<Sender<Job>, BuildError> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let State::Unstarted = *state {
            *state = self.start().map_err(|cause| BuildError::Io(format!("no thread could be started: {cause}")))?;
        }
        match &*state {
            State::Running { queue, .. } => Ok(queue.clone()),
            State::Unstarted | State::Stopped => Err(BuildError::Stopped),
        }
    }

    fn start(&self) -> std::io::Result<State> {
        let (queue, jobs) = bounded::<Job>(QUEUE_LENGTH);
        let spawn = |number| {
            let (jobs, scratch) = (jobs.clone(), self.scratch.clone());
            thread::Builder::new().name(format!("stoker-build-{number}")).stack_size(16 << 20).spawn(move || {
                lower_this_threads_priority();
                if number == 0 {
                    sweep_scratch(&scratch);
                }
                for job in jobs {
                    let _busy = forks::busy();
                    catch_unwind(AssertUnwindSafe(job)).ok();
                }
            })
        };
        Ok(State::Running { threads: (0..self.size).map(spawn).collect::<Result<_, _>>()?, queue })
    }

    /// Returns when the jobs already submitted have ended.
    pub fn stop(&self) {
        let state = std::mem::replace(&mut *self.state.lock().unwrap_or_else(PoisonError::into_inner), State::Stopped);
        if let State::Running { queue, threads } = state {
            drop(queue);
            for thread in threads {
                thread.join().ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_bounded_and_outlives_a_panic() {
        let pool = Pool::new(1);
        let (release, held) = bounded::<()>(0);
        let (started, has_started) = bounded(0);
        let block_then_panic = move || {
            started.send(()).unwrap();
            held.recv().expect("a deliberate panic");
        };
        pool.submit(block_then_panic).unwrap();
        has_started.recv().unwrap();

        let (done, finished) = bounded(2 * QUEUE_LENGTH);
        let offer = |done: Sender<()>| pool.queue().unwrap().try_send(Box::new(move || done.send(()).unwrap())).is_ok();
        assert_eq!((0..2 * QUEUE_LENGTH).filter(|_| offer(done.clone())).count(), QUEUE_LENGTH);
        assert_eq!(pool.waiting(), QUEUE_LENGTH);

        drop(release);
        pool.stop();
        assert_eq!(finished.len(), QUEUE_LENGTH);
        assert!(matches!(pool.submit(|| ()), Err(BuildError::Stopped)));
    }
}
