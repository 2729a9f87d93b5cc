//! A token bucket that can go into debt, so that a request larger than it is still gets through.

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    pub(super) capacity: f64,
    pub(super) per_second: f64,
    pub(super) level: f64,
    pub(super) at: Instant,
}

impl Bucket {
    pub(super) fn refill(&mut self, now: Instant) {
        self.add((now - self.at).as_secs_f64() * self.per_second);
        self.at = now;
    }

    pub(super) fn add(&mut self, amount: f64) {
        self.level = (self.level + amount).min(self.capacity);
    }

    /// The seconds until `cost` can be taken, if `ahead` is taken first.
    pub(super) fn wait(&self, cost: f64, ahead: f64) -> f64 {
        // Rounding must not leave a call a nanosecond short for ever.
        (ahead + cost.min(self.capacity) - self.level - 1e-6).max(0.0) / self.per_second
    }
}
