//! One call's way through its attempts: after each failure, wait or give up.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::allowance::Allowance;
use super::layer::Config;
use crate::breaker::{BreakerHandle, Hold, WAIT_FOR_PROBE};
use crate::context::{AttemptContext, Counter};
use crate::event::What;
use crate::failure::{Assessment, History};
use crate::util::{after, to_millis};
use crate::{Effect, Events, Failure, Kind, RetryPolicy, Stop};

pub(super) type Wait = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// Made at the first failure, so that a call that succeeds carries only an empty pointer.
#[derive(Default)]
pub(super) struct Progress {
    history: History,
    /// Attempts that have failed.
    used: u32,
    /// Of those, the ones that were throttled while the backend served others. They are not counted.
    excused: u32,
    previous_backoff: Duration,
    /// The whole call's, on any backend.
    waited: Duration,
    waiting_since: Option<Instant>,
    /// The breaker has refused the call since its last attempt.
    is_held: bool,
    /// When the call stops waiting for its turn at a paused backend.
    leaves_line_at: Option<Instant>,
}

/// Everything outside the call that bears on the decision.
pub(super) struct Situation<'a> {
    policy: &'a RetryPolicy,
    dice: &'a super::backoff::Dice,
    events: &'a Events,
    allowance: &'a Allowance,
    effect: &'a Effect,
    in_standard_stack: bool,
    outer: AttemptContext,
    now: Instant,
    time_left: Duration,
}

