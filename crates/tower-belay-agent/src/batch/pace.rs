//! Decides how fast new input is taken while items fail. It is told the time.
//!
//! A breaker refuses items at once, so an outage would otherwise use up more of them than it would
//! have cost with no breaker.

use std::time::Duration;

use tokio::time::Instant;

use super::waiting::{OUTAGE, Trouble};

/// In an outage, new input is taken this slowly, so that a breaker has time to make up its mind.
const IN_AN_OUTAGE: Duration = Duration::from_millis(250);
/// The longest gap while items end in doubt. Each of those is work for a person.
const IN_DOUBT: Duration = Duration::from_secs(5);

/// A *gap* is an item's time, divided by how many items run at once.
#[derive(Default)]
pub(super) struct Pace {
    patience: Duration,
    last_input: Option<Instant>,
    /// The usual gap of items that are answered.
    answers: Option<Duration>,
    /// The shortest gap of a failed attempt since the last answer.
    failures: Option<Duration>,
    /// Items in doubt since the last answer, and the time of the first.
    doubts: Option<(usize, Instant)>,
}

impl Pace {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, ..Self::default() }
    }

    pub(super) fn answered(&mut self, gap: Duration) {
        self.answers = Some(self.answers.map_or(gap, |it| (it * 7 + gap) / 8));
        (self.failures, self.doubts) = (None, None);
    }

    pub(super) fn failed(&mut self, gap: Duration) {
        self.failures = Some(self.failures.map_or(gap, |it| it.min(gap)));
    }

    pub(super) fn doubted(&mut self, now: Instant) {
        self.doubts.get_or_insert((0, now)).0 += 1;
    }

    pub(super) fn took_input(&mut self, now: Instant) {
        self.last_input = Some(now);
    }

    /// When new input may next be taken, if not now.
    pub(super) fn input_due(&self, trouble: Trouble, now: Instant) -> Option<Instant> {
        let last = self.last_input?;
        let unprotected = self.answers.max(self.failures).unwrap_or_default();
        let gap = match trouble {
            Trouble::Slight => Duration::ZERO,
            Trouble::Outage => unprotected.max(IN_AN_OUTAGE),
            Trouble::Lasting => unprotected,
        };
        let doubted =
            self.doubts.filter(|(count, _)| *count >= OUTAGE).map(|(_, since)| last - since);
        let for_doubts = doubted
            .filter(|it| *it < self.patience)
            .map(|it| (it / 4).clamp(IN_AN_OUTAGE, IN_DOUBT));
        Some(last + gap.max(for_doubts.unwrap_or_default())).filter(|due| now < *due)
    }
}
