use std::sync::Arc;

use tokio::time::Instant;

use super::last_resort::WAIT_FOR_PROBE;
use super::machine::{Caller, End, Refusal, Ticket};
use super::{BreakerHandle, State, Verdict};
use crate::call::event::What;
use crate::call::{Dropping, Ending, Remark, Setback, Terms, Watch};
use crate::failure::{Category, Delivery, Failure, Kind};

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
    fn caller(&self) -> Caller {
        if !self.shared.policy.adaptive {
            return Caller::default();
        }
        let Terms { alternative, previous, .. } = Terms::current();
        Caller {
            is_last_resort: alternative.patience(Kind::CircuitOpen).is_none(),
            is_retry: previous > 0,
        }
    }

    /// Whether every call is let through, whoever makes it.
    #[inline]
    pub(crate) fn admits_freely(&self) -> bool {
        self.circuit().admits_freely()
    }

    /// Turns the call away if it would not be admitted now. It takes no probe's slot.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Failure> {
        self.master().map_or(Ok(()), |master| master.check())?;
        if self.admits_freely() {
            return Ok(());
        }
        let caller = self.caller();
        let refusal = self.circuit().update(|machine| machine.refusal(caller, Instant::now()));
        refusal.map_or(Ok(()), |refusal| Err(self.turn_away(refusal)))
    }

    /// Admits the call, if that takes no decision.
    #[inline]
    pub(crate) fn free_ticket(&self) -> Option<Ticket> {
        let number = self.master().is_none().then(|| self.circuit().admit_freely())??;
        let (caller, started) = (self.caller(), self.shared.policy.adaptive.then(Instant::now));
        Some(Ticket { number, is_probe: false, caller, started })
    }

    pub(crate) fn admit(self) -> Result<Permit, Failure> {
        let (caller, policy) = (self.caller(), &self.shared.policy);
        let decide = || self.change(None, |machine, now| machine.admit(caller, now, policy));
        match self.free_ticket().map_or_else(decide, Ok) {
            Ok(ticket) => Ok(self.permit(ticket)),
            Err(refusal) => Err(self.turn_away(refusal)),
        }
    }

    #[inline]
    pub(crate) fn permit(self, ticket: Ticket) -> Permit {
        Permit { breaker: self, ticket, stage: Stage::Sent }
    }

    /// Reports the refusal, and explains it.
    #[cold]
    fn turn_away(&self, refusal: Refusal) -> Failure {
        let (attempt, caller) = (Terms::current(), self.caller());
        let (failure, remark) = match refusal {
            Refusal::Paused { .. } => {
                let paused = Failure::new(Kind::RateLimited)
                    .with_message("paused at the backend's request")
                    .with_delivery(Delivery::NotSent)
                    .edit(|facts| facts.blamed = Some(false));
                (
                    paused,
                    Remark {
                        setback: Some(Setback::Paused(Arc::new(self.clone()))),
                        gave_way: false,
                    },
                )
            }
            Refusal::Open { .. } | Refusal::Forced => {
                let opened_by = self.circuit().update(|machine| {
                    machine.count_refusal(caller.is_last_resort && !attempt.was_held);
                    machine.opened_by
                });
                let open = Failure::new(Kind::CircuitOpen)
                    .edit(|facts| (facts.blamed, facts.opened_by) = (Some(true), opened_by));
                let may_relent = self.shared.policy.adaptive && refusal != Refusal::Forced;
                // A bad key does not mend within a moment.
                let may_pass = opened_by.is_none_or(|it| it.category() != Category::Fatal);
                let is_worth_a_wait = may_relent && may_pass && caller.is_last_resort;
                let setback = is_worth_a_wait.then_some(Setback::Dead(WAIT_FOR_PROBE));
                (open, Remark { setback, gave_way: may_relent && !caller.is_last_resort })
            }
        };
        let failure = refusal.wait().into_iter().fold(failure, Failure::with_retry_after);
        let failure = failure.at(&self.shared.name).unattempted();
        remark.leave(&failure);
        if !attempt.was_held {
            self.emit(What::TurnedAway, |event| {
                (event.failure, event.wait) = (Some(&failure), refusal.wait());
                event.about(attempt.standing());
            });
        }
        failure
    }
}

