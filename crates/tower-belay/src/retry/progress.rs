//! One call's way through its attempts: after each failure, wait or give up.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::RetryPolicy;
use super::allowance::Allowance;
use super::backoff::Dice;
use super::layer::Config;
use crate::call::event::What;
use crate::call::{Attempts, Events, Failed, Line, OwnTime, Remark, Setback, Tally, Terms, Wait};
use crate::failure::{Failure, Kind, Stop};
use crate::util::after;

/// A wait, and when it ends at the latest.
type Timed = (Wait, Instant);

/// Made at the first failure, so that a call that succeeds carries only an empty pointer.
#[derive(Default)]
pub(super) struct Progress {
    /// Attempts that have failed.
    used: u32,
    /// Of those, the ones that were throttled while the backend served others. They are not counted.
    excused: u32,
    previous_backoff: Duration,
    /// The whole call's, on any backend.
    waited: Duration,
    waiting: Option<(Wait, Instant, OwnTime)>,
    /// The breaker has refused the call since its last attempt.
    is_held: bool,
    /// When the call stops waiting for its turn at a paused backend.
    leaves_line_at: Option<Instant>,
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

    fn sleep(&self, wait: Duration) -> Timed {
        (Box::pin(sleep(wait)), after(self.now, wait))
    }

    /// Whether a hint can be obeyed at all.
    fn afford(&self, hint: Duration) -> Result<(), Stop> {
        match hint {
            _ if hint > self.policy.max_wait => Err(Stop::WaitTooLong),
            _ if hint >= self.time_left => Err(Stop::Deadline),
            _ => Ok(()),
        }
    }

    /// How much longer than `hint` a call can wait, and still have time for its attempt.
    fn slack_after(&self, hint: Duration) -> Duration {
        self.time_left.saturating_sub(hint) / 2
    }
}

impl Progress {
    pub(super) fn new(at: &Situation) -> Box<Self> {
        let waited = Duration::from_millis(at.outer.waited_millis.into());
        Box::new(Self { waited, ..Self::default() })
    }

    /// Adds what the layers below need to know about the next attempt.
    pub(super) fn describe(&self, terms: Terms) -> Terms {
        Terms { previous: self.used, was_held: self.is_held, ..terms }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub(super) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((wait, since, _)) = &mut self.waiting {
            ready!(wait.as_mut().poll(cx));
            let waited = since.elapsed();
            Tally { waited, ..Tally::default() }.add();
            (self.waited, self.waiting) = (self.waited + waited, None);
        }
        Poll::Ready(())
    }

    /// Starts the wait before the next attempt, or gives the failure that ends the call.
    pub(super) fn next(&mut self, failed: Failed, at: &mut Situation) -> Result<(), Failure> {
        let (wait, ends) = match self.wait_out_refusal(&failed, at) {
            Ok(Some(wait)) => wait,
            Ok(None) => self.back_off(failed, at)?,
            Err(stop) => return Err(self.end(failed, Some(stop), at)),
        };
        self.waiting = Some((wait, at.now, OwnTime::until(ends)));
        Ok(())
    }

    /// No attempt is used while the breaker holds a call, unless a layer between has sent it first.
    fn wait_out_refusal(&mut self, failed: &Failed, at: &Situation) -> Result<Option<Timed>, Stop> {
        let may_go_on = failed.failure.stop().is_none() && at.attempts.may_send_to(0);
        let is_unsent = failed.failure.attempts() == 0;
        let setback = failed.remark.setback.as_ref().filter(|_| may_go_on && is_unsent);
        self.is_held = matches!(setback, Some(Setback::Paused(_) | Setback::Dead(_)));
        match setback {
            _ if self.is_held && at.outer.is_rival => Err(Stop::BackupWaiting),
            Some(Setback::Paused(line)) => {
                self.wait_in_line(&**line, &failed.failure, at).map(Some)
            }
            Some(Setback::Dead(longest)) => Ok(self.wait_for_probe(*longest, at)),
            _ => Ok(None),
        }
    }

    fn back_off(&mut self, failed: Failed, at: &mut Situation) -> Result<Timed, Failure> {
        let (failure, attempts) = (&failed.failure, at.policy.attempts(failed.failure.kind()));
        self.leaves_line_at = None;
        self.used += u32::from(failure.attempts() > 0 || attempts > 1);
        let is_crowded = matches!(failed.remark.setback, Some(Setback::Crowded));
        self.excused += u32::from(is_crowded && self.excused < attempts.saturating_mul(2));
        let wait = match self.plan(&failed, at) {
            Ok(wait) => wait,
            Err(stop) => return Err(self.end(failed, stop, at)),
        };
        at.events.emit(What::Retrying, |event| {
            (event.failure, event.attempt, event.wait) =
                (Some(failure), Some(self.used), Some(wait));
        });
        Tally { retries: 1, ..Tally::default() }.add();
        self.previous_backoff = wait;
        at.attempts.move_on(failed.failure);
        Ok(at.sleep(wait))
    }

