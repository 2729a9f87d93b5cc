//! One call's way through its attempts: after each failure, wait or give up.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use super::allowance::Allowance;
use super::backoff::Dice;
use super::layer::Config;
use super::{Backoff, RetryPolicy};
use crate::call::event::What;
use crate::call::{
    Alternative, Attempts, Events, Failed, Holdup, Reason, Remark, Setback, Spent, Tally, Terms,
    Waiting,
};
use crate::failure::{Failure, Kind, Stop};
use crate::util::{after, to_millis};

/// The further attempts that a model gets, if it fails at once and answers other calls.
const MORE_FOR_STRAYS: u32 = 2;
const SOONER_AFTER_A_CUT: u32 = 50;
/// A call that has a backup waits for a paced backend only if its turn comes this soon.
const NEXT_TURN: Duration = Duration::from_millis(250);
/// After so many such rejections, each wait is twice the last, as the request may be too large to fit.
const REJECTIONS_BY_CHANCE: u32 = 3;
/// A call that is turned down while others are served keeps trying for so many of the longest hint.
const HINTS_WHILE_CROWDED: u32 = 2;

/// Made at the first failure, so that a call that succeeds carries only an empty pointer.
#[derive(Default)]
pub(super) struct Progress {
    /// Attempts that have failed since this layer was given the call.
    used: u32,
    /// With those from before.
    spent: Spent,
    previous_backoff: Duration,
    /// The whole call's, on any backend.
    waited: Duration,
    waiting: Option<Waiting>,
    first_failed: Option<Instant>,
    /// Just now, and at any time.
    was_held: bool,
    has_been_held: bool,
    was_rejected: bool,
    has_met_outage: bool,
}

/// Everything outside the call that bears on the decision.
pub(super) struct Situation<'a> {
    policy: &'a RetryPolicy,
    dice: &'a Dice,
    events: &'a Events,
    allowance: &'a Allowance,
    attempts: &'a mut Attempts,
    leaves_timeouts: bool,
    outer: Terms,
    now: Instant,
    time_left: Duration,
}

/// What to do about a failure, if not to give up.
enum Plan {
    Wait(Vec<Holdup>),
    /// Leaves the choice between these holds and other backends to the layer above.
    GiveWay(Vec<Holdup>),
}

impl<'a> Situation<'a> {
    pub(super) fn now<Req>(
        config: &'a Config<Req>,
        allowance: &'a Allowance,
        attempts: &'a mut Attempts,
    ) -> Self {
        let (outer, now) = (Terms::inherited(), Instant::now());
        Self {
            policy: &config.policy,
            dice: &config.dice,
            events: &config.events,
            allowance,
            attempts,
            leaves_timeouts: config.leaves_timeouts,
            outer,
            now,
            time_left: outer.deadline().map_or(Duration::MAX, |deadline| deadline - now),
        }
    }

    /// Whether a hint can be obeyed at all.
    fn afford(&self, hint: Duration) -> Result<(), Stop> {
        match hint {
            _ if hint > self.policy.longest_hint() => Err(Stop::WaitTooLong),
            _ if hint >= self.time_left => Err(Stop::Deadline),
            _ => Ok(()),
        }
    }

    fn wait_or_give_way(&self, holds: Vec<Holdup>) -> Plan {
        let is_one_of_many = self.outer.alternative.is_held && !self.attempts.is_exposed();
        if is_one_of_many { Plan::GiveWay(holds) } else { Plan::Wait(holds) }
    }
}

impl Progress {
    pub(super) fn new(at: &Situation) -> Box<Self> {
        let Terms { waited_millis, spent, was_held, was_rejected, .. } = at.outer;
        let waited = Duration::from_millis(waited_millis.into());
        let first_failed =
            at.now.checked_sub(Duration::from_millis(at.outer.failing_millis.into()));
        Box::new(Self { waited, first_failed, spent, was_held, was_rejected, ..Self::default() })
    }

