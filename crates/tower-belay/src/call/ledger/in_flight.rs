//! What a budget keeps so that a call can wait for others to settle.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;
use std::time::Duration;

use tokio::task;
use tokio::time::Instant;

use crate::call::Unsettled;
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
    streams: Mutex<BTreeMap<u64, OpenStream>>,
}

struct OpenStream {
    /// The task that it was handed to, and when.
    task: Option<task::Id>,
    since: Instant,
    reserved: Amounts,
    stream: Unsettled,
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

    pub(super) fn add_stream(&self, id: u64, reserved: Amounts, stream: Unsettled) {
        let (task, since) = (task::try_id(), Instant::now());
        lock(&self.streams).insert(id, OpenStream { task, since, reserved, stream });
    }

    pub(super) fn remove_stream(&self, id: u64) {
        lock(&self.streams).remove(&id);
    }

    /// What is reserved by the streams that the current task has been handed.
    pub(super) fn own_streams(&self) -> Amounts {
        let (streams, current) = (lock(&self.streams), task::try_id());
        let own = streams.values().filter(|it| it.task == current);
        own.fold(Amounts::NONE, |sum, it| sum.plus(it.reserved))
    }

    pub(super) fn detached(&self) -> Amounts {
        let streams = lock(&self.streams);
        let detached = streams.values().filter(|it| it.stream.is_detached());
        detached.fold(Amounts::NONE, |sum, it| sum.plus(it.reserved))
    }

    pub(super) fn has_unread_stream(&self, since: Duration) -> bool {
        let is_unread = |it: &OpenStream| it.since.elapsed() >= since && !it.stream.is_being_read();
        lock(&self.streams).values().any(|it| it.task == task::try_id() && is_unread(it))
    }
}
