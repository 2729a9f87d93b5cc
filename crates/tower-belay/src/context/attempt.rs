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

    pub(crate) fn current_number() -> u32 {
        CURRENT.try_with(Self::number).unwrap_or(1)
    }

    /// A blank attempt that inherits only the time limit.
    pub(crate) fn fresh() -> Self {
        let time_limit = CURRENT.try_with(|outer| outer.time_limit).ok().flatten();
        Self { time_limit, driven: true, ..Self::default() }
    }

    pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        CURRENT.sync_scope(self, work)
    }
}
