//! The time from an adaptive breaker's opening to its closing: who is held, and when to probe.

use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{Caller, Obstacle};
use super::times::Usual;
use super::{BreakerPolicy, State};
use crate::util::after;

/// A call that cannot wait, and has nowhere else to go, is still sent until an outage is this old.
pub(super) const SHORTEST_OUTAGE: Duration = Duration::from_secs(3);
/// A probe has shown life once it has lasted twice as long as the failures did, and this much more.
const PROOF_SLACK: Duration = Duration::from_millis(200);
/// While calls are being refused, at most this part of the outage goes in finding out that it is over.
const LOST_PART: u32 = 50;
const REFUSALS_FOR_A_PROBE: u32 = 25;
/// A slow backend gets one patient probe in this long, in case its requests have changed and it has not.
const REVIEW: Duration = Duration::from_secs(10 * 60);

/// A call that waits for an outage's end also waits this long for the result of one last probe.
pub(super) const LAST_PROBE: Duration = Duration::from_millis(1_500);

/// The time between probes is a part of the outage's age, within these bounds in seconds.
struct Spacing(u32, f32, f32);

const WHILE_CALLS_WAIT: Spacing = Spacing(6, 0.5, 5.0);
const WHILE_CALLS_FAIL: Spacing = Spacing(LOST_PART, 1.0, f32::MAX);
const WHILE_MANY_FAIL: Spacing = Spacing(1, 1.0, 1.0);
const WHILE_DIVERTED: Spacing = Spacing(20, 0.0, f32::MAX);
const WHILE_SLOW: Spacing = Spacing(12, 2.0, 60.0);

/// A failing backend's cause has the time that its failures take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// The attempts of a few calls have all failed. The calls may be at fault, so only they are held.
    Suspect(Duration),
    Down(Duration),
    /// It was down, and has shown life since.
    Mending,
    Slow,
    /// Many attempts fail, or another process says that it is down.
    Unreliable,
}

#[derive(Debug)]
pub(super) struct Outage {
    pub(super) cause: Cause,
    pub(super) since: Instant,
    /// Attempts up to this number were sent before it began, and do not end it.
    pub(super) sent_before: u64,
    /// The good answers in a row.
    pub(super) answers: u32,
    /// Until the outage is this old, a call that cannot wait is sent all the same.
    pub(super) grace: Duration,
    /// It began with a failure of the backend's key or model, which waiting will not mend.
    pub(super) is_fatal: bool,
    /// The calls that have been turned away since the latest probe.
    pub(super) refused: u32,
    /// When another process says that the next probe is due.
    pub(super) advised: Option<Instant>,
    /// When the latest probe was sent, unless the next is due at once.
    pub(super) probed: Option<Instant>,
    /// The same, for calls that had just come. Those that have been waiting may be the ones at fault.
    pub(super) newcomer_probed: Instant,
    /// The probe that is running, and its start. Of several, it is the one that can show life first.
    pub(super) running: Option<(u64, Instant)>,
    /// How long a probe runs before its caller is also sent to the backup.
    pub(super) head_start: Duration,
    /// The latest patient probe, and its start.
    pub(super) review: (u64, Instant),
}

impl Outage {
    pub(super) fn new(cause: Cause, sent_before: u64, now: Instant) -> Self {
        Self {
            cause,
            since: now,
            sent_before,
            answers: 0,
            grace: SHORTEST_OUTAGE,
            is_fatal: false,
            refused: 0,
            advised: None,
            probed: Some(now),
            newcomer_probed: now,
            running: None,
            head_start: Duration::ZERO,
            review: (0, now),
        }
    }

    pub(super) fn state(&self) -> State {
        match self.cause {
            Cause::Suspect(_) => State::Closed,
            Cause::Mending => State::HalfOpen,
            _ if self.running.is_some() || self.answers > 0 => State::HalfOpen,
            _ => State::Open,
        }
    }

    /// Whether attempts have been failing, and none has been answered since.
    pub(super) fn is_unproven(&self) -> bool {
        !matches!(self.cause, Cause::Slow | Cause::Unreliable) && self.answers == 0
    }

    /// A backup may get no requests but rivals, so one of them probes if no other call has.
    pub(super) fn takes_rivals(&self, now: Instant, policy: &BreakerPolicy) -> bool {
        let is_due = self.probed.is_none_or(|at| now - at >= policy.longest_cooldown());
        self.cause == Cause::Mending || (is_due && self.running.is_none())
    }

    /// While a probe shows that the backend is back, the calls that cannot wait for it are lost. So
    /// where that takes long, they are not refused until the outage is much longer.
    pub(super) fn grace_for(failure: Duration, answer: Duration, patience: Duration) -> Duration {
        let lost = proof(failure).min(answer).saturating_sub((patience / 4).max(LAST_PROBE));
        lost.saturating_mul(LOST_PART).max(SHORTEST_OUTAGE)
    }

