//! Decides who is sent when. It is told the time.

use std::collections::HashMap;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use super::queue::{Place, Queue};
use super::rate::{Draw, Rate};
use super::{AdmissionPolicy, Counted, RateLimit};
use crate::failure::Usage;
use crate::util::after;

const LEARNT: [Counted; 4] =
    [Counted::Requests, Counted::Tokens, Counted::InputTokens, Counted::OutputTokens];
const MOST_RATES: usize = LEARNT.len() + 2;

pub(super) struct Gate {
    pub(super) policy: AdmissionPolicy,
    pub(super) in_flight: u32,
    pub(super) queue: Queue,
    /// How long an attempt usually keeps its place.
    pub(super) usual_time: Option<Duration>,
    pub(super) share: f64,
    rates: Vec<Rate>,
    /// Calls that have left the queue, and have not yet looked.
    decided: HashMap<Place, Result<Ticket, Refusal>>,
    /// The first in the queue, and when it has set its timer for.
    alarm: Option<(Place, Instant)>,
    demand_since: Instant,
    was_held_back: bool,
}

pub(super) struct Arrival {
    pub(super) run: u64,
    pub(super) estimate: Usage,
    pub(super) patience: Duration,
    /// It has somewhere else to go, so it waits only if it knows for how long.
    pub(super) may_spill: bool,
}

pub(super) enum Entry {
    Admitted(Ticket),
    Queued(Place, Duration),
    Refused(Refusal),
}

/// Permission to send one attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    estimate: Usage,
    sent: Instant,
    draws: [Draw; MOST_RATES],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub(super) is_paced: bool,
    pub(super) queue_is_full: bool,
    pub(super) wait: Duration,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    Sent(Option<Usage>),
    Unsent,
}

impl Gate {
    pub(super) fn new(policy: AdmissionPolicy, now: Instant) -> Self {
        let configured = [
            (Counted::Requests, policy.requests_per_minute),
            (Counted::Tokens, policy.tokens_per_minute),
        ];
        let rates = configured.into_iter().filter(|(_, limit)| limit.is_some());
        let rates = rates.chain(LEARNT.map(|counted| (counted, None)));
        Self {
            policy,
            in_flight: 0,
            queue: Queue::default(),
            usual_time: None,
            share: 1.0,
            rates: rates.map(|(counted, limit)| Rate::new(counted, limit, now)).collect(),
            decided: HashMap::new(),
            alarm: None,
            demand_since: now,
            was_held_back: false,
        }
    }

    pub(super) fn arrive(&mut self, call: &Arrival, now: Instant) -> Entry {
        self.advance(now);
        if self.queue.len() == 0 && self.has_place(0) && self.pacing_wait(call.estimate).is_zero() {
            return Entry::Admitted(self.admit(call.estimate, now));
        }
        self.was_held_back = true;
        let ahead = self.queue.ahead_of(call.run);
        let outlook = self.outlook(call.estimate, ahead);
        if outlook.wait >= call.patience || (call.may_spill && !self.has_place(ahead)) {
            return Entry::Refused(outlook);
        }
        if self.queue.len() >= self.policy.max_queue {
            let full =
                Refusal { queue_is_full: true, ..self.outlook(call.estimate, self.queue.len()) };
            let Some(displaced) = self.queue.make_room_for(call.run) else {
                return Entry::Refused(full);
            };
            self.decided.insert(displaced.place, Err(full));
            displaced.waker.wake();
        }
        Entry::Queued(self.queue.join(call.run, call.estimate), outlook.wait)
    }

    /// How a waiting call stands. If it has to go on waiting: when to look again without being woken.
    pub(super) fn poll(
        &mut self,
        place: Place,
        waker: &Waker,
        now: Instant,
    ) -> Result<Result<Ticket, Refusal>, Option<Instant>> {
        self.queue.get_mut(place).into_iter().for_each(|it| it.waker.clone_from(waker));
        self.advance(now);
        self.decided
            .remove(&place)
            .ok_or(self.alarm.filter(|(first, _)| *first == place).map(|(_, at)| at))
    }

    /// For a call that stops waiting.
    pub(super) fn leave(&mut self, place: Place, now: Instant) -> Refusal {
        if let Some(Ok(ticket)) = self.decided.remove(&place) {
            self.release(&ticket, End::Unsent, now);
        }
        let estimate = self.queue.remove(place).map(|it| it.estimate).unwrap_or_default();
        self.advance(now);
        self.outlook(estimate, self.queue.ahead_of(place.run))
    }