    /// Adds what the layers below need to know about the next attempt.
    pub(super) fn describe(&self, terms: Terms) -> Terms {
        let Self { was_held, was_rejected, .. } = *self;
        let (previous, waited_millis) = (terms.previous + self.used, to_millis(self.waited));
        let failing_millis = self.first_failed.map_or(0, |it| to_millis(it.elapsed()));
        Terms { previous, was_held, was_rejected, waited_millis, failing_millis, ..terms }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub(super) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(waiting) = &mut self.waiting {
            ready!(waiting.poll(cx));
            let waited = waiting.began.elapsed();
            Tally { waited, ..Tally::default() }.add();
            (self.waited, self.waiting) = (self.waited + waited, None);
        }
        Poll::Ready(())
    }

    /// Starts the wait before the next attempt, or gives the failure that ends the call.
    pub(super) fn next(&mut self, mut failed: Failed, at: &mut Situation) -> Result<(), Failure> {
        // No attempt is used while the breaker holds a call, unless a layer between has sent it first.
        let may_go_on = failed.failure.stop().is_none() && at.attempts.may_send_to(0);
        let is_refusal = may_go_on && failed.failure.attempts() == 0;
        self.has_been_held |= self.was_held;
        self.was_held = is_refusal && !failed.remark.holds.is_empty();
        let plan = match () {
            () if self.was_held => self.wait_out(&mut failed, at).map_err(Some),
            () if is_refusal
                && self.has_been_held
                && failed.failure.kind() == Kind::RateLimited =>
            {
                Err(Some(Stop::WaitTooLong))
            }
            () => self.back_off(&failed, at),
        };
        match plan {
            Ok(Plan::Wait(holds)) => {
                self.waiting = Some(Waiting::new(holds));
                if !self.was_held {
                    at.attempts.move_on(failed.failure);
                }
                Ok(())
            }
            Ok(Plan::GiveWay(holds)) => {
                (failed.remark.holds, failed.remark.gave_way) = (holds, true);
                let is_open = failed.failure.kind() == Kind::CircuitOpen;
                Err(self.end(failed, (!is_open).then_some(Stop::BackupWaiting), at))
            }
            Err(stop) => {
                // What a layer below has left to a backup is still its to take back.
                failed.remark.gave_way &= stop == failed.failure.stop()
                    || failed.failure.attempts() == 0 && stop.is_none();
                Err(self.end(failed, stop, at))
            }
        }
    }

    /// How much longer the call may wait, if a backup would take over after `failure`.
    fn patience_with_backup(&self, failure: &Failure, at: &Situation) -> Option<Duration> {
        let is_taken = at.outer.alternative.takes(failure.kind()) && !at.attempts.is_exposed();
        is_taken.then(|| at.policy.wait_with_backup().saturating_sub(self.waited))
    }

    fn wait_out(
        &self,
        Failed { failure, remark }: &mut Failed,
        at: &Situation,
    ) -> Result<Plan, Stop> {
        let (mut holds, pause) = (remark.holds.clone(), failure.retry_after().unwrap_or_default());
        let is_paused = holds.iter().all(|hold| hold.reason == Reason::Paused);
        if at.outer.is_rival {
            return Ok(Plan::GiveWay(holds));
        }
        if is_paused {
            at.afford(pause)?;
        }
        let end_by = |holds: &mut Vec<Holdup>, wait| {
            holds.iter_mut().for_each(|hold| hold.ends = hold.ends.min(after(at.now, wait)));
        };
        if let Some(most) = at.policy.max_wait {
            let pause = if is_paused { pause } else { Duration::ZERO };
            let left = most.saturating_sub(self.waited);
            if left.is_zero() {
                return Err(Stop::WaitTooLong);
            }
            end_by(&mut holds, pause.saturating_add(left));
        }
        let Some(patience) = self.patience_with_backup(failure, at) else {
            return Ok(at.wait_or_give_way(holds));
        };
        // A longer wait for a turn would add to every call's time, and as many would spill.
        let patience = match is_paused || at.policy.max_wait_with_backup.is_some() {
            true => patience,
            false => NEXT_TURN.saturating_sub(self.waited),
        };
        let is_soon = failure.retry_after().is_some_and(|it| it < patience);
        if !is_soon || failure.kind() == Kind::CircuitOpen {
            return Ok(Plan::GiveWay(holds));
        }
        end_by(&mut holds, patience);
        Ok(Plan::Wait(holds))
    }