impl<'a> Situation<'a> {
    pub(super) fn now<Req>(
        config: &'a Config<Req>,
        allowance: &'a Allowance,
        effect: &'a Effect,
    ) -> Self {
        let (outer, now) = (AttemptContext::current(), Instant::now());
        Self {
            policy: &config.policy,
            dice: &config.dice,
            events: &config.events,
            allowance,
            effect,
            in_standard_stack: config.in_standard_stack,
            outer,
            now,
            time_left: outer.deadline().map_or(Duration::MAX, |deadline| deadline - now),
        }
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
    pub(super) fn describe(&self, attempt: AttemptContext, effect: &Effect) -> AttemptContext {
        let may_move = effect.allows_other_backend(self.history.delivery());
        AttemptContext {
            previous: self.used,
            follows_failure: true,
            was_held: self.is_held,
            has_backup: attempt.has_backup && may_move,
            may_spill: attempt.may_spill && may_move,
            ..attempt
        }
    }

    pub(super) fn stop_waiting(&mut self) {
        self.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// The wait before the next attempt, or the failure that ends the call.
    pub(super) fn next(&mut self, failure: Failure, at: &Situation) -> Result<Wait, Failure> {
        self.waiting_since = Some(at.now);
        if at.outer.in_fallback && at.outer.is_hedge && failure.facts().hold.is_some() {
            return Err(self.end(failure, Some(Stop::BackupWaiting), at));
        }
        let hold = failure.facts().hold.clone().filter(|_| failure.stop().is_none());
        self.is_held = hold.is_some();
        // Nothing was sent while the breaker holds a call, so no attempt is used.
        match hold {
            Some(Hold::InLine(breaker)) => {
                let wait = self.wait_in_line(breaker, &failure, at);
                return wait.map_err(|stop| self.end(failure, Some(stop), at));
            }
            Some(Hold::UntilProbe) if let Some(wait) = self.wait_for_probe(at) => return Ok(wait),
            _ => self.leaves_line_at = None,
        }
        if failure.attempts() > 0 || at.policy.attempts(failure.kind()) > 1 {
            self.used += 1;
        }
        let most_excused = at.policy.attempts(failure.kind()).saturating_mul(2);
        self.excused += u32::from(
            failure.facts().assessment == Some(Assessment::Crowded) && self.excused < most_excused,
        );
        match self.plan(&failure, at) {
            Ok(wait) => {
                at.events.emit(What::Retrying, |event| {
                    event.failure = Some(&failure);
                    event.attempt = Some(self.used);
                    event.wait = Some(wait);
                });
                crate::context::ambient::with(|it| &it.has_retried, |it| *it = true);
                if at.outer.in_repair {
                    Counter::note_retry();
                }
                self.previous_backoff = wait;
                self.history.push(failure);
                Ok(Box::pin(sleep(wait)))
            }
            Err(stop) => Err(self.end(failure, stop, at)),
        }
    }

    /// How much longer the call may wait, if a backup would take over after `failure`.
    fn patience_with_backup(&self, failure: &Failure, at: &Situation) -> Option<Duration> {
        let could_answer = at.outer.backup_takes.contains(failure.kind())
            && at.effect.allows_other_backend(self.history.delivery_with(failure));
        could_answer.then(|| at.policy.max_wait_with_backup.saturating_sub(self.waited))
    }

    fn wait_in_line(
        &mut self,
        breaker: BreakerHandle,
        paused: &Failure,
        at: &Situation,
    ) -> Result<Wait, Stop> {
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
            _ if after(at.now, pause) < leaves_at => Ok(Box::pin(breaker.wait_in_line(leaves_at))),
            Some(_) => Err(Stop::BackupWaiting),
            None if at.slack_after(pause) < max_wait => Err(Stop::Deadline),
            None => Err(Stop::WaitTooLong),
        }
    }

    /// Looks again a few times, in case a probe has found the backend well or a probe is due.
    fn wait_for_probe(&self, at: &Situation) -> Option<Wait> {
        let step = (WAIT_FOR_PROBE / 4).min(WAIT_FOR_PROBE.saturating_sub(self.waited));
        (!step.is_zero() && step < at.time_left / 2).then(|| Box::pin(sleep(step)) as Wait)
    }

    fn plan(&self, failure: &Failure, at: &Situation) -> Result<Duration, Option<Stop>> {
        let (kind, assessment) = (failure.kind(), failure.facts().assessment);
        let attempts = at.policy.attempts(kind);
        let delivery = self.history.delivery_with(failure);
        // A stop from below means that a layer nearer the fault has done the retrying.
        if attempts == 1 || failure.stop().is_some() || !at.effect.allows_same_backend(delivery) {
            return Err(failure.stop());
        }
        if (self.used - self.excused).saturating_add(at.outer.retries_spent) >= attempts {
            return Err(Some(Stop::AttemptsUsed));
        }
        if assessment == Some(Assessment::Tripped) {
            return Err(Some(Stop::CircuitOpen));
        }
        let with_backup = self.patience_with_backup(failure, at);
        if kind == Kind::Timeout && at.in_standard_stack && with_backup.is_some() {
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
        // A throttle with a hint is an invitation to return, and the pause already paces those.
        let invited =
            kind == Kind::RateLimited && hint.is_some() && assessment != Some(Assessment::Unpaced);
        match at.policy.share {
            Some(share) if !invited && !at.allowance.try_spend(share, at.now) => {
                Err(Some(Stop::AllowanceSpent))
            }
            _ => Ok(wait),
        }
    }

    fn end(&mut self, mut failure: Failure, mut stop: Option<Stop>, at: &Situation) -> Failure {
        // The backend's own error says more than the refusal of the breaker that it led to.
        if failure.kind() == Kind::CircuitOpen
            && let Some(cause) = self.history.take(|_| true)
        {
            (failure, stop) = (cause, Some(Stop::CircuitOpen));
        }
        let failure = self.history.end_with(failure).edit(|facts| {
            facts.passed_retry = true;
            facts.hold = None;
            facts.waited_millis = to_millis(self.waited);
        });
        if !at.effect.allows_other_backend(failure.delivery()) {
            stop = Some(Stop::OutcomeUnknown);
        }
        let Some(stop) = stop.filter(|stop| failure.stop() != Some(*stop)) else {
            return at.events.report_doubt(failure);
        };
        let yielded = stop == Stop::BackupWaiting && failure.kind() != Kind::Timeout;
        let failure = failure.with_stop(stop).edit(|facts| facts.yielded = yielded);
        at.events.emit(What::GaveUp, |event| {
            event.failure = Some(&failure);
            event.attempt = Some(self.used);
        });
        at.events.report_doubt(failure)
    }
}
