//! A number that an outer layer owns, and the layers inside it add to.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::AcqRel, Ordering::Acquire};

use super::ambient;

/// Unlike a [`Slot`](ambient::Slot), it allocates only if it has to reach another task.
#[derive(Default)]
pub(crate) struct Counter {
    local: i32,
    shared: Option<Arc<AtomicI32>>,
}

impl Counter {
    pub(crate) const ZERO: Self = Self { local: 0, shared: None };

    #[inline]
    pub(crate) fn get(&self) -> i32 {
        self.local.wrapping_add(self.shared.as_ref().map_or(0, |count| count.load(Acquire)))
    }

    pub(super) fn add(&mut self, amount: i32) {
        match &self.shared {
            None => self.local = self.local.wrapping_add(amount),
            Some(count) => _ = count.fetch_add(amount, AcqRel),
        }
    }

    pub(super) fn share(&mut self) -> Self {
        Self { local: 0, shared: Some(self.shared.get_or_insert_default().clone()) }
    }

    /// Counts the retries that `poll` makes, on whichever backends.
    pub(crate) fn count_retries<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.retries, self, poll)
    }

    pub(crate) fn note_retry() {
        ambient::with(|it| &it.retries, |retries| retries.add(1));
    }
}
