use std::time::Duration;

use crate::setting::{InvalidSetting, require};

/// A backend's limits. The default has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdmissionPolicy {
    pub(super) max_concurrent: Option<u32>,
    pub(super) requests_per_minute: Option<u64>,
    pub(super) tokens_per_minute: Option<u64>,
    pub(super) counts_cache_reads: bool,
    pub(super) max_queue: usize,
    pub(super) max_queue_wait: Duration,
}

impl Default for AdmissionPolicy {
    fn default() -> Self {
        Self {
            max_concurrent: None,
            requests_per_minute: None,
            tokens_per_minute: None,
            counts_cache_reads: true,
            max_queue: 10_000,
            max_queue_wait: Duration::from_secs(120),
        }
    }
}

impl AdmissionPolicy {
    /// Starts with no limits.
    pub fn builder() -> AdmissionPolicyBuilder {
        AdmissionPolicyBuilder(Self::default())
    }
}

/// Builds an [`AdmissionPolicy`].
#[derive(Clone, Debug)]
#[must_use]
pub struct AdmissionPolicyBuilder(AdmissionPolicy);

impl AdmissionPolicyBuilder {
    /// Limits the attempts in flight. A stream counts until it ends.
    pub fn max_concurrent(self, attempts: u32) -> Self {
        Self(AdmissionPolicy { max_concurrent: Some(attempts), ..self.0 })
    }

    /// Limits the rate of attempts.
    pub fn requests_per_minute(self, requests: u64) -> Self {
        Self(AdmissionPolicy { requests_per_minute: Some(requests), ..self.0 })
    }

    /// Limits the rate of tokens, in and out. It needs a [`Meter`](crate::Meter) of tokens.
    pub fn tokens_per_minute(self, tokens: u64) -> Self {
        Self(AdmissionPolicy { tokens_per_minute: Some(tokens), ..self.0 })
    }

    /// Says whether input that is read from the provider's cache counts towards the rate of tokens.
    /// Anthropic leaves it out. Default: it counts.
    pub fn count_cache_reads(self, counts_cache_reads: bool) -> Self {
        Self(AdmissionPolicy { counts_cache_reads, ..self.0 })
    }

    /// How many calls may wait. With 0, a call that finds no room fails at once. Default: 10,000.
    pub fn max_queue(self, max_queue: usize) -> Self {
        Self(AdmissionPolicy { max_queue, ..self.0 })
    }

    /// How long a call may wait in the queue. Default: 120 s.
    pub fn max_queue_wait(self, max_queue_wait: Duration) -> Self {
        Self(AdmissionPolicy { max_queue_wait, ..self.0 })
    }

    /// Checks the settings.
    pub fn build(self) -> Result<AdmissionPolicy, InvalidSetting> {
        const WHY: &str = "must be more than zero; leave it unset for no limit";
        require(self.0.max_concurrent != Some(0), "max_concurrent", WHY)?;
        require(self.0.requests_per_minute != Some(0), "requests_per_minute", WHY)?;
        require(self.0.tokens_per_minute != Some(0), "tokens_per_minute", WHY)?;
        Ok(self.0)
    }
}
