//! A bounded map of per-key state that forgets only what is safe to forget.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::util::lock;

/// Picks a request's host, route or tenant.
pub(crate) type KeyFn<Req> = Arc<dyn Fn(&Req) -> String + Send + Sync>;

/// What would be lost with an entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Worth {
    /// A new entry would behave the same.
    Nothing,
    /// Some history, which may go when there is no other room.
    Little,
    Keep,
}

pub(crate) struct Keyed<V> {
    capacity: usize,
    state: Mutex<State<V>>,
}

struct State<V> {
    entries: HashMap<String, Arc<V>>,
    /// Misses to refuse before sweeping again, so that a full map costs O(1) for each miss.
    rest: usize,
}

impl<V> Keyed<V> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::new(State { entries: HashMap::new(), rest: 0 }) }
    }

    /// The entry for `key`, or `None` if the map is full of entries that must be kept.
    pub(crate) fn get(
        &self,
        key: &str,
        worth: impl Fn(&V) -> Worth,
        create: impl FnOnce() -> Arc<V>,
    ) -> Option<Arc<V>> {
        let mut state = lock(&self.state);
        if let Some(entry) = state.entries.get(key) {
            return Some(entry.clone());
        }
        if state.entries.len() >= self.capacity {
            self.make_room(&mut state, worth);
        }
        (state.entries.len() < self.capacity)
            .then(|| state.entries.entry(key.to_owned()).or_insert_with(create).clone())
    }

    fn make_room(&self, state: &mut State<V>, worth: impl Fn(&V) -> Worth) {
        if state.rest > 0 {
            state.rest -= 1;
            return;
        }
        let stride = self.capacity / 8;
        for expendable in [Worth::Nothing, Worth::Little] {
            if state.entries.len() + stride >= self.capacity {
                // An entry that a call still holds is about to be written to.
                let in_use = |entry: &Arc<V>| Arc::strong_count(entry) > 1;
                state.entries.retain(|_, entry| in_use(entry) || worth(entry) > expendable);
            }
        }
        state.rest = stride.saturating_sub(self.capacity - state.entries.len());
    }

    pub(crate) fn remove_if(&self, key: &str, stale: impl FnOnce(&V) -> bool) {
        let mut state = lock(&self.state);
        if state.entries.get(key).is_some_and(|entry| stale(entry)) {
            state.entries.remove(key);
        }
    }

    pub(crate) fn values(&self) -> Vec<Arc<V>> {
        lock(&self.state).entries.values().cloned().collect()
    }
}
