//! The arithmetic of a budget, without locks.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::sync::AtomicU64;

/// One resource: what is spent, and what is promised to attempts in flight.
pub(super) struct Account {
    limit: Option<u64>,
    is_counting: bool,
    /// Spent plus reserved, in one number so that one swap both checks and takes. Kept only where
    /// there is a limit, here or in a store.
    claimed: AtomicU64,
    spent: AtomicU64,
}

impl Account {
    pub(super) fn new(limit: Option<u64>) -> Self {
        Self {
            limit,
            is_counting: limit.is_some(),
            claimed: AtomicU64::new(0),
            spent: AtomicU64::new(0),
        }
    }

    /// For a limit that a store keeps.
    pub(super) fn counting() -> Self {
        Self { is_counting: true, ..Self::new(None) }
    }

    pub(super) fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub(super) fn spent(&self) -> u64 {
        self.spent.load(Acquire)
    }

    pub(super) fn reserved(&self) -> u64 {
        self.claimed.load(Acquire).saturating_sub(self.spent())
    }

    /// Takes `amount` if it fits. Nothing always fits, so a free backend outlives a money limit.
    #[inline]
    pub(super) fn reserve(&self, amount: u64) -> bool {
        if !self.is_counting || amount == 0 {
            return true;
        }
        let take = |claimed: u64| match self.limit {
            Some(limit) => claimed.checked_add(amount).filter(|total| *total <= limit),
            None => Some(claimed.saturating_add(amount)),
        };
        self.claimed.fetch_update(AcqRel, Acquire, take).is_ok()
    }

    /// Replaces a reservation with what was really used, which may be more.
    #[inline]
    pub(super) fn settle(&self, reserved: u64, used: u64) {
        if self.is_counting && reserved != used {
            let swap = |claimed: u64| Some(claimed.saturating_sub(reserved).saturating_add(used));
            _ = self.claimed.fetch_update(AcqRel, Acquire, swap);
        }
        if used > 0 {
            _ = self.spent.fetch_update(AcqRel, Acquire, |spent| Some(spent.saturating_add(used)));
        }
    }
}

/// Failures with no success between them.
pub(super) struct Streak {
    limit: Option<u64>,
    length: AtomicU64,
}

impl Streak {
    pub(super) fn new(limit: Option<u64>) -> Self {
        Self { limit, length: AtomicU64::new(0) }
    }

    pub(super) fn limit(&self) -> Option<u64> {
        self.limit
    }

    #[inline]
    pub(super) fn length(&self) -> u64 {
        self.length.load(Acquire)
    }

    #[inline]
    pub(super) fn is_at_limit(&self) -> bool {
        self.limit.is_some_and(|limit| self.length() >= limit)
    }

    /// Whatever made the calls fail may have passed, so a job that resumes gets one more try.
    pub(super) fn restore(&self, length: u64) {
        let most = self.limit.map_or(u64::MAX, |limit| limit - 1);
        self.length.fetch_max(length.min(most), AcqRel);
    }

    #[inline]
    pub(super) fn record(&self, succeeded: bool) {
        if !succeeded {
            self.length.fetch_add(1, AcqRel);
        } else if self.length() > 0 {
            self.length.store(0, Release);
        }
    }
}
