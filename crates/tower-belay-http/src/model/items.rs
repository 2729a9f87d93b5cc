//! The items of recent responses, so that a conversation that refers to them can change its backend.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::Owner;
use crate::wire::lock;

/// At least this much of the latest items is kept, and at most twice as much.
const GENERATION: usize = 32 << 20;
pub(crate) const LARGEST_ITEM: usize = 1 << 20;
/// About what an entry takes beside its text.
const ENTRY: usize = 160;
const OURS: &str = "_belay";

/// The id of a response or an item that no backend has.
pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{OURS}{:032x}", rand::random::<u128>())
}

pub(crate) fn is_ours(id: &str) -> bool {
    id.find('_').is_some_and(|at| id[at..].starts_with(OURS))
}

#[derive(Clone)]
pub(crate) struct Item {
    /// The backend that knows it by its id, if any does.
    pub(crate) author: Option<Arc<str>>,
    /// Its JSON, unless its caller asked for nothing to be stored.
    pub(crate) text: Option<Bytes>,
}

#[derive(Default)]
pub(crate) struct RecentItems(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    newer: HashMap<(Option<Owner>, Box<str>), Item>,
    older: HashMap<(Option<Owner>, Box<str>), Item>,
    bytes: usize,
}

impl RecentItems {
    pub(crate) fn keep(&self, owner: Option<&Owner>, id: &str, mut item: Item) {
        item.text.take_if(|it| it.len() > LARGEST_ITEM);
        lock(&self.0).insert((owner.cloned(), id.into()), item);
    }

    pub(crate) fn find(&self, owner: Option<&Owner>, id: &str) -> Option<Item> {
        let (key, mut kept) = ((owner.cloned(), id.into()), lock(&self.0));
        kept.newer.get(&key).cloned().or_else(|| {
            // A conversation that goes on keeps its items, however old they are.
            kept.older.remove(&key).inspect(|it| kept.insert(key, it.clone()))
        })
    }
}

impl fmt::Debug for RecentItems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecentItems").finish_non_exhaustive()
    }
}

impl Generations {
    fn insert(&mut self, key: (Option<Owner>, Box<str>), item: Item) {
        if self.bytes >= GENERATION {
            (self.older, self.bytes) = (std::mem::take(&mut self.newer), 0);
        }
        self.bytes += ENTRY + key.1.len() + item.text.as_ref().map_or(0, Bytes::len);
        self.newer.insert(key, item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_kept_within_a_bound_for_their_owner_and_while_they_are_in_use() {
        let (items, owner) = (RecentItems::default(), Owner::new("a"));
        let item = Item { author: None, text: Some(vec![b' '; LARGEST_ITEM].into()) };
        for number in 0..100 {
            items.keep(Some(&owner), &number.to_string(), item.clone());
            assert!(items.find(Some(&owner), "0").is_some());
        }
        assert!(items.find(Some(&owner), "1").is_none());
        assert!([None, Some(&Owner::new("b"))].iter().all(|it| items.find(*it, "99").is_none()));
    }
}
