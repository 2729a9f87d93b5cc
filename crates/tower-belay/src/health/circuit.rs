//! Shares a [`Record`] between threads, and keeps a healthy classic breaker's calls off its lock.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::record::Record;
use super::sync::{AtomicU64, Mutex};
use crate::call::Line;

/// Set while the record has to be asked: it is locked, open, probing or paced.
const GUARDED: u64 = 1 << 63;

#[derive(Default)]
pub(super) struct Circuit {
    /// The number of attempts started, and `GUARDED`.
    started: AtomicU64,
    /// Successes that the record has not been told of yet.
    successes: AtomicU64,
    newest_success: AtomicU64,
    record: Mutex<Record>,
    pub(super) line: Line,
}

impl Circuit {
    #[inline]
    pub(super) fn admits_freely(&self) -> bool {
        self.started.load(Acquire) & GUARDED == 0
    }

    /// An attempt's number, if it can be admitted without the lock or the clock.
    #[inline]
    pub(super) fn admit_freely(&self) -> Option<u64> {
        let next = |started: u64| (started & GUARDED == 0).then_some(started + 1);
        self.started.fetch_update(AcqRel, Acquire, next).ok().map(|before| before + 1)
    }

    /// Counts the success of an attempt that was not a probe.
    #[inline]
    pub(super) fn count_success(&self, number: u64) {
        self.newest_success.fetch_max(number, AcqRel);
        self.successes.fetch_add(1, AcqRel);
    }

    /// Runs `change` on the record, brought up to date, and publishes the result.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Record) -> R) -> R {
        let mut record = self.record.lock().unwrap_or_else(PoisonError::into_inner);
        record.evidence.started = self.started.fetch_or(GUARDED, AcqRel) & !GUARDED;
        if let successes @ 1.. = self.successes.swap(0, AcqRel) {
            record.evidence.ended += successes;
            record.evidence.add_success(self.newest_success.load(Acquire));
        }
        let result = change(&mut record);
        let guarded = if record.admits_freely() { 0 } else { GUARDED };
        self.started.store(record.evidence.started | guarded, Release);
        result
    }
}
