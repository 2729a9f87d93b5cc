//! How much a backend takes: a pace after 429s, and a window on concurrency after overload.
//!
//! Both begin on evidence, at what the backend was seen to accept.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::limit::{FIRST_GAIN, Limit, SEARCHING, SLOWEST_START, Seen};
use super::occupancy::Occupancy;
use crate::util::after;

pub(super) const WAIT_FOR_ROOM: Duration = Duration::from_secs(120);
/// There is a limit when so many of the latest calls were rejected. After strays, it takes more.
const LATEST: usize = 16;
const EVIDENCE: usize = 5;
const EVIDENCE_AMONG_STRAYS: usize = 12;
const STRAYS_LAST: Duration = Duration::from_secs(10 * 60);
/// A pace is set this far above what was accepted, as a cluster of strays understates that.
const HEADROOM: f64 = 1.5;
/// While calls wait this long, twice the pace is tried so often.
const WAIT_FOR_A_TRIAL: Duration = Duration::from_secs(20);
const BETWEEN_TRIALS: Duration = Duration::from_secs(60);
/// In calls a second, after an outage or a pause.
const GENTLE_START: f64 = 20.0;
/// A request that has not been turned down after this long has been accepted.
const REJECTED_WITHIN: Duration = Duration::from_secs(1);
/// A limit has ended once so many of its turns go unused.
const IDLE_TURNS: f64 = 10.0;
/// A request is large if it has this many times the usual tokens.
const LARGE: f64 = 4.0;
/// A timer is late by up to this much, and the turns that it missed are not lost.
pub(super) const TIMER_SLACK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rejection {
    Throttled,
    Overloaded,
}

#[derive(Default)]
pub(super) struct Load {
    /// The latest attempts, newest first.
    log: VecDeque<Sent>,
    /// Calls a second, and calls at once.
    pace: Option<Limit>,
    window: Option<Limit>,
    next_turn: Option<Instant>,
    pub(super) paused_until: Option<Instant>,
    /// When a pause began, if the hints that led to it may have been about those requests alone.
    doubted_since: Option<Instant>,
    strays_until: Option<Instant>,
    tried: Option<Instant>,
    pub(super) occupancy: Occupancy,
    usual_in_flight: f64,
    /// The time of the late failures that led to the window.
    pub(super) longest_queue: Duration,
    /// The mean of the logarithms of the requests' tokens, which a few large ones hardly move.
    usual_size: Option<f64>,
}

struct Sent {
    number: u64,
    at: Instant,
    /// One call's 429s are one piece of evidence.
    is_first: bool,
    rejection: Option<Rejection>,
}

impl Load {
    pub(super) fn is_limited(&self) -> bool {
        self.pace.is_some() || self.window.is_some() || self.paused_until.is_some()
    }

    pub(super) fn has_window(&self) -> bool {
        self.window.is_some()
    }

    pub(super) fn is_full(&self) -> bool {
        self.window.is_some_and(|window| self.occupancy.count() as f64 >= window.value)
    }

    /// Whether the backend's own rejections have set the window, so that it protects itself.
    pub(super) fn has_proven_window(&self) -> bool {
        self.window.is_some_and(|it| it.proven > 0.0)
    }

    pub(super) fn last_sent(&self) -> Option<Instant> {
        self.log.front().map(|it| it.at)
    }

    pub(super) fn next_turn(&self) -> Option<Instant> {
        self.pace.and(self.next_turn)
    }

    /// For a call that did not have to wait. A limit that is far from holding it back has ended.
    pub(super) fn relax(&mut self, now: Instant) {
        let in_flight = self.occupancy.count();
        let idle = now - self.next_turn.max(self.paused_until).unwrap_or(now);
        self.pace.take_if(|pace| {
            idle.saturating_sub(TIMER_SLACK).as_secs_f64() * pace.value > IDLE_TURNS
        });
        self.window.take_if(|window| window.value > 2.0 * in_flight as f64 + IDLE_TURNS);
    }

