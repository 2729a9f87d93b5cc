//! When an adaptive breaker opens and closes.

use std::mem::discriminant;
use std::time::Duration;

use tokio::time::Instant;

use super::{Judgement, Record};
use crate::call::Setback;
use crate::failure::Kind;
use crate::health::attempt::Ticket;
use crate::health::evidence::{Streak, Weight};
use crate::health::load::{TIMER_SLACK, WAIT_FOR_ROOM};
use crate::health::outage::{Cause, LAST_PROBE, Outage, SHORTEST_OUTAGE, proof};
use crate::health::{BreakerPolicy, State, Verdict};

/// So many failed attempts in a row may be an outage, even if they were all one call's.
const SUSPICIOUS: u32 = 4;
/// A fatal failure is the first of its series if there was no other for this long.
const FATAL_MEMORY: Duration = Duration::from_secs(10 * 60);

impl Record {
    pub(super) fn judge(
        &mut self,
        ticket: Ticket,
        (verdict, kind): (Verdict, Option<Kind>),
        patience: Duration,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Judgement {
        let Ticket { number, caller, .. } = ticket;
        if kind.is_some() {
            self.timing.ended(number, 0.0, false, now);
        }
        let weight = match verdict {
            Verdict::Success => {
                self.succeeded(&ticket, now, policy);
                return Judgement::default();
            }
            Verdict::Neutral => Weight::Nothing,
            Verdict::Throttled if caller.is_retry => Weight::Nothing,
            Verdict::Throttled => Weight::WindowOnly,
            Verdict::Failure | Verdict::OpenNow if caller.is_retry => Weight::Repeat,
            Verdict::Failure | Verdict::OpenNow => Weight::Full,
        };
        let streak = self.evidence.add(number, weight, now);
        if verdict == Verdict::Neutral {
            // A probe that the backend found fault with was no test of it.
            let is_void = kind.is_some() && self.is_probe(&ticket);
            self.outage.iter_mut().filter(|_| is_void).for_each(|it| it.probed = None);
            return Judgement::default();
        }
        let timeouts =
            if kind == Some(Kind::Timeout) { self.evidence.timed_out(number) } else { 0 };
        let took = ticket.started.map_or(Duration::ZERO, |it| now - it);
        let is_late = !ticket.has_answered && self.timing.is_late(took, ticket.signs.is_stream);
        if is_late && (caller.is_retry || caller.is_rival) && kind != Some(Kind::Timeout) {
            self.rivals.was_futile();
        }
        self.failure_time = took.max(self.failure_time.mul_f64(0.9));
        // Only the first of a series is believed. If calls have been let in again since, the backend
        // is turning down some requests and not its key.
        let is_fatal = verdict == Verdict::OpenNow
            && self.latest_fatal.replace(now).is_none_or(|at| now - at >= FATAL_MEMORY)
            && !self.evidence.has_succeeded_since(number);
        let was_held_down = self.is_probe(&ticket)
            && self
                .outage
                .as_ref()
                .is_some_and(|it| matches!(it.cause, Cause::Down(_) | Cause::Suspect(_)));
        let is_own_fault = self.has_served_others_meanwhile(&ticket, now);
        let is_excuse = |cause: Cause| !(is_own_fault && matches!(cause, Cause::Suspect(_)));
        let cause = self.cause_after(&ticket, streak, is_fatal, policy).filter(|it| is_excuse(*it));
        if let Some(cause) = cause {
            let grace = Outage::grace_for(self.failure_time, self.timing.so_far(50), patience);
            let stays_fatal = self.is_down() && self.is_fatal() && verdict == Verdict::OpenNow;
            let outage = self.open(cause, is_late, now);
            outage.is_fatal = is_fatal || stays_fatal;
            outage.grace = if outage.is_fatal { Duration::ZERO } else { grace };
            self.opened_by = kind;
        }
        if let Some(outage) = self.outage.as_mut().filter(|it| number > it.sent_before) {
            (outage.answers, outage.probed) = (0, outage.probed.or(Some(now)));
        }

        let outage = self.outage.as_ref().filter(|it| it.is_unproven() && is_excuse(it.cause));
        // Its address may be wrong, and its callers' own retries should not each wait for ours.
        let is_mistyped =
            !self.has_answered && streak.began.is_some_and(|it| now - it >= LAST_PROBE);
        let is_mending = outage.is_some_and(|it| it.cause == Cause::Mending);
        let setback = match outage.map(|it| it.since) {
            Some(since) if self.waits_until(since, patience) > Some(now) => match kind {
                // It may have been billed, and may have had too little time, so it uses an attempt.
                Some(Kind::Timeout) => Some(Setback::Hung),
                _ if took > patience.max(SHORTEST_OUTAGE) && !self.is_down() => None,
                _ if was_held_down => Some(Setback::Outage),
                _ => Some(Setback::NewOutage),
            },
            Some(since)
                if !is_mending && (is_fatal || is_mistyped || now - since >= SHORTEST_OUTAGE) =>
            {
                Some(Setback::Tripped)
            }
            _ if caller.has_alternative && self.state() == State::Open => Some(Setback::Tripped),
            _ if kind == Some(Kind::Timeout) => {
                let is_excused = policy.is_model || timeouts >= SUSPICIOUS.into();
                (is_excused && self.timing.is_overtaken(number)).then_some(Setback::Hung)
            }
            None if is_late && (caller.is_rival || self.rivals.has_been_futile()) => {
                Some(Setback::Futile)
            }
            _ => (policy.is_model && self.has_answered && !is_late).then_some(Setback::Stray),
        };
        let is_next = !self.has_answered && streak.attempts + 1 >= SUSPICIOUS;
        let others = if is_late { 0 } else { self.evidence.in_flight() as u32 };
        Judgement { setback, is_outage: outage.is_some() || is_next, others }
    }

    /// Whether the backend has taken other calls since this one began to fail.
    fn has_served_others_meanwhile(&self, ticket: &Ticket, now: Instant) -> bool {
        // The call's first failure took time too, and in a pool it was that of several members.
        let age = Duration::from_millis(ticket.caller.failing_millis.into())
            .saturating_add(self.failure_time.saturating_mul(3) + TIMER_SLACK);
        let began = ticket.started.and_then(|sent| sent.checked_sub(age));
        let span = began.zip(now.checked_sub(proof(self.failure_time)));
        ticket.caller.is_retry
            && span.is_some_and(|(began, proven)| self.timing.has_life_in(began..proven))
    }

    /// What a failure shows, if it opens the breaker or keeps it open.
    fn cause_after(
        &self,
        ticket: &Ticket,
        streak: Streak,
        is_fatal: bool,
        policy: &BreakerPolicy,
    ) -> Option<Cause> {
        let is_streak =
            |failures, least| failures >= least && self.evidence.is_no_accident(failures);
        let (is_down, is_suspect) = (
            is_streak(streak.calls, policy.failures_in_a_row),
            is_streak(streak.attempts, SUSPICIOUS),
        );
        let may_divert = ticket.caller.has_backup && self.state() == State::Closed;
        match self.outage.as_ref().map(|it| it.cause) {
            _ if is_fatal => Some(Cause::Down(self.failure_time)),
            // A backend that begins its streams is not down, however many of them are cut.
            _ if ticket.has_answered => (may_divert
                && (is_down || self.evidence.fills_window(policy)))
            .then_some(Cause::Unreliable),
            Some(Cause::Down(_)) => Some(Cause::Down(self.failure_time)),
            _ if is_down => Some(Cause::Down(self.failure_time)),
            _ if may_divert && self.evidence.fills_window(policy) => Some(Cause::Unreliable),
            None | Some(Cause::Suspect(_) | Cause::Mending) => {
                is_suspect.then_some(Cause::Suspect(self.failure_time))
            }
            Some(_) => is_suspect.then_some(Cause::Down(self.failure_time)),
        }
    }

    fn open(&mut self, cause: Cause, is_late: bool, now: Instant) -> &mut Outage {
        if matches!(cause, Cause::Down(_)) && !self.is_down() {
            // A window that hung attempts had filled would outlast the calls that wait for it.
            self.load.restart_window(
                Some(self.failure_time).filter(|it| is_late && *it < WAIT_FOR_ROOM),
            );
        }
        // Slow answers may not have come yet, although their requests were accepted since the last outage.
        let accepted = now.checked_sub(proof(self.failure_time).max(SHORTEST_OUTAGE));
        self.outage.take_if(|it| {
            it.cause == Cause::Mending
                && accepted.is_some_and(|by| self.timing.has_life_in(it.since..by))
        });
        let new = Outage::new(cause, self.evidence.started, now);
        let outage = match self.outage.take().filter(Outage::is_unproven) {
            Some(it) if discriminant(&it.cause) == discriminant(&cause) => Outage { cause, ..it },
            Some(Outage { since, .. }) => Outage { since, ..new },
            None => new,
        };
        self.outage.insert(outage)
    }

    fn succeeded(&mut self, ticket: &Ticket, now: Instant, policy: &BreakerPolicy) {
        if self.is_probe(ticket) {
            self.show_life(now);
        }
        self.evidence.add_success(ticket.number);
        if ticket.caller.is_retry && ticket.was_timely {
            self.rivals.was_worthwhile();
        }
        let Some(outage) = self.outage.as_mut().filter(|it| ticket.number > it.sent_before) else {
            return;
        };
        if outage.cause == Cause::Slow && !ticket.was_timely {
            outage.answers = 0;
            return;
        }
        outage.probe_answered(now);
        if outage.answers >= policy.successes_to_close {
            self.timing.answered_in_time(ticket.number);
            self.evidence.forget_failures();
            self.outage = None;
        }
    }

    /// Ends the holding of calls. A breaker that has opened closes only on answers.
    pub(super) fn show_life(&mut self, now: Instant) {
        match &mut self.outage {
            Some(Outage { cause: Cause::Suspect(_), .. }) => self.outage = None,
            Some(Outage { cause: cause @ Cause::Down(_), .. }) => {
                *cause = Cause::Mending;
                self.load.resume(now);
            }
            _ => return,
        }
        self.evidence.forget_failures();
    }

    pub(super) fn is_probe(&self, ticket: &Ticket) -> bool {
        self.outage.as_ref().is_some_and(|it| ticket.number > it.sent_before)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(self.outage, Some(Outage { cause: Cause::Down(_), .. }))
    }
}
