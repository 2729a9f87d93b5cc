//! Shares a [`Machine`] between threads, and keeps a healthy backend's calls off its lock.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use super::machine::{Machine, Unseen};
use super::sync::{AtomicU64, Mutex};

/// Set while the machine has to be asked: it is locked, open, probing or paused.
const GUARDED: u64 = 1 << 63;

#[derive(Default)]
pub(super) struct Circuit {
    /// The number of attempts started, and `GUARDED`.
    started: AtomicU64,
    /// Successes that the machine has not been told of yet.
    successes: AtomicU64,
    newest_success: AtomicU64,
    /// Microseconds. Races lose a sample, which does no harm.
    answer_time: AtomicU64,
    machine: Mutex<Machine>,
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

    /// Keeps the slowest of the recent answers' times.
    #[inline]
    pub(super) fn note_answer_time(&self, took: Duration) {
        let (took, usual) = (took.as_micros() as u64, self.answer_time.load(Relaxed));
        self.answer_time.store(took.max(usual - usual / 16).max(1), Relaxed);
    }

    /// Runs `change` on the machine, brought up to date, and publishes the result.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Machine) -> R) -> R {
        let mut machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        let answer_time = self.answer_time.load(Relaxed);
        machine.catch_up(Unseen {
            started: self.started.fetch_or(GUARDED, AcqRel) & !GUARDED,
            successes: self.successes.swap(0, AcqRel),
            newest_success: self.newest_success.load(Acquire),
            answer_time: (answer_time > 0).then(|| Duration::from_micros(answer_time)),
        });
        let result = change(&mut machine);
        let guarded = if machine.admits_freely() { 0 } else { GUARDED };
        self.started.store(machine.started() | guarded, Release);
        result
    }
}