    /// For a call that has `waited` for its turn. A true limit soon brings a doubled one back, and
    /// strays do not.
    pub(super) fn try_more(&mut self, waited: Duration, now: Instant) {
        if waited >= WAIT_FOR_A_TRIAL && self.tried.is_none_or(|at| now - at >= BETWEEN_TRIALS) {
            self.tried = Some(now);
            self.pace.iter_mut().for_each(|pace| pace.value *= 2.0);
        }
    }

    /// `is_first` is false for a call that has been rejected before.
    pub(super) fn sent(&mut self, number: u64, is_first: bool, now: Instant) {
        self.log.truncate(4 * LATEST - 1);
        self.log.reserve_exact(4 * LATEST - self.log.len());
        self.log.push_front(Sent { number, at: now, is_first, rejection: None });
        let due =
            self.next_turn.max(self.paused_until.take_if(|until| *until <= now)).unwrap_or(now);
        if let Some(pace) = &mut self.pace {
            let from = due.clamp(now.checked_sub(TIMER_SLACK).unwrap_or(now), now);
            self.next_turn = Some(after(from, Duration::from_secs_f64(pace.value.recip())));
            // It doubles in half a second at most, as a rejection takes time to come back.
            if number > pace.cut_after + 1 {
                pace.keep_up_with_time();
                pace.widen(1.4);
            }
        }
    }

    pub(super) fn answered(&mut self, took: Duration, is_late: bool) {
        let in_flight = self.occupancy.count();
        match &mut self.window {
            Some(window) if is_late && window.proven == 0.0 => window.shrink(self.usual_in_flight),
            Some(window) => window.widen_after_answer(took),
            None if is_late => {}
            None => self.usual_in_flight += (in_flight as f64 - self.usual_in_flight) / 100.0,
        }
    }

    /// The backend has answered a call that the limits had no room for.
    pub(super) fn took_more(&mut self) {
        self.pace.iter_mut().chain(&mut self.window).for_each(Limit::undo_cut);
    }

    /// Takes note of a request's tokens, and says whether they are unusually many.
    pub(super) fn weigh(&mut self, tokens: u32) -> bool {
        let size = f64::from(tokens.max(1)).ln();
        let usual = self.usual_size.get_or_insert(size);
        *usual += (size - *usual) / 32.0;
        size > *usual + LARGE.ln()
    }

    /// Leaves an attempt out of the evidence.
    pub(super) fn ignore(&mut self, number: u64) {
        self.log.retain(|it| it.number != number);
    }

    /// Takes in a rejection, and says whether the backend seems to be accepting nothing at all.
    pub(super) fn rejected(
        &mut self,
        number: u64,
        how: Rejection,
        others: u64,
        now: Instant,
    ) -> bool {
        let Some(at) = self.log.iter().position(|it| it.number == number) else { return false };
        self.log[at].rejection = Some(how);
        let (has_strays, newest) = (self.has_strays(now), self.log[0].number);
        let latest = self
            .log
            .range(at..)
            .filter(|it| it.is_first || how == Rejection::Overloaded)
            .take(LATEST);
        let is_limit = latest.filter(|it| it.rejection == Some(how)).count()
            >= if has_strays { EVIDENCE_AMONG_STRAYS } else { EVIDENCE };
        let (seen, slot) = match how {
            Rejection::Throttled => (self.seen_before(at, is_limit), &mut self.pace),
            Rejection::Overloaded => {
                (Seen::at_once(self.occupancy.count(), others), &mut self.window)
            }
        };
        let limit = match slot {
            Some(limit) if is_limit || !has_strays => limit,
            None if is_limit && how == Rejection::Throttled && !seen.is_shut && !has_strays => {
                // So few may be strays. A pace that is too high finds out without holding calls up.
                *slot = Some(Limit::new(HEADROOM * seen.accepted, FIRST_GAIN));
                self.next_turn = Some(now);
                self.log.iter_mut().for_each(|it| it.is_first = false);
                return false;
            }
            None if is_limit => slot.insert(Limit::new(f64::MAX, FIRST_GAIN)),
            _ => return seen.is_shut && how == Rejection::Overloaded,
        };
        if is_limit {
            (self.strays_until, self.next_turn) = (None, self.next_turn.max(Some(now)));
        }
        if number <= limit.cut_after && how == Rejection::Overloaded {
            // The attempts that were in flight at the last cut were not all accepted after all.
            limit.proven = limit.proven.min(seen.proven);
        }
        limit.narrow(seen, is_limit, number, newest);
        if limit.lift_if_futile() {
            self.strays_until = Some(after(now, STRAYS_LAST));
            self.log.clear();
        }
        seen.is_shut
    }

