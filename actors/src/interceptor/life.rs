//! The life of a plan, from the moment its guards are known.
//!
//! ```text
//! Building ── install ─► Ready ── take over ─► InUse
//!     └──────────────────────┴───── retire ──────┴─► Retired
//! ```
//!
//! A trace may have read state while another thread changed it. So a traced plan is counted and stored only once it
//! is *confirmed*: a real call has matched its guards. That can come before its installation or after.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// Its code is on the way. `eager_calls` have matched it and run eagerly, for `swap_after`.
    Building {
        proof: Proof,
        eager_calls: u32,
    },
    Ready {
        proof: Proof,
        eager_calls: u32,
    },
    /// Calls that match it run it, with no further question.
    InUse,
    /// It failed, so calls that match it run eagerly.
    Retired {
        proof: Proof,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Confirmed,
    /// Its caller held still throughout the trace.
    Untested,
    /// Its caller went on before the trace had ended.
    InDoubt,
}

impl Life {
    /// A call has matched it, or it would not have been chosen.
    pub fn cached() -> Life {
        Life::Building { proof: Proof::Confirmed, eager_calls: 0 }
    }

    pub fn traced(raced: bool) -> Life {
        Life::Building { proof: if raced { Proof::InDoubt } else { Proof::Untested }, eager_calls: 0 }
    }

    fn proof(self) -> Proof {
        match self {
            Life::Building { proof, .. } | Life::Ready { proof, .. } | Life::Retired { proof } => proof,
            Life::InUse => Proof::Confirmed,
        }
    }

    pub fn is_confirmed(self) -> bool {
        self.proof() == Proof::Confirmed
    }

    pub fn is_untested(self) -> bool {
        self.proof() == Proof::Untested
    }

    pub fn is_in_doubt(self) -> bool {
        self.proof() == Proof::InDoubt
    }

    pub fn is_building(self) -> bool {
        matches!(self, Life::Building { .. })
    }

    pub fn can_run(self) -> bool {
        matches!(self, Life::Ready { .. } | Life::InUse)
    }

    /// True if this makes it due to be counted and stored.
    pub fn install(&mut self) -> bool {
        let Life::Building { proof, eager_calls } = *self else { return false };
        *self = Life::Ready { proof, eager_calls };
        self.is_confirmed()
    }

    /// True if this makes it due to be counted and stored.
    pub fn confirm(&mut self) -> bool {
        let is_due = self.can_run() && !self.is_confirmed();
        if let Life::Building { proof, .. } | Life::Ready { proof, .. } | Life::Retired { proof } = self {
            *proof = Proof::Confirmed;
        }
        is_due
    }

    /// Takes one of the `swap_after` eager calls, if any is left.
    pub fn take_eager_call(&mut self, swap_after: u32) -> bool {
        let (Life::Building { eager_calls, .. } | Life::Ready { eager_calls, .. }) = self else { return false };
        let is_left = *eager_calls < swap_after;
        *eager_calls += u32::from(is_left);
        is_left
    }

    pub fn take_over(&mut self) {
        if let Life::Ready { proof: Proof::Confirmed, .. } = self {
            *self = Life::InUse;
        }
    }

    /// True the first time.
    pub fn retire(&mut self) -> bool {
        !matches!(std::mem::replace(self, Life::Retired { proof: self.proof() }), Life::Retired { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENTS: [fn(&mut Life) -> bool; 4] =
        [Life::install, Life::confirm, |life| (life.take_over(), false).1, |life| (life.retire(), false).1];

    #[test]
    fn in_any_order_a_plan_is_due_once_runs_only_when_proven_and_stays_retired() {
        for (start, order) in [Life::traced(false), Life::traced(true)]
            .into_iter()
            .flat_map(|life| (0..4096).map(move |order| (life, order)))
        {
            let (mut life, mut happened, mut dues) = (start, [false; 4], 0);
            for event in (0..6).map(|turn| order >> (2 * turn) & 3) {
                dues += usize::from(EVENTS[event](&mut life));
                happened[event] = true;
                let [installed, confirmed, _, retired] = happened;
                assert_eq!((life.can_run(), life.is_confirmed()), (installed && !retired, confirmed));
                assert!(life != Life::InUse || (installed && confirmed));
                assert!(if retired { dues <= 1 } else { dues == usize::from(installed && confirmed) });
            }
        }
    }

    #[test]
    fn eager_calls_are_counted_across_the_installation_and_end_with_the_swap() {
        let mut life = Life::cached();
        assert!(life.take_eager_call(2) && life.install() && life.take_eager_call(2) && !life.take_eager_call(2));
        life.take_over();
        assert!(life == Life::InUse && !life.take_eager_call(9));
        assert!(life.retire() && !life.retire());
    }
}
