//! The breaker's rules, as a plain state machine that is told the time.

use std::time::Duration;

use tokio::time::Instant;

use super::news::Unreported;
use super::pause::Pause;
use super::{BreakerPolicy, State, Verdict};
use crate::Kind;
use crate::keyed::Worth;
use crate::util::after;

pub(super) const WIDEST_WINDOW: u32 = u128::BITS;

/// A breaker whose probe has been due for this long guards a key that nobody uses.
const ABANDONED_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, Default)]
pub(super) struct Machine {
    phase: Phase,
    /// Changes at every transition. A result counts only in the epoch that admitted it.
    epoch: u32,
    /// One bit for each recent attempt, newest lowest, set for a failure.
    window: u128,
    streak: u32,
    failed_probes: u32,
    probes_sent: u32,
    pub(super) pause: Option<Pause>,
    /// Explains a refusal. The rules do not depend on it.
    pub(super) opened_by: Option<Kind>,
    pub(super) unreported: Unreported,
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
        slot_taken_until: Option<Instant>,
    },
    ForcedOpen,
}

/// Leave to send one attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub(super) epoch: u32,
    pub(super) probe: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The time to the next probe is unknown while one is out, or when forced.
    Open {
        next_probe: Option<Duration>,
    },
    Paused {
        remaining: Duration,
    },
}

impl Machine {
    pub(super) fn state(&self) -> State {
        match self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } | Phase::ForcedOpen => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Whether every call is admitted, whatever the time.
    pub(super) fn admits_freely(&self) -> bool {
        matches!(self.phase, Phase::Closed) && self.pause.is_none()
    }

    /// Why a call would be turned away now, if it would.
    pub(super) fn refusal(&self, now: Instant) -> Option<Refusal> {
        match (self.phase, self.pause) {
            (Phase::ForcedOpen, _) => Some(Refusal::Open { next_probe: None }),
            (Phase::Open { until }, pause) if now < until => {
                let until = pause.map_or(until, |pause| pause.until.max(until));
                Some(Refusal::Open { next_probe: Some(until - now) })
            }
            (_, Some(pause)) if now < pause.until => {
                Some(Refusal::Paused { remaining: pause.until - now })
            }
            (Phase::HalfOpen { slot_taken_until: Some(until), .. }, _) if now < until => {
                Some(Refusal::Open { next_probe: None })
            }
            _ => None,
        }
    }

