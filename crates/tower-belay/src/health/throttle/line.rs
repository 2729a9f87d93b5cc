//! The calls that wait for a throttled backend.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::util::after;

const SHORTEST_OVERLOAD: Duration = Duration::from_secs(10);

/// First come, first served, for as long as everybody is served. Once calls are being lost anyway,
/// the newest go first: they have the most time left, and need not all wait for as long as they can.
#[derive(Debug, Default)]
pub(super) struct Line {
    waiting: BTreeMap<u64, Waker>,
    joined: u64,
    overloaded_until: Option<Instant>,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn has_been_used(&self) -> bool {
        self.joined > 0
    }

    pub(super) fn is_oldest(&self, place: u64) -> bool {
        self.waiting.first_key_value().is_some_and(|(oldest, _)| *oldest == place)
    }

    pub(super) fn join(&mut self) -> u64 {
        self.joined += 1;
        self.waiting.insert(self.joined, Waker::noop().clone());
        self.joined
    }

    /// Whether `place` is still in the line. If so, `waker` hears of its turn.
    pub(super) fn wait(&mut self, place: u64, waker: &Waker) -> bool {
        self.waiting.get_mut(&place).map(|known| known.clone_from(waker)).is_some()
    }

    pub(super) fn release_one(&mut self, now: Instant) -> bool {
        let next = match self.overloaded_until {
            Some(until) if now < until => self.waiting.last_key_value(),
            _ => self.waiting.first_key_value(),
        };
        next.map(|(place, _)| *place)
            .and_then(|place| self.remove(place))
            .map(Waker::wake)
            .is_some()
    }

    pub(super) fn release_all(&mut self) {
        std::mem::take(&mut self.waiting).into_values().for_each(Waker::wake);
    }

    pub(super) fn give_up(&mut self, place: u64, waited: Duration, now: Instant) {
        if self.remove(place).is_some() {
            self.note_loss(waited, now);
        }
    }

    pub(super) fn note_loss(&mut self, waited: Duration, now: Instant) {
        let until = (!self.is_empty()).then(|| after(now, waited.max(SHORTEST_OVERLOAD)));
        self.overloaded_until = self.overloaded_until.max(until);
    }

    /// The oldest keeps time for the line, so it hands that on when it goes.
    fn remove(&mut self, place: u64) -> Option<Waker> {
        let was_oldest = self.is_oldest(place);
        let waker = self.waiting.remove(&place)?;
        self.waiting
            .values()
            .next()
            .filter(|_| was_oldest)
            .into_iter()
            .for_each(Waker::wake_by_ref);
        Some(waker)
    }
}
