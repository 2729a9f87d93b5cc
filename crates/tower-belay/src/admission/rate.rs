//! One rate that a backend limits, configured or learnt, and what attempts take from it.

use std::time::Duration;

use tokio::time::Instant;

use super::bucket::Bucket;
use crate::failure::Usage;

/// The part of a minute's limit that may go in one burst. The rest is spread evenly, so that no
/// minute holds more than the limit.
const BURST: f64 = 0.005;
const MINUTE: f64 = 60.0;

/// What a [`RateLimit`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counted {
    /// Attempts.
    Requests,
    /// Tokens in and out.
    Tokens,
    /// Tokens in.
    InputTokens,
    /// Tokens out.
    OutputTokens,
}

/// What a response says about one of its backend's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateLimit {
    pub(super) counted: Counted,
    limit: u64,
    remaining: u64,
    full_in: Option<Duration>,
}

impl RateLimit {
    /// `remaining` of `limit` was left after this request, and all of it is back after `full_in`.
    /// Figures that make no sense give `None`.
    pub fn new(
        counted: Counted,
        limit: u64,
        remaining: u64,
        full_in: Option<Duration>,
    ) -> Option<Self> {
        (limit > 0 && remaining <= limit).then_some(Self { counted, limit, remaining, full_in })
    }

    /// The rate of refill that is nearest to the one `known`, and agrees with these figures.
    ///
    /// `remaining` is rounded down, so they give a range. Near full they are too coarse to divide, so
    /// a minute's window is the least assumed.
    fn per_second(&self, known: Option<f64>) -> f64 {
        let (full_in, used) =
            (self.full_in.unwrap_or_default().as_secs_f64(), self.limit - self.remaining);
        let rate = |used: u64| {
            let seen = if full_in > 0.0 { used as f64 / full_in } else { 0.0 };
            seen.max(self.limit as f64 / full_in.max(MINUTE)) * (1.0 - BURST)
        };
        known.unwrap_or(f64::MAX).clamp(rate(used.saturating_sub(1)), rate(used))
    }
}

pub(super) struct Rate {
    pub(super) counted: Counted,
    /// The configured limit for a minute. Without one, the rate is learnt.
    configured: Option<f64>,
    counts_cache_reads: bool,
    bucket: Option<Bucket>,
    /// All that attempts have been charged as they were sent, and the part not yet settled.
    taken: f64,
    unsettled: f64,
    /// What attempts really use, as a share of their estimates.
    accuracy: Option<f64>,
    /// When the request was sent that the bucket was last learnt from.
    learnt_from: Option<Instant>,
    /// What has been used since the demand was last asked for.
    recent: f64,
}

/// What one attempt took.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Draw {
    cost: f64,
    taken_then: f64,
}

impl Rate {
    pub(super) fn new(
        counted: Counted,
        per_minute: Option<u64>,
        counts_cache_reads: bool,
        now: Instant,
    ) -> Self {
        let configured = per_minute.map(|limit| limit as f64);
        let bucket =
            configured.map(|_| Bucket { capacity: 0.0, per_second: 0.0, level: f64::MAX, at: now });
        let mut rate = Self {
            counted,
            configured,
            // If a learnt limit counts them, its next figures will say so.
            counts_cache_reads: counts_cache_reads && configured.is_some(),
            bucket,
            taken: 0.0,
            unsettled: 0.0,
            accuracy: None,
            learnt_from: None,
            recent: 0.0,
        };
        rate.set_share(1.0);
        rate
    }

    pub(super) fn set_share(&mut self, share: f64) {
        if let (Some(limit), Some(bucket)) = (self.configured, &mut self.bucket) {
            bucket.capacity = (limit * share * BURST).max(1.0);
            bucket.per_second = limit * share * (1.0 - BURST) / MINUTE;
            bucket.add(0.0);
        }
    }

    /// The share of the configured rate that was used in the last `seconds`.
    pub(super) fn take_demand(&mut self, seconds: f64) -> f64 {
        let used = std::mem::take(&mut self.recent).max(0.0);
        self.configured.map_or(0.0, |limit| used / (limit * seconds / MINUTE))
    }

