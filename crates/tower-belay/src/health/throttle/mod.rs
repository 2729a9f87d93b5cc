//! What a breaker does about a rate limit that comes with a hint: it pauses the backend, holds
//! calls in a line, and lets them go at the pace that the backend has shown it can take.

mod line;
mod pace;

use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use self::line::Line;
use self::pace::Pace;
use crate::util::after;

/// A timer is late by up to this much, and the turns that it missed are not lost.
const TIMER_SLACK: Duration = Duration::from_millis(20);
/// How long after the last rejection a backend's hints are trusted again.
const DISTRUST_LASTS: Duration = Duration::from_secs(60);
/// Each attempt earns a point up to this, and each rejection costs three.
const MOST_POINTS: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct Throttle {
    /// Cleared by the first call after it.
    pause: Option<Pause>,
    pace: Option<Pace>,
    line: Line,
    next_turn: Option<Instant>,
    /// Calls that have had their turn, and are on their way back to the breaker.
    returning: u32,
    distrust: Option<Distrust>,
}

#[derive(Clone, Copy, Debug)]
struct Pause {
    until: Instant,
    /// The hint was longer than we would wait.
    then_probe: bool,
}

/// The backend rejects calls however slowly they come, so a hint is about one call and not the rate.
/// It lasts while the backend accepts two attempts in three.
#[derive(Clone, Copy, Debug)]
struct Distrust {
    points: u64,
    started: u64,
    until: Instant,
}

impl Throttle {
    pub(super) fn admits_freely(&self) -> bool {
        self.pause.is_none()
            && self.line.is_empty()
            && self.returning == 0
            && !self.paces_arrivals()
    }

    /// New calls keep to the pace even with no line, provided that there is a layer to hold them.
    fn paces_arrivals(&self) -> bool {
        self.pace.is_some_and(|pace| pace.is_measured) && self.line.has_been_used()
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        self.pause.map(|pause| pause.until)
    }

    pub(super) fn is_paused(&self, now: Instant) -> bool {
        self.paused_until().is_some_and(|until| now < until)
    }

    /// Whether the backend throttles because more callers are waiting than it can serve.
    pub(super) fn is_serving_others(&self) -> bool {
        self.distrust.is_some() || self.pace.is_some_and(|pace| pace.has_served)
    }

    pub(super) fn hints_are_distrusted(&self) -> bool {
        self.distrust.is_some()
    }

    /// The least that a new call has to wait, if it has to.
    pub(super) fn wait(&self, now: Instant) -> Option<Duration> {
        match self.paused_until() {
            Some(until) if now < until => Some(until - now),
            _ if self.returning > 0 => None,
            _ if !self.line.is_empty() => Some(self.gap(now)),
            _ => self.next_turn.filter(|it| self.paces_arrivals() && now < *it).map(|it| it - now),
        }
    }

    /// Lets a call through that has no [`wait`](Self::wait), and says whether it must be a probe.
    pub(super) fn admit(&mut self, now: Instant) -> bool {
        match self.returning.checked_sub(1) {
            Some(others) => self.returning = others,
            None => self.use_turn(now),
        }
        self.pace.take_if(|pace| pace.has_run_out(now) && self.line.is_empty());
        self.pause.take().is_some_and(|pause| pause.then_probe)
    }

    /// Takes note that attempt `number` of `started` got `hint`, and says whether that pauses.
    pub(super) fn rejected(
        &mut self,
        number: u64,
        started: u64,
        hint: Duration,
        longest: Duration,
        now: Instant,
    ) -> bool {
        if hint.min(longest).is_zero() {
            return false;
        }
        let distrusted_until = after(now, DISTRUST_LASTS);
        self.distrust = self.distrust.filter(|it| now < it.until).and_then(|it| {
            let points = (it.points + (started - it.started)).min(MOST_POINTS).checked_sub(3)?;
            Some(Distrust { points, started, until: distrusted_until })
        });
        if self.distrust.is_some() {
            return false;
        }
        if self.pace.is_none_or(|pace| pace.has_sent(number)) {
            let pace = match self.pace {
                Some(pace) => {
                    pace.after_rejection(number, started, hint, !self.line.is_empty(), now)
                }
                None => Pace::unknown(started, hint, now),
            };
            if pace.is_futile() {
                self.distrust =
                    Some(Distrust { points: MOST_POINTS, started, until: distrusted_until });
                self.pace = Some(Pace::unknown(started, Duration::ZERO, now));
                return false;
            }
            self.pace = Some(pace);
        }
        self.pause_for(hint, longest, now);
        true
    }

    pub(super) fn pause_for(&mut self, hint: Duration, longest: Duration, now: Instant) {
        let until = after(now, hint.min(longest));
        if until > self.paused_until().unwrap_or(now).max(now) {
            (self.pause, self.returning) = (Some(Pause { until, then_probe: hint > longest }), 0);
            let pace = self.pace.unwrap_or(Pace::unknown(0, hint, now));
            (self.pace, self.next_turn) = (Some(pace.resuming_at(until)), Some(until));
        }
    }

    pub(super) fn reset(&mut self) {
        self.line.release_all();
        *self = Self { line: std::mem::take(&mut self.line), ..Self::default() };
    }

    pub(super) fn join_line(&mut self) -> u64 {
        self.line.join()
    }

    /// Ready when it is the turn of `place`. The call that has waited longest keeps time for all,
    /// so it alone is told when to poll again.
    pub(super) fn poll_turn(
        &mut self,
        place: u64,
        waker: &Waker,
        now: Instant,
    ) -> (Poll<()>, Option<Instant>) {
        while self.next_turn.is_none_or(|turn| turn <= now) && self.line.release_one(now) {
            self.use_turn(now);
        }
        if !self.line.wait(place, waker) {
            self.returning += 1;
            return (Poll::Ready(()), None);
        }
        (Poll::Pending, self.next_turn.filter(|_| self.line.is_oldest(place)))
    }

    fn use_turn(&mut self, now: Instant) {
        let earliest = now.checked_sub(TIMER_SLACK).unwrap_or(now);
        self.next_turn =
            Some(after(self.next_turn.unwrap_or(now).clamp(earliest, now), self.gap(now)));
    }

    fn gap(&self, now: Instant) -> Duration {
        self.pace.map_or(Duration::ZERO, |pace| pace.gap(now))
    }

    pub(super) fn leave_line(&mut self, place: u64, waited: Duration, now: Instant) {
        self.line.give_up(place, waited, now);
    }

    /// A caller has left during its attempt, perhaps because the line took most of its time.
    pub(super) fn caller_left(&mut self, now: Instant) {
        self.line.note_loss(Duration::ZERO, now);
    }
}