    pub(super) fn admit(
        &mut self,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Result<Ticket, Refusal> {
        if let Some(refusal) = self.refusal(now) {
            return Err(refusal);
        }
        let probe_after_pause = self.pause.is_some_and(|pause| pause.then_probe);
        self.pause = self.pause.and_then(|pause| pause.after_call(now));
        let successes = match self.phase {
            Phase::Closed if !probe_after_pause => {
                return Ok(Ticket { epoch: self.epoch, probe: None });
            }
            Phase::HalfOpen { successes, .. } => successes,
            _ => {
                self.epoch = self.epoch.wrapping_add(1);
                0
            }
        };
        // The slot is a lease, so that a probe that hangs for ever cannot keep the breaker open.
        let lease = policy.probe_timeout.unwrap_or(policy.cooldown);
        self.phase = Phase::HalfOpen { successes, slot_taken_until: Some(after(now, lease)) };
        self.probes_sent = self.probes_sent.wrapping_add(1);
        Ok(Ticket { epoch: self.epoch, probe: Some(self.probes_sent) })
    }

    /// Records successes of the current epoch that were counted outside the machine.
    pub(super) fn record_successes(&mut self, count: u32) {
        if count > 0 {
            self.window = self.window.checked_shl(count).unwrap_or(0);
            self.streak = 0;
            self.pause.iter_mut().for_each(|pause| pause.has_served = true);
        }
    }

    /// Records an attempt's end. `hint` is how long the backend asked every caller to stay away.
    pub(super) fn record(
        &mut self,
        ticket: Ticket,
        verdict: Verdict,
        hint: Option<Duration>,
        now: Instant,
        policy: &BreakerPolicy,
    ) {
        if ticket.epoch != self.epoch {
            return;
        }
        let was_paused = self.pause.is_some_and(|pause| pause.is_hinted(now));
        let pauses = hint.is_some_and(|hint| self.pause_for(hint, now, policy));
        if pauses {
            self.unreported.paused_until = self.pause.map(|pause| pause.until);
        }
        // Calls in flight together get the same answer; that is one throttle, not many. And a
        // backend that is serving all that it can is not failing.
        let verdict = match verdict {
            Verdict::Throttled
                if was_paused || (pauses && (ticket.probe.is_some() || self.is_contended())) =>
            {
                Verdict::Neutral
            }
            other => other,
        };
        match (&mut self.phase, verdict) {
            (Phase::Closed, Verdict::Success) => self.record_successes(1),
            (Phase::Closed, Verdict::Throttled | Verdict::Failure) => {
                self.window = (self.window << 1) | 1;
                self.streak += u32::from(verdict == Verdict::Failure);
                if self.streak >= policy.failures_in_a_row
                    || self.failures_in(policy.window) >= policy.failures_in_window
                {
                    self.open(now, policy);
                }
            }
            (Phase::Closed, Verdict::OpenNow) => self.open(now, policy),
            (
                Phase::HalfOpen { successes, slot_taken_until },
                Verdict::Success | Verdict::Neutral,
            ) => {
                // A probe that outlived its lease must not free the slot of the one after it.
                if ticket.probe == Some(self.probes_sent) {
                    *slot_taken_until = None;
                }
                *successes += u32::from(verdict == Verdict::Success);
                if *successes >= policy.successes_to_close {
                    self.failed_probes = 0;
                    (self.unreported.opened_until, self.unreported.closed) = (None, true);
                    self.enter(Phase::Closed);
                }
            }
            (Phase::HalfOpen { .. }, _) => {
                self.failed_probes = self.failed_probes.saturating_add(1);
                self.open(now, policy);
            }
            (Phase::Closed | Phase::Open { .. } | Phase::ForcedOpen, _) => {}
        }
    }

    /// Whether the backend throttles because more callers are waiting than it can serve.
    pub(super) fn is_contended(&self) -> bool {
        self.pause.is_some_and(|pause| pause.contended)
    }

    pub(super) fn force_open(&mut self) {
        self.enter(Phase::ForcedOpen);
        self.opened_by = None;
    }

    pub(super) fn open_for(&mut self, wait: Duration, now: Instant) {
        match &mut self.phase {
            Phase::ForcedOpen => {}
            Phase::Open { until } => *until = after(now, wait),
            Phase::Closed | Phase::HalfOpen { .. } => {
                self.opened_by = None;
                self.enter(Phase::Open { until: after(now, wait) });
            }
        }
    }

    pub(super) fn reset(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }

    pub(super) fn worth(&self, now: Instant, policy: &BreakerPolicy) -> Worth {
        let due = match self.phase {
            _ if self.refusal(now).is_some() => return Worth::Keep,
            Phase::Closed if self.failures_in(policy.window) == 0 => return Worth::Nothing,
            Phase::Open { until } => now - until,
            _ => return Worth::Little,
        };
        if due < ABANDONED_AFTER { Worth::Keep } else { Worth::Little }
    }

    fn failures_in(&self, window: u32) -> u32 {
        (self.window << (WIDEST_WINDOW - window)).count_ones()
    }

    pub(super) fn pause_for(
        &mut self,
        hint: Duration,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> bool {
        let until = after(now, hint.min(policy.max_pause));
        if until > now
            && self.pause.is_none_or(|pause| pause.until < until || !pause.is_hinted(now))
        {
            self.pause = Some(Pause::new(hint, policy.max_pause, now, self.pause));
        }
        until > now
    }

    fn open(&mut self, now: Instant, policy: &BreakerPolicy) {
        let until = after(now, policy.cooldown_after(self.failed_probes));
        (self.unreported.opened_until, self.unreported.closed) = (Some(until), false);
        self.enter(Phase::Open { until });
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.epoch = self.epoch.wrapping_add(1);
        self.window = 0;
        self.streak = 0;
    }
}
