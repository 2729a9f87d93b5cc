//! The ids of what one backend has stored, so that a request which needs one can be sent there.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use crate::wire::lock;

/// At least this many of the latest ids are remembered, and at most twice as many.
const GENERATION: usize = 100_000;

/// The size of the stored conversation that a request continues. It travels in the extensions.
#[derive(Clone, Copy)]
pub(crate) struct StoredTokens(pub(crate) u64);

#[derive(Debug, Default)]
pub(crate) struct Issued {
    hasher: RandomState,
    /// From each id's hash to its tokens: the newer generation, and then the older.
    generations: Mutex<[HashMap<u64, Option<u32>>; 2]>,
}

impl Issued {
    pub(crate) fn remember(&self, id: &str, tokens: Option<u64>) {
        let (hash, [newer, older]) = (self.hasher.hash_one(id), &mut *lock(&self.generations));
        let known = newer.get(&hash).or(older.get(&hash)).copied().flatten();
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(hash, tokens.map(|it| it.try_into().unwrap_or(u32::MAX)).or(known));
    }

    /// `Some` if this backend issued `id`, with the size of its conversation if that is known.
    pub(crate) fn recall(&self, id: &str) -> Option<Option<StoredTokens>> {
        let hash = self.hasher.hash_one(id);
        let tokens = lock(&self.generations).iter().find_map(|it| it.get(&hash).copied())?;
        // A file that is in use is kept, however old it is.
        self.remember(id, None);
        Some(tokens.map(|it| StoredTokens(it.into())))
    }
}
