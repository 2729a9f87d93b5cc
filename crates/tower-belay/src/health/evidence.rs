//! What a backend's attempts have shown, in the order in which they started.
//!
//! Failures finish long before answers do, so the order of finishing shows streaks that are not
//! there. Attempts are numbered from 1 as they start. A streak is a range of numbers in which every
//! attempt has ended and none has succeeded, so an attempt in flight breaks it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tokio::time::Instant;

use super::BreakerPolicy;

pub(super) const WIDEST_WINDOW: u32 = 128;

/// The usual rate of failure is taken over about this many successes.
const REMEMBERED_SUCCESSES: f64 = 256.0;
/// A streak is no accident if the usual rate of failure would bring it less often than this.
const TOO_UNLIKELY: f64 = 1e-4;

#[derive(Debug, Default)]
pub(super) struct Evidence {
    pub(super) started: u64,
    pub(super) ended: u64,
    /// By first number. Each is newer than the newest success.
    streaks: BTreeMap<u64, Streak>,
    newest_success: u64,
    /// The places of recent failures in the order of starting, with neutral attempts left out.
    window: VecDeque<u64>,
    neutrals: u64,
    successes: f64,
    /// Failures that a later success showed not to be the end.
    survived: f64,
    /// The latest run of attempts that have all timed out, whatever has succeeded since.
    timeouts: Range<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streak {
    last: u64,
    /// The attempts that failed, and how many of those were a call's first.
    pub(super) attempts: u32,
    pub(super) calls: u32,
    pub(super) began: Option<Instant>,
}

/// How much an attempt that did not succeed counts against the backend.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weight {
    Nothing,
    /// A call's own retries may all fail for the call's own reason.
    Repeat,
    WindowOnly,
    Full,
}

impl Streak {
    fn followed_by(self, next: Self) -> Self {
        Self {
            last: next.last,
            attempts: self.attempts.saturating_add(next.attempts),
            calls: self.calls.saturating_add(next.calls),
            began: self.began.or(next.began),
        }
    }
}

impl Evidence {
    pub(super) fn in_flight(&self) -> u64 {
        self.started.saturating_sub(self.ended)
    }

    pub(super) fn add_success(&mut self, number: u64) {
        self.newest_success = self.newest_success.max(number);
        while let Some(oldest) = self.streaks.first_entry()
            && *oldest.key() < self.newest_success
        {
            self.survived += f64::from(oldest.remove().calls);
        }
        self.successes += 1.0;
        if self.successes > REMEMBERED_SUCCESSES {
            self.survived *= REMEMBERED_SUCCESSES / self.successes;
            self.successes = REMEMBERED_SUCCESSES;
        }
    }

    /// Records a timeout, and returns how many have come in a row.
    pub(super) fn timed_out(&mut self, number: u64) -> u64 {
        let first = if self.timeouts.end == number { self.timeouts.start } else { number };
        self.timeouts = first..number + 1;
        number + 1 - first
    }

    /// Records an attempt that did not succeed, and returns the streak that it is part of.
    pub(super) fn add(&mut self, number: u64, weight: Weight, now: Instant) -> Streak {
        if matches!(weight, Weight::Nothing | Weight::Repeat) {
            self.neutrals += 1;
        } else {
            if self.window.len() == WIDEST_WINDOW as usize {
                self.window.pop_front();
            }
            self.window.push_back(number.wrapping_sub(self.neutrals));
        }
        let (calls, has_failed) =
            (u32::from(weight == Weight::Full), matches!(weight, Weight::Repeat | Weight::Full));
        if self.has_succeeded_since(number) {
            self.survived += f64::from(calls);
            return Streak::default();
        }

        let (attempts, began) = (u32::from(has_failed), has_failed.then_some(now));
        let (mut first, mut streak) = (number, Streak { last: number, attempts, calls, began });
        if let Some((&start, before)) = self.streaks.range(..number).next_back()
            && before.last + 1 == number
        {
            (first, streak) = (start, before.followed_by(streak));
        }
        streak = self.streaks.remove(&(number + 1)).into_iter().fold(streak, Streak::followed_by);
        self.streaks.insert(first, streak);
        streak
    }

    pub(super) fn has_succeeded_since(&self, number: u64) -> bool {
        self.newest_success > number
    }

    /// Whether too many of the attempts that end with the latest failure have failed.
    pub(super) fn fills_window(&self, policy: &BreakerPolicy) -> bool {
        let is_within = |it: &&u64| {
            self.window
                .back()
                .is_some_and(|latest| latest.wrapping_sub(**it) < policy.window.into())
        };
        self.window.iter().filter(is_within).count() >= policy.failures_in_window as usize
    }

    /// Whether the backend's usual rate of failure cannot explain so many in a row.
    pub(super) fn is_no_accident(&self, failures: u32) -> bool {
        // The constant keeps a few early failures from being taken for the usual rate.
        let usual = self.survived / (self.survived + self.successes + 32.0);
        usual.powf(failures.into()) < TOO_UNLIKELY
    }

    /// Whether no failure is among the last `width` attempts.
    pub(super) fn is_clean(&self, width: u32) -> bool {
        let newest = self.started.wrapping_sub(self.neutrals);
        self.window.iter().all(|it| newest.wrapping_sub(*it) >= width.into())
    }

    /// Starts the count afresh. An outage counts as one more failure in the usual rate.
    pub(super) fn forget_failures(&mut self) {
        self.survived += 1.0;
        self.streaks.clear();
        self.window.clear();
    }
}
