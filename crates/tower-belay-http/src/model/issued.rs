//! The ids of what backends have stored, so that a request which needs one goes there, and only its owner's does.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hashlink::LruCache;
use serde_json::json;
use tower::BoxError;

use super::Background;
use super::records::{Records, digest, in_background, key};
use super::sent_keys::SentKeys;
use crate::wire::lock;

const RESPONSE_LASTS: Duration = Duration::from_hours(31 * 24);
const CONVERSATION_LASTS: Duration = Duration::from_hours(3_660 * 24);
const MOST_IDS: usize = 100_000;

/// The size of the stored conversation that a request continues. It travels in the extensions.
#[derive(Clone, Copy)]
pub(crate) struct StoredTokens(pub(crate) u64);

/// Whose request this is. Put it in the extensions of requests to a [`Client`](crate::Client) that
/// serves several parties, so that none can use what a backend has stored for another.
///
/// A response or an item that is not among the [`StoredIds`] is refused to every owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner(Arc<str>);

impl Owner {
    /// The party called `name`.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }
}

/// The ids of what backends have stored: which backend has each, and for which [`Owner`]. They
/// include the idempotency keys that a chain or a pool has sent in the last day.
///
/// Each [`Upstream`](crate::Upstream) has its own. [Give one](crate::Upstream::stored_ids) to all
/// the upstreams of a server, and an id keeps its owner whichever client it is sent through.
#[derive(Clone, Default)]
pub struct StoredIds {
    memory: Arc<Mutex<Memory>>,
    pub(crate) records: Option<Arc<dyn Records>>,
    pub(crate) sent_keys: Arc<SentKeys>,
    /// A digest of each backend's URL and keys, by its name.
    accounts: Arc<Mutex<HashMap<Arc<str>, [u8; 16]>>>,
    /// Any client that shares these ids may be the one that fetches a result.
    pub(crate) background: Arc<Background>,
    #[cfg(feature = "translate")]
    pub(crate) items: Arc<super::items::RecentItems>,
}

/// Of conversations, and of the rest. What is in use is kept, however old it is.
struct Memory([LruCache<[u8; 16], Stored>; 2]);

impl Default for Memory {
    fn default() -> Self {
        Self([(); 2].map(|()| LruCache::new(MOST_IDS)))
    }
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) backend: Arc<str>,
    pub(crate) owner: Option<Owner>,
    pub(crate) tokens: Option<u64>,
    is_conversation: bool,
}

impl StoredIds {
    /// Remembers the latest 100,000 ids in memory, and as many conversations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also keeps them in `records`: a conversation for ten years, and the rest for as long as OpenAI does.
    #[must_use]
    pub fn kept_in(self, records: Arc<dyn Records>) -> Self {
        Self { records: Some(records), ..self }
    }

    /// Reads from its records whichever of these `ids` it does not remember. A [`Client`](crate::Client)
    /// does so for each request. Call it yourself before [`has_stored`](crate::Client::has_stored).
    pub async fn load(&self, ids: &[&str]) -> Result<(), BoxError> {
        let Some(records) = &self.records else { return Ok(()) };
        let unknown = Vec::from_iter(
            ids.iter().map(|it| digest(&[it.as_bytes()])).filter(|it| self.find(*it).is_none()),
        );
        if unknown.is_empty() {
            return Ok(());
        }
        let texts = records.get(unknown.iter().map(|it| key("id", *it)).collect()).await?;
        for (digest, text) in
            unknown.into_iter().zip(texts).filter_map(|(digest, it)| Some((digest, it?)))
        {
            let (backend, owner, tokens, is_conversation): (String, Option<String>, _, _) =
                serde_json::from_str(&text)?;
            self.keep(
                digest,
                Stored {
                    backend: backend.into(),
                    owner: owner.map(Owner::new),
                    tokens,
                    is_conversation,
                },
            );
        }
        Ok(())
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    pub(crate) fn recall(&self, id: &str) -> Option<Stored> {
        self.find(digest(&[id.as_bytes()]))
    }

    fn find(&self, digest: [u8; 16]) -> Option<Stored> {
        lock(&self.memory).0.iter_mut().find_map(|it| it.get(&digest).cloned())
    }

    fn keep(&self, digest: [u8; 16], stored: Stored) {
        lock(&self.memory).0[usize::from(!stored.is_conversation)].insert(digest, stored);
    }
}

// Its memory is behind a lock, and it only passes texts to its records.
impl std::panic::RefUnwindSafe for StoredIds {}
impl std::panic::UnwindSafe for StoredIds {}

impl fmt::Debug for StoredIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredIds").finish_non_exhaustive()
    }
}

/// Where one backend's ids are kept.
#[derive(Debug)]
pub(crate) struct Issued {
    pub(crate) ids: StoredIds,
    pub(crate) backend: Arc<str>,
}

impl Issued {
    pub(crate) fn new(ids: StoredIds, backend: &str, account: Option<[u8; 16]>) -> Self {
        _ = match account {
            Some(account) => lock(&ids.accounts).insert(backend.into(), account),
            None => lock(&ids.accounts).remove(backend),
        };
        Self { ids, backend: backend.into() }
    }

    /// Whether it can reach what the backend called `other` has stored.
    pub(crate) fn shares_account_with(&self, other: &str) -> bool {
        let accounts = lock(&self.ids.accounts);
        accounts.get(other).is_some_and(|it| Some(it) == accounts.get(&self.backend))
    }

    /// An id keeps its first owner.
    pub(crate) fn remember(
        &self,
        id: &str,
        (tokens, is_conversation): (Option<u64>, bool),
        owner: Option<&Owner>,
    ) {
        let (digest, backend) = (digest(&[id.as_bytes()]), self.backend.clone());
        let stored = match self.ids.find(digest) {
            Some(known) if tokens.is_none_or(|it| known.tokens == Some(it)) => return,
            Some(known) => Stored { tokens, ..known },
            None => Stored { backend, owner: owner.cloned(), tokens, is_conversation },
        };
        if let Some(records) = &self.ids.records {
            let text = json!([
                *stored.backend,
                stored.owner.as_ref().map(Owner::name),
                stored.tokens,
                stored.is_conversation
            ]);
            let lasts = if stored.is_conversation { CONVERSATION_LASTS } else { RESPONSE_LASTS };
            in_background(records.set(key("id", digest), text.to_string(), lasts));
        }
        self.ids.keep(digest, stored);
    }
}
