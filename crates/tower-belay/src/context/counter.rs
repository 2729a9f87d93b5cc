//! A number that an outer layer owns, and the layers inside it add to.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::AcqRel, Ordering::Acquire};

use super::ambient;

/// Unlike a [`Slot`](ambient::Slot), it is allocated only if it has to reach another task.
#[derive(Default)]
pub(crate) enum Counter {
    /// No layer is counting.
    #[default]
    Unowned,
    Local(i32),
    Shared(Arc<AtomicI32>),
}

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> i32 {
        match self {
            Self::Unowned => 0,
            Self::Local(count) => *count,
            Self::Shared(count) => count.load(Acquire),
        }
    }

    pub(super) fn add(&mut self, amount: i32) {
        match self {
            Self::Unowned => {}
            Self::Local(count) => *count = count.saturating_add(amount),
            Self::Shared(count) => _ = count.fetch_add(amount, AcqRel),
        }
    }

    pub(super) fn share(&mut self) -> Self {
        if let Self::Local(count) = *self {
            *self = Self::Shared(Arc::new(count.into()));
        }
        match self {
            Self::Shared(count) => Self::Shared(count.clone()),
            _ => Self::Unowned,
        }
    }

    /// Counts the retries that `poll` makes, on whichever backends.
    pub(crate) fn count_retries<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.retries, self, poll)
    }

    pub(crate) fn note_retry() {
        ambient::with(|it| &it.retries, |retries| retries.add(1));
    }
}
