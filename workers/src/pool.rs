//! Threads at low priority, fed through a bounded channel.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crossbeam::channel::{Sender, bounded};
use stoker_process::forks;

use crate::BuildError;
use crate::process::lower_this_threads_priority;

const QUEUE_LENGTH: usize = 32;

type Job = Box<dyn FnOnce() + Send>;

pub struct Pool {
    size: usize,
    name: &'static str,
    stack_bytes: usize,
    /// The first thread does this before its jobs.
    first_chore: Arc<dyn Fn() + Send + Sync>,
    state: Mutex<State>,
}

enum State {
    Unstarted,
    Running { queue: Sender<Job>, threads: Vec<JoinHandle<()>> },
    Stopped,
}

impl Pool {
    pub fn new(
        name: &'static str,
        size: usize,
        stack_bytes: usize,
        first_chore: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self { size, name, stack_bytes, first_chore: Arc::new(first_chore), state: Mutex::new(State::Unstarted) }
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
            let (jobs, first_chore) = (jobs.clone(), self.first_chore.clone());
            thread::Builder::new().name(format!("stoker-{}-{number}", self.name)).stack_size(self.stack_bytes).spawn(
                move || {
                    lower_this_threads_priority();
                    if number == 0 {
                        first_chore();
                    }
                    for job in jobs {
                        let _busy = forks::busy();
                        catch_unwind(AssertUnwindSafe(job)).ok();
                    }
                },
            )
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
        let pool = Pool::new("test", 1, 1 << 20, || ());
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
