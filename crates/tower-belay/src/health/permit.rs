use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{End, Ticket};
use super::record::Judgement;
use super::{BreakerHandle, Verdict};
use crate::call::event::What;
use crate::call::{Cutoff, Dropping, Ending, Overdue, Remark, Setback, Signs, Terms, Watch};
use crate::failure::{Delivery, Failure, Kind};
use crate::util::earliest;

const MISORDERED: &str = "the breaker never hears of a timeout outside it: put `TimeoutLayer` inside \
    `BreakerLayer`, or use `Stack`";

/// One admitted attempt. However it ends, even by being dropped, the breaker hears of it.
pub(crate) struct Permit {
    breaker: BreakerHandle,
    ticket: Ticket,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    Sent,
    Streaming,
    Recorded,
}

impl BreakerHandle {
    #[inline]
    pub(crate) fn permit(self, ticket: Ticket) -> Permit {
        Permit { breaker: self, ticket, stage: Stage::Sent }
    }
}

impl Permit {
    #[inline]
    pub(crate) fn watch(&self) -> Watch {
        Watch::attempt(&self.breaker.shared.events, &self.breaker.shared.name)
    }

    /// Polls the attempt, and takes in what the layers inside know of it.
    #[inline]
    pub(crate) fn listen<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let (before, ticket) = (self.ticket.signs, &mut self.ticket);
        let result = ticket.signs.listen(poll);
        let Signs { is_stream, is_alive, is_unsent, .. } = ticket.signs;
        if is_unsent != before.is_unsent {
            let policy = &self.breaker.shared.policy;
            self.breaker.change(None, |record, now| record.wait_changed(ticket, now, policy));
        }
        if (is_stream, is_alive) != (before.is_stream, before.is_alive) {
            self.breaker.change(None, |record, now| match is_alive {
                true => record.answered(ticket, now),
                false => record.timing.note_stream(ticket.number),
            });
        }
        result
    }

    /// Whether the attempt may come to need a rival.
    #[inline]
    pub(crate) fn may_race(&self) -> bool {
        let Ticket { caller, has_answered, signs, .. } = self.ticket;
        caller.may_race
            && !has_answered
            && !signs.is_unsent
            && self.breaker.shared.policy.has_rivals()
    }

    /// Asks for a rival if one is due, and says when to look again.
    pub(crate) fn look(&mut self) -> Instant {
        let deadline = earliest(Terms::current_deadline(), Cutoff::of_any_timeout());
        let (wants_rival, next) = self.breaker.change(None, |record, now| {
            record.catch_up(self.ticket.caller, now, &self.breaker.shared.policy);
            record.look(&mut self.ticket, deadline, now)
        });
        wants_rival.map(Overdue::new).into_iter().for_each(Overdue::pass_up);
        next
    }

    /// The response has begun, and its end will decide.
    pub(crate) fn start_streaming(&mut self) {
        self.stage = Stage::Streaming;
        self.breaker.change(None, |record, now| record.stream_began(&mut self.ticket, now));
    }

    #[inline]
    pub(crate) fn succeed(mut self, watch: &Watch) {
        self.breaker.emit(What::AttemptSucceeded, |event| watch.end(event));
        if self.ticket.is_probe || self.ticket.started.is_some() {
            self.record(End::Judged(Verdict::Success), None);
        } else {
            self.stage = Stage::Recorded;
            self.breaker.circuit().count_success(self.ticket.number);
        }
    }

    /// Records `failure`, and tells the attempt above what that means for its next try.
    pub(crate) fn fail(self, failure: Failure, watch: &Watch) -> Failure {
        let slowest = self.breaker.slowest();
        let (failure, remark) = self.judge(failure, watch);
        Remark { slowest, ..remark }.leave(&failure);
        failure
    }

    fn judge(mut self, failure: Failure, watch: &Watch) -> (Failure, Remark) {
        let failure = failure.at(&self.breaker.shared.name);
        watch.failed(&failure);
        if failure.attempts() > 0 {
            self.breaker.emit(What::AttemptFailed, |event| {
                event.failure = Some(&failure);
                watch.end(event);
            });
        }
        let verdict = self.breaker.shared.policy.verdict(&failure);
        let end = match (failure.kind(), failure.facts().likely_delivery, failure.retry_after()) {
            // What a nested stack's backend says is no reason to pace this one.
            _ if failure.facts().blamed.is_some() => End::Judged(verdict),
            (Kind::RateLimited, _, hint) => {
                End::Throttled(verdict, hint.filter(|it| !it.is_zero()))
            }
            (Kind::Timeout | Kind::Overloaded, Delivery::NotSent, _) => End::Queued(verdict),
            (Kind::Overloaded, _, None) if verdict == Verdict::Failure => End::Overloaded(verdict),
            (Kind::DeadlineExceeded, Delivery::PossiblyExecuted, _)
                if verdict == Verdict::Neutral && self.stage == Stage::Sent =>
            {
                self.cut_off(self.ticket.caller.has_backup && self.ticket.started.is_some())
            }
            _ => End::Judged(verdict),
        };
        let is_blamed = !matches!(verdict, Verdict::Success | Verdict::Neutral);
        let Judgement { setback, is_outage, others } = self.record(end, Some(&failure));
        let setback = setback.filter(|_| is_blamed);
        let is_blamed = is_blamed && setback != Some(Setback::Crowded);
        let failure = failure.edit(|facts| {
            (facts.blamed, facts.is_outage) = (Some(is_blamed), facts.is_outage || is_outage);
        });
        (failure, Remark { others, ..Remark::of(setback) })
    }

    pub(crate) fn end(self, ending: Ending<'_>, watch: &Watch) {
        match ending {
            Ending::Succeeded(_) => self.succeed(watch),
            Ending::Failed(failure) => {
                let breaker = self.breaker.clone();
                let (failure, _) = self.judge(failure.clone(), watch);
                breaker.emit(What::StreamCut, |event| event.failure = Some(&failure));
            }
            Ending::Abandoned => {}
        }
    }

    fn record(&mut self, end: End, failure: Option<&Failure>) -> Judgement {
        self.stage = Stage::Recorded;
        let Self { breaker, ticket, .. } = self;
        if matches!(end, End::Cancelled) && failure.is_some() && !ticket.caller.is_rival {
            // The line may have taken most of the caller's time.
            breaker.line().lock().note_loss(Duration::ZERO, Instant::now());
        }
        let kind = failure.map(|it| it.opened_by().unwrap_or(it.kind()));
        breaker.change(failure, |record, now| {
            if failure.is_none() && matches!(end, End::Judged(Verdict::Success)) {
                record.finished(ticket, now);
            }
            let patience =
                failure.map_or(Duration::ZERO, |_| breaker.patience(record, Terms::current(), now));
            record.end(*ticket, (end, kind), patience, now, &breaker.shared.policy)
        })
    }

    fn cut_off(&self, was_outrun: bool) -> End {
        match was_outrun {
            true => End::Outrun(self.breaker.shared.policy.verdict(&Kind::Timeout.into())),
            false => End::Cancelled,
        }
    }

    #[cold]
    fn cancelled(&mut self) {
        if self.stage == Stage::Streaming {
            self.record(End::Cancelled, None);
            return;
        }
        let Dropping { outrun, timed_out, had_timeout, .. } = Dropping::note(|it| *it);
        if timed_out && !had_timeout {
            Dropping::note(|it| it.misordered = Some(&MISORDERED));
            self.breaker.shared.events.warn(&self.breaker.shared.of_order, MISORDERED);
        }
        let ran = self.ticket.started.map(|started| started.elapsed());
        self.breaker.emit(What::AttemptCancelled, |event| event.latency = ran);
        let hung = Failure::new(Kind::Timeout).at(&self.breaker.shared.name);
        self.record(self.cut_off(outrun), Some(&hung));
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.stage != Stage::Recorded {
            self.cancelled();
        }
    }
}
