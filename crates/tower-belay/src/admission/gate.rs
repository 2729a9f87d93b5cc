//! A backend's limits, and what the attempts in flight have taken of them. It is told the time.

use std::time::Duration;

use tokio::time::Instant;

use super::rate::{Draw, Rate};
use super::{AdmissionPolicy, Counted, RateLimit};
use crate::failure::Usage;
use crate::health::Times;
use crate::util::after;

const LEARNT: [Counted; 4] =
    [Counted::Requests, Counted::Tokens, Counted::InputTokens, Counted::OutputTokens];
const MOST_RATES: usize = LEARNT.len() + 2;

pub(super) struct Gate {
    pub(super) policy: AdmissionPolicy,
    pub(super) in_flight: u32,
    pub(super) queued: usize,
    /// How long attempts keep their places. For a stream, that is to its end.
    times: Times,
    pub(super) share: f64,
    rates: Vec<Rate>,
    demand_since: Instant,
    pub(super) was_held_back: bool,
}

/// Permission to send one attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    estimate: Usage,
    sent: Instant,
    draws: [Draw; MOST_RATES],
}

/// What a call that has to wait would probably meet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook {
    pub(super) is_paced: bool,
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
            queued: 0,
            times: Times::default(),
            share: 1.0,
            rates: rates
                .map(|(counted, limit)| Rate::new(counted, limit, policy.counts_cache_reads, now))
                .collect(),
            demand_since: now,
            was_held_back: false,
        }
    }

    /// When such an attempt fits, or `None` if another has to end first.
    pub(super) fn opens_at(&mut self, estimate: Usage, now: Instant) -> Option<Instant> {
        self.rates.iter_mut().for_each(|rate| rate.refill(now));
        let wait = longest(self.rates.iter().map(|rate| rate.wait(estimate)));
        self.has_place(0).then(|| after(now, wait))
    }

    pub(super) fn usual_time(&self) -> Duration {
        self.times.so_far().within(50)
    }

    pub(super) fn learn(&mut self, ticket: &Ticket, limits: &[RateLimit], now: Instant) {
        for (rate, draw) in self.rates.iter_mut().zip(ticket.draws) {
            rate.refill(now);
            limits.iter().for_each(|told| rate.learn(*told, draw, ticket.sent, now));
        }
    }

    pub(super) fn release(&mut self, ticket: &Ticket, end: End, now: Instant) {
        self.in_flight -= 1;
        for (rate, draw) in self.rates.iter_mut().zip(ticket.draws) {
            rate.refill(now);
            match end {
                End::Sent(used) => {
                    rate.settle(
                        draw,
                        ticket.estimate,
                        used.map(|it| it.completed_by(ticket.estimate)),
                    );
                }
                End::Unsent => rate.refund(draw),
            }
        }
        if let End::Sent(_) = end {
            self.times.add(now - ticket.sent);
        }
    }

    pub(super) fn set_share(&mut self, share: f64, now: Instant) {
        self.share = share;
        for rate in &mut self.rates {
            rate.refill(now);
            rate.set_share(share);
        }
    }

    pub(super) fn take_demand(&mut self, now: Instant) -> f64 {
        let seconds =
            (now - std::mem::replace(&mut self.demand_since, now)).as_secs_f64().max(1e-3);
        let used = self.rates.iter_mut().map(|rate| rate.take_demand(seconds)).fold(0.0, f64::max);
        let wants_more = std::mem::take(&mut self.was_held_back) || self.queued > 0;
        if wants_more { 1.0 } else { used.min(1.0) }
    }

    pub(super) fn admit(&mut self, estimate: Usage, now: Instant) -> Ticket {
        let mut draws = [Draw::default(); MOST_RATES];
        self.rates.iter_mut().zip(&mut draws).for_each(|(rate, draw)| *draw = rate.take(estimate));
        self.in_flight += 1;
        Ticket { estimate, sent: now, draws }
    }

    pub(super) fn has_place(&self, ahead: usize) -> bool {
        self.policy
            .max_concurrent
            .is_none_or(|most| self.in_flight as usize + ahead < most as usize)
    }

    /// `ahead` is the calls before this one, and their tokens.
    pub(super) fn outlook(&self, estimate: Usage, ahead: (usize, f64)) -> Outlook {
        let paced = longest(self.rates.iter().map(|rate| rate.likely_wait(estimate, ahead)));
        // Any attempt in flight may be about to end, so only whole rounds of those ahead count.
        let rounds = self.policy.max_concurrent.map_or(0, |most| ahead.0 / most as usize);
        let crowded = self.usual_time().saturating_mul(rounds.try_into().unwrap_or(u32::MAX));
        Outlook { is_paced: paced > crowded || self.has_place(ahead.0), wait: paced.max(crowded) }
    }
}

fn longest(seconds: impl Iterator<Item = f64>) -> Duration {
    match seconds.fold(0.0, f64::max) {
        0.0 => Duration::ZERO,
        // Timers count in milliseconds.
        seconds => Duration::try_from_secs_f64(seconds.max(1e-3)).unwrap_or(Duration::MAX),
    }
}
