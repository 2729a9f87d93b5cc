use std::sync::Arc;
use std::time::Duration;

use tower_belay::{Effect, InvalidSetting, RetryPolicy};

use crate::board::Thresholds;
use crate::monitor::Settings;
use crate::{Monitor, Receiver};

/// Builds a [`Monitor`].
#[must_use]
pub struct MonitorBuilder(Settings);

impl Monitor {
    /// Starts from the defaults.
    pub fn builder() -> MonitorBuilder {
        MonitorBuilder(Settings::default())
    }
}

impl MonitorBuilder {
    /// Adds somewhere to send alerts. With none, they are only logged.
    pub fn receiver(mut self, receiver: impl Receiver) -> Self {
        self.0.receivers.push(Arc::new(receiver));
        self
    }

    /// How posts are retried. Default: 6 attempts, as [`Effect::Once`], so that a post that may have
    /// arrived is not sent again. Use `Repeatable` if you prefer a duplicate to a loss.
    pub fn delivery(self, effect: Effect, retry: RetryPolicy) -> Self {
        Self(Settings { effect, retry, ..self.0 })
    }

    /// Alerts when more than `share` of a tool's last 20 calls have fallen back, for as long as
    /// `lasting`. Default: 0.2 for 5 minutes.
    pub fn fallback_alert(mut self, share: f64, lasting: Duration) -> Self {
        (self.0.thresholds.fallback_share, self.0.thresholds.fallback_for) = (share, lasting);
        self
    }

    /// Alerts when a [watched](Monitor::watch) budget has spent `share` of a limit. Default: 0.8.
    pub fn budget_alert(mut self, share: f64) -> Self {
        self.0.thresholds.budget_share = share;
        self
    }

    /// How many of your prices' units make one of your currency, for the page and for alerts. Default: 1.
    pub fn money_unit(self, units: u64) -> Self {
        Self(Settings { money_unit: units, ..self.0 })
    }

    /// How often to remind of an incident that lasts. Default: an hour.
    pub fn remind_every(self, remind_every: Duration) -> Self {
        Self(Settings { remind_every, ..self.0 })
    }

    /// How long things must stay well before a recovery is announced. Trouble that comes back
    /// sooner is the same incident. Default: a minute.
    pub fn settle(self, settle: Duration) -> Self {
        Self(Settings { settle, ..self.0 })
    }

    /// How often to log the counts of repeated failures. Default: an hour.
    pub fn digest_every(self, digest_every: Duration) -> Self {
        Self(Settings { digest_every, ..self.0 })
    }

    /// Keeps metrics in a recorder of the monitor's own, for [`Monitor::metrics`]. Without this they
    /// go to the `metrics` facade's recorder, which must be installed before the first call.
    #[cfg(feature = "prometheus")]
    pub fn prometheus(self) -> Self {
        Self(Settings { prometheus: true, ..self.0 })
    }

    /// Checks the settings, and starts the monitor's tasks. They end when it is dropped.
    pub fn start(self) -> Result<Monitor, InvalidSetting> {
        let Thresholds { fallback_share, budget_share, .. } = self.0.thresholds;
        let rules = [
            (
                (0.0..=1.0).contains(&fallback_share),
                "fallback_alert",
                "the share must be from 0 to 1",
            ),
            (
                budget_share > 0.0 && budget_share <= 1.0,
                "budget_alert",
                "must be above 0, and at most 1",
            ),
            (self.0.money_unit > 0, "money_unit", "must be at least 1"),
            (!self.0.remind_every.is_zero(), "remind_every", "must be longer than zero"),
            (!self.0.digest_every.is_zero(), "digest_every", "must be longer than zero"),
            (
                tokio::runtime::Handle::try_current().is_ok(),
                "start",
                "must be called inside a tokio runtime",
            ),
        ];
        match rules.into_iter().find(|(holds, ..)| !holds) {
            Some((_, setting, reason)) => Err(InvalidSetting::new(setting, reason)),
            None => Ok(Monitor::start(self.0)),
        }
    }
}

impl std::fmt::Debug for MonitorBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MonitorBuilder").finish_non_exhaustive()
    }
}
