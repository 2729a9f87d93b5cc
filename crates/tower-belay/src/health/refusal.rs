//! Admits a call, or refuses it with a hold on which it can wait.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{Caller, Obstacle, Ticket};
use super::load::WAIT_FOR_ROOM;
use super::outage::LAST_PROBE;
use super::record::Record;
use super::{BreakerHandle, Permit};
use crate::call::event::What;
use crate::call::{Door, Holdup, Line, Reason, Remark, Terms};
use crate::failure::{Delivery, Failure, Kind};
use crate::util::{after, earliest};

/// A call with a deadline that allows waits so many times longer than others.
const WITH_DEADLINE: u32 = 5;

/// One call at one breaker.
#[derive(Clone)]
struct Arrival {
    breaker: BreakerHandle,
    caller: Caller,
    patience: Duration,
    /// When it must be sent, to have a chance of an answer by its deadline.
    last_start: Option<Instant>,
    /// When it stops waiting for room. A late start would waste a place that another call could use.
    room_until: Instant,
}

impl Door for Arrival {
    fn line(&self) -> &Line {
        self.breaker.line()
    }

    fn opens_at(&self, now: Instant) -> Option<Instant> {
        self.breaker.circuit().update(|record| {
            record.catch_up(self.caller.alone(), now, &self.breaker.shared.policy);
            match self.obstacle(record, now) {
                // Whatever cannot be waited out, the call should hear of at once.
                None | Some(Obstacle::Forced | Obstacle::Open(_)) => Some(now),
                Some(Obstacle::Diverted(_)) => None,
                Some(Obstacle::Full) => {
                    record.next_write_off().filter(|_| record.load.has_window())
                }
                Some(obstacle) => earliest(obstacle.ends(), record.proven_at()),
            }
        })
    }
}

impl Arrival {
    fn waits_until(&self, record: &Record) -> Option<Instant> {
        let until = record.waits_until(record.outage_began()?, self.patience)?;
        earliest(Some(until), self.last_start).filter(|_| self.caller.can_wait)
    }

    fn is_at_last_chance(&self, record: &Record, now: Instant) -> bool {
        let Caller { is_retry, is_rival, has_backup, is_pooled, was_held, .. } = self.caller;
        // After late failures, a request that does not fit is not turned down. It does harm.
        let is_harmless = !record.load.has_window() || record.load.has_proven_window();
        let has_no_other_hope = !is_rival && (is_pooled || !has_backup);
        now >= self.room_until && is_harmless && has_no_other_hope && (was_held || !is_retry)
    }

    fn obstacle(&self, record: &Record, now: Instant) -> Option<Obstacle> {
        record.obstacle(self.caller, self.waits_until(record), now, &self.breaker.shared.policy)
    }

    /// What the call can wait on, if anything.
    fn hold(mut self, obstacle: Obstacle, terms: Terms, now: Instant) -> Option<Holdup> {
        let for_room = self.room_until;
        let (reason, ends) = match obstacle {
            Obstacle::Forced | Obstacle::Open(_) => return None,
            Obstacle::Diverted(_) | Obstacle::Hinted(_) => (Reason::Diverted, for_room),
            Obstacle::Paused(_) => (Reason::Paused, for_room),
            Obstacle::Paced(_) | Obstacle::Full => (Reason::Paced, for_room),
            Obstacle::Down(probe) => {
                let (until, proven, is_hopeless) = self.breaker.circuit().update(|it| {
                    (
                        self.waits_until(it),
                        it.proven_at(),
                        it.is_fatal() && it.evidence.in_flight() == 0,
                    )
                });
                // Even a backend that is long dead is worth a moment, if a probe is about to tell.
                let soon = after(terms.waiting_since(now), LAST_PROBE.min(self.patience));
                let tells = earliest(Some(probe), proven).is_some_and(|at| at < soon);
                let moment = earliest(Some(soon), self.last_start)
                    .filter(|_| tells && !is_hopeless && !self.caller.has_alternative);
                (Reason::Outage, until.max(moment)?)
            }
        };
        if reason == Reason::Paced && now >= ends {
            self.line().lock().note_loss(now - terms.waiting_since(now), now);
        }
        if reason != Reason::Diverted {
            self.caller = Caller { was_held: true, ..self.caller.alone() };
        }
        let mut hold = Holdup::new(reason, ends, Some(Arc::new(self)));
        // A request that has failed may be the cause, so it must not be the next probe too.
        if reason == Reason::Outage && terms.previous > 0 {
            hold.since = now;
        }
        (now < ends).then_some(hold)
    }
}

impl BreakerHandle {
    /// Whether every call is let through, whoever makes it.
    #[inline]
    pub(crate) fn admits_freely(&self) -> bool {
        self.circuit().admits_freely()
    }