    /// When the running probe will have shown life, if it has not failed by then.
    pub(super) fn proven_at(&self) -> Option<Instant> {
        let (Cause::Suspect(failure) | Cause::Down(failure)) = self.cause else { return None };
        Some(after(self.running?.1, proof(failure)))
    }

    /// `waits_until` is how long the call would wait for the backend.
    pub(super) fn obstacle(
        &self,
        caller: Caller,
        waits_until: Option<Instant>,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Option<Obstacle> {
        let (probed, is_waiting) = (self.probed?, waits_until.is_some_and(|until| now < until));
        let is_cheap = matches!(self.cause, Cause::Down(failure) if failure < SHORTEST_OUTAGE);
        let probed = if is_waiting && is_cheap && caller.is_newcomer() && !caller.has_alternative {
            self.newcomer_probed
        } else {
            probed
        };
        let gap = |Spacing(part, least, most)| {
            Duration::from_secs_f32(((probed - self.since) / part).as_secs_f32().clamp(least, most))
        };
        let next = |spacing| after(probed, gap(spacing).min(policy.longest_cooldown()));
        // A caller who has somewhere else to go must not be the next of many to hang.
        let diverted = |next: Instant| {
            let busy = self.running.map(|(_, sent)| after(sent, policy.probe_timeout()));
            self.advised.unwrap_or(next).max(busy.unwrap_or(now))
        };
        let usual = || diverted(next(WHILE_CALLS_WAIT).max(next(WHILE_DIVERTED)));
        let obstacle = match (self.cause, waits_until.filter(|_| is_waiting)) {
            (Cause::Slow, _) if caller.has_backup => {
                // A probe that cannot be raced costs its caller dear.
                let least =
                    if caller.may_race { Duration::ZERO } else { policy.longest_cooldown() };
                Obstacle::Diverted(diverted(after(probed, gap(WHILE_SLOW).max(least))))
            }
            (Cause::Unreliable, _) if caller.has_backup => Obstacle::Diverted(usual()),
            // A default is a poor thing to give while the backend may be back, and failing is quick.
            (Cause::Down(failure), _)
                if caller.has_alternative
                    && !caller.has_backup
                    && self.running.is_some()
                    && failure < PROOF_SLACK =>
            {
                return None;
            }
            (Cause::Down(_), _) if caller.has_alternative => Obstacle::Down(usual()),
            (Cause::Suspect(_), _) if !caller.is_retry => return None,
            (Cause::Suspect(_) | Cause::Down(_), Some(until)) => {
                let last = until.checked_sub(LAST_PROBE).filter(|last| probed < *last);
                Obstacle::Down(
                    next(WHILE_CALLS_WAIT).min(last.unwrap_or(until).max(next(WHILE_CALLS_FAIL))),
                )
            }
            (Cause::Down(_), None) if now - self.since >= self.grace => {
                let is_busy = self.refused >= REFUSALS_FOR_A_PROBE;
                Obstacle::Down(next(if is_busy { WHILE_MANY_FAIL } else { WHILE_CALLS_FAIL }))
            }
            _ => return None,
        };
        Some(obstacle).filter(|it| it.ends() > Some(now))
    }

    pub(super) fn probe_sent(&mut self, number: u64, caller: Caller, now: Instant) {
        self.newcomer_probed = if caller.is_newcomer() { now } else { self.newcomer_probed };
        (self.probed, self.advised, self.refused) = (Some(now), None, 0);
        if self.proven_at().is_none() {
            self.running = Some((number, now));
        }
        if self.cause == Cause::Slow && now - self.review.1 >= REVIEW {
            self.review = (number, now);
        }
    }

    pub(super) fn probe_ended(&mut self, number: u64) {
        self.running.take_if(|(running, _)| *running == number);
    }

    /// Whatever follows is a new outage, with frequent probes.
    pub(super) fn probe_answered(&mut self, now: Instant) {
        (self.answers, self.probed, self.since) = (self.answers + 1, None, now);
    }

    pub(super) fn is_patient_with(&self, number: u64) -> bool {
        number == self.review.0
    }

    /// A probe that a quick backup outran has shown nothing, so the next gets the time that it lacked.
    pub(super) fn probe_lost(&mut self, ran: Duration, usual: Option<Usual>, now: Instant) {
        let needs = usual.map_or((now - self.since) / WHILE_DIVERTED.0, |it| it.within(75));
        self.head_start = (self.head_start + needs).saturating_sub(ran).min(needs);
        self.answers = 0;
    }
}

pub(super) fn proof(failure: Duration) -> Duration {
    failure.saturating_mul(2).saturating_add(PROOF_SLACK)
}