    /// The calls a second that were accepted between the latest rejections. A backend's allowance is
    /// empty at each of them, so that is its capacity.
    fn seen_before(&self, at: usize, is_limit: bool) -> Seen {
        let rejected = (at..self.log.len()).filter(|it| self.log[*it].rejection.is_some());
        let spans = rejected.enumerate().skip(EVIDENCE - 1).map(|(before, earliest)| {
            let seconds = (self.log[at].at - self.log[earliest].at).as_secs_f64();
            ((earliest - at - before) as f64, seconds)
        });
        // A span in which the backend was idle for some of the time shows too little.
        let likely = |(accepted, seconds): &(f64, f64)| (accepted - 0.5).max(0.0) / seconds;
        let best = spans
            .filter(|it| it.1 > TIMER_SLACK.as_secs_f64())
            .max_by(|a, b| likely(a).total_cmp(&likely(b)));
        let (count, seconds) = best.unwrap_or((0.0, 1.0));
        let accepted = count / seconds;
        let in_a_row = self.log.range(at..).take_while(|it| it.rejection.is_some()).count();
        let is_shut =
            (in_a_row >= EVIDENCE && accepted < SLOWEST_START) || (is_limit && count == 0.0);
        Seen { accepted: accepted * HEADROOM, proven: (count - 1.0).max(0.0) / seconds, is_shut }
    }

    pub(super) fn has_strays(&self, now: Instant) -> bool {
        self.strays_until.is_some_and(|until| now < until)
    }

    /// Whether a new call should be sent in spite of a pause. Each gap is twice the last.
    pub(super) fn is_due_for_a_probe(&self, now: Instant) -> bool {
        let Some((since, sent)) = self.doubted_since.zip(self.last_sent()) else { return false };
        now - sent.max(since) >= (sent - since).max(REJECTED_WITHIN)
    }

    /// Ends a pause whose probe has been accepted.
    pub(super) fn review_pause(&mut self, now: Instant) {
        let Some((since, probe)) = self.doubted_since.zip(self.log.front()) else { return };
        let is_accepted = probe.rejection.is_none() && now - probe.at >= REJECTED_WITHIN;
        if is_accepted && probe.at > since && self.paused_until > Some(now) {
            (self.paused_until, self.doubted_since) = (None, None);
            // The pace came from the same rejections as the pause.
            self.pace = Some(Limit::new(GENTLE_START, SEARCHING));
            self.log.iter_mut().for_each(|it| (it.is_first, it.rejection) = (false, None));
        }
    }

    /// Holds every call for `wait`, and then lets them go gently.
    pub(super) fn pause(&mut self, wait: Duration, is_doubted: bool, now: Instant) {
        if !wait.is_zero() {
            let since = if self.paused_until > Some(now) { self.doubted_since } else { Some(now) };
            self.doubted_since = since.filter(|_| is_doubted);
            self.paused_until = self.paused_until.max(Some(after(now, wait)));
            self.pace.get_or_insert(Limit::new(GENTLE_START, SEARCHING));
        }
    }

    /// Lets the calls that have waited out an outage go gently.
    pub(super) fn resume(&mut self, now: Instant) {
        self.pace.get_or_insert(Limit::new(GENTLE_START, SEARCHING));
        self.next_turn = self.next_turn.max(Some(now));
    }

    /// As an outage begins. Late failures mean overload, so the way back starts from the usual
    /// concurrency. Quick ones show that the rejections before them were not about concurrency.
    pub(super) fn restart_window(&mut self, late_failure: Option<Duration>) {
        self.longest_queue = late_failure.unwrap_or_default();
        self.window = late_failure.map(|_| Limit::new(self.usual_in_flight.max(1.0), FIRST_GAIN));
    }
}
