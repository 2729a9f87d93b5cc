//! A guess at a backend's capacity, in calls a second or calls at once.
//!
//! It narrows a little with each rejection, and otherwise widens ever faster. A true limit rejects
//! nothing below what it has accepted. If rejections go on far below that, they are strays.

use std::time::Duration;

/// What is left of a limit after a rejection.
const CUT: f64 = 0.93;
/// Rejections are strays if they go on at this share of what the backend has accepted.
const FUTILE: f64 = 0.6;
/// What the first attempt after a rejection adds to a limit, and how much more each further one does.
pub(super) const FIRST_GAIN: f64 = 0.002;
const GAIN_A_SECOND: f64 = 1.0 / 60.0;
const ACCELERATION: f64 = 1.03;
/// The gain while the backend's capacity is unknown.
pub(super) const SEARCHING: f64 = 0.5;
/// Where a limit starts again after nothing was accepted, and the least that it falls to.
pub(super) const SLOWEST_START: f64 = 1.0;
const SLOWEST: f64 = 0.1;

/// What a backend was accepting as it rejected an attempt.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub(super) accepted: f64,
    /// The least that this can have been.
    pub(super) proven: f64,
    /// It seems to accept nothing at all.
    pub(super) is_shut: bool,
}

impl Seen {
    /// Of the `others` in flight, so many are `counted` against the window.
    pub(super) fn at_once(counted: u64, others: u64) -> Self {
        let accepted = counted.max(1) as f64;
        Self { accepted, proven: accepted, is_shut: others == 0 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) value: f64,
    gain: f64,
    /// The most that the backend has been seen to accept.
    pub(super) proven: f64,
    /// Attempts up to this number were sent before the last cut, and are old news.
    pub(super) cut_after: u64,
}

impl Limit {
    pub(super) fn new(value: f64, gain: f64) -> Self {
        Self { value, gain, proven: 0.0, cut_after: 0 }
    }

    pub(super) fn is_searching(&self) -> bool {
        self.gain == SEARCHING
    }

    pub(super) fn widen(&mut self, most: f64) {
        self.value += (self.value * self.gain).min(most);
        self.gain = (self.gain * ACCELERATION).min(SEARCHING);
    }

    /// For a window. Slow answers are few, so each counts for more.
    pub(super) fn widen_after_answer(&mut self, took: Duration) {
        let least = self.value + (took.as_secs_f64() * GAIN_A_SECOND).min(1.0);
        self.widen(if self.is_searching() { 1.0 } else { 0.1 });
        self.value = self.value.max(least);
    }

    /// For a pace. A slow one has few attempts to learn from, so each counts for more.
    pub(super) fn keep_up_with_time(&mut self) {
        self.gain = self.gain.max((GAIN_A_SECOND / self.value).min(SEARCHING));
    }

    pub(super) fn undo_cut(&mut self) {
        self.value /= CUT;
    }

    pub(super) fn shrink(&mut self, floor: f64) {
        (self.value, self.gain) = ((self.value * CUT).max(floor.min(self.value)), FIRST_GAIN);
    }

    /// After the rejection of attempt `number`. With `is_evident`, many others were rejected too.
    pub(super) fn narrow(&mut self, seen: Seen, is_evident: bool, number: u64, newest: u64) {
        if seen.is_shut {
            (self.value, self.gain, self.proven) = (self.value.min(SLOWEST_START), SEARCHING, 0.0);
        } else if is_evident {
            let most = if self.is_searching() { f64::MAX } else { self.value };
            self.value = seen.accepted.min(most);
        }
        if number <= self.cut_after {
            return;
        }
        (self.value, self.cut_after) = ((self.value * CUT).max(SLOWEST), newest);
        if !seen.is_shut {
            (self.gain, self.proven) = (FIRST_GAIN, self.proven.max(seen.proven));
        }
    }

    pub(super) fn lift_if_futile(&mut self) -> bool {
        let is_futile = self.value < self.proven * FUTILE;
        if is_futile {
            *self = Self::new(self.proven * 4.0, SEARCHING);
        }
        is_futile
    }
}