impl Permit {
    #[inline]
    pub(crate) fn watch(&self) -> Watch {
        Watch::attempt(&self.breaker.shared.events, &self.breaker.shared.name)
    }

    /// The response has begun, and its end will decide.
    pub(crate) fn start_streaming(&mut self) {
        self.note_answer_time();
        self.stage = Stage::Streaming;
        if self.ticket.is_probe {
            let policy = &self.breaker.shared.policy;
            self.breaker.change(None, |machine, _| machine.probe_is_streaming(self.ticket, policy));
        }
    }

    #[inline]
    pub(crate) fn succeed(mut self, watch: &Watch) {
        self.breaker.emit(What::AttemptSucceeded, |event| watch.end(event));
        self.note_answer_time();
        if self.ticket.is_probe {
            self.record(End::Judged(Verdict::Success), None);
        } else {
            self.stage = Stage::Recorded;
            self.breaker.circuit().count_success(self.ticket.number);
        }
    }

    /// Records `failure`, and tells the attempt above what that means for its next try.
    pub(crate) fn fail(self, failure: Failure, watch: &Watch) -> Failure {
        let (failure, setback) = self.judge(failure, watch);
        Remark::edit(&failure, |remark| remark.setback = setback);
        failure
    }

    fn judge(mut self, failure: Failure, watch: &Watch) -> (Failure, Option<Setback>) {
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
            // What a nested stack's backend says is no reason to pause this one.
            _ if failure.facts().blamed.is_some() => End::Judged(verdict),
            (Kind::RateLimited, _, Some(hint)) => End::Hinted(verdict, hint),
            (Kind::Timeout | Kind::Overloaded, Delivery::NotSent, _) => End::Queued(verdict),
            (Kind::DeadlineExceeded, Delivery::PossiblyExecuted, _)
                if verdict == Verdict::Neutral && self.stage == Stage::Sent =>
            {
                End::OutOfTime
            }
            _ => End::Judged(verdict),
        };
        let is_blamed = !matches!(verdict, Verdict::Success | Verdict::Neutral);
        let setback = self.record(end, Some(&failure)).filter(|_| is_blamed);
        let is_blamed = is_blamed && matches!(setback, None | Some(Setback::Tripped));
        (failure.edit(|facts| facts.blamed = Some(is_blamed)), setback)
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

    #[inline]
    fn note_answer_time(&self) {
        if let (Some(started), Stage::Sent) = (self.ticket.started, &self.stage) {
            self.breaker.circuit().note_answer_time(started.elapsed());
        }
    }

    /// Returns what the end amounts to, if the backend is to blame for it.
    fn record(&mut self, end: End, failure: Option<&Failure>) -> Option<Setback> {
        self.stage = Stage::Recorded;
        self.breaker.change(failure, |machine, now| {
            let before = machine.state();
            machine.record(self.ticket, end, now, &self.breaker.shared.policy);
            if before != State::Open && machine.state() == State::Open {
                machine.opened_by = failure.map(|it| it.opened_by().unwrap_or(it.kind()));
            }
            match end {
                _ if machine.is_open_for(self.ticket.caller, now) => Some(Setback::Tripped),
                End::Hinted(..) if machine.throttle.hints_are_distrusted() => {
                    Some(Setback::Unpaced)
                }
                End::Hinted(..) if machine.throttle.is_serving_others() => Some(Setback::Crowded),
                _ => None,
            }
        })
    }

    #[cold]
    fn cancelled(&mut self) {
        if self.stage == Stage::Streaming {
            self.record(End::Judged(Verdict::Neutral), None);
            return;
        }
        let Dropping { outrun, timed_out, had_timeout, .. } = Dropping::note(|it| *it);
        if timed_out && !had_timeout {
            Dropping::note(|it| it.misordered = Some(&MISORDERED));
            self.breaker.shared.events.warn(&self.breaker.shared.of_order, MISORDERED);
        }
        let hung = Failure::new(Kind::Timeout).at(&self.breaker.shared.name);
        let verdict = self.breaker.shared.policy.verdict(&hung);
        let is_spared = verdict == Verdict::Neutral;
        self.record(
            if outrun || is_spared { End::Judged(verdict) } else { End::Cancelled },
            Some(&hung),
        );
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
