//! What a budget keeps so that a call can wait for others to settle.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

use tokio::task;

use crate::util::lock;

/// Tokens and money that are reserved.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amounts {
    pub(crate) tokens: u64,
    pub(crate) money: u64,
}

impl Amounts {
    pub(crate) const NONE: Self = Self { tokens: 0, money: 0 };

    #[inline]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.saturating_add(other.tokens),
            money: self.money.saturating_add(other.money),
        }
    }
}

#[derive(Default)]
pub(super) struct InFlight {
    has_waiters: AtomicBool,
    waiters: Mutex<Vec<Waker>>,
    /// What each open stream has reserved, and the task that it was handed to.
    streams: Mutex<BTreeMap<u64, (Option<task::Id>, Amounts)>>,
}

impl InFlight {
    pub(super) fn wait(&self, waker: &Waker) {
        lock(&self.waiters).push(waker.clone());
        self.has_waiters.store(true, SeqCst);
    }

    #[inline]
    pub(super) fn wake(&self) {
        if self.has_waiters.load(SeqCst) && self.has_waiters.swap(false, SeqCst) {
            let waiters = std::mem::take(&mut *lock(&self.waiters));
            waiters.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn add_stream(&self, id: u64, reserved: Amounts) {
        lock(&self.streams).insert(id, (task::try_id(), reserved));
    }

    pub(super) fn remove_stream(&self, id: u64) {
        lock(&self.streams).remove(&id);
    }

    /// What is reserved by the streams that the current task has been handed.
    pub(super) fn own_streams(&self) -> Amounts {
        let (streams, current) = (lock(&self.streams), task::try_id());
        let own = streams.values().filter(|(task, _)| *task == current);
        own.fold(Amounts::NONE, |sum, (_, reserved)| sum.plus(*reserved))
    }
}
