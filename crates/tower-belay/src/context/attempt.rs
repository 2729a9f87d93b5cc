use std::cell::{Cell, RefCell};
use std::sync::Arc;

use tokio::time::Instant;

use super::Run;
use crate::util::earliest;

// Both are set only within one poll. The key is apart, so that the rest needs no destructor.
thread_local! {
    static FRAME: Cell<Frame> = const { Cell::new(Frame::FIRST) };
    static KEY: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
}

/// What the layers above know about the request that a backend is handling.
///
/// Read it in the backend's future. A nested stack starts its own numbering and has its own key.
#[derive(Clone, Debug)]
pub struct Attempt {
    frame: Frame,
    key: Option<Arc<str>>,
}

impl Attempt {
    /// The attempt being polled. Outside any layer, a first attempt with no key.
    pub fn current() -> Self {
        let frame = Frame::current();
        Self { frame, key: frame.keyed.then(|| KEY.with_borrow(Clone::clone)).flatten() }
    }

    /// 1 for the first try on this backend, 2 for the first retry, and so on.
    pub fn number(&self) -> u32 {
        self.frame.standing().0
    }

    /// The key of an [`Effect::Keyed`](crate::Effect::Keyed) request: the same on every attempt.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// When the caller stops waiting: the run's deadline or this backend's time limit.
    pub fn deadline(&self) -> Option<Instant> {
        self.frame.deadline()
    }
}

/// What the layers tell each other about an attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub(crate) previous: u32,
    /// When this backend's share of the time ends, if a fallback limits it.
    pub(crate) time_limit: Option<Instant>,
    /// A fallback has another backend to try.
    pub(crate) backup_waits: bool,
    /// The nearest layer that drives this service is a fallback, which reports the call.
    pub(crate) in_fallback: bool,
    /// The call has already met a failure, here or on another backend.
    pub(crate) follows_failure: bool,
    /// Retries used by earlier repair rounds.
    pub(crate) retries_spent: u32,
    /// One of our futures is driving the service, so a wait for readiness is part of this attempt.
    pub(crate) driven: bool,
    pub(crate) keyed: bool,
}

/// Puts back what was there, even after a panic.
struct Restore<F: FnMut()>(F);

impl<F: FnMut()> Drop for Restore<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Frame {
    const FIRST: Self = Self {
        previous: 0,
        time_limit: None,
        backup_waits: false,
        in_fallback: false,
        follows_failure: false,
        retries_spent: 0,
        driven: false,
        keyed: false,
    };

    #[inline]
    pub(crate) fn current() -> Self {
        FRAME.get()
    }

    /// A blank one that inherits only the time limit, and whether the call has met a failure.
    #[inline]
    pub(crate) fn fresh() -> Self {
        let Self { time_limit, follows_failure, .. } = Self::current();
        Self { time_limit, follows_failure, driven: true, ..Self::FIRST }
    }

    /// The attempt's number, and whether it is the call's first try.
    pub(crate) fn standing(self) -> (u32, bool) {
        (self.previous.saturating_add(1), !self.follows_failure)
    }

    #[inline]
    pub(crate) fn deadline(self) -> Option<Instant> {
        earliest(Run::current_deadline(), self.time_limit)
    }

    #[inline]
    pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        let outer = FRAME.replace(self);
        let _restore = Restore(|| FRAME.set(outer));
        work()
    }

    #[inline]
    pub(crate) fn enter_with<R>(self, key: Option<Arc<str>>, work: impl FnOnce() -> R) -> R {
        let keyed = key.is_some();
        let mut outer = key.map(|key| KEY.replace(Some(key)));
        let _restore = Restore(|| outer.take().into_iter().for_each(|key| KEY.set(key)));
        Self { keyed, ..self }.enter(work)
    }
}