    /// Counts a failed attempt, and says whether it was excused.
    fn count(&mut self, Failed { failure, remark }: &Failed, at: &Situation) -> bool {
        let (attempts, is_set) =
            (at.policy.attempts(failure.kind()), at.policy.sets_attempts(failure.kind()));
        let is_excused = match remark.setback {
            Some(Setback::Crowded) if is_set => self.spent.excused < attempts.saturating_mul(2),
            Some(Setback::Crowded) => true,
            Some(Setback::NewOutage) if self.spent.excused > 0 => false,
            Some(Setback::Outage | Setback::NewOutage) => {
                !is_set && at.policy.max_wait.is_none_or(|it| self.waited < it)
            }
            _ => false,
        };
        self.has_met_outage |= matches!(remark.setback, Some(Setback::Outage | Setback::NewOutage));
        self.was_rejected |= Alternative::NO_ROOM.contains(&failure.kind());
        if failure.attempts() > 0 || attempts > 1 {
            self.used += 1;
            let count = if is_excused { &mut self.spent.excused } else { &mut self.spent.counted };
            *count = count.saturating_add(1);
        }
        is_excused
    }

    fn back_off(&mut self, failed: &Failed, at: &Situation) -> Result<Plan, Option<Stop>> {
        let (is_excused, Failed { failure, remark }) = (self.count(failed, at), failed);
        let (kind, attempts) = (failure.kind(), at.policy.attempts(failure.kind()));
        // A stop from below means that a layer nearer the fault has done the retrying.
        if attempts == 1 || failure.stop().is_some() || !at.attempts.may_send_to(0) {
            return Err(failure.stop());
        }
        let with_backup = self.patience_with_backup(failure, at);
        // The attempts that a call loses to the starts of outages may be no fault of its own either.
        let gets_more = remark.setback == Some(Setback::Stray) || self.has_met_outage;
        let more = if gets_more && !at.policy.sets_attempts(kind) { MORE_FOR_STRAYS } else { 0 };
        if !is_excused && self.spent.counted >= attempts + more {
            return Err(Some(Stop::AttemptsUsed));
        }
        if kind == Kind::Timeout && at.leaves_timeouts && with_backup.is_some() {
            return Err(Some(Stop::BackupWaiting));
        }
        let hold = |reason, wait| vec![Holdup::new(reason, after(at.now, wait), None)];
        let is_spared = at.outer.alternative.takes(Kind::CircuitOpen) && !at.attempts.is_exposed();
        match remark.setback {
            // Should there be no answer elsewhere, the call may yet wait for this backend.
            Some(Setback::Outage | Setback::NewOutage) if is_spared => {
                return Ok(Plan::GiveWay(hold(
                    Reason::Outage,
                    failure.retry_after().unwrap_or_default(),
                )));
            }
            Some(Setback::Futile) if !at.policy.sets_attempts(kind) => {
                return Err(Some(Stop::AllowanceSpent));
            }
            Some(Setback::Tripped) => return Err(Some(Stop::CircuitOpen)),
            _ => {}
        }

        let patience = with_backup.unwrap_or(Duration::MAX);
        let wait = self.wait_after(failed, is_excused, patience, at)?;
        let is_backups_turn =
            with_backup.is_some() && !is_excused && self.spent.counted >= attempts;
        if wait > patience || is_backups_turn || (at.outer.is_rival && is_excused) {
            return Ok(Plan::GiveWay(hold(Reason::Backoff, wait)));
        }
        // The breaker, the timeout or the hint already spaces out such retries.
        let is_free = is_excused
            || remark.setback == Some(Setback::Hung)
            || (remark.setback == Some(Setback::NewOutage) && self.spent.excused > 0)
            || (kind == Kind::RateLimited && failure.retry_after() > Some(Duration::ZERO));
        if at
            .policy
            .share
            .is_some_and(|share| !is_free && !at.allowance.try_spend(share, remark.others, at.now))
        {
            return Err(Some(Stop::AllowanceSpent));
        }
        at.events.emit(What::Retrying, |event| {
            (event.failure, event.attempt, event.wait) =
                (Some(failure), Some(self.used), Some(wait));
        });
        Tally { retries: u32::from(!is_excused), ..Tally::default() }.add();
        self.previous_backoff = wait;
        let holds = hold(Reason::Backoff, wait);
        Ok(if with_backup.is_some() { Plan::Wait(holds) } else { at.wait_or_give_way(holds) })
    }

