//! The classic breaker: so many failures, so long a cooldown, and then one probe at a time.

use tokio::time::Instant;

use super::attempt::{Obstacle, Ticket};
use super::evidence::{Evidence, Weight};
use super::{BreakerPolicy, State, Verdict};
use crate::util::after;

#[derive(Debug, Default)]
pub(super) struct Classic {
    phase: Phase,
    /// Attempts up to this number were admitted before the last transition, and change nothing.
    stale_through: u64,
    failed_probes: u32,
}

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    #[default]
    Closed,
    Open {
        until: Instant,
    },
    HalfOpen {
        successes: u32,
        /// The probe that keeps others out, and until when at the most.
        slot: Option<(u64, Instant)>,
        /// A probe's stream has begun, so nobody need wait for the slot.
        admits_all: bool,
    },
}

impl Classic {
    pub(super) fn closed_after(started: u64) -> Self {
        Self { stale_through: started, ..Self::default() }
    }

    pub(super) fn state(&self) -> State {
        match self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub(super) fn obstacle(&self, now: Instant) -> Option<Obstacle> {
        match self.phase {
            Phase::Open { until } if now < until => Some(Obstacle::Open(Some(until))),
            Phase::HalfOpen { slot: Some((_, until)), admits_all: false, .. } if now < until => {
                Some(Obstacle::Open(None))
            }
            _ => None,
        }
    }

    pub(super) fn admit(&mut self, number: u64, now: Instant, policy: &BreakerPolicy) {
        let lease = lease(number, now, policy);
        match &mut self.phase {
            Phase::Closed => {}
            Phase::HalfOpen { slot, .. } => *slot = lease,
            Phase::Open { .. } => {
                self.stale_through = number - 1;
                self.phase = Phase::HalfOpen { successes: 0, slot: lease, admits_all: false };
            }
        }
    }

    /// A probe gives up its slot while it waits for its budget, and takes it back when it is sent.
    pub(super) fn wait_changed(&mut self, ticket: &Ticket, now: Instant, policy: &BreakerPolicy) {
        let Phase::HalfOpen { slot, .. } = &mut self.phase else { return };
        if ticket.signs.is_unsent {
            slot.take_if(|(holder, _)| *holder == ticket.number);
        } else if ticket.number > self.stale_through {
            *slot = lease(ticket.number, now, policy);
        }
    }

    /// A probe's stream may still be cut, so it closes nothing yet.
    pub(super) fn stream_began(&mut self, number: u64) {
        if let Phase::HalfOpen { admits_all, .. } = &mut self.phase {
            *admits_all |= number > self.stale_through;
        }
    }

    pub(super) fn record(
        &mut self,
        Ticket { number, is_probe, .. }: Ticket,
        verdict: Verdict,
        evidence: &mut Evidence,
        now: Instant,
        policy: &BreakerPolicy,
    ) {
        if number <= self.stale_through {
            return;
        }
        if let Phase::HalfOpen { successes, slot, .. } = &mut self.phase {
            // A probe that outlived its lease must not free the slot of the one after it.
            slot.take_if(|(holder, _)| *holder == number);
            *successes += u32::from(verdict == Verdict::Success);
            if *successes >= policy.successes_to_close {
                *self = Self::closed_after(evidence.started);
                return evidence.forget_failures();
            }
        }
        let weight = match verdict {
            Verdict::Success => return evidence.add_success(number),
            Verdict::Neutral => Weight::Nothing,
            Verdict::Throttled => Weight::WindowOnly,
            Verdict::Failure | Verdict::OpenNow => Weight::Full,
        };
        let is_streak = evidence.add(number, weight, now).calls >= policy.failures_in_a_row;
        let opens =
            is_probe || is_streak || verdict == Verdict::OpenNow || evidence.fills_window(policy);
        if opens && verdict != Verdict::Neutral {
            self.failed_probes += u32::from(is_probe);
            self.open_until(
                after(now, policy.cooldown_after(self.failed_probes)),
                evidence.started,
            );
        }
    }

    pub(super) fn open_until(&mut self, until: Instant, started: u64) {
        (self.phase, self.stale_through) = (Phase::Open { until }, started);
    }
}

/// The slot is a lease, so that a probe that hangs for ever cannot keep the breaker open.
fn lease(number: u64, now: Instant, policy: &BreakerPolicy) -> Option<(u64, Instant)> {
    Some((number, after(now, policy.probe_timeout.unwrap_or(policy.first_cooldown()))))
}
