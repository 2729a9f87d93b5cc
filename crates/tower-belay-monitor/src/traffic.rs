//! A tool's recent calls, in fixed memory.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

pub(crate) const PERIOD: Duration = Duration::from_secs(15);
pub(crate) const PERIODS: usize = 60;

/// The calls of one period.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CallCounts {
    /// Answered by the primary.
    pub primary: u64,
    /// Answered by a backup.
    pub fallback: u64,
    /// Failed, or given a default.
    pub failed: u64,
    #[serde(skip)]
    pub(crate) first_tries: u64,
    #[serde(skip)]
    pub(crate) first_tries_failed: u64,
}

impl CallCounts {
    pub(crate) fn calls(&self) -> u64 {
        self.primary + self.fallback + self.failed
    }
}

pub(crate) struct Traffic {
    /// Oldest first.
    periods: VecDeque<CallCounts>,
    latest_began: Instant,
}

impl Traffic {
    pub(crate) fn new(now: Instant) -> Self {
        Self { periods: vec![CallCounts::default(); PERIODS].into(), latest_began: now }
    }

    pub(crate) fn at(&mut self, now: Instant) -> &mut CallCounts {
        let passed = (now - self.latest_began).as_secs() / PERIOD.as_secs();
        if passed > 0 {
            self.latest_began += Duration::from_secs(passed * PERIOD.as_secs());
            self.periods.drain(..PERIODS.min(passed as usize));
            self.periods.resize(PERIODS, CallCounts::default());
        }
        &mut self.periods[PERIODS - 1]
    }

    /// Takes back the latest answer by the primary, or else by a backup, as its stream has failed.
    pub(crate) fn count_as_failed(&mut self, by_primary: bool, now: Instant) {
        self.at(now).failed += 1;
        let periods = self.periods.iter_mut().rev();
        let mut answers =
            periods.map(|it| if by_primary { &mut it.primary } else { &mut it.fallback });
        answers.find(|count| **count > 0).into_iter().for_each(|count| *count -= 1);
    }

    /// For a stream that was cut, and whose continuation has been counted as a call.
    pub(crate) fn take_back_failure(&mut self) {
        self.periods.iter_mut().rfind(|it| it.failed > 0).into_iter().for_each(|it| it.failed -= 1);
    }

    pub(crate) fn periods(&mut self, now: Instant) -> Vec<CallCounts> {
        self.at(now);
        self.periods.iter().copied().collect()
    }
}

/// The share of first tries that failed, and the share of calls that did.
pub(crate) fn failure_rates(periods: &[CallCounts]) -> (Option<f64>, Option<f64>) {
    let rate = |part: fn(&CallCounts) -> u64, whole: fn(&CallCounts) -> u64| {
        let [part, whole] = [part, whole].map(|count| periods.iter().map(count).sum::<u64>());
        (whole > 0).then(|| part as f64 / whole as f64)
    };
    (rate(|it| it.first_tries_failed, |it| it.first_tries), rate(|it| it.failed, CallCounts::calls))
}
