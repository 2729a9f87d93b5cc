//! How many attempts take up room in a backend's window. One that is long overdue may be lost.

use tokio::time::Instant;

/// Attempts are written off in batches, so that none has to be tracked by itself.
#[derive(Default)]
pub(super) struct Occupancy {
    /// The batch that is next to be written off, and the newer attempts.
    aging: u64,
    fresh: u64,
    /// The last numbers that have been written off, and that are aging.
    through: [u64; 2],
    pub(super) aging_since: Option<Instant>,
}

impl Occupancy {
    pub(super) fn count(&self) -> u64 {
        self.aging + self.fresh
    }

    pub(super) fn sent(&mut self, number: u64) {
        self.batch_of(number).into_iter().for_each(|batch| *batch += 1);
    }

    pub(super) fn ended(&mut self, number: u64) {
        self.batch_of(number).into_iter().for_each(|batch| *batch = batch.saturating_sub(1));
    }

    fn batch_of(&mut self, number: u64) -> Option<&mut u64> {
        let batch = if number > self.through[1] { &mut self.fresh } else { &mut self.aging };
        (number > self.through[0]).then_some(batch)
    }

    pub(super) fn write_off(&mut self, newest: u64, now: Instant) {
        *self = Self {
            aging: self.fresh,
            fresh: 0,
            through: [self.through[1], newest],
            aging_since: Some(now),
        };
    }
}
