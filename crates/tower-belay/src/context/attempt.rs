use std::sync::Arc;

use tokio::time::Instant;

use super::Run;
use crate::util::earliest;

tokio::task_local! {
    static CURRENT: Attempt;
}

/// What the layers above know about the request that a backend is handling.
///
/// Read it in the backend's future. A nested stack starts its own numbering and has its own key.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub(crate) previous: u32,
    pub(crate) key: Option<Arc<str>>,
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
}

impl Attempt {
    /// The attempt being polled. Outside any layer, a first attempt with no key.
    pub fn current() -> Self {
        CURRENT.try_with(Clone::clone).unwrap_or_default()
    }

    /// 1 for the first try on this backend, 2 for the first retry, and so on.
    pub fn number(&self) -> u32 {
        self.previous.saturating_add(1)
    }

    /// The key of an [`Effect::Keyed`](crate::Effect::Keyed) request: the same on every attempt.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// When the caller stops waiting: the run's deadline or this backend's time limit.
    pub fn deadline(&self) -> Option<Instant> {
        earliest(Run::current_deadline(), self.time_limit)
    }

    /// Its number, and whether it is the call's first try.
    pub(crate) fn standing(&self) -> (u32, bool) {
        (self.number(), !self.follows_failure)
    }

    pub(crate) fn is_in_fallback() -> bool {
        CURRENT.try_with(|attempt| attempt.in_fallback).unwrap_or(false)
    }

    /// A blank attempt that inherits only the time limit, and whether the call has met a failure.
    pub(crate) fn fresh() -> Self {
        let inherited = CURRENT.try_with(|outer| (outer.time_limit, outer.follows_failure));
        let (time_limit, follows_failure) = inherited.unwrap_or_default();
        Self { time_limit, follows_failure, driven: true, ..Self::default() }
    }

    pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        CURRENT.sync_scope(self, work)
    }
}
