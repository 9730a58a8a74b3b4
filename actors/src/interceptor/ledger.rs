//! What is remembered of one site's misses: the sizes that they saw, and whether another may be traced.

use stoker_ir::plan::Sightings;

use crate::{Fault, Life, Milestone, Ticket};

/// Bounds the plans that callables make at one site between them, as each new wrapper has a limit of its own.
const SITE_LIMIT: usize = 64;
/// A site may lose this many races against its callers, however low the limit on its plans.
const RACES_ALLOWED: usize = 8;

#[derive(Default)]
pub struct Ledger {
    /// Until its guards are known, nobody can tell which other calls the latest miss will serve. It comes with the
    /// sizes and numbers that its trace takes as fixed.
    latest_miss: Option<(Ticket, Sightings)>,
    /// What was seen by compiles that were given up as out of date, and by the calls that showed it.
    given_up: Sightings,
    /// Traces that ran beside their callers and failed.
    lost_races: usize,
    /// The tracer failed here, and would again.
    pub fault: Option<Fault>,
}

/// Why a site gets no further trace.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Limit(usize),
    /// What it reads has changed under so many traces.
    Restless(usize),
}

impl Ledger {
    pub fn undecided_miss(&self) -> Option<(Ticket, Sightings)> {
        self.latest_miss.clone().filter(|(ticket, _)| !ticket.has_passed(Milestone::Guarded))
    }

    /// `seen` is all that the site has seen, and `arguments` what this call shows.
    pub fn note_miss(&mut self, ticket: Ticket, mut seen: Sightings, arguments: &Sightings) {
        seen.merge(arguments);
        seen.keep_places_of(arguments);
        self.latest_miss = Some((ticket, seen));
    }

    /// Cancels a compile that was planned with `planned` if a call has outdated it, so that the next is for both.
    pub fn give_up_if_outdated(&mut self, ticket: &Ticket, planned: &Sightings, now: &Sightings) -> bool {
        let is_outdated = planned.are_outdated_by(now);
        if is_outdated {
            ticket.cancel();
            self.latest_miss = None;
            [planned, now].into_iter().for_each(|seen| self.given_up.merge(seen));
        }
        is_outdated
    }

    /// With those of the site's plans, these decide what the next trace makes symbolic.
    pub fn sightings<'a>(&self, of_plans: impl IntoIterator<Item = &'a Sightings>) -> Sightings {
        let mut all = self.given_up.clone();
        of_plans.into_iter().for_each(|seen| all.merge(seen));
        all
    }

    pub fn lose_race(&mut self) {
        self.lost_races += 1;
    }

    /// `traces` counts those of the callable that asks, and `plans` are all of the site's. A caller that `will_wait`
    /// holds still, and so can lose no race.
    pub fn allows_trace(&self, traces: usize, plans: &[Life], limit: usize, will_wait: bool) -> Result<(), Refusal> {
        let usage = [(traces, limit), (plans.len(), SITE_LIMIT.max(limit))];
        if let Some((_, limit)) = usage.into_iter().find(|(used, limit)| used >= limit) {
            return Err(Refusal::Limit(limit));
        }
        let lost = self.lost_races + plans.iter().filter(|life| life.is_in_doubt()).count();
        if !will_wait && lost >= limit.max(RACES_ALLOWED) { Err(Refusal::Restless(lost)) } else { Ok(()) }
    }

    /// For a forked child. Dropping a ticket takes its channels' locks, which a thread that is gone may hold.
    pub fn abandon_miss(&mut self) {
        std::mem::forget(self.latest_miss.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(values: &[i64]) -> Sightings {
        let mut seen = Sightings::default();
        seen.note(1, values.iter().copied().map(Some).collect());
        seen
    }

    #[test]
    fn a_compile_that_a_new_size_outdates_makes_that_size_symbolic() {
        let (mut ledger, (ticket, progress)) = (Ledger::default(), Ticket::new(Default::default()));
        ledger.note_miss(ticket.clone(), Sightings::default(), &sizes(&[4, 8]));
        let (_, planned) = ledger.undecided_miss().unwrap();
        assert!(!ledger.give_up_if_outdated(&ticket, &planned, &sizes(&[1, 8])), "a size of 1 is never a symbol");
        assert!(ledger.give_up_if_outdated(&ticket, &planned, &sizes(&[5, 8])));
        assert!(progress.is_cancelled() && ledger.undecided_miss().is_none());
        assert_eq!(ledger.sightings([]).merged_with(1, &[Some(5), Some(8)]), [None, Some(8)]);
    }

    #[test]
    fn limits_count_the_callable_the_site_and_lost_races() {
        let mut ledger = Ledger::default();
        assert_eq!(ledger.allows_trace(7, &[Life::cached(); 63], 8, false), Ok(()));
        assert_eq!(ledger.allows_trace(8, &[], 8, false), Err(Refusal::Limit(8)));
        assert_eq!(ledger.allows_trace(0, &[Life::cached(); 64], 8, false), Err(Refusal::Limit(64)));
        ledger.lose_race();
        assert_eq!(ledger.allows_trace(0, &[Life::traced(true); 7], 2, false), Err(Refusal::Restless(8)));
        assert_eq!(ledger.allows_trace(0, &[Life::traced(true); 7], 2, true), Ok(()));
    }
}
