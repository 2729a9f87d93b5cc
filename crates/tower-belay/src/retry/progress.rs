//! One call's way through its attempts: after each failure, wait or give up.

use std::time::Duration;

use tokio::time::Instant;

use super::allowance::Allowance;
use super::layer::Config;
use crate::context::Frame;
use crate::event::What;
use crate::failure::{History, Ruling};
use crate::{Effect, Events, Failure, Kind, RetryPolicy, Stop};

/// Made at the first failure, so that a call that succeeds carries only an empty pointer.
#[derive(Default)]
pub(super) struct Progress {
    history: History,
    /// Attempts that have failed.
    pub(super) used: u32,
    /// Of those, the ones that only lost a race for a rate limit, and are not held against it.
    excused: u32,
    previous_wait: Duration,
    paused_for: Duration,
}

/// Everything outside the call that bears on the decision.
pub(super) struct Situation<'a> {
    policy: &'a RetryPolicy,
    events: &'a Events,
    allowance: &'a Allowance,
    effect: &'a Effect,
    yields_to_backup: bool,
    retries_spent: u32,
    now: Instant,
    time_left: Duration,
}

impl<'a> Situation<'a> {
    pub(super) fn now<Req>(
        config: &'a Config<Req>,
        allowance: &'a Allowance,
        effect: &'a Effect,
    ) -> Self {
        let (outer, now) = (Frame::current(), Instant::now());
        Self {
            policy: &config.policy,
            events: &config.events,
            allowance,
            effect,
            yields_to_backup: config.in_standard_stack && outer.backup_waits,
            retries_spent: outer.retries_spent,
            now,
            time_left: outer.deadline().map_or(Duration::MAX, |deadline| deadline - now),
        }
    }

    /// The wait that a hint leads to, if it can be afforded.
    fn obey(&self, kind: Kind, hint: Duration) -> Result<Duration, Stop> {
        if hint > self.policy.max_wait {
            return Err(Stop::WaitTooLong);
        }
        if hint >= self.time_left {
            return Err(Stop::Deadline);
        }
        let slack = (self.time_left - hint) / 2;
        Ok(self.policy.backoff(kind).after_hint(hint, slack, rand::random()))
    }
}

impl Progress {
    /// The wait before the next attempt, or the failure that ends the call.
    pub(super) fn next(&mut self, failure: Failure, at: &Situation) -> Result<Duration, Failure> {
        if failure.facts().ruling == Some(Ruling::Paused) && failure.stop().is_none() {
            return self.sit_out(&failure, at).map_err(|stop| self.end(failure, Some(stop), at));
        }
        if failure.attempts() > 0 || at.policy.attempts(failure.kind()) > 1 {
            self.used += 1;
        }
        let most_excused = at.policy.attempts(failure.kind()).saturating_mul(2);
        self.excused += u32::from(
            failure.facts().ruling == Some(Ruling::Crowded) && self.excused < most_excused,
        );
        match self.plan(&failure, at) {
            Ok(wait) => {
                at.events.emit(What::Retrying, |event| {
                    event.failure = Some(&failure);
                    event.attempt = Some(self.used);
                    event.wait = Some(wait);
                });
                self.previous_wait = wait;
                self.history.push(failure);
                Ok(wait)
            }
            Err(stop) => Err(self.end(failure, stop, at)),
        }
    }

    /// Waits for a paused backend. Nothing was sent, so no attempt is used.
    fn sit_out(&mut self, failure: &Failure, at: &Situation) -> Result<Duration, Stop> {
        let wait = at.obey(failure.kind(), failure.retry_after().unwrap_or_default())?;
        // Other calls can renew the pause for ever; this one waits no longer than its retries might.
        if self.paused_for > at.policy.max_wait.saturating_mul(at.policy.attempts(failure.kind())) {
            return Err(Stop::WaitTooLong);
        }
        self.paused_for = self.paused_for.saturating_add(wait);
        Ok(wait)
    }

    fn plan(&self, failure: &Failure, at: &Situation) -> Result<Duration, Option<Stop>> {
        let kind = failure.kind();
        let attempts = at.policy.attempts(kind);
        let delivery = self.history.delivery_with(failure);
        // A stop from below means that a layer nearer the fault has done the retrying.
        if attempts == 1 || failure.stop().is_some() || !at.effect.allows_same_backend(delivery) {
            return Err(failure.stop());
        }
        if (self.used - self.excused).saturating_add(at.retries_spent) >= attempts {
            return Err(Some(Stop::AttemptsUsed));
        }
        if failure.facts().ruling == Some(Ruling::Tripped) {
            return Err(Some(Stop::CircuitOpen));
        }
        if kind == Kind::Timeout && at.yields_to_backup && at.effect.allows_other_backend(delivery)
        {
            return Err(Some(Stop::BackupWaiting));
        }

        let retries = (self.used - self.excused).saturating_sub(1);
        let mut wait = at.policy.backoff(kind).wait(retries, self.previous_wait, rand::random());
        let hint = failure.retry_after().filter(|hint| !hint.is_zero());
        if let Some(hint) = hint {
            wait = wait.max(at.obey(kind, hint)?);
        }
        if wait >= at.time_left {
            return Err(Some(Stop::Deadline));
        }
        // A throttle with a hint is an invitation to return, and the pause already paces those.
        let invited = kind == Kind::RateLimited && hint.is_some();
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
            && let Some(cause) = self.history.pop()
        {
            (failure, stop) = (cause, Some(Stop::CircuitOpen));
        }
        let failure = self.history.end_with(failure).edit(|facts| facts.passed_retry = true);
        if !at.effect.allows_other_backend(failure.delivery()) {
            stop = Some(Stop::OutcomeUnknown);
        }
        let Some(stop) = stop.filter(|stop| failure.stop() != Some(*stop)) else { return failure };
        let failure = failure.with_stop(stop);
        at.events.emit(What::GaveUp, |event| {
            event.failure = Some(&failure);
            event.attempt = Some(self.used);
        });
        failure
    }
}
