//! The breaker's rules, as a plain state machine that is told the time.

use std::time::Duration;

use tokio::time::Instant;

use super::evidence::{Evidence, Streak, Weight};
use super::last_resort::{self, Dead, FIRST_COOLDOWN};
use super::news::Unreported;
use super::throttle::Throttle;
use super::{BreakerPolicy, State, Verdict};
use crate::failure::Kind;
use crate::keyed::Worth;
use crate::util::after;

/// A breaker whose probe has been due for this long guards a key that nobody uses.
const ABANDONED_AFTER: Duration = Duration::from_secs(10 * 60);
/// An attempt that is cut off has hung if it ran for this many times as long as answers take.
const OVERDUE: u32 = 4;
/// The same, before any answer has been timed.
const OVERDUE_UNTIMED: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Machine {
    phase: Phase,
    started: u64,
    /// Attempts up to this number were admitted before the last transition, and change nothing.
    stale_through: u64,
    evidence: Evidence,
    outage: Option<Outage>,
    pub(super) throttle: Throttle,
    /// Explains a refusal. The rules do not depend on it.
    pub(super) opened_by: Option<Kind>,
    pub(super) unreported: Unreported,
}

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    #[default]
    Closed,
    Open {
        until: Instant,
    },
    HalfOpen {
        successes: u32,
        /// The probe that keeps others out, and until when at the most.
        slot: Option<(u64, Instant)>,
        /// A probe has shown that the backend is back, so nobody need wait for the slot.
        admits_all: bool,
    },
    ForcedOpen,
}

/// Lasts from opening to closing.
#[derive(Clone, Copy, Debug)]
struct Outage {
    began: Instant,
    failed_probes: u32,
    /// While this is set, an adaptive breaker also refuses calls that have no backup.
    dead: Option<Dead>,
}

/// What has happened without the lock.
#[derive(Clone, Copy)]
pub(super) struct Unseen {
    pub(super) started: u64,
    pub(super) successes: u64,
    pub(super) newest_success: u64,
    pub(super) answer_time: Option<Duration>,
}

/// What the breaker knows of the call that an attempt is for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Caller {
    /// An adaptive breaker is asked, and the call has nowhere else to go.
    pub(super) is_last_resort: bool,
    pub(super) is_retry: bool,
}

/// Permission from the breaker to send one attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(super) number: u64,
    /// The breaker was not closed when it admitted the attempt.
    pub(super) is_probe: bool,
    pub(super) caller: Caller,
    /// Only an adaptive breaker times attempts.
    pub(super) started: Option<Instant>,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    Judged(Verdict),
    /// The backend asked every caller to stay away for this long.
    Hinted(Verdict, Duration),
    /// It never got out of a queue of our own.
    Queued(Verdict),
    /// The caller left.
    Cancelled,
    /// The run's time was up.
    OutOfTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The time to the next probe is unknown while one is out.
    Open {
        next_probe: Option<Duration>,
    },
    Forced,
    /// The pause may be over, while calls that it held are still waiting their turn.
    Paused {
        remaining: Duration,
    },
}

impl Refusal {
    /// How long until a call is let through again, if that is known.
    pub(super) fn wait(self) -> Option<Duration> {
        match self {
            Self::Open { next_probe } => next_probe,
            Self::Forced => None,
            Self::Paused { remaining } => Some(remaining),
        }
    }
}

impl Machine {
    pub(super) fn state(&self) -> State {
        match self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } | Phase::ForcedOpen => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub(super) fn started(&self) -> u64 {
        self.started
    }

    /// Whether every call is admitted, whatever the time.
    pub(super) fn admits_freely(&self) -> bool {
        matches!(self.phase, Phase::Closed) && self.throttle.admits_freely()
    }

    pub(super) fn catch_up(&mut self, unseen: Unseen) {
        (self.started, self.evidence.answer_time) = (unseen.started, unseen.answer_time);
        self.evidence.add_successes(unseen.successes, unseen.newest_success);
    }

