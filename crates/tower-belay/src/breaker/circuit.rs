//! Shares a [`Machine`] between threads, and keeps a healthy backend's calls off its lock.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::machine::{Machine, Ticket, WIDEST_WINDOW};
use super::sync::{AtomicU64, Mutex};

/// Set while the machine has to be asked: it is open, probing or paused.
const GUARDED: u64 = 1 << 31;
/// Successes that the machine has not been told of yet.
const SUCCESSES: u64 = GUARDED - 1;

#[derive(Default)]
pub(super) struct Circuit {
    /// The machine's epoch in the high half, then `GUARDED` and `SUCCESSES`.
    summary: AtomicU64,
    machine: Mutex<Machine>,
}

fn epoch(summary: u64) -> u32 {
    (summary >> 32) as u32
}

impl Circuit {
    /// A ticket, if one can be had without the lock or the clock.
    #[inline]
    pub(super) fn admit_freely(&self) -> Option<Ticket> {
        let summary = self.summary.load(Acquire);
        (summary & GUARDED == 0).then_some(Ticket { epoch: epoch(summary), probe: None })
    }

    /// Counts the success of an attempt that was not a probe.
    #[inline]
    pub(super) fn count_success(&self, ticket: Ticket) {
        // Past a whole window more successes change nothing, so a healthy backend is only read.
        _ = self.summary.fetch_update(AcqRel, Acquire, |summary| {
            let counts = epoch(summary) == ticket.epoch;
            (counts && summary & SUCCESSES < WIDEST_WINDOW.into()).then_some(summary + 1)
        });
    }

    /// Runs `change` on the machine, brought up to date, and publishes the result.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Machine) -> R) -> R {
        let mut machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        machine.record_successes((self.summary.fetch_and(!SUCCESSES, AcqRel) & SUCCESSES) as u32);
        let result = change(&mut machine);

        let guarded = if machine.admits_freely() { 0 } else { GUARDED };
        _ = self.summary.fetch_update(AcqRel, Acquire, |summary| {
            let meanwhile = if epoch(summary) == machine.epoch() { summary & SUCCESSES } else { 0 };
            Some(u64::from(machine.epoch()) << 32 | guarded | meanwhile)
        });
        result
    }
}
