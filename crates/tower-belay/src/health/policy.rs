use std::time::Duration;

use super::evidence::WIDEST_WINDOW;
use crate::failure::{Category, Failure, Kind, Kinds};
use crate::setting::{InvalidSetting, require};

/// What a failure says about a backend's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The backend is well.
    Success,
    /// Nothing either way. It neither extends nor ends a streak.
    Neutral,
    /// Counts towards the failure rate, but not towards failures in a row.
    Throttled,
    /// Counts towards both.
    Failure,
    /// Opens the breaker at once.
    OpenNow,
}

/// When a breaker opens, and how it closes again.
///
/// ```
/// use std::time::Duration;
/// use tower_belay::breaker::Verdict;
/// use tower_belay::{BreakerPolicy, Kind};
///
/// let policy = BreakerPolicy::builder()
///     .failures_in_a_row(3)
///     .cooldown(Duration::from_secs(60))
///     .verdict(Kind::Timeout, Verdict::Neutral) // slow is not broken, here
///     .build()?;
/// # Ok::<(), tower_belay::InvalidSetting>(())
/// ```
#[derive(Clone, Debug)]
pub struct BreakerPolicy {
    pub(crate) adaptive: bool,
    pub(crate) is_model: bool,
    pub(crate) rivals: Option<bool>,
    pub(super) max_outage_wait: Option<Duration>,
    pub(crate) failures_in_a_row: u32,
    pub(super) failures_in_window: u32,
    pub(super) window: u32,
    cooldown: Option<Duration>,
    pub(super) max_cooldown: Option<Duration>,
    pub(super) successes_to_close: u32,
    pub(crate) probe_timeout: Option<Duration>,
    pub(super) max_pause: Duration,
    verdicts: Vec<(Kinds, Verdict)>,
}

impl Default for BreakerPolicy {
    fn default() -> Self {
        Self {
            adaptive: false,
            is_model: false,
            rivals: None,
            max_outage_wait: None,
            failures_in_a_row: 5,
            failures_in_window: 16,
            window: 32,
            cooldown: None,
            max_cooldown: None,
            successes_to_close: 2,
            probe_timeout: None,
            max_pause: Duration::from_secs(5 * 60),
            verdicts: Vec::new(),
        }
    }
}

impl BreakerPolicy {
    /// Starts from the defaults.
    pub fn builder() -> BreakerPolicyBuilder {
        BreakerPolicyBuilder(Self::default())
    }

    /// The standard stack's.
    pub(crate) fn adaptive() -> Self {
        Self { adaptive: true, ..Self::default() }
    }

    /// Puts a rule beneath the user's own, so that theirs still win.
    pub(crate) fn by_default(mut self, kinds: impl Into<Kinds>, verdict: Verdict) -> Self {
        self.verdicts.insert(0, (kinds.into(), verdict));
        self
    }

    pub(super) fn verdict(&self, failure: &Failure) -> Verdict {
        let kind = failure.kind();
        let own = kind.latest_rule(&self.verdicts).unwrap_or(match (kind, kind.category()) {
            (Kind::RateLimited, _) => Verdict::Throttled,
            (_, Category::Transient | Category::Unknown) => Verdict::Failure,
            _ => Verdict::Neutral,
        });
        // A nested stack's dead key or open breaker is not ours: to us it is one failed call.
        match (failure.facts().blamed, own) {
            (_, Verdict::OpenNow) if failure.facts().only_this_request => Verdict::Neutral,
            (_, Verdict::Failure) if failure.facts().only_this_request && self.adaptive => {
                Verdict::Neutral
            }
            (Some(_), Verdict::OpenNow) => Verdict::Failure,
            (Some(true), Verdict::Neutral) if kind.latest_rule(&self.verdicts).is_none() => {
                Verdict::Failure
            }
            _ => own,
        }
    }

    /// The cooldown after `failed_probes` probes in a row have failed.
    pub(super) fn cooldown_after(&self, failed_probes: u32) -> Duration {
        let doubled = self.first_cooldown().saturating_mul(2u32.saturating_pow(failed_probes));
        doubled.min(self.longest_cooldown())
    }

    pub(crate) fn first_cooldown(&self) -> Duration {
        self.cooldown.unwrap_or(Duration::from_secs(if self.adaptive { 15 } else { 30 }))
    }

    pub(super) fn longest_cooldown(&self) -> Duration {
        self.max_cooldown.unwrap_or(self.first_cooldown())
    }

    pub(super) fn probe_timeout(&self) -> Duration {
        self.probe_timeout.unwrap_or(Duration::from_secs(60))
    }