    /// How much longer the call may wait, if a backup would take over after `failure`.
    fn patience_with_backup(&self, failure: &Failure, at: &Situation) -> Option<Duration> {
        let takes =
            at.outer.alternative.patience(failure.kind()).filter(|_| !at.attempts.is_exposed());
        takes.map(|_| at.policy.max_wait_with_backup.saturating_sub(self.waited))
    }

    fn wait_in_line(
        &mut self,
        line: &dyn Line,
        paused: &Failure,
        at: &Situation,
    ) -> Result<Timed, Stop> {
        let (pause, max_wait) = (paused.retry_after().unwrap_or_default(), at.policy.max_wait);
        at.afford(pause)?;
        let with_backup = self.patience_with_backup(paused, at);
        // Other calls can renew the pause for ever; this one waits no longer than its retries might.
        let in_all = max_wait.saturating_mul(at.policy.attempts(paused.kind()));
        let beyond_pause =
            max_wait.min(in_all.saturating_sub(self.waited)).min(at.slack_after(pause));
        let patience = pause.saturating_add(beyond_pause).min(with_backup.unwrap_or(Duration::MAX));
        let leaves_at = *self.leaves_line_at.get_or_insert(after(at.now, patience));
        match with_backup {
            _ if after(at.now, pause) < leaves_at => Ok((line.wait(leaves_at), leaves_at)),
            Some(_) => Err(Stop::BackupWaiting),
            None if at.slack_after(pause) < max_wait => Err(Stop::Deadline),
            None => Err(Stop::WaitTooLong),
        }
    }

    /// Looks again a few times, in case a probe has found the backend well or a probe is due.
    fn wait_for_probe(&self, longest: Duration, at: &Situation) -> Option<Timed> {
        let step = (longest / 4).min(longest.saturating_sub(self.waited));
        (!step.is_zero() && step < at.time_left / 2).then(|| at.sleep(step))
    }

    fn plan(
        &self,
        Failed { failure, remark }: &Failed,
        at: &Situation,
    ) -> Result<Duration, Option<Stop>> {
        let (kind, attempts) = (failure.kind(), at.policy.attempts(failure.kind()));
        // A stop from below means that a layer nearer the fault has done the retrying.
        if attempts == 1 || failure.stop().is_some() || !at.attempts.may_send_to(0) {
            return Err(failure.stop());
        }
        if (self.used - self.excused).saturating_add(at.outer.retries_spent) >= attempts {
            return Err(Some(Stop::AttemptsUsed));
        }
        if matches!(remark.setback, Some(Setback::Tripped)) {
            return Err(Some(Stop::CircuitOpen));
        }
        let with_backup = self.patience_with_backup(failure, at);
        if kind == Kind::Timeout && at.leaves_timeouts && with_backup.is_some() {
            return Err(Some(Stop::BackupWaiting));
        }

        let (backoff, patience) = (at.policy.backoff(kind), with_backup.unwrap_or(Duration::MAX));
        let retries = (self.used - self.excused).saturating_sub(1);
        let mut wait = backoff.wait(retries, self.previous_backoff, at.dice.roll());
        let hint = failure.retry_after().filter(|hint| !hint.is_zero());
        if let Some(hint) = hint {
            at.afford(hint)?;
            let slack = at.slack_after(hint).min(patience.saturating_sub(hint));
            wait = wait.max(backoff.after_hint(hint, slack, at.dice.roll()));
        }
        if wait >= at.time_left {
            return Err(Some(Stop::Deadline));
        }
        if wait > patience {
            return Err(Some(Stop::BackupWaiting));
        }
        // A hinted rate limit does not use the allowance, as the pause already paces those retries.
        let is_paced = !matches!(remark.setback, Some(Setback::Unpaced));
        let is_free = kind == Kind::RateLimited && hint.is_some() && is_paced;
        match at.policy.share {
            Some(share) if !is_free && !at.allowance.try_spend(share, at.now) => {
                Err(Some(Stop::AllowanceSpent))
            }
            _ => Ok(wait),
        }
    }

    fn end(&self, failed: Failed, mut stop: Option<Stop>, at: &mut Situation) -> Failure {
        let Failed { mut failure, remark: Remark { setback, mut gave_way } } = failed;
        // The backend's own error says more than the refusal of the breaker that it led to.
        if failure.kind() == Kind::CircuitOpen
            && let Some(cause) = at.attempts.history().take(|_| true)
        {
            (failure, stop) = (cause, Some(Stop::CircuitOpen));
        }
        if at.attempts.is_exposed() {
            stop = Some(Stop::OutcomeUnknown);
        }
        let new_stop = stop.filter(|stop| failure.stop() != Some(*stop));
        if let Some(stop) = new_stop {
            gave_way = stop == Stop::BackupWaiting && failure.kind() != Kind::Timeout;
            failure = failure.with_stop(stop);
        }
        let remark = Remark { setback: setback.filter(|it| matches!(it, Setback::Full)), gave_way };
        let failure = failure.edit(|facts| facts.passed_retry = true);
        let failure = at.attempts.give_up(Failed { failure, remark });
        if new_stop.is_some() {
            at.events.emit(What::GaveUp, |event| {
                (event.failure, event.attempt) = (Some(&failure), Some(self.used));
            });
        }
        failure
    }
}
