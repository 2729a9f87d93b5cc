//! Notices when a denial that could be about one request is drawn by every request.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use crate::wire::lock;

const WIDESPREAD: usize = 5;

/// The different requests that were denied since the last good response.
#[derive(Debug, Default)]
pub(super) struct Denials(Mutex<BTreeSet<u64>>);

impl Denials {
    /// Adds one, and says whether there are now too many for the requests to be at fault.
    pub(super) fn are_widespread_with(&self, request: impl Hash) -> bool {
        let (mut hasher, mut denied) = (DefaultHasher::new(), lock(&self.0));
        if denied.len() < WIDESPREAD {
            request.hash(&mut hasher);
            denied.insert(hasher.finish());
        }
        denied.len() >= WIDESPREAD
    }

    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }
}