    pub(super) fn learn(&mut self, ticket: &Ticket, limits: &[RateLimit], now: Instant) {
        for (rate, draw) in self.rates.iter_mut().zip(ticket.draws) {
            rate.refill(now);
            limits.iter().for_each(|told| rate.learn(*told, draw, ticket.sent, now));
        }
        self.advance(now);
    }

    pub(super) fn release(&mut self, ticket: &Ticket, end: End, now: Instant) {
        self.in_flight -= 1;
        for (rate, draw) in self.rates.iter_mut().zip(ticket.draws) {
            rate.refill(now);
            match end {
                End::Sent(used) => rate.settle(draw, ticket.estimate, used),
                End::Unsent => rate.refund(draw),
            }
        }
        if let End::Sent(_) = end {
            let took = now - ticket.sent;
            self.usual_time =
                Some(self.usual_time.map_or(took, |usual| usual - usual / 8 + took / 8));
        }
        self.advance(now);
    }

    pub(super) fn set_share(&mut self, share: f64, now: Instant) {
        self.advance(now);
        self.share = share;
        self.rates.iter_mut().for_each(|rate| rate.set_share(share));
        self.advance(now);
    }

    pub(super) fn take_demand(&mut self, now: Instant) -> f64 {
        let seconds =
            (now - std::mem::replace(&mut self.demand_since, now)).as_secs_f64().max(1e-3);
        let used = self.rates.iter_mut().map(|rate| rate.take_demand(seconds)).fold(0.0, f64::max);
        let wants_more = std::mem::take(&mut self.was_held_back) || self.queue.len() > 0;
        if wants_more { 1.0 } else { used.min(1.0) }
    }

    /// Admits every waiting call that fits, and has the next one set its timer.
    fn advance(&mut self, now: Instant) {
        self.rates.iter_mut().for_each(|rate| rate.refill(now));
        while let Some(first) = self.queue.first().filter(|_| self.has_place(0)) {
            let (estimate, wait) = (first.estimate, self.pacing_wait(first.estimate));
            if !wait.is_zero() {
                let due = after(now, wait);
                // A timer that is early only costs a look.
                let is_set = |(place, at)| {
                    place == first.place && now < at && at <= due + Duration::from_millis(1)
                };
                if !self.alarm.is_some_and(is_set) {
                    self.alarm = Some((first.place, due));
                    first.waker.wake_by_ref();
                }
                return;
            }
            let (ticket, waiter) =
                (self.admit(estimate, now), self.queue.serve().expect("it is first"));
            self.decided.insert(waiter.place, Ok(ticket));
            waiter.waker.wake();
        }
        self.alarm = None;
    }

    fn admit(&mut self, estimate: Usage, now: Instant) -> Ticket {
        let mut draws = [Draw::default(); MOST_RATES];
        self.rates.iter_mut().zip(&mut draws).for_each(|(rate, draw)| *draw = rate.take(estimate));
        self.in_flight += 1;
        Ticket { estimate, sent: now, draws }
    }

    fn has_place(&self, ahead: usize) -> bool {
        self.policy
            .max_concurrent
            .is_none_or(|most| self.in_flight as usize + ahead < most as usize)
    }

    fn pacing_wait(&self, estimate: Usage) -> Duration {
        longest(self.rates.iter().map(|rate| rate.wait(estimate)))
    }

    /// What a call would probably meet, with `ahead` before it.
    fn outlook(&self, estimate: Usage, ahead: usize) -> Refusal {
        let paced = longest(self.rates.iter().map(|rate| rate.likely_wait(estimate, ahead)));
        // Any attempt in flight may be about to end, so only whole rounds of those ahead count.
        let rounds = self.policy.max_concurrent.map_or(0, |most| ahead / most as usize);
        let crowded = self
            .usual_time
            .unwrap_or_default()
            .saturating_mul(rounds.try_into().unwrap_or(u32::MAX));
        let is_paced = paced > crowded || self.has_place(ahead);
        Refusal { is_paced, queue_is_full: false, wait: paced.max(crowded) }
    }
}

fn longest(seconds: impl Iterator<Item = f64>) -> Duration {
    match seconds.fold(0.0, f64::max) {
        0.0 => Duration::ZERO,
        // Timers count in milliseconds.
        seconds => Duration::try_from_secs_f64(seconds.max(1e-3)).unwrap_or(Duration::MAX),
    }
}
