//! Decides how fast new input is taken while items fail. It is told the time.
//!
//! A breaker refuses items at once, so an outage would otherwise use up more of them than it would
//! have cost with no breaker.

use std::time::Duration;

use tokio::time::Instant;
use tower_belay::{Failure, Kind};

use super::pass::was_sent;
use super::waiting::{OUTAGE, Trouble};
use crate::Status;
use crate::checkpoint::Ending;
use crate::status::causes;

/// In an outage, new input is taken this slowly, so that a breaker has time to make up its mind.
const IN_AN_OUTAGE: Duration = Duration::from_millis(250);
/// The longest gap while items end in doubt. Each of those is work for a person.
const IN_DOUBT: Duration = Duration::from_secs(5);

/// A *gap* is an item's time, divided by how many items run at once.
#[derive(Default)]
pub(super) struct Pace {
    /// How much longer doubts may slow the batch. Runs of bad items would otherwise do so without end.
    patience: Duration,
    last_input: Option<Instant>,
    /// The usual gap of items that are answered.
    answers: Option<Duration>,
    /// The shortest gap of a failed attempt since the last answer.
    failures: Option<Duration>,
    /// A breaker refused the latest item to end.
    is_refused: bool,
    /// Items in doubt since the last answer, and the time of the first.
    doubts: Option<(usize, Instant)>,
}

impl Pace {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, ..Self::default() }
    }

    pub(super) fn note<T>(&mut self, ending: &Ending<T>, gap: Duration, now: Instant) {
        let status = Status::of(ending);
        if status.is_answered() {
            self.patience = self.patience.saturating_sub(self.slowed_for().unwrap_or_default());
            self.answers = Some(self.answers.map_or(gap, |it| (it * 7 + gap) / 8));
            (self.failures, self.doubts, self.is_refused) = (None, None, false);
            return;
        }
        if status == Status::InDoubt {
            self.doubts.get_or_insert((0, now)).0 += 1;
        }
        let causes = causes(ending);
        self.is_refused = causes.iter().any(|it| it.kind() == Kind::CircuitOpen);
        let sent = causes.into_iter().filter(|it| was_sent(it));
        if let Some(gap) = gap.checked_div(sent.map(Failure::attempts).sum()) {
            self.failures = Some(self.failures.map_or(gap, |it| it.min(gap)));
        }
    }

    /// How long items had been ending in doubt at the latest input, if enough have to slow the batch.
    fn slowed_for(&self) -> Option<Duration> {
        let (_, since) = self.doubts.filter(|(count, _)| *count >= OUTAGE)?;
        Some(self.last_input? - since)
    }

    pub(super) fn took_input(&mut self, now: Instant) {
        self.last_input = Some(now);
    }

    /// When new input may next be taken, if not now.
    pub(super) fn input_due(&self, trouble: Trouble, now: Instant) -> Option<Instant> {
        let last = self.last_input?;
        let unprotected = self.answers.max(self.failures).unwrap_or_default();
        let gap = match trouble {
            // Nothing waits for a bad key, but it may yet be mended.
            Trouble::Slight => self.failures.filter(|_| self.is_refused).unwrap_or_default(),
            Trouble::Outage => unprotected.max(IN_AN_OUTAGE),
            Trouble::Lasting => unprotected,
        };
        let for_doubts = self
            .slowed_for()
            .filter(|it| *it < self.patience)
            .map(|it| (it / 4).clamp(IN_AN_OUTAGE, IN_DOUBT));
        Some(last + gap.max(for_doubts.unwrap_or_default())).filter(|due| now < *due)
    }
}
