//! What a meter has learnt from the attempts that it has paid for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::output::Lengths;
use crate::call::{Events, WarnOnce};
use crate::failure::{Price, Usage};

/// Each answer takes one such part off the longest, so that one outlier is forgotten in time.
const FADING: u64 = 64;

#[derive(Default)]
pub(crate) struct Experience {
    longest: AtomicU64,
    /// The input that the latest answer read from the cache.
    cached: AtomicU64,
    of_prices: [WarnOnce; 4],
}

impl Experience {
    pub(super) fn lengths(&self) -> Lengths {
        Lengths { longest: self.longest.load(Relaxed) }
    }

    pub(super) fn cached(&self) -> u64 {
        self.cached.load(Relaxed)
    }

    pub(super) fn learn(&self, usage: Usage, answers: u64) {
        let longer =
            |longest: u64| Some((longest - longest / FADING).max(usage.output() / answers));
        _ = self.longest.fetch_update(Relaxed, Relaxed, longer);
        self.cached.store(usage.cache_read(), Relaxed);
    }

    pub(super) fn report_unpriced(&self, price: Price, usage: Usage, events: &Events) {
        for (message, once) in price.missing_for(usage).into_iter().zip(&self.of_prices) {
            message.into_iter().for_each(|it| events.warn(once, it));
        }
    }
}
