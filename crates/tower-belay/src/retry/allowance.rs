//! Keeps retries to a share of a backend's traffic, so that an outage does not multiply it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use crate::util::lock;

/// The price of one retry. A call earns back as many of these units as the share in percent.
const RETRY: u64 = 100;
/// How long an empty reserve takes to fill again with no traffic at all.
const REFILL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub(super) percent: u32,
    pub(super) reserve: u32,
}

/// A token bucket kept as a debt, so that a healthy backend's calls only read it.
#[derive(Default)]
pub(super) struct Allowance {
    debt: AtomicU64,
    /// What calls have earned since the last refill.
    earned: AtomicU64,
    refilled: Mutex<Option<Instant>>,
}

impl Allowance {
    /// Adds one call's share, and says whether there was room for it.
    #[inline]
    pub(super) fn earn(&self, share: Share) -> bool {
        let had_room = self.reduce_debt(share.percent.into());
        if had_room {
            self.earned.fetch_add(share.percent.into(), Relaxed);
        }
        had_room
    }

    /// The calls `in_flight` are traffic too, although those of a burst have yet to earn their share.
    pub(super) fn try_spend(&self, share: Share, in_flight: u32, now: Instant) -> bool {
        let reserve = u64::from(share.reserve) * RETRY;
        self.refill(reserve, now);
        let most = reserve + u64::from(in_flight) * u64::from(share.percent);
        let spend = |debt| Some(debt + RETRY).filter(|debt| *debt <= most);
        self.debt.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    pub(super) fn is_full(&self) -> bool {
        self.debt.load(Relaxed) == 0
    }

    /// Time only makes up what traffic has not earned, so a busy backend gets its share and no more.
    fn refill(&self, reserve: u64, now: Instant) {
        let mut refilled = lock(&self.refilled);
        let idle = now - *refilled.get_or_insert(now);
        let earned = (reserve as f64 * idle.div_duration_f64(REFILL)) as u64;
        // Leaving the mark alone lets gaps too short to earn anything add up.
        if earned > 0 {
            *refilled = Some(now);
            self.reduce_debt(earned.saturating_sub(self.earned.swap(0, Relaxed)));
        }
    }

    #[inline]
    fn reduce_debt(&self, amount: u64) -> bool {
        let lower = |debt: u64| (debt > 0).then(|| debt.saturating_sub(amount));
        self.debt.fetch_update(Relaxed, Relaxed, lower).is_ok()
    }
}
