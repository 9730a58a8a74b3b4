//! How callers follow a compile, and how a stage borrows the thread of a caller that is parked.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, select};
use stoker_process::{contain, forks};

use crate::Fault;

/// A compile passes these in order. One that ends early, for whatever reason, passes all that are left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The plan's guards are known, from the cache or from a trace.
    Guarded,
    Installed,
    Finished,
}

/// Follows one compile. Any number of threads may wait on it.
#[derive(Clone)]
pub struct Ticket {
    /// Nothing is ever sent: closing a channel is what wakes all of its receivers at once.
    milestones: [Receiver<Infallible>; 3],
    cancel: Arc<AtomicBool>,
}

/// The compile's own end of a [`Ticket`].
pub(crate) struct Progress {
    milestones: [Option<Sender<Infallible>>; 3],
    cancel: Arc<AtomicBool>,
}

impl Ticket {
    pub(crate) fn new(cancel: Arc<AtomicBool>) -> (Self, Progress) {
        let channels = [bounded(0), bounded(0), bounded(0)];
        let ticket = Self { milestones: channels.each_ref().map(|ends| ends.1.clone()), cancel: cancel.clone() };
        (ticket, Progress { milestones: channels.map(|ends| Some(ends.0)), cancel })
    }

    pub fn has_passed(&self, milestone: Milestone) -> bool {
        self.milestones[milestone as usize].try_recv().is_err_and(|error| error.is_disconnected())
    }

    /// Whether the milestone was passed in time.
    pub fn wait(&self, milestone: Milestone, timeout: Duration) -> bool {
        self.milestones[milestone as usize].recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }

    /// Ends the compile before its next stage. A plan that is already installed is still stored.
    pub fn cancel(&self) {
        self.cancel.store(true, Ordering::Relaxed);
    }
}

impl Progress {
    pub fn pass(&mut self, milestone: Milestone) {
        self.milestones[..=milestone as usize].fill(None);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.load(Ordering::Relaxed)
    }
}

type Errand = Box<dyn FnOnce() + Send>;

/// The stages' handle on the caller that missed.
pub struct Caller {
    errands: Sender<Errand>,
    present: Weak<()>,
}

/// Held by the caller that missed, for as long as it waits.
pub struct Parked {
    errands: Receiver<Errand>,
    _present: Arc<()>,
}

impl Caller {
    pub fn new() -> (Self, Parked) {
        // With no buffer, an errand is either taken or refused: none is stranded when the caller leaves.
        let (sender, receiver) = bounded(0);
        let present = Arc::new(());
        (Self { errands: sender, present: Arc::downgrade(&present) }, Parked { errands: receiver, _present: present })
    }

    /// Once this is false the caller is running again, and may be changing what a stage reads.
    pub fn is_parked(&self) -> bool {
        self.present.strong_count() > 0
    }

    /// Runs `work` on the caller's thread if that is still parked, and otherwise on this one.
    pub fn borrow_thread<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Fault> {
        let (reply, answer) = bounded(1);
        let span = tracing::Span::current();
        let errand = Box::new(move || {
            let _busy = forks::busy();
            let result = span.in_scope(|| contain(work));
            drop(span);
            drop(reply.send(result));
        });
        if let Err(refused) = forks::resting(|| self.errands.send(errand)) {
            refused.into_inner()();
        }
        forks::resting(|| answer.recv()).map_err(|_| Fault::from("the caller dropped an errand"))?
    }
}

impl Parked {
    /// As [`Ticket::wait`], but returns early after running an errand for a stage.
    pub fn wait(&self, ticket: &Ticket, milestone: Milestone, timeout: Duration) -> bool {
        select! {
            recv(ticket.milestones[milestone as usize]) -> _ => true,
            recv(self.errands) -> errand => match errand {
                Ok(errand) => {
                    errand();
                    false
                }
                Err(_) => ticket.wait(milestone, timeout),
            },
            default(timeout) => false,
        }
    }
}