    fn wait_after(
        &self,
        Failed { failure, remark }: &Failed,
        is_excused: bool,
        patience: Duration,
        at: &Situation,
    ) -> Result<Duration, Stop> {
        let (backoff, longest) = (at.policy.backoff(failure.kind()), at.policy.longest_hint());
        let is_crowded = is_excused && remark.setback == Some(Setback::Crowded);
        let retries = match is_excused {
            true if is_crowded => self.spent.excused - 1,
            // The breaker spaces out the probes of an outage.
            true => 0,
            false => self.spent.counted.saturating_sub(1),
        };
        let mut wait = backoff.wait(retries, self.previous_backoff, at.dice.roll());
        // A lost connection to a model that is answering others is no sign of load.
        let is_lost_connection =
            remark.setback == Some(Setback::Stray) && failure.kind() == Kind::Unreachable;
        if is_lost_connection && self.used == 1 && backoff == Backoff::default() {
            wait /= SOONER_AFTER_A_CUT;
        }
        if is_crowded && retries >= REJECTIONS_BY_CHANCE {
            wait = wait.max(self.previous_backoff.saturating_mul(2).min(longest));
        }
        if is_excused {
            wait = wait.min((at.time_left / 2).max(backoff.first));
        }
        if let Some(hint) = failure.retry_after().filter(|hint| !hint.is_zero()) {
            at.afford(hint)?;
            // The attempt needs some of the time that is left.
            let slack = (at.time_left.saturating_sub(hint) / 2).min(patience.saturating_sub(hint));
            wait = wait.max(backoff.after_hint(hint, slack, at.dice.roll()));
        }
        let is_too_long =
            self.waited.saturating_add(wait) > longest.saturating_mul(HINTS_WHILE_CROWDED);
        match () {
            () if wait >= at.time_left => Err(Stop::Deadline),
            () if is_crowded && is_too_long && retries >= REJECTIONS_BY_CHANCE => {
                Err(Stop::WaitTooLong)
            }
            () => Ok(wait),
        }
    }

    fn end(&self, failed: Failed, mut stop: Option<Stop>, at: &mut Situation) -> Failure {
        let Failed { mut failure, remark: Remark { setback, gave_way, mut holds, slowest, .. } } =
            failed;
        // The backend's own error says more than the refusal of the breaker that it led to.
        if failure.kind() == Kind::CircuitOpen
            && let Some(cause) = at.attempts.history().take(|_| true)
        {
            (failure, stop) = (cause.edit(|facts| facts.is_outage = true), Some(Stop::CircuitOpen));
        }
        if at.attempts.is_exposed() {
            stop = Some(Stop::OutcomeUnknown);
        }
        let new_stop = stop.filter(|stop| failure.stop() != Some(*stop));
        failure = new_stop.into_iter().fold(failure, Failure::with_stop);
        holds.retain(|_| gave_way);
        let setback = setback.filter(|it| *it == Setback::Full);
        let remark = Remark { setback, gave_way, holds, spent: self.spent, slowest, others: 0 };
        let failure = failure.edit(|facts| facts.passed_retry = true);
        let failure = at.attempts.give_up(Failed { failure, remark });
        if new_stop.is_some() && !(gave_way && at.outer.alternative.is_held) {
            at.events.emit(What::GaveUp, |event| {
                (event.failure, event.attempt) = (Some(&failure), Some(self.used));
            });
        }
        failure
    }
}
