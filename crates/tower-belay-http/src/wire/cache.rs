//! Keeps the values that were used last, up to so many bytes.

use std::fmt;
use std::hash::Hash;
use std::sync::Mutex;

use hashlink::LruCache;

use super::lock;

/// About what an entry takes beside its value's bytes.
const ENTRY: usize = 200;

pub(crate) struct Cache<K, V, const MOST_BYTES: usize>(Mutex<Entries<K, V>>);

struct Entries<K, V> {
    /// Each with its bytes.
    values: LruCache<K, (V, usize)>,
    bytes: usize,
}

impl<K: Eq + Hash, V: Clone, const MOST_BYTES: usize> Cache<K, V, MOST_BYTES> {
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        lock(&self.0).values.get(key).map(|(value, _)| value.clone())
    }

    pub(crate) fn insert(&self, key: K, value: V, size: usize) {
        let Entries { values, bytes } = &mut *lock(&self.0);
        *bytes += ENTRY + size;
        *bytes -= values.insert(key, (value, ENTRY + size)).map_or(0, |(_, size)| size);
        while *bytes > MOST_BYTES {
            *bytes -= values.remove_lru().map_or(*bytes, |(_, (_, size))| size);
        }
    }
}

impl<K: Eq + Hash, V, const MOST_BYTES: usize> Default for Cache<K, V, MOST_BYTES> {
    fn default() -> Self {
        Self(Mutex::new(Entries { values: LruCache::new_unbounded(), bytes: 0 }))
    }
}

impl<K, V, const MOST_BYTES: usize> fmt::Debug for Cache<K, V, MOST_BYTES> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}
