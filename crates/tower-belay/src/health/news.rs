//! What breakers in different processes tell each other.

use std::time::Duration;

use tokio::time::Instant;

use super::{BreakerHandle, State};

/// What a breaker has found out for itself since it was last [asked](BreakerHandle::take_changes).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BreakerChanges {
    /// Its own calls have opened it, and this much of the cooldown is left.
    pub opened: Option<Duration>,
    /// A retry hint has paused it, and this much of the pause is left.
    pub paused: Option<Duration>,
    /// Its own probes have closed it.
    pub closed: bool,
    /// It is half-open.
    pub probing: bool,
    /// It has turned a call away, so it has traffic to probe with.
    pub turned_away: bool,
}

/// The same, as the record keeps it.
#[derive(Debug, Default)]
pub(super) struct Unreported {
    pub(super) opened: bool,
    pub(super) paused_until: Option<Instant>,
    pub(super) closed: bool,
    pub(super) turned_away: bool,
}

impl BreakerHandle {
    /// Takes the news for other processes. Advice that it was given is never news.
    pub fn take_changes(&self) -> BreakerChanges {
        let (news, state) =
            self.circuit().update(|it| (std::mem::take(&mut it.unreported), it.state()));
        let left = |until: Instant| until - Instant::now();
        BreakerChanges {
            opened: news.opened.then(|| self.retry_after().unwrap_or_default()),
            paused: news.paused_until.map(left),
            closed: news.closed,
            probing: state == State::HalfOpen,
            turned_away: news.turned_away,
        }
    }

    /// Opens the breaker on somebody else's word, with its next probe after `wait`. If it is open
    /// already, that replaces its cooldown. A forced breaker stays forced. An adaptive one still
    /// goes by its own evidence for calls that have no backup.
    pub fn open_for(&self, wait: Duration) {
        self.change(None, |record, now| record.open_for(wait, now, &self.shared.policy));
    }

    /// Pauses the backend on somebody else's word, as a retry hint does.
    pub fn pause_for(&self, wait: Duration) {
        self.change(None, |record, now| record.pause_for(wait, now, &self.shared.policy));
    }
}
