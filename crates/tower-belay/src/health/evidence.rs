//! What a backend's attempts have shown, in the order in which they started.
//!
//! Failures finish long before answers do, so the order of finishing shows streaks that are not
//! there. Attempts are numbered from 1 as they start. A streak is a range of numbers in which every
//! attempt has ended and none has succeeded, so an attempt in flight breaks it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::util::earliest;

pub(super) const WIDEST_WINDOW: u32 = 128;

/// The usual rate of failure is taken over about this many successes.
const REMEMBERED_SUCCESSES: f64 = 256.0;
/// Caps the streak that the usual rate of failure can explain.
const MOST_EXPLAINED: f64 = 300.0;
/// A fatal failure is the first of its series if there was no other for this long.
const FATAL_MEMORY: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, Default)]
pub(super) struct Evidence {
    /// By first number. Each is newer than the newest success.
    streaks: BTreeMap<u64, Streak>,
    newest_success: u64,
    /// The places of recent failures in the order of starting, with neutral attempts left out.
    window: VecDeque<u64>,
    neutrals: u64,
    ended: u64,
    successes: f64,
    /// Failures that a later success showed not to be the end.
    survived: f64,
    /// The slowest of the recent failures, and of the recent answers.
    pub(super) failure_time: Duration,
    pub(super) answer_time: Option<Duration>,
    pub(super) latest_fatal: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streak {
    last: u64,
    pub(super) failures: u32,
    /// When its first and its last failed attempts started.
    pub(super) began: Option<Instant>,
    pub(super) latest: Option<Instant>,
}

/// How much an attempt that did not succeed counts against the backend.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weight {
    Nothing,
    /// It shows for how long a streak has lasted, and nothing more.
    Repeat,
    WindowOnly,
    Full,
}

impl Streak {
    fn followed_by(self, next: Self) -> Self {
        Self {
            last: next.last,
            failures: self.failures.saturating_add(next.failures),
            began: earliest(self.began, next.began),
            latest: self.latest.max(next.latest),
        }
    }
}

impl Evidence {
    pub(super) fn add_successes(&mut self, count: u64, newest: u64) {
        self.ended += count;
        self.newest_success = self.newest_success.max(newest);
        while let Some(oldest) = self.streaks.first_entry()
            && *oldest.key() < self.newest_success
        {
            self.survived += f64::from(oldest.remove().failures);
        }
        self.successes += count as f64;
        if self.successes > REMEMBERED_SUCCESSES {
            self.survived *= REMEMBERED_SUCCESSES / self.successes;
            self.successes = REMEMBERED_SUCCESSES;
        }
    }

    /// Records an attempt that did not succeed, and returns the streak that it is part of.
    pub(super) fn add(&mut self, number: u64, weight: Weight, started: Option<Instant>) -> Streak {
        self.ended += 1;
        if matches!(weight, Weight::Nothing | Weight::Repeat) {
            self.neutrals += 1;
        } else {
            if self.window.len() == WIDEST_WINDOW as usize {
                self.window.pop_front();
            }
            self.window.push_back(number.wrapping_sub(self.neutrals));
        }
        let failures = u32::from(weight == Weight::Full);
        if self.has_succeeded_since(number) {
            self.survived += f64::from(failures);
            return Streak::default();
        }

        let started = started.filter(|_| matches!(weight, Weight::Repeat | Weight::Full));
        let (mut first, mut streak) =
            (number, Streak { last: number, failures, began: started, latest: started });
        if let Some((&start, before)) = self.streaks.range(..number).next_back()
            && before.last + 1 == number
        {
            (first, streak) = (start, before.followed_by(streak));
        }
        streak = self.streaks.remove(&(number + 1)).into_iter().fold(streak, Streak::followed_by);
        self.streaks.insert(first, streak);
        streak
    }

    /// Counts the end of an attempt that is too old to show anything.
    pub(super) fn add_stale(&mut self) {
        self.ended += 1;
    }

    pub(super) fn note_failure_time(&mut self, took: Duration) {
        self.failure_time = took.max(self.failure_time.mul_f64(0.9));
    }

    /// Records a failure that should stop every call, and says whether to believe that. Only the
    /// first of a series is believed: if the breaker has let calls in again since, the backend is
    /// turning down some requests and not its key.
    pub(super) fn believes_fatal(&mut self, number: u64, now: Instant) -> bool {
        let is_first = self.latest_fatal.replace(now).is_none_or(|at| now - at >= FATAL_MEMORY);
        is_first && !self.has_succeeded_since(number)
    }

    pub(super) fn has_succeeded_since(&self, number: u64) -> bool {
        self.newest_success > number
    }

    /// The failures among the `width` attempts that end with the latest failure.
    pub(super) fn failures_in_window(&self, width: u32) -> u32 {
        let Some(latest) = self.window.back() else { return 0 };
        self.window.iter().filter(|it| latest.wrapping_sub(**it) < width.into()).count() as u32
    }

    /// How many failures in a row the backend's usual rate of failure could explain. A streak ten
    /// longer than this comes by chance less than once in 20,000 calls.
    pub(super) fn explained_failures(&self) -> u32 {
        (10.0 * self.survived / self.successes.max(1.0)).min(MOST_EXPLAINED).round() as u32
    }

    pub(super) fn in_flight(&self, started: u64) -> u64 {
        started.saturating_sub(self.ended)
    }

    /// Whether no failure is among the last `width` attempts.
    pub(super) fn is_clean(&self, started: u64, width: u32) -> bool {
        let newest = started.wrapping_sub(self.neutrals);
        self.window.iter().all(|it| newest.wrapping_sub(*it) >= width.into())
    }

    /// Starts the count afresh. What is usual for the backend is kept.
    pub(super) fn forget_failures(&mut self) {
        self.streaks.clear();
        self.window.clear();
    }
}
