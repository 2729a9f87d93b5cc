//! How an adaptive breaker treats calls that have no other backend to go to.
//!
//! Refusing such a call is a loss unless it would have failed. So they are refused only while the
//! backend is evidently dead, and finding out that it is back must cost a small part of the outage.

use std::time::Duration;

use tokio::time::Instant;

use super::evidence::{Evidence, Streak};
use crate::util::after;

/// How long a refused call waits in all, in case a probe finds the backend well.
pub(super) const WAIT_FOR_PROBE: Duration = Duration::from_millis(1_500);
pub(super) const FIRST_COOLDOWN: Duration = Duration::from_secs(1);

/// A backend is dead after this many calls in a row have failed, over at least this long.
const FEWEST_CALLS: u32 = 10;
const SHORTEST_OUTAGE: Duration = Duration::from_secs(3);
/// Probes come each 25th part of the outage's age, or sooner, once in 25 calls.
const PART: u32 = 25;
const CLOSEST_PROBES: Duration = Duration::from_millis(200);

/// A backend that is evidently dead.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dead {
    pub(super) next_probe: Instant,
    /// When the latest probe was sent. `None` while somebody else decides when to probe.
    latest_probe: Option<Instant>,
    refused_since: u32,
    /// The number and start of the earliest probe that is known to be still running.
    running: Option<(u64, Instant)>,
}

impl Dead {
    pub(super) fn since(latest_attempt: Instant, cooldown: Duration) -> Self {
        Self { latest_probe: Some(latest_attempt), ..Self::until(after(latest_attempt, cooldown)) }
    }

    pub(super) fn until(next_probe: Instant) -> Self {
        Self { next_probe, latest_probe: None, refused_since: 0, running: None }
    }

    pub(super) fn is_shown_by(streak: Streak, evidence: &Evidence, now: Instant) -> bool {
        let (Some(began), Some(latest)) = (streak.began, streak.latest) else { return false };
        // While a probe shows that the backend is back, the calls that cannot wait for it are lost.
        let proof_takes =
            outlasting_failures(evidence).min(evidence.answer_time.unwrap_or_default());
        let lost_at_recovery = proof_takes.saturating_sub(FIRST_COOLDOWN);
        streak.failures >= FEWEST_CALLS + evidence.explained_failures()
            && latest - began >= SHORTEST_OUTAGE
            && now - began >= lost_at_recovery.saturating_mul(PART)
    }

    pub(super) fn probe_is_due(&self, now: Instant) -> bool {
        let is_spaced = |latest| now - latest >= CLOSEST_PROBES;
        now >= self.next_probe
            || (self.refused_since >= PART && self.latest_probe.is_some_and(is_spaced))
    }

    /// Whether a probe has run so much longer than the failures took that it is likely to succeed.
    pub(super) fn probe_is_promising(&self, evidence: &Evidence, now: Instant) -> bool {
        self.running.is_some_and(|(_, sent)| now - sent >= outlasting_failures(evidence))
    }

    pub(super) fn count_refusal(&mut self) {
        self.refused_since = self.refused_since.saturating_add(1);
    }

    /// A probe that hangs does not hold up the next one.
    pub(super) fn probe_sent(&mut self, number: u64, cooldown: Duration, now: Instant) {
        *self =
            Self { running: self.running.or(Some((number, now))), ..Self::since(now, cooldown) };
    }

    pub(super) fn probe_ended(&mut self, number: u64) {
        self.running.take_if(|(running, _)| *running == number);
    }
}

pub(super) fn cooldown(outage_age: Duration) -> Duration {
    (outage_age / PART).max(FIRST_COOLDOWN)
}

fn outlasting_failures(evidence: &Evidence) -> Duration {
    evidence.failure_time * 2 + CLOSEST_PROBES
}
