use tokio::time::Instant;

use super::machine::{Caller, End, Refusal, Ticket};
use super::{BreakerHandle, Hold, State, Verdict};
use crate::context::{AttemptContext, Dropping, Ending};
use crate::event::What;
use crate::failure::Assessment;
use crate::watch::Watch;
use crate::{Category, Delivery, Failure, Kind};

/// One admitted attempt. However it ends, even by being dropped, the breaker hears of it.
pub(super) struct Permit {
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
        let attempt = AttemptContext::current();
        Caller { is_last_resort: !attempt.has_backup, is_retry: attempt.previous > 0 }
    }

    /// Why a call would be turned away now, without taking a probe's slot.
    #[inline]
    pub(super) fn refusal(&self) -> Option<Refusal> {
        if self.circuit().admits_freely() {
            return None;
        }
        self.circuit().update(|machine| machine.refusal(self.caller(), Instant::now()))
    }

    pub(crate) fn would_refuse(&self) -> bool {
        self.refusal().is_some()
    }

    #[inline]
    pub(super) fn admit(self) -> Result<Permit, Refused> {
        let (caller, policy) = (self.caller(), &self.shared.policy);
        let ticket = match self.circuit().admit_freely() {
            Some(number) => {
                let started = policy.adaptive.then(Instant::now);
                Ok(Ticket { number, is_probe: false, caller, started })
            }
            None => self.change(None, |machine, now| machine.admit(caller, now, policy)),
        };
        match ticket {
            Ok(ticket) => Ok(Permit { breaker: self, ticket, stage: Stage::Sent }),
            Err(refusal) => Err(Refused { breaker: self, refusal }),
        }
    }
}

/// A call that was not admitted.
pub(super) struct Refused {
    pub(super) breaker: BreakerHandle,
    pub(super) refusal: Refusal,
}

impl Refused {
    /// Reports the refusal, and explains it.
    pub(super) fn turn_away(&self) -> Failure {
        let Self { breaker, refusal } = self;
        let (attempt, caller) = (AttemptContext::current(), breaker.caller());
        let (failure, wait) = match *refusal {
            Refusal::Paused { remaining } => {
                let paused = Failure::new(Kind::RateLimited)
                    .with_message("paused at the backend's request")
                    .with_delivery(Delivery::NotSent);
                let paused = paused.edit(|facts| {
                    facts.assessment = Some(Assessment::Paused);
                    facts.hold = Some(Hold::InLine(breaker.clone()));
                });
                (paused, Some(remaining))
            }
            Refusal::Open { .. } | Refusal::Forced => {
                let opened_by = breaker.circuit().update(|machine| {
                    machine.count_refusal(caller.is_last_resort && !attempt.was_held);
                    machine.opened_by
                });
                let may_relent = breaker.shared.policy.adaptive && *refusal != Refusal::Forced;
                let open = Failure::new(Kind::CircuitOpen).edit(|facts| {
                    (facts.assessment, facts.opened_by) = (Some(Assessment::Blamed), opened_by);
                    // A bad key does not mend within a moment.
                    let may_pass = opened_by.is_none_or(|it| it.category() != Category::Fatal);
                    facts.hold = (may_relent && may_pass && caller.is_last_resort)
                        .then_some(Hold::UntilProbe);
                    facts.yielded = may_relent && !caller.is_last_resort;
                });
                (open, refusal.wait())
            }
        };
        let failure = wait.into_iter().fold(failure, Failure::with_retry_after);
        let failure = failure.at(&breaker.shared.name).edit(|facts| facts.attempts = 0);
        if !attempt.was_held {
            breaker.emit(What::TurnedAway, |event| {
                (event.failure, event.wait) = (Some(&failure), wait);
                event.about(attempt.standing());
            });
        }
        failure
    }
}

impl Permit {
    #[inline]
    pub(super) fn watch(&self) -> Watch {
        Watch::attempt(&self.breaker.shared.events, &self.breaker.shared.name)
    }

    /// The response has begun, and its end will decide.
    pub(super) fn start_streaming(&mut self) {
        self.note_answer_time();
        self.stage = Stage::Streaming;
        if self.ticket.is_probe {
            let policy = &self.breaker.shared.policy;
            self.breaker.change(None, |machine, _| machine.probe_is_streaming(self.ticket, policy));
        }
    }

    #[inline]
    pub(super) fn succeed(mut self, watch: &Watch) {
        self.breaker.emit(What::AttemptSucceeded, |event| watch.end(event));
        self.note_answer_time();
        if self.ticket.is_probe {
            self.record(End::Judged(Verdict::Success), None);
        } else {
            self.stage = Stage::Recorded;
            self.breaker.circuit().count_success(self.ticket.number);
        }
    }

    /// Records `failure`, and returns it with this breaker's name and assessment.
    pub(super) fn fail(mut self, failure: Failure, watch: &Watch) -> Failure {
        let failure = failure.at(&self.breaker.shared.name);
        watch.failed(&failure);
        if failure.attempts() > 0 {
            self.breaker.emit(What::AttemptFailed, |event| {
                event.failure = Some(&failure);
                watch.end(event);
            });
        }
        let verdict = self.breaker.shared.policy.verdict(&failure);
        let end = match (failure.kind(), failure.delivery(), failure.retry_after()) {
            // What a nested stack's backend says is no reason to pause this one.
            _ if failure.facts().assessment.is_some() => End::Judged(verdict),
            (Kind::RateLimited, _, Some(hint)) => End::Hinted(verdict, hint),
            (Kind::Timeout | Kind::Overloaded, Delivery::NotSent, _) => End::Queued(verdict),
            (Kind::DeadlineExceeded, Delivery::PossiblyExecuted, _)
                if verdict == Verdict::Neutral && self.stage == Stage::Sent =>
            {
                End::OutOfTime
            }
            _ => End::Judged(verdict),
        };
        let assessment = match (verdict, self.record(end, Some(&failure))) {
            (Verdict::Success | Verdict::Neutral, _) => Assessment::Excused,
            (_, assessment) => assessment,
        };
        failure.edit(|facts| facts.assessment = Some(assessment))
    }

    pub(super) fn end(self, ending: Ending<'_>, watch: &Watch) {
        match ending {
            Ending::Succeeded(_) => self.succeed(watch),
            Ending::Failed(failure) => {
                let breaker = self.breaker.clone();
                let failure = self.fail(failure.clone(), watch);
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
    fn record(&mut self, end: End, failure: Option<&Failure>) -> Assessment {
        self.stage = Stage::Recorded;
        self.breaker.change(failure, |machine, now| {
            let before = machine.state();
            machine.record(self.ticket, end, now, &self.breaker.shared.policy);
            if before != State::Open && machine.state() == State::Open {
                machine.opened_by = failure.map(|it| it.opened_by().unwrap_or(it.kind()));
            }
            match end {
                _ if machine.is_open_for(self.ticket.caller, now) => Assessment::Tripped,
                End::Hinted(..) if machine.throttle.hints_are_distrusted() => Assessment::Unpaced,
                End::Hinted(..) if machine.throttle.is_serving_others() => Assessment::Crowded,
                _ => Assessment::Blamed,
            }
        })
    }

    #[cold]
    fn cancelled(&mut self) {
        if self.stage == Stage::Streaming {
            self.record(End::Judged(Verdict::Neutral), None);
            return;
        }
        let outrun = Dropping::note(|dropping| {
            dropping.had_breaker = true;
            dropping.outrun
        });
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
