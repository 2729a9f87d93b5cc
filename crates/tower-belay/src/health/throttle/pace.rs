//! How fast to send after a pause.
//!
//! A backend's allowance is empty at each rejection. So what it accepted between two of them, over
//! the time between them, is its capacity. Sending starts again at that rate, stays near it for a
//! while, and then speeds up ever more steeply, in case the limit has gone.
//!
//! That measure is too low if the backend was idle for some of the time, or rejects a few calls at
//! any rate. So while calls wait, a much higher rate is tried now and then. A true limit ends such a
//! trial with one more rejection.

use std::time::Duration;

use tokio::time::Instant;

/// With the capacity unknown, eight calls are sent for each length of the hint, within these rates.
const FIRST_RATES: (f64, f64) = (4.0, 100.0);
const DOUBLING_WHILE_UNKNOWN: f64 = 0.5;
/// With it known, the rate has doubled after this many seconds, or calls if those take longer.
const PLATEAU_SECONDS: f64 = 12.0;
const PLATEAU_CALLS: f64 = 8.0;
const MOST_DOUBLINGS: f64 = 8.0;
/// A share of the best rate. A lower one is reached too late when pacing keeps the best rate low.
const COLLAPSED: f64 = 0.75;
/// A trial sends this many times faster, and has succeeded if the backend takes that many times more.
const TRIAL_SPEED: f64 = 4.0;
const TRIAL_SUCCEEDS: f64 = 1.5;
/// In rejections.
const REST_AFTER_FAILED_TRIAL: u8 = 6;
/// Calls accepted, and seconds, between two rejections.
const FEWEST_FOR_A_MEASURE: f64 = 16.0;
const SHORTEST_MEASURE: f64 = 0.15;

/// Lasts from one rejection to the next. Rates are calls a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    began: Instant,
    resumes: Instant,
    /// The number of the last attempt that was sent before it began.
    sent_before: u64,
    rate: f64,
    pub(super) is_measured: bool,
    /// The most that the backend has been seen to take while calls were waiting.
    best: f64,
    /// How often it has since taken clearly less than that.
    collapses: u8,
    /// If this is a trial, the rate that was measured before it.
    trial_of: Option<f64>,
    /// The rejections that must pass before the next trial.
    rest: u8,
    /// The backend accepted something between the last two rejections.
    pub(super) has_served: bool,
}

impl Pace {
    /// The pace after `started` attempts, with nothing to go by but `hint`.
    pub(super) fn unknown(started: u64, hint: Duration, now: Instant) -> Self {
        Self {
            began: now,
            resumes: now,
            sent_before: started,
            rate: (8.0 / hint.as_secs_f64()).clamp(FIRST_RATES.0, FIRST_RATES.1),
            is_measured: false,
            best: 0.0,
            collapses: 0,
            trial_of: None,
            rest: 0,
            has_served: false,
        }
    }

    /// The next pace, now that attempt `number` of `started` has been rejected.
    pub(super) fn after_rejection(
        self,
        number: u64,
        started: u64,
        hint: Duration,
        has_line: bool,
        now: Instant,
    ) -> Self {
        let accepted = number.saturating_sub(self.sent_before + 1) as f64;
        let seconds = (now - self.began).as_secs_f64();
        let Self { best, collapses, .. } = self;
        let (has_served, rest) = (accepted > 0.0, self.rest.saturating_sub(1));
        let next = Self { best, collapses, rest, has_served, ..Self::unknown(started, hint, now) };
        let rate = if seconds > 0.0 { accepted / seconds } else { 0.0 };
        if let Some(before) = self.trial_of.filter(|before| rate < before * TRIAL_SUCCEEDS) {
            let rest = REST_AFTER_FAILED_TRIAL;
            return Self { rate: before, is_measured: true, rest, has_served: true, ..next };
        }
        if rate == 0.0 {
            return next;
        }
        if accepted < FEWEST_FOR_A_MEASURE && seconds < SHORTEST_MEASURE {
            // Much of that time was the rejection's own delay, so the capacity is still unknown.
            return Self { rate, ..next };
        }
        let next = Self { rate, is_measured: true, ..next };
        if !has_line {
            // The callers set the pace, and the backend may have had time to spare.
            return Self {
                rate: if self.is_measured { rate.max(self.rate) } else { rate },
                ..next
            };
        }
        let next = if self.trial_of.is_some() { next } else { next.beside_best(seconds) };
        // After a long pause, going faster only uses up what was saved during it.
        let is_brief = hint.as_secs_f64() * TRIAL_SPEED < seconds;
        match self.rest == 0 && accepted >= FEWEST_FOR_A_MEASURE && is_brief {
            true => Self { rate: rate * TRIAL_SPEED, trial_of: Some(rate), ..next },
            false => next,
        }
    }

    /// Compares a rate that was measured over `seconds` with the best so far.
    fn beside_best(self, seconds: f64) -> Self {
        // A count is only good to within one call.
        let (least, most) = (self.rate - seconds.recip(), self.rate + seconds.recip());
        let collapses = self.collapses.saturating_add(u8::from(most < self.best * COLLAPSED));
        Self { best: self.best.max(least), collapses, ..self }
    }

    pub(super) fn resuming_at(self, resumes: Instant) -> Self {
        Self { resumes, ..self }
    }

    /// Whether attempt `number` was sent at this pace.
    pub(super) fn has_sent(self, number: u64) -> bool {
        number > self.sent_before
    }

    /// Whether slowing down only lowers what the backend takes. A true limit's capacity is steady.
    pub(super) fn is_futile(self) -> bool {
        self.collapses >= 2
    }

    /// Whether the rate has risen so far, with no rejection, that the limit must be gone.
    pub(super) fn has_run_out(self, now: Instant) -> bool {
        self.doublings(now) > MOST_DOUBLINGS
    }

    /// The time between two calls.
    pub(super) fn gap(self, now: Instant) -> Duration {
        let rate = self.rate * self.doublings(now).exp2();
        Duration::try_from_secs_f64(rate.recip()).unwrap_or_default()
    }

    fn doublings(self, now: Instant) -> f64 {
        let running = (now - self.resumes).as_secs_f64();
        match self.is_measured {
            true => (running / PLATEAU_SECONDS.max(PLATEAU_CALLS / self.rate)).powi(3),
            false => running / DOUBLING_WHILE_UNKNOWN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it gives up, if each rejection comes after 20 accepted calls and these seconds.
    fn is_futile_after(spans: &[u64]) -> bool {
        let (hint, mut now, mut sent) = (Duration::from_secs(4), Instant::now(), 0);
        let mut pace = Pace::unknown(sent, hint, now);
        for seconds in spans {
            (now, sent) = (now + Duration::from_secs(*seconds), sent + 21);
            pace = pace.after_rejection(sent, sent, hint, true, now);
        }
        pace.is_futile()
    }

    #[test]
    fn a_capacity_that_falls_with_each_pause_is_no_true_limit() {
        assert!(is_futile_after(&[7, 9, 11, 13]));
        assert!(!is_futile_after(&[7, 9, 8, 7, 9, 9, 8, 9]));
    }
}
