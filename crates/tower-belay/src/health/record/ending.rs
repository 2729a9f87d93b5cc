//! What a record learns from an attempt's answer, and from its end.

use std::time::Duration;

use tokio::time::Instant;

use super::Record;
use crate::call::Setback;
use crate::failure::Kind;
use crate::health::attempt::{End, Rival, Ticket};
use crate::health::load::Rejection;
use crate::health::outage::Cause;
use crate::health::{BreakerPolicy, State, Verdict};
use crate::util::after;

/// What an attempt's end means for its call.
#[derive(Default)]
pub(in crate::health) struct Judgement {
    pub(in crate::health) setback: Option<Setback>,
    pub(in crate::health) is_outage: bool,
    pub(in crate::health) others: u32,
}

impl From<Option<Setback>> for Judgement {
    fn from(setback: Option<Setback>) -> Self {
        Self { setback, is_outage: setback == Some(Setback::Tripped), others: 0 }
    }
}

impl Record {
    /// The answer has come, or its stream has begun.
    pub(in crate::health) fn answered(&mut self, ticket: &mut Ticket, now: Instant) {
        self.has_answered = true;
        let was_timed = std::mem::replace(&mut ticket.has_answered, true);
        let Some(took) = ticket.started.filter(|_| !was_timed).map(|it| now - it) else { return };
        let is_late = self.timing.is_late(took, ticket.signs.is_stream);
        let is_risky = is_late && (!self.load.has_window() || took > self.failure_time / 2);
        self.load.answered(took, is_risky);
        self.load.weigh(ticket.signs.tokens);
        if ticket.caller.is_unpaced {
            self.load.took_more();
        }
        ticket.was_timely = !is_late;
        self.rivals.was_needless(ticket);
        if self.is_new_normal(ticket, took, is_late, now) {
            ticket.was_timely = true;
            self.timing.forget();
            self.outage.take_if(|it| it.cause == Cause::Slow);
        }
        match is_late {
            // An answer is half the evidence that silence is.
            true => self.timing.ended(ticket.number, 0.5, false, now),
            false => self.timing.answered_in_time(ticket.number),
        }
        self.timing.learn(took, ticket.signs.is_stream, self.evidence.in_flight());
        self.timing.newest_answered = self.timing.newest_answered.max(ticket.started);
        self.latest_timely = self.latest_timely.max((!is_late).then_some(now));
        self.write_off(now);
        if self.is_probe(ticket) {
            self.show_life(now);
        }
    }

    /// Whether an answer shows that the requests have grown longer, and the backend is not slow.
    fn is_new_normal(&self, ticket: &Ticket, took: Duration, is_late: bool, now: Instant) -> bool {
        let was_given_time =
            self.outage.as_ref().is_some_and(|it| it.is_patient_with(ticket.number));
        let has_beaten_backup = ticket.is_probe && ticket.rival == Rival::Diverted;
        let long = self.timing.overdue_after(ticket.signs.is_stream, true).max(took / 2);
        was_given_time
            || (is_late && (has_beaten_backup || self.timing.is_backup_as_slow(long, now)))
    }

    /// The answer is complete.
    pub(in crate::health) fn finished(&mut self, ticket: &mut Ticket, now: Instant) {
        self.answered(ticket, now);
        if let Some(started) = ticket.started {
            self.timing.whole.add(now - started);
        }
    }

    pub(in crate::health) fn stream_began(&mut self, ticket: &mut Ticket, now: Instant) {
        self.answered(ticket, now);
        self.classic.stream_began(ticket.number);
    }