    pub(super) fn has_rivals(&self) -> bool {
        self.adaptive && self.rivals.unwrap_or(self.is_model)
    }

    pub(super) fn outage_wait(&self) -> Duration {
        self.max_outage_wait.unwrap_or(Duration::from_secs(if self.is_model { 60 } else { 5 }))
    }
}

/// Builds a [`BreakerPolicy`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BreakerPolicyBuilder(BreakerPolicy);

impl BreakerPolicyBuilder {
    /// Makes it an [adaptive breaker](crate::breaker#the-adaptive-breaker), like the standard stack's own.
    ///
    /// `failures_in_a_row` and `failure_rate` then count calls, and the second applies only to those
    /// that have a backup. `cooldown` is the longest time between probes, and is 15 s by default.
    pub fn adaptive(mut self) -> Self {
        self.0.adaptive = true;
        self
    }

    /// Gives an adaptive breaker the defaults for a model: rivals, a longer wait in an outage, and
    /// two more attempts after quick failures. [`Stack::llm`](crate::Stack::llm) sets this.
    pub fn model(mut self) -> Self {
        self.0.is_model = true;
        self
    }

    /// Whether an adaptive breaker has the retry or fallback above it start a rival for an overdue,
    /// repeatable attempt. Default: only for a model.
    pub fn rivals(mut self, rivals: bool) -> Self {
        self.0.rivals = Some(rivals);
        self
    }

    /// For how long into an outage an adaptive breaker holds calls that have nowhere else to go.
    /// Default: 5 s, and for a model 1 minute, or 5 if the call has a deadline that allows.
    pub fn max_outage_wait(mut self, wait: Duration) -> Self {
        self.0.max_outage_wait = Some(wait);
        self
    }

    /// Opens after this many failures with no success between. Default: 5.
    pub fn failures_in_a_row(mut self, failures: u32) -> Self {
        self.0.failures_in_a_row = failures;
        self
    }

    /// Also opens when `failures` of the last `window` attempts failed. Default: 16 of 32.
    pub fn failure_rate(mut self, failures: u32, window: u32) -> Self {
        (self.0.failures_in_window, self.0.window) = (failures, window);
        self
    }

    /// How long it stays open before a probe. Default: 30 s.
    pub fn cooldown(mut self, cooldown: Duration) -> Self {
        self.0.cooldown = Some(cooldown);
        self
    }

    /// Doubles the cooldown after each failed probe, up to this. Default: it does not grow.
    pub fn max_cooldown(mut self, max_cooldown: Duration) -> Self {
        self.0.max_cooldown = Some(max_cooldown);
        self
    }

    /// How many probes in a row must succeed to close it. Default: 2.
    pub fn successes_to_close(mut self, successes: u32) -> Self {
        self.0.successes_to_close = successes;
        self
    }

    /// How long a silent probe keeps the next one out. Default: the cooldown, or in the standard
    /// stack the attempt's timeout if that is longer. For an adaptive breaker it is 60 s, and holds
    /// only for calls that have somewhere else to go.
    pub fn probe_timeout(mut self, timeout: Duration) -> Self {
        self.0.probe_timeout = Some(timeout);
        self
    }

    /// The longest that a retry hint pauses the backend. Zero turns pauses off, and pacing after
    /// 429s too. Default: 5 minutes.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.0.max_pause = max_pause;
        self
    }

    /// Overrides what failures of `kinds` mean. Where two rules cover a kind, the later one wins.
    pub fn verdict(mut self, kinds: impl Into<Kinds>, verdict: Verdict) -> Self {
        self.0.verdicts.push((kinds.into(), verdict));
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<BreakerPolicy, InvalidSetting> {
        let it = self.0;
        let rate = (1..=it.window).contains(&it.failures_in_window) && it.window <= WIDEST_WINDOW;
        let grows = it.max_cooldown.is_none_or(|max| max >= it.first_cooldown());
        require(it.failures_in_a_row >= 1, "failures_in_a_row", "must be at least 1")?;
        require(rate, "failure_rate", "needs 1 <= failures <= window <= 128")?;
        require(!it.first_cooldown().is_zero(), "cooldown", "must be longer than zero")?;
        require(grows, "max_cooldown", "must not be shorter than the cooldown")?;
        require(it.successes_to_close >= 1, "successes_to_close", "must be at least 1")?;
        require(
            it.probe_timeout != Some(Duration::ZERO),
            "probe_timeout",
            "must be longer than zero",
        )?;
        Ok(it)
    }
}
