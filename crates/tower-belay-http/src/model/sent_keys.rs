//! Remembers which backend may have acted on an idempotency key.

use std::sync::Mutex;
use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use super::records::digest;
use crate::wire::lock;

/// Few backends remember a key for longer.
pub(crate) const KEY_LASTS: Duration = Duration::from_hours(24);
const MOST_KEYS: usize = 100_000;

/// One key at one backend.
pub(crate) type Place = [u8; 16];

pub(crate) fn place_of(key: &[u8], backend: &str) -> Place {
    digest(&[&backend.len().to_be_bytes(), backend.as_bytes(), key])
}

pub(crate) struct SentKeys(Mutex<LruCache<Place, Sent>>);

struct Sent {
    /// Those that are under way, and those that may have had their effect.
    calls: u64,
    latest: Instant,
}

impl Default for SentKeys {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MOST_KEYS)))
    }
}

impl SentKeys {
    /// The position of the one among `places` that may have acted.
    pub(crate) fn home(&self, places: &[Place]) -> Option<usize> {
        home(&lock(&self.0), places)
    }

    /// Counts a call to `places[at]`, unless one of the others may have acted.
    pub(crate) fn claim(&self, places: &[Place], at: usize) -> bool {
        let mut sent = lock(&self.0);
        let calls = match home(&sent, places) {
            Some(home) if home != at => return false,
            Some(_) => sent.peek(&places[at]).map_or(0, |it| it.calls),
            None => 0,
        };
        sent.insert(places[at], Sent { calls: calls + 1, latest: Instant::now() });
        true
    }

    /// Takes back a call that had no effect, and says whether it was the only one.
    pub(crate) fn withdraw(&self, place: Place) -> bool {
        let mut sent = lock(&self.0);
        let left = sent.get_mut(&place).map(|it| {
            it.calls = it.calls.saturating_sub(1);
            it.calls
        });
        left == Some(0) && sent.remove(&place).is_some()
    }
}

fn home(sent: &LruCache<Place, Sent>, places: &[Place]) -> Option<usize> {
    places.iter().position(|it| sent.peek(it).is_some_and(|it| it.latest.elapsed() < KEY_LASTS))
}