    /// Why a call would be turned away now, if it would.
    pub(super) fn refusal(&self, caller: Caller, now: Instant) -> Option<Refusal> {
        let paused = self.throttle.wait(now);
        let open_until = |until: Instant| {
            Some(Refusal::Open { next_probe: Some((until - now).max(paused.unwrap_or_default())) })
        };
        match (self.phase, self.dead(now).filter(|dead| !dead.probe_is_due(now))) {
            (Phase::ForcedOpen, _) => Some(Refusal::Forced),
            (_, Some(dead)) if caller.is_last_resort => open_until(dead.next_probe),
            (Phase::Open { until }, _) if now < until && !caller.is_last_resort => {
                open_until(until)
            }
            _ if let Some(remaining) = paused => Some(Refusal::Paused { remaining }),
            (Phase::HalfOpen { slot: Some((_, until)), admits_all: false, .. }, _)
                if now < until && !caller.is_last_resort =>
            {
                Some(Refusal::Open { next_probe: None })
            }
            _ => None,
        }
    }

    /// Whether the breaker stands in the way of such a caller, between probes.
    pub(super) fn is_open_for(&self, caller: Caller, now: Instant) -> bool {
        match self.phase {
            Phase::ForcedOpen => true,
            _ if caller.is_last_resort => self.dead(now).is_some(),
            phase => matches!(phase, Phase::Open { .. }),
        }
    }

    pub(super) fn count_refusal(&mut self, is_new_last_resort: bool) {
        self.unreported.turned_away = true;
        self.dead_mut().filter(|_| is_new_last_resort).into_iter().for_each(Dead::count_refusal);
    }

