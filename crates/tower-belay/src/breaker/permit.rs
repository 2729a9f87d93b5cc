use tokio::time::Instant;

use super::machine::{Refusal, Ticket};
use super::{BreakerHandle, State, Verdict};
use crate::context::Ending;
use crate::context::Frame;
use crate::event::What;
use crate::failure::Ruling;
use crate::watch::Watch;
use crate::{Delivery, Failure, Kind};

/// One admitted attempt. However it ends, even by being dropped, a probe's slot comes back.
pub(super) struct Permit {
    breaker: BreakerHandle,
    ticket: Ticket,
    pub(super) watch: Watch,
}

impl BreakerHandle {
    /// Why a call would be turned away now, without taking a probe's slot.
    #[inline]
    pub(super) fn refusal(&self) -> Option<Refusal> {
        match self.circuit().admit_freely() {
            Some(_) => None,
            None => self.circuit().update(|machine| machine.refusal(Instant::now())),
        }
    }

    #[inline]
    pub(super) fn admit(self) -> Result<Permit, Failure> {
        let ticket = match self.circuit().admit_freely() {
            Some(ticket) => ticket,
            None => self
                .change(None, |machine, now| machine.admit(now, &self.shared.policy))
                .map_err(|refusal| self.turn_away(refusal))?,
        };
        let watch = Watch::attempt(&self.shared.events, &self.shared.name);
        Ok(Permit { breaker: self, ticket, watch })
    }

    pub(super) fn turn_away(&self, refusal: Refusal) -> Failure {
        let (failure, wait, ruling) = match refusal {
            Refusal::Open { next_probe } => (Kind::CircuitOpen.into(), next_probe, Ruling::Blamed),
            Refusal::Paused { remaining } => {
                let paused = Failure::new(Kind::RateLimited)
                    .with_message("paused at the backend's request")
                    .with_delivery(Delivery::NotSent);
                (paused, Some(remaining), Ruling::Paused)
            }
        };
        let opened_by = self.circuit().update(|machine| {
            machine.unreported.turned_away |= ruling == Ruling::Blamed;
            machine
                .pause
                .iter_mut()
                .for_each(|it| it.turned_away = it.turned_away.saturating_add(1));
            machine.opened_by
        });
        let failure: Failure = wait.into_iter().fold(failure, Failure::with_retry_after);
        let failure = failure.at(&self.shared.name).edit(|facts| {
            facts.attempts = 0;
            facts.ruling = Some(ruling);
            facts.opened_by = opened_by.filter(|_| ruling == Ruling::Blamed);
        });
        self.emit(What::TurnedAway, |event| {
            (event.failure, event.wait) = (Some(&failure), wait);
            event.about(Frame::current().standing());
        });
        failure
    }
}

impl Permit {
    #[inline]
    pub(super) fn succeed(mut self) {
        self.breaker.emit(What::AttemptSucceeded, |event| self.watch.end(event));
        match self.ticket.probe {
            None => self.breaker.circuit().count_success(self.ticket),
            Some(_) => _ = self.record(Verdict::Success, None),
        }
    }

    /// Records `failure`, and returns it with this breaker's name and ruling.
    pub(super) fn fail(mut self, failure: Failure) -> Failure {
        let failure = failure.at(&self.breaker.shared.name);
        self.watch.failed(&failure);
        if failure.attempts() > 0 {
            self.breaker.emit(What::AttemptFailed, |event| {
                event.failure = Some(&failure);
                self.watch.end(event);
            });
        }
        let verdict = self.breaker.shared.policy.verdict(&failure);
        let ruling = match (verdict, self.record(verdict, Some(&failure))) {
            (Verdict::Success | Verdict::Neutral, _) => Ruling::Excused,
            (_, (State::Open, _)) => Ruling::Tripped,
            (Verdict::Throttled, (_, true)) => Ruling::Crowded,
            _ => Ruling::Blamed,
        };
        failure.edit(|facts| facts.ruling = Some(ruling))
    }

    pub(super) fn end(self, ending: Ending<'_>) {
        match ending {
            Ending::Succeeded(_) => self.succeed(),
            Ending::Failed(failure) => _ = self.fail(failure.clone()),
            Ending::Abandoned => {}
        }
    }

    /// Gives the state afterwards, and whether the attempt only lost a race for a rate limit.
    fn record(&mut self, verdict: Verdict, failure: Option<&Failure>) -> (State, bool) {
        // A hint from a nested stack's backend is no reason to pause this one.
        let hint = failure
            .filter(|it| it.kind() == Kind::RateLimited && it.facts().ruling.is_none())
            .and_then(Failure::retry_after);
        let ticket = Ticket { probe: self.ticket.probe.take(), ..self.ticket };
        self.breaker.change(failure, |machine, now| {
            let before = machine.state();
            machine.record(ticket, verdict, hint, now, &self.breaker.shared.policy);
            if before != State::Open && machine.state() == State::Open {
                machine.opened_by = failure.map(|it| it.opened_by().unwrap_or(it.kind()));
            }
            (machine.state(), hint.is_some() && machine.is_contended())
        })
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.probe.is_some() {
            self.record(Verdict::Neutral, None);
        }
    }
}
