use std::time::Duration;

use super::Backoff;
use super::allowance::Share;
use crate::failure::{Category, Kind, Kinds};
use crate::setting::{InvalidSetting, require};

/// Which failures to retry, how often, and how long to wait.
///
/// ```
/// use std::time::Duration;
/// use tower_belay::retry::Backoff;
/// use tower_belay::{Kind, RetryPolicy};
///
/// let policy = RetryPolicy::builder()
///     .backoff(Backoff::exponential(Duration::from_millis(200), Duration::from_secs(5)))
///     .attempts_for(Kind::RateLimited, 6)
///     .attempts_for(Kind::Timeout, 1) // never retried
///     .attempts_for(Kind::Unknown, 2) // retried, against the default
///     .build()?;
/// # Ok::<(), tower_belay::InvalidSetting>(())
/// ```
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    pub(super) attempts: Option<u32>,
    backoff: Backoff,
    attempts_by_kind: Vec<(Kinds, u32)>,
    backoff_by_kind: Vec<(Kinds, Backoff)>,
    pub(super) max_wait: Option<Duration>,
    pub(super) max_wait_with_backup: Option<Duration>,
    pub(super) share: Option<Share>,
    pub(super) seed: Option<u64>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            attempts: None,
            backoff: Backoff::default(),
            attempts_by_kind: Vec::new(),
            backoff_by_kind: Vec::new(),
            max_wait: None,
            max_wait_with_backup: None,
            share: Some(Share { percent: 20, reserve: 10 }),
            seed: None,
        }
    }
}

impl RetryPolicy {
    /// Starts from the defaults.
    pub fn builder() -> RetryPolicyBuilder {
        RetryPolicyBuilder(Self::default())
    }

    /// One attempt, and no retries.
    pub fn never() -> Self {
        Self { attempts: Some(1), ..Self::default() }
    }

    /// The longest that one call can wait between its attempts, if no server gives a hint.
    pub fn longest_backoff(&self) -> Duration {
        let total = |kind: &Kind| {
            let waits = (0..self.attempts(*kind) - 1).scan(Duration::ZERO, |previous, retries| {
                *previous = self.backoff(*kind).wait(retries, *previous, 1.0);
                Some(*previous)
            });
            waits.fold(Duration::ZERO, Duration::saturating_add)
        };
        Kind::ALL.iter().map(total).max().unwrap_or_default()
    }

    pub(super) fn attempts(&self, kind: Kind) -> u32 {
        let by_default =
            if kind.category() == Category::Transient { self.attempts.unwrap_or(3) } else { 1 };
        kind.latest_rule(&self.attempts_by_kind).unwrap_or(by_default)
    }

    /// Whether the user has said how many attempts such a failure gets.
    pub(super) fn sets_attempts(&self, kind: Kind) -> bool {
        self.attempts.or(kind.latest_rule(&self.attempts_by_kind)).is_some()
    }

    pub(super) fn longest_hint(&self) -> Duration {
        self.max_wait.unwrap_or(Duration::from_secs(60))
    }

    pub(super) fn wait_with_backup(&self) -> Duration {
        self.max_wait_with_backup.unwrap_or(Duration::from_secs(3))
    }

    pub(super) fn backoff(&self, kind: Kind) -> Backoff {
        kind.latest_rule(&self.backoff_by_kind).unwrap_or(self.backoff)
    }
}

/// Builds a [`RetryPolicy`]. Where two rules cover a kind, the later one wins.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryPolicyBuilder(RetryPolicy);

impl RetryPolicyBuilder {
    /// Attempts at a transient failure, counting the first.
    ///
    /// Default: 3, and over an [adaptive breaker](crate::breaker#the-adaptive-breaker) more where it
    /// finds that the call is not at fault. A number that you give counts failures in an outage too.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.0.attempts = Some(attempts);
        self
    }

    /// Attempts when the latest failure is one of `kinds`, transient or not. 1 means no retry.
    pub fn attempts_for(mut self, kinds: impl Into<Kinds>, attempts: u32) -> Self {
        self.0.attempts_by_kind.push((kinds.into(), attempts));
        self
    }

    /// The waits between attempts. Default: 1 s doubling to 30 s, with full jitter.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.0.backoff = backoff;
        self
    }

    /// The waits after failures of `kinds`.
    pub fn backoff_for(mut self, kinds: impl Into<Kinds>, backoff: Backoff) -> Self {
        self.0.backoff_by_kind.push((kinds.into(), backoff));
        self
    }

    /// The longest hint to obey. A longer one ends retrying at once. Default: 60 s.
    ///
    /// If you set it, it also bounds the wait for a backend that is down or has no room.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.0.max_wait = Some(max_wait);
        self
    }

    /// The longest that a call waits in all, over its backoffs and a backend's pauses, while a
    /// fallback has another backend that could answer. Default: 3 s.
    pub fn max_wait_with_backup(mut self, max_wait: Duration) -> Self {
        self.0.max_wait_with_backup = Some(max_wait);
        self
    }

    /// Bounds retries to `percent` of calls, plus a `reserve`. Calls refill the reserve, and so do
    /// ten seconds without them, so that a quiet tool can still retry. Default: 20 and 10.
    pub fn allowance(mut self, percent: u32, reserve: u32) -> Self {
        self.0.share = Some(Share { percent, reserve });
        self
    }

    /// Lets every call use all its attempts, however many others are failing.
    pub fn unlimited_allowance(mut self) -> Self {
        self.0.share = None;
        self
    }

    /// Draws the jitter from `seed`, so that a test on the paused clock waits the same each time.
    /// Leave it unset in production, or every process would return at the same moments.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.seed = Some(seed);
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<RetryPolicy, InvalidSetting> {
        let policy = self.0;
        for kind in Kind::ALL {
            let Backoff { first, cap, .. } = policy.backoff(*kind);
            let attempts = policy.attempts(*kind);
            require(attempts >= 1, "attempts", "must be at least 1, as the first try counts")?;
            require(first <= cap, "backoff", "the first wait must not be longer than the cap")?;
        }
        let reserve = policy.share.is_none_or(|share| share.reserve >= 1);
        require(reserve, "allowance", "the reserve must be at least 1, or nothing is retried")?;
        Ok(policy)
    }
}