    /// Turns the call away if it would not be admitted now. It takes no probe's slot.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Failure> {
        self.master().map_or(Ok(()), |master| master.check())?;
        if self.admits_freely() { Ok(()) } else { self.decide(|_, _, _| ()) }
    }

    /// Admits the call, if that takes no decision.
    #[inline]
    pub(crate) fn free_ticket(&self) -> Option<Ticket> {
        let is_plain = !self.shared.policy.adaptive && self.master().is_none();
        Some(Ticket {
            number: is_plain.then(|| self.circuit().admit_freely())??,
            ..Ticket::default()
        })
    }

    pub(crate) fn admit(self) -> Result<Permit, Failure> {
        let admit =
            |record: &mut Record, caller, now| record.admit(caller, now, &self.shared.policy);
        let ticket = self.free_ticket().map_or_else(|| self.decide(admit), Ok)?;
        Ok(self.permit(ticket))
    }

    /// How long a call on these terms would wait for an outage's end.
    pub(super) fn patience(&self, record: &Record, terms: Terms, now: Instant) -> Duration {
        let policy = &self.shared.policy;
        if !policy.is_model || policy.max_outage_wait.is_some() {
            return policy.outage_wait();
        }
        let has_deadline = terms.last_start(Duration::ZERO, now).is_some();
        // Where failures are slow, being sent would take the call longer still.
        (policy.outage_wait() * if has_deadline { WITH_DEADLINE } else { 1 })
            .max(record.failure_time)
    }

    pub(super) fn slowest(&self) -> Option<Duration> {
        self.shared.policy.has_rivals().then(|| self.circuit().update(|it| it.timing.so_far(99)))
    }

    fn decide<R>(
        &self,
        admit: impl FnOnce(&mut Record, Caller, Instant) -> R,
    ) -> Result<R, Failure> {
        let (terms, policy) = (Terms::current(), &self.shared.policy);
        let caller = Caller::from(terms);
        let decision = self.change(None, |record, now| {
            record.catch_up(caller, now, policy);
            if record.admits_freely() && !caller.is_pooled {
                return Ok(admit(record, caller, now));
            }
            let (takes, began) =
                (record.timing.whole.so_far().within(97), terms.waiting_since(now));
            let deadline = terms.last_start(Duration::ZERO, now);
            let room =
                after(began, WAIT_FOR_ROOM * if deadline.is_some() { WITH_DEADLINE } else { 1 });
            let arrival = Arrival {
                breaker: self.clone(),
                caller,
                patience: self.patience(record, terms, now),
                last_start: terms.last_start(takes, now),
                room_until: deadline
                    .map_or(room, |end| room.min(end.checked_sub(takes).unwrap_or(now))),
            };
            let is_behind = || {
                record.load.is_limited()
                    && !record.is_paused(now)
                    && caller.may_be_paced
                    && !terms.was_held
                    && self.line().lock().goes_before_newcomers()
            };
            match arrival.obstacle(record, now).or_else(|| is_behind().then_some(Obstacle::Full)) {
                None => {
                    record.load.try_more(now - began, now);
                    Ok(admit(record, caller, now))
                }
                // A limit is only a guess, so no call is lost to it without having been sent.
                Some(Obstacle::Paced(_) | Obstacle::Full)
                    if arrival.is_at_last_chance(record, now) =>
                {
                    self.line().lock().note_loss(now - began, now);
                    Ok(admit(record, Caller { is_unpaced: true, ..caller }, now))
                }
                Some(obstacle) => {
                    record.turned_away(obstacle);
                    Err((arrival, obstacle, record.opened_by))
                }
            }
        });
        decision.map_err(|(arrival, obstacle, opened_by)| {
            self.turn_away(arrival, obstacle, opened_by, terms)
        })
    }

    /// Reports the refusal, and explains it.
    #[cold]
    fn turn_away(
        &self,
        arrival: Arrival,
        obstacle: Obstacle,
        opened_by: Option<Kind>,
        terms: Terms,
    ) -> Failure {
        let (now, caller) = (Instant::now(), arrival.caller);
        let unblamed = |why| {
            let failure = Failure::new(Kind::RateLimited).with_message(why);
            failure.with_delivery(Delivery::NotSent).edit(|facts| facts.blamed = Some(false))
        };
        let failure = match obstacle {
            Obstacle::Paused(_) | Obstacle::Hinted(_) => {
                unblamed("paused at the backend's request")
            }
            Obstacle::Paced(_) | Obstacle::Full => {
                unblamed("held back, as the backend has been turning calls down")
            }
            _ => Failure::new(Kind::CircuitOpen).edit(|facts| {
                (facts.blamed, facts.opened_by, facts.is_outage) = (Some(true), opened_by, true);
            }),
        };
        let wait = obstacle.ends().map(|at| at - now);
        let failure = wait
            .into_iter()
            .fold(failure, Failure::with_retry_after)
            .at(&self.shared.name)
            .unattempted();
        let gave_way = matches!(obstacle, Obstacle::Diverted(_) | Obstacle::Hinted(_))
            || (matches!(obstacle, Obstacle::Down(_)) && caller.has_alternative);
        let holds = arrival.hold(obstacle, terms, now).into_iter().collect();
        Remark { gave_way, holds, slowest: self.slowest(), ..Remark::default() }.leave(&failure);
        if !terms.was_held && !terms.is_rival {
            self.emit(What::TurnedAway, |event| {
                (event.failure, event.wait) = (Some(&failure), wait);
                event.about(terms.standing());
            });
        }
        failure
    }
}
