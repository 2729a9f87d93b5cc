//! The items of recent responses, so that a conversation that refers to them can change its backend.

use std::sync::Arc;

use bytes::Bytes;

use super::Owner;
use crate::wire::cache::Cache;

const MOST_BYTES: usize = 64 << 20;
pub(crate) const LARGEST_ITEM: usize = 1 << 20;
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

#[derive(Debug, Default)]
pub(crate) struct RecentItems(Cache<(Option<Owner>, Box<str>), Item, MOST_BYTES>);

impl RecentItems {
    pub(crate) fn keep(&self, owner: Option<&Owner>, id: &str, mut item: Item) {
        item.text.take_if(|it| it.len() > LARGEST_ITEM);
        let size = id.len() + item.text.as_ref().map_or(0, Bytes::len);
        self.0.insert((owner.cloned(), id.into()), item, size);
    }

    pub(crate) fn find(&self, owner: Option<&Owner>, id: &str) -> Option<Item> {
        self.0.get(&(owner.cloned(), id.into()))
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