    /// `patience` is how long the call would wait for an outage's end.
    pub(in crate::health) fn end(
        &mut self,
        mut ticket: Ticket,
        (end, kind): (End, Option<Kind>),
        patience: Duration,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Judgement {
        self.evidence.ended += 1;
        self.rivals.earn();
        if matches!(end, End::Cancelled) || kind == Some(Kind::DeadlineExceeded) {
            self.rivals.was_needless(&mut ticket);
        }
        if !ticket.signs.is_unsent {
            self.load.occupancy.ended(ticket.number);
        }
        let before = self.state();
        self.outage.iter_mut().for_each(|outage| outage.probe_ended(ticket.number));
        let (verdict, is_crowded) = self.verdict(&ticket, end, now, policy);
        let judgement = if policy.adaptive {
            let kind = kind.filter(|_| !matches!(end, End::Outrun(_) | End::Cancelled));
            self.judge(ticket, (verdict, kind), patience, now, policy)
        } else {
            self.classic.record(ticket, verdict, &mut self.evidence, now, policy);
            if before != State::Open && self.state() == State::Open {
                self.opened_by = kind;
            }
            (self.state() == State::Open).then_some(Setback::Tripped).into()
        };
        let is_slow = self.outage.as_ref().is_some_and(|it| it.cause == Cause::Slow);
        match (before, self.state()) {
            (State::Closed | State::HalfOpen, State::Open) if !is_slow => {
                (self.unreported.opened, self.unreported.closed) = (true, false);
            }
            (State::Open | State::HalfOpen, State::Closed) => {
                (self.unreported.opened, self.unreported.closed) = (false, true);
                self.opened_by = None;
            }
            _ => {}
        }
        if is_crowded && matches!(judgement.setback, None | Some(Setback::Stray)) {
            Some(Setback::Crowded).into()
        } else {
            judgement
        }
    }

    /// What `end` means, and whether the backend turned the call down because it is serving others.
    fn verdict(
        &mut self,
        ticket: &Ticket,
        end: End,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> (Verdict, bool) {
        let others = self.evidence.in_flight();
        let verdict = match end {
            End::Throttled(verdict, hint) => {
                return self.throttled(ticket, verdict, hint, now, policy);
            }
            End::Overloaded(verdict) if policy.adaptive && !self.is_down() => {
                let is_shut = self.load.rejected(ticket.number, Rejection::Overloaded, others, now);
                if !is_shut && self.load.has_window() && !self.load.has_strays(now) {
                    return (Verdict::Neutral, true);
                }
                if !is_shut && !self.load.has_strays(now) {
                    // Until the window has formed, the calls in flight may be the reason.
                    return (Verdict::Throttled, true);
                }
                verdict
            }
            // The queue is long because the backend is at work on other attempts.
            End::Queued(_) if others > 0 => Verdict::Neutral,
            End::Outrun(_) | End::Cancelled if policy.adaptive => {
                self.left(ticket, matches!(end, End::Outrun(Verdict::Failure)), now);
                Verdict::Neutral
            }
            End::Cancelled => Verdict::Neutral,
            End::Judged(it) | End::Overloaded(it) | End::Queued(it) | End::Outrun(it) => it,
        };
        (verdict, false)
    }

    fn throttled(
        &mut self,
        ticket: &Ticket,
        verdict: Verdict,
        hint: Option<Duration>,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> (Verdict, bool) {
        let (was_paused, others) = (self.is_paused(now), self.evidence.in_flight());
        if verdict != Verdict::Throttled || policy.max_pause.is_zero() {
            return (verdict, false);
        }
        let hint = hint.map(|it| it.min(policy.max_pause));
        // That a large request does not fit says nothing about the small ones.
        if self.load.weigh(ticket.signs.tokens) {
            self.load.ignore(ticket.number);
        }
        let is_shut = self.load.rejected(ticket.number, Rejection::Throttled, others, now);
        self.hinted_until = self.hinted_until.max(hint.map(|hint| after(now, hint)));
        let pauses = is_shut || !(policy.adaptive || self.load.has_strays(now));
        if let Some(hint) = hint.filter(|_| pauses) {
            self.load.pause(hint, policy.adaptive, now);
            self.unreported.paused_until = self.load.paused_until;
        }
        if self.is_probe(ticket) {
            self.show_life(now);
        }
        let is_crowded = self.has_answered || others > 0 || self.evidence.has_succeeded_since(0);
        let is_excused = hint.is_some() && (is_crowded || was_paused || ticket.is_probe);
        let verdict = if policy.adaptive || is_excused { Verdict::Neutral } else { verdict };
        (verdict, is_crowded && (policy.adaptive || hint.is_some()))
    }

    /// An attempt was dropped before its end.
    fn left(&mut self, ticket: &Ticket, was_outrun: bool, now: Instant) {
        let Some(ran) = ticket.started.filter(|_| !ticket.has_answered).map(|it| now - it) else {
            return;
        };
        let is_stream = ticket.signs.is_stream;
        if ticket.rival == Rival::Needless && ticket.caller.has_backup {
            self.timing.learn(ran, is_stream, self.evidence.in_flight());
            return self.timing.ended(ticket.number, 0.5, false, now);
        }
        self.timing.ended(ticket.number, 1.0, was_outrun, now);
        let expected = self.timing.expected(is_stream);
        if let Some(outage) = self.outage.as_mut().filter(|_| was_outrun && ticket.is_probe) {
            outage.probe_lost(ran, expected, now);
            outage.probed = outage.probed.max((!ticket.caller.may_race).then_some(now));
        }
    }
}
