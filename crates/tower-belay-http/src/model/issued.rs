//! The ids of what one backend has stored, so that a request which needs one can be sent there.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use crate::wire::lock;

/// At least this many of the latest ids are remembered, and at most twice as many.
const GENERATION: usize = 100_000;

/// The size of the stored conversation that a request continues. It travels in the extensions.
#[derive(Clone, Copy)]
pub(crate) struct StoredTokens(pub(crate) u64);

/// Whose request this is. Put it in the extensions of requests to a [`Client`](crate::Client) that
/// serves several parties, so that none can use what a backend has stored for another.
///
/// Owners are kept in memory. A response that the client does not remember is refused to every owner.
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

#[derive(Debug, Default)]
pub(crate) struct Issued {
    hasher: RandomState,
    /// By each id's hash: the newer generation, and then the older.
    generations: Mutex<[HashMap<u64, Stored>; 2]>,
}

#[derive(Clone, Copy, Debug)]
struct Stored {
    tokens: Option<u32>,
    owner: u64,
}

/// What is known of a stored id.
pub(crate) struct Known {
    pub(crate) tokens: Option<StoredTokens>,
    pub(crate) is_own: bool,
}

impl Issued {
    /// An id keeps its first owner.
    pub(crate) fn remember(&self, id: &str, tokens: Option<u64>, owner: Option<&Owner>) {
        let (hash, [newer, older]) = (self.hasher.hash_one(id), &mut *lock(&self.generations));
        let known = newer.get(&hash).or(older.get(&hash)).copied();
        let mut stored =
            known.unwrap_or(Stored { tokens: None, owner: self.hasher.hash_one(owner) });
        stored.tokens = tokens.map(|it| it.try_into().unwrap_or(u32::MAX)).or(stored.tokens);
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(hash, stored);
    }

    /// `Some` if this backend issued `id`.
    pub(crate) fn recall(&self, id: &str, owner: Option<&Owner>) -> Option<Known> {
        let hash = self.hasher.hash_one(id);
        let stored = lock(&self.generations).iter().find_map(|it| it.get(&hash).copied())?;
        // A file that is in use is kept, however old it is.
        self.remember(id, None, None);
        let is_own = owner.is_none() || stored.owner == self.hasher.hash_one(owner);
        Some(Known { tokens: stored.tokens.map(|it| StoredTokens(it.into())), is_own })
    }
}
