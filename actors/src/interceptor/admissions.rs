//! The compiles in flight.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Milestone, Ticket};

/// There is no room for another compile until this one, the oldest, has finished.
pub struct Full(pub Ticket);

pub struct Admissions {
    tickets: Mutex<Vec<Ticket>>,
    capacity: usize,
}

impl Admissions {
    pub fn new(capacity: usize) -> Self {
        Self { tickets: Mutex::default(), capacity }
    }

    pub fn admit(&self, ticket: &Ticket) -> Result<(), Full> {
        let mut tickets = self.unfinished();
        if tickets.len() >= self.capacity {
            return Err(Full(tickets[0].clone()));
        }
        tickets.push(ticket.clone());
        Ok(())
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Ticket> {
        self.unfinished().clone()
    }

    /// Whether all finished in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while let Some(oldest) = self.pending().first() {
            if !oldest.wait(Milestone::Finished, deadline.saturating_duration_since(Instant::now())) {
                return false;
            }
        }
        true
    }

    fn unfinished(&self) -> MutexGuard<'_, Vec<Ticket>> {
        let mut tickets = self.tickets.lock().unwrap_or_else(PoisonError::into_inner);
        tickets.retain(|ticket| !ticket.has_passed(Milestone::Finished));
        tickets
    }
}