    pub(super) fn refill(&mut self, now: Instant) {
        self.bucket.iter_mut().for_each(|bucket| bucket.refill(now));
    }

    fn amount(&self, usage: Usage) -> f64 {
        let free = if self.counts_cache_reads { 0 } else { usage.cache_read() };
        (match self.counted {
            Counted::Requests => 1,
            Counted::Tokens => usage.total() - free,
            Counted::InputTokens => usage.input() - free,
            Counted::OutputTokens => usage.output(),
        }) as f64
    }

    /// A limit that nobody asked for must not hold calls back over an estimate that is far too high.
    fn cost(&self, estimate: Usage) -> f64 {
        self.amount(estimate) * if self.configured.is_some() { 1.0 } else { self.likely_share() }
    }

    fn likely_share(&self) -> f64 {
        if self.counted == Counted::Requests { 1.0 } else { self.accuracy.unwrap_or(0.0) }
    }

    /// The seconds until such an attempt fits.
    pub(super) fn wait(&self, estimate: Usage) -> f64 {
        self.bucket.map_or(0.0, |bucket| bucket.wait(self.cost(estimate), 0.0))
    }

    /// The same, after so many calls of so many tokens, and with what attempts in flight are likely to give back.
    pub(super) fn likely_wait(&self, estimate: Usage, (calls, tokens): (usize, f64)) -> f64 {
        let share = self.likely_share();
        let alike = match self.counted {
            Counted::Requests => calls as f64,
            _ => tokens / estimate.total().max(1) as f64,
        };
        let returned = self.configured.map_or(0.0, |_| self.unsettled * (1.0 - share));
        let before = alike * self.amount(estimate) * share - returned;
        self.bucket.map_or(0.0, |bucket| bucket.wait(self.cost(estimate), before))
    }

    pub(super) fn take(&mut self, estimate: Usage) -> Draw {
        let cost = self.cost(estimate);
        self.bucket.iter_mut().for_each(|bucket| bucket.add(-cost));
        self.taken += cost;
        self.unsettled += cost;
        self.recent += cost;
        Draw { cost, taken_then: self.taken }
    }

    /// Replaces an attempt's estimate with what it `used`, if that is known.
    pub(super) fn settle(&mut self, draw: Draw, estimate: Usage, used: Option<Usage>) {
        let (estimated, used) = (self.amount(estimate), used.map(|used| self.amount(used)));
        if estimated > 0.0 && used != Some(0.0) {
            let share = used.map_or(1.0, |used| used / estimated);
            self.accuracy =
                Some(self.accuracy.map_or(share, |usual| usual + (share - usual) / 8.0));
        }
        self.give_back(draw, used.map_or(0.0, |used| draw.cost - used));
    }

    /// For an attempt that was never sent.
    pub(super) fn refund(&mut self, draw: Draw) {
        self.taken -= draw.cost;
        self.give_back(draw, draw.cost);
    }

    fn give_back(&mut self, draw: Draw, amount: f64) {
        self.unsettled = (self.unsettled - draw.cost).max(0.0);
        self.recent -= amount;
        self.bucket.iter_mut().for_each(|bucket| bucket.add(amount));
    }

    /// Takes in what the response to an attempt says, which was true when that was `sent`.
    pub(super) fn learn(&mut self, told: RateLimit, draw: Draw, sent: Instant, now: Instant) {
        if self.configured.is_some()
            || told.counted != self.counted
            || self.learnt_from > Some(sent)
        {
            return;
        }
        let (capacity, per_second) =
            (told.limit as f64, told.per_second(self.bucket.map(|it| it.per_second)));
        let refilled = told.remaining as f64 + (now - sent).as_secs_f64() * per_second;
        let since = (self.taken - draw.taken_then).max(0.0);
        // The true level is between these, by how much of the refill ran over in the meantime.
        let (least, most) = (refilled.min(capacity) - since, (refilled - since).min(capacity));
        let level = self.bucket.map_or(most, |bucket| bucket.level.max(least).min(most));
        // What was sent beyond the limit was rejected, and took nothing.
        self.bucket = Some(Bucket { capacity, per_second, level: level.max(0.0), at: now });
        self.learnt_from = Some(sent);
    }
}
