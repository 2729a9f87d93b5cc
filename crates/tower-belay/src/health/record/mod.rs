//! All that is known of one backend, as a plain state machine that is told the time.

mod adaptive;
mod ending;
mod rivals;

use std::time::Duration;

use tokio::time::Instant;

pub(super) use self::ending::Judgement;
use self::rivals::RivalAllowance;
use super::attempt::{Caller, Obstacle, Ticket};
use super::classic::Classic;
use super::evidence::Evidence;
use super::load::Load;
use super::news::Unreported;
use super::outage::{Cause, LAST_PROBE, Outage};
use super::timing::{NEVER_LATE, Timing};
use super::{BreakerPolicy, State};
use crate::failure::Kind;
use crate::keyed::Worth;
use crate::util::after;

/// A breaker whose probe has been due for this long guards a key that nobody uses.
const ABANDONED_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(super) struct Record {
    pub(super) evidence: Evidence,
    is_forced: bool,
    /// The policy says which of these two is in use.
    classic: Classic,
    outage: Option<Outage>,
    pub(super) load: Load,
    pub(super) timing: Timing,
    rivals: RivalAllowance,
    latest_timely: Option<Instant>,
    has_answered: bool,
    /// When the latest hint that bound only its own call is over.
    hinted_until: Option<Instant>,
    latest_fatal: Option<Instant>,
    /// The slowest of the recent failures.
    pub(super) failure_time: Duration,
    /// Explains a refusal.
    pub(super) opened_by: Option<Kind>,
    pub(super) unreported: Unreported,
}

impl Record {
    pub(super) fn state(&self) -> State {
        match &self.outage {
            _ if self.is_forced => State::Open,
            Some(outage) => outage.state(),
            None => self.classic.state(),
        }
    }

    /// Whether every call is admitted, whatever the time.
    pub(super) fn admits_freely(&self) -> bool {
        self.state() == State::Closed && self.outage.is_none() && !self.load.is_limited()
    }

    pub(super) fn is_paused(&self, now: Instant) -> bool {
        self.load.paused_until > Some(now)
    }

    /// When a call stops waiting for a backend that is down, or `None` if waiting cannot help.
    pub(super) fn waits_until(&self, since: Instant, patience: Duration) -> Option<Instant> {
        // A backend that has never answered is more often mistyped than down, and a bad key stays bad.
        (self.has_answered && !self.is_fatal() && !patience.is_zero())
            .then(|| after(since, patience.saturating_add(LAST_PROBE)))
    }

    pub(super) fn is_fatal(&self) -> bool {
        self.outage.as_ref().is_some_and(|it| it.is_fatal)
    }

    pub(super) fn turned_away(&mut self, obstacle: Obstacle) {
        if matches!(obstacle, Obstacle::Open(_) | Obstacle::Down(_) | Obstacle::Diverted(_)) {
            self.unreported.turned_away = true;
            self.outage.iter_mut().for_each(|it| it.refused = it.refused.saturating_add(1));
        }
    }

    pub(super) fn outage_began(&self) -> Option<Instant> {
        self.outage.as_ref().map(|it| it.since)
    }

    /// When a probe will have shown that the backend is back, if it has not failed by then.
    pub(super) fn proven_at(&self) -> Option<Instant> {
        self.outage.as_ref()?.proven_at()
    }

    /// When the oldest attempts in flight stop counting against the window. While nothing is answered
    /// in time, they may all be in the backend's queue, until they outlast the failures that it caused.
    pub(super) fn next_write_off(&self) -> Option<Instant> {
        let since = self.load.occupancy.aging_since?;
        let may_be_lost = self.load.has_proven_window() || self.latest_timely >= Some(since);
        let queued =
            if may_be_lost { Duration::ZERO } else { self.load.longest_queue.mul_f32(1.25) };
        Some(after(since, (self.timing.whole.so_far().within(95).max(NEVER_LATE) * 2).max(queued)))
    }

    fn write_off(&mut self, now: Instant) {
        if self.load.occupancy.aging_since.is_none()
            || self.next_write_off().is_some_and(|at| at <= now)
        {
            self.load.occupancy.write_off(self.evidence.started, now);
        }
    }

    /// Takes in what the passing of time has shown.
    pub(super) fn catch_up(&mut self, caller: Caller, now: Instant, policy: &BreakerPolicy) {
        if !policy.adaptive {
            self.outage = None;
            return;
        }
        if self.classic.state() != State::Closed {
            self.classic = Classic::default();
        }
        // After a quiet time, what is known of an outage is too old to refuse a crowd on.
        let is_old = self
            .load
            .last_sent()
            .is_some_and(|at| now - at > policy.longest_cooldown().saturating_mul(4));
        if self.proven_at().is_some_and(|at| at <= now)
            || (is_old && self.evidence.in_flight() == 0 && !self.is_fatal())
        {
            self.show_life(now);
        }
        self.write_off(now);
        self.load.review_pause(now);
        let is_well = self
            .outage
            .as_ref()
            .is_none_or(|it| matches!(it.cause, Cause::Mending | Cause::Suspect(_)));
        // Where a race can tell a slow backend from longer requests, the backup must first win one.
        let is_untried = caller.may_race && policy.has_rivals() && !self.timing.was_outrun;
        if caller.has_backup && is_well && !is_untried && self.timing.is_slow(now) {
            let outage = Outage::new(Cause::Slow, self.evidence.started, now);
            self.outage = Some(Outage { probed: outage.probed.filter(|_| !is_old), ..outage });
            self.opened_by = Some(Kind::Timeout);
        }
    }