    pub(super) fn admit(
        &mut self,
        caller: Caller,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Result<Ticket, Refusal> {
        if let Some(refusal) = self.refusal(caller, now) {
            return Err(refusal);
        }
        if self.throttle.admit(now) {
            // The hint was longer than we would wait, so the backend may well still refuse.
            self.begin_outage(now).dead = Some(Dead::until(now));
            self.phase = Phase::Open { until: now };
        }
        if self.dead(now).is_none() {
            self.revive();
        }
        if matches!(self.phase, Phase::Open { .. }) && !policy.adaptive {
            self.stale_through = self.started;
        }
        self.started += 1;
        let (number, started) = (self.started, policy.adaptive.then_some(now));
        let ticket = Ticket { number, is_probe: self.outage.is_some(), caller, started };

        let cooldown = self.cooldown(Caller { is_last_resort: true, ..caller }, now, policy);
        let dead = self.dead_mut().map(|dead| dead.probe_sent(number, cooldown, now));
        if ticket.is_probe && (dead.is_some() || !caller.is_last_resort) {
            // The slot is a lease, so that a probe that hangs for ever cannot keep the breaker open.
            let lease = after(now, policy.probe_timeout.unwrap_or(policy.cooldown));
            let (successes, _, admits_all) = self.half_open();
            self.phase = Phase::HalfOpen { successes, slot: Some((number, lease)), admits_all };
        }
        Ok(ticket)
    }

    /// A probe's stream has its first content. It may still be cut, so it closes nothing yet.
    pub(super) fn probe_is_streaming(&mut self, ticket: Ticket, policy: &BreakerPolicy) {
        if ticket.number <= self.stale_through {
            return;
        }
        self.revive();
        if let Phase::HalfOpen { slot, admits_all, .. } = &mut self.phase {
            slot.take_if(|(holder, _)| *holder == ticket.number);
            // Calls that have a backup can go on probing one by one, and risk nothing.
            *admits_all |= !policy.adaptive;
        }
    }

    pub(super) fn record(
        &mut self,
        ticket: Ticket,
        end: End,
        now: Instant,
        policy: &BreakerPolicy,
    ) {
        if ticket.number <= self.stale_through {
            return self.evidence.add_stale();
        }
        self.dead_mut().into_iter().for_each(|dead| dead.probe_ended(ticket.number));
        let weight = match self.verdict(ticket, end, now, policy) {
            Verdict::Success => return self.succeeded(ticket, policy),
            Verdict::Neutral => Weight::Nothing,
            Verdict::Throttled => Weight::WindowOnly,
            // A call's own retries are one piece of evidence.
            Verdict::Failure if policy.adaptive && ticket.caller.is_retry => Weight::Repeat,
            Verdict::Failure => Weight::Full,
            Verdict::OpenNow => return self.failed(ticket, Weight::Full, true, now, policy),
        };
        if weight != Weight::Nothing {
            return self.failed(ticket, weight, false, now, policy);
        }
        self.evidence.add(ticket.number, weight, None);
        // A probe that outlived its lease must not free the slot of the one after it.
        if let Phase::HalfOpen { slot, .. } = &mut self.phase
            && slot.take_if(|(holder, _)| *holder == ticket.number).is_some()
        {
            self.dead_mut().into_iter().for_each(|dead| dead.next_probe = now);
        }
    }

    /// What `end` means, in the light of what else has been seen.
    fn verdict(
        &mut self,
        ticket: Ticket,
        end: End,
        now: Instant,
        policy: &BreakerPolicy,
    ) -> Verdict {
        let verdict = match end {
            End::Judged(verdict) => verdict,
            // The queue is long because the backend is at work on other attempts.
            End::Queued(_) if self.evidence.in_flight(self.started) > 1 => Verdict::Neutral,
            End::Queued(verdict) => verdict,
            End::Cancelled | End::OutOfTime => {
                self.throttle.caller_left(now);
                if self.has_hung(ticket, end, now) { Verdict::Failure } else { Verdict::Neutral }
            }
            End::Hinted(verdict, hint) => {
                let was_paused = self.throttle.is_paused(now);
                let pauses = self.throttle.rejected(
                    ticket.number,
                    self.started,
                    hint,
                    policy.max_pause,
                    now,
                );
                if pauses {
                    self.unreported.paused_until = self.throttle.paused_until();
                }
                // Calls in flight together get the same answer; that is one throttle, not many.
                // And a backend that is serving all that it can is not failing.
                let is_excused =
                    was_paused || (pauses && ticket.is_probe) || self.throttle.is_serving_others();
                if verdict == Verdict::Throttled && is_excused { Verdict::Neutral } else { verdict }
            }
        };
        match (verdict, end) {
            _ if !policy.adaptive => verdict,
            (_, End::Judged(Verdict::Throttled) | End::Hinted(Verdict::Throttled, _)) => {
                self.revive();
                Verdict::Neutral
            }
            (Verdict::OpenNow, _) if !self.evidence.believes_fatal(ticket.number, now) => {
                Verdict::Failure
            }
            _ => verdict,
        }
    }

    /// Whether an attempt that was cut off before its timeout had run long enough to count.
    fn has_hung(&self, ticket: Ticket, end: End, now: Instant) -> bool {
        let Some(ran) = ticket.started.map(|started| now - started) else { return false };
        let usual = self.evidence.answer_time;
        match end {
            End::OutOfTime if !ticket.caller.is_last_resort => ran > usual.unwrap_or_default(),
            _ => ran >= usual.map_or(OVERDUE_UNTIMED, |it| FIRST_COOLDOWN.max(it * OVERDUE)),
        }
    }

    fn succeeded(&mut self, ticket: Ticket, policy: &BreakerPolicy) {
        self.evidence.add_successes(1, ticket.number);
        if !ticket.is_probe {
            return;
        }
        self.revive();
        let (successes, mut slot, admits_all) = self.half_open();
        slot.take_if(|(holder, _)| *holder == ticket.number);
        let (successes, admits_all) = (successes + 1, admits_all || policy.adaptive);
        self.phase = Phase::HalfOpen { successes, slot, admits_all };
        if successes >= policy.successes_to_close {
            (self.unreported.opened_until, self.unreported.closed) = (None, true);
            self.restart(Phase::Closed);
        }
    }

    fn failed(
        &mut self,
        ticket: Ticket,
        weight: Weight,
        is_fatal: bool,
        now: Instant,
        policy: &BreakerPolicy,
    ) {
        let streak = self.evidence.add(ticket.number, weight, ticket.started);
        ticket.started.into_iter().for_each(|it| self.evidence.note_failure_time(now - it));
        let is_dead =
            policy.adaptive && (is_fatal || Dead::is_shown_by(streak, &self.evidence, now));
        let opens = match ticket.is_probe {
            true => !(policy.adaptive && self.evidence.has_succeeded_since(ticket.number)),
            false => !ticket.caller.is_last_resort && self.has_failed_too_often(streak, policy),
        };
        if !(opens || is_dead || is_fatal) {
            return;
        }

        let began = streak.began.filter(|_| is_dead && !is_fatal).unwrap_or(now);
        self.begin_outage(began).failed_probes += u32::from(ticket.is_probe);
        let cooldown = self.cooldown(Caller { is_last_resort: true, is_retry: false }, now, policy);
        if let Some(outage) = self.outage.as_mut().filter(|_| is_dead) {
            outage.dead.get_or_insert(Dead::since(ticket.started.unwrap_or(now), cooldown));
        }
        let until = after(now, self.cooldown(ticket.caller, now, policy));
        (self.unreported.opened_until, self.unreported.closed) = (Some(until), false);
        self.phase = Phase::Open { until };
        if !policy.adaptive {
            self.stale_through = self.started;
        }
    }

    fn has_failed_too_often(&self, streak: Streak, policy: &BreakerPolicy) -> bool {
        let in_a_row = policy.failures_in_a_row;
        let explained = if policy.adaptive { self.evidence.explained_failures() } else { 0 };
        streak.failures >= in_a_row.saturating_add(explained.min(in_a_row))
            || self.evidence.failures_in_window(policy.window) >= policy.failures_in_window
    }

    fn cooldown(&self, caller: Caller, now: Instant, policy: &BreakerPolicy) -> Duration {
        let Some(outage) = self.outage else { return Duration::ZERO };
        let age = now - outage.began;
        match (policy.adaptive, caller.is_last_resort) {
            (false, _) => policy.cooldown_after(outage.failed_probes),
            (true, false) => age.max(FIRST_COOLDOWN).min(policy.longest_cooldown()),
            (true, true) => last_resort::cooldown(age).min(policy.longest_cooldown()),
        }
    }

    pub(super) fn force_open(&mut self) {
        self.restart(Phase::ForcedOpen);
        self.opened_by = None;
    }

    pub(super) fn open_for(&mut self, wait: Duration, now: Instant) {
        let until = after(now, wait);
        let is_dead = match self.phase {
            Phase::ForcedOpen => return,
            Phase::Open { .. } => self.dead(now).is_some(),
            Phase::Closed | Phase::HalfOpen { .. } => {
                (self.opened_by, self.stale_through) = (None, self.started);
                true
            }
        };
        self.begin_outage(now).dead = is_dead.then(|| Dead::until(until));
        self.phase = Phase::Open { until };
    }

    pub(super) fn reset(&mut self) {
        self.restart(Phase::Closed);
        self.throttle.reset();
        self.evidence.latest_fatal = None;
        (self.opened_by, self.unreported) = (None, Unreported::default());
    }

    pub(super) fn worth(&self, now: Instant, policy: &BreakerPolicy) -> Worth {
        match self.phase {
            _ if self.refusal(Caller::default(), now).is_some() => Worth::Keep,
            Phase::Closed if self.evidence.is_clean(self.started, policy.window) => Worth::Nothing,
            Phase::Open { until } if now - until < ABANDONED_AFTER => Worth::Keep,
            _ => Worth::Little,
        }
    }

    /// The backend is dead, and no probe says otherwise.
    fn dead(&self, now: Instant) -> Option<Dead> {
        self.outage?.dead.filter(|dead| !dead.probe_is_promising(&self.evidence, now))
    }

    fn dead_mut(&mut self) -> Option<&mut Dead> {
        self.outage.as_mut()?.dead.as_mut()
    }

    /// After a sign of life, the backend has to be shown dead all over again.
    fn revive(&mut self) {
        if self.outage.as_mut().and_then(|outage| outage.dead.take()).is_some() {
            self.evidence.forget_failures();
        }
    }

    fn half_open(&self) -> (u32, Option<(u64, Instant)>, bool) {
        match self.phase {
            Phase::HalfOpen { successes, slot, admits_all } => (successes, slot, admits_all),
            _ => (0, None, false),
        }
    }

    /// The outage in progress, or else a new one.
    fn begin_outage(&mut self, began: Instant) -> &mut Outage {
        if self.outage.is_none() {
            self.stale_through = self.started;
        }
        self.outage.get_or_insert(Outage { began, failed_probes: 0, dead: None })
    }

    fn restart(&mut self, phase: Phase) {
        (self.phase, self.outage, self.stale_through) = (phase, None, self.started);
        self.evidence.forget_failures();
    }
}
