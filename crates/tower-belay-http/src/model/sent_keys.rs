//! Remembers which backend may have acted on an idempotency key.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use crate::wire::lock;

/// Few backends remember a key for longer.
pub(crate) const KEY_LASTS: Duration = Duration::from_hours(24);
const MOST_KEYS: usize = 100_000;

pub(crate) type Key = [u8; 16];

/// A backend, in terms that outlast a change of its name or of its credentials.
#[derive(Debug, PartialEq)]
pub(crate) struct Site {
    pub(crate) name: String,
    /// A digest of its URL.
    pub(crate) url: Option<[u8; 16]>,
    /// A digest of its URL and credentials, if it has any.
    pub(crate) account: Option<[u8; 16]>,
}

impl Site {
    /// The position of the one among `sites` that knows this one's keys.
    pub(crate) fn among<'a>(&self, sites: impl Iterator<Item = &'a Site>) -> Option<usize> {
        let likeness = |it: &Site| (it.account == self.account, it.name == self.name);
        let alike = sites.enumerate().filter(|(_, it)| it.url == self.url);
        let (at, best) = alike.min_by_key(|(_, it)| Reverse(likeness(it)))?;
        (likeness(best) != (false, false)).then_some(at)
    }

    pub(crate) fn to_text(&self) -> String {
        serde_json::json!([self.name, self.url, self.account]).to_string()
    }

    pub(crate) fn from_text(text: &str) -> Option<Self> {
        let (name, url, account) = serde_json::from_str(text).ok()?;
        Some(Self { name, url, account })
    }
}

pub(crate) struct SentKeys(Mutex<LruCache<Key, Sent>>);

struct Sent {
    home: Arc<Site>,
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
    pub(crate) fn home(&self, key: Key) -> Option<Arc<Site>> {
        recent(&lock(&self.0), key).map(|it| it.home.clone())
    }

    /// Counts a call to `site`, unless the key has a home that is not the same.
    pub(crate) fn claim(
        &self,
        key: Key,
        site: &Arc<Site>,
        is_same: impl Fn(&Site) -> bool,
    ) -> bool {
        let mut sent = lock(&self.0);
        let calls = match recent(&sent, key) {
            Some(earlier) if !is_same(&earlier.home) => return false,
            earlier => earlier.map_or(0, |it| it.calls),
        };
        sent.insert(key, Sent { home: site.clone(), calls: calls + 1, latest: Instant::now() });
        true
    }

    /// Takes back a call that had no effect, and says whether it was the only one.
    pub(crate) fn withdraw(&self, key: Key) -> bool {
        let mut sent = lock(&self.0);
        let left = sent.get_mut(&key).map(|it| {
            it.calls = it.calls.saturating_sub(1);
            it.calls
        });
        left == Some(0) && sent.remove(&key).is_some()
    }
}

fn recent(sent: &LruCache<Key, Sent>, key: Key) -> Option<&Sent> {
    sent.peek(&key).filter(|it| it.latest.elapsed() < KEY_LASTS)
}