    /// `waits_until` is when the call would stop waiting for an outage's end.
    pub(super) fn obstacle(
        &self,
        caller: Caller,
        waits_until: Option<Instant>,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Option<Obstacle> {
        let may_probe = caller.can_wait && caller.is_newcomer() && !caller.is_rival;
        let probes = may_probe && self.load.is_due_for_a_probe(now);
        let paused = self.load.paused_until.filter(|until| now < *until && !probes);
        let hinted = self.hinted_until.filter(|until| caller.is_pooled && now < *until);
        let open = match &self.outage {
            _ if self.is_forced => return Some(Obstacle::Forced),
            // A backend in trouble has no use for a second request of the same call.
            Some(it) if caller.is_rival && !it.takes_rivals(now, policy) => {
                Some(Obstacle::Diverted(now))
            }
            Some(outage) => outage.obstacle(caller, waits_until, now, policy),
            None => self.classic.obstacle(now),
        };
        match (open, paused, self.load.next_turn()) {
            (Some(open), ..) if open.ends() >= paused => Some(open),
            (_, Some(until), _) => Some(Obstacle::Paused(until)),
            _ if let Some(until) = hinted => Some(Obstacle::Hinted(until)),
            _ if self.is_down() || !caller.may_be_paced => None,
            _ if self.load.is_full() => Some(Obstacle::Full),
            (.., turn) => turn.filter(|turn| now < *turn).map(Obstacle::Paced),
        }
    }

    /// For a call that has no [`obstacle`](Self::obstacle).
    pub(super) fn admit(&mut self, caller: Caller, now: Instant, policy: &BreakerPolicy) -> Ticket {
        self.evidence.started += 1;
        let (number, is_probe) = (self.evidence.started, self.state() != State::Closed);
        if !caller.was_held && self.outage.is_none() {
            self.load.relax(now);
        }
        self.load.occupancy.sent(number);
        if !caller.is_unpaced {
            self.load.sent(number, !caller.was_rejected, now);
        }
        self.classic.admit(number, now, policy);
        self.outage.iter_mut().for_each(|outage| outage.probe_sent(number, caller, now));
        if policy.adaptive {
            self.timing.sent(number, now);
        }
        let started = policy.adaptive.then_some(now);
        Ticket { number, is_probe, caller, started, ..Ticket::default() }
    }

    /// The attempt has begun to wait for its budget, or has stopped. While it waits, it tests nothing and
    /// takes no room, so it must not keep other attempts out.
    pub(super) fn wait_changed(
        &mut self,
        ticket: &mut Ticket,
        now: Instant,
        policy: &BreakerPolicy,
    ) {
        self.classic.wait_changed(ticket, now, policy);
        self.timing.ended(ticket.number, 0.0, false, now);
        ticket.started = ticket.started.and(Some(now));
        if !ticket.signs.is_unsent {
            return self.load.occupancy.sent(ticket.number);
        }
        self.load.occupancy.ended(ticket.number);
        if let Some(outage) = self.outage.as_mut().filter(|it| ticket.number > it.sent_before) {
            outage.probe_ended(ticket.number);
            outage.probed = None;
        }
    }

    pub(super) fn force_open(&mut self) {
        (self.is_forced, self.opened_by) = (true, None);
    }

    /// On another process's word. An adaptive breaker takes it only for calls that have a backup.
    pub(super) fn open_for(&mut self, wait: Duration, now: Instant, policy: &BreakerPolicy) {
        if self.state() == State::Closed {
            self.opened_by = None;
        }
        if !policy.adaptive {
            self.classic.open_until(after(now, wait), self.evidence.started);
        } else if !self.unreported.closed {
            self.outage.take_if(|it| it.state() == State::Closed);
            let new = || Outage::new(Cause::Unreliable, self.evidence.started, now);
            self.outage.get_or_insert_with(new).advised = Some(after(now, wait));
        }
    }

    pub(super) fn pause_for(&mut self, wait: Duration, now: Instant, policy: &BreakerPolicy) {
        self.load.pause(wait.min(policy.max_pause), false, now);
    }

    /// Forgets the backend's faults, and keeps its answer times.
    pub(super) fn reset(&mut self) {
        let Self { mut evidence, mut timing, has_answered, .. } = std::mem::take(self);
        evidence.forget_failures();
        timing.answered_in_time(evidence.started);
        let classic = Classic::closed_after(evidence.started);
        *self = Self { evidence, timing, has_answered, classic, ..Self::default() };
    }

    pub(super) fn worth(&self, now: Instant, policy: &BreakerPolicy) -> Worth {
        let long_ago = now.checked_sub(ABANDONED_AFTER).unwrap_or(now);
        let is_open = |at| self.obstacle(Caller::ANYONE, None, at, policy).is_some();
        match self.state() {
            _ if is_open(now) => Worth::Keep,
            State::Closed if self.evidence.is_clean(policy.window) => Worth::Nothing,
            State::Open if is_open(long_ago) => Worth::Keep,
            _ => Worth::Little,
        }
    }
}
