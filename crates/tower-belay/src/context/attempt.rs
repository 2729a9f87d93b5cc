use std::sync::Arc;

use tokio::time::Instant;

use super::{Run, ambient};
use crate::util::earliest;
use crate::{Kind, Kinds};

/// What the layers above know about the request that a backend is handling.
///
/// Read it in the backend's future. A nested stack starts its own numbering and has its own key.
#[derive(Clone, Debug)]
pub struct Attempt {
    context: AttemptContext,
    key: Option<Arc<str>>,
}

impl Attempt {
    /// The attempt being polled. Outside any layer, a first attempt with no key.
    pub fn current() -> Self {
        let context = AttemptContext::current();
        let key = context.keyed.then(|| ambient::with(|it| &it.key, |key| key.clone()));
        Self { context, key: key.flatten() }
    }

    /// 1 for the first try on this backend, 2 for the first retry, and so on.
    pub fn number(&self) -> u32 {
        self.context.standing().0
    }

    /// The key of an [`Effect::Keyed`](crate::Effect::Keyed) request: the same on every attempt.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// When the caller stops waiting: the run's deadline or this backend's time limit.
    pub fn deadline(&self) -> Option<Instant> {
        self.context.deadline()
    }
}

/// What the layers tell each other about an attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttemptContext {
    /// When this backend's share of the time ends, if a fallback limits it.
    pub(crate) time_limit: Option<Instant>,
    pub(crate) previous: u32,
    /// Retries used by earlier repair rounds, or on an earlier turn of this backend.
    pub(crate) retries_spent: u32,
    /// How long the call has waited between attempts, in earlier rounds and on other backends.
    pub(crate) waited_millis: u32,
    /// For the nearest retry: the failures that a fallback would pass to another backend.
    pub(crate) backup_takes: Kinds,
    /// For the nearest breaker: a call that it refuses has somewhere else to go.
    pub(crate) has_backup: bool,
    /// For the nearest admission layer: a call that would have to queue has somewhere else to go.
    pub(crate) may_spill: bool,
    /// Another attempt at the same call is in flight, so this one must not wait for anything.
    pub(crate) is_hedge: bool,
    pub(crate) in_pool: bool,
    /// The breaker has refused this call already, and it has been waiting.
    pub(crate) was_held: bool,
    /// The nearest layer that drives this service is a fallback, which reports the call.
    pub(crate) in_fallback: bool,
    /// A repair above wants to know of the nearest retry layer's retries.
    pub(crate) in_repair: bool,
    /// The call has already met a failure, here or on another backend.
    pub(crate) follows_failure: bool,
    /// One of our futures is driving the service, so a wait for readiness is part of this attempt.
    pub(crate) driven: bool,
    pub(crate) keyed: bool,
}

impl AttemptContext {
    const FIRST: Self = Self {
        time_limit: None,
        previous: 0,
        retries_spent: 0,
        waited_millis: 0,
        backup_takes: Kinds::NONE,
        has_backup: false,
        may_spill: false,
        is_hedge: false,
        in_pool: false,
        was_held: false,
        in_fallback: false,
        in_repair: false,
        follows_failure: false,
        driven: false,
        keyed: false,
    };

    #[inline]
    pub(crate) fn current() -> Self {
        Self::unpack(ambient::get(|it| &it.time_limit), ambient::get(|it| &it.attempt))
    }

    /// A blank one that inherits only the time limit, and whether the call has met a failure.
    #[inline]
    pub(crate) fn nested(self) -> Self {
        let Self { time_limit, follows_failure, .. } = self;
        Self { time_limit, follows_failure, driven: true, ..Self::FIRST }
    }

    /// Whether the fallback just above would take over from an open breaker.
    #[inline]
    pub(crate) fn backup_takes_refusals(self) -> bool {
        self.backup_takes.contains(Kind::CircuitOpen)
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
        let work = || ambient::show(|it| &it.attempt, self.pack(), work);
        ambient::show(|it| &it.time_limit, self.time_limit, work)
    }

    /// As one number. Copying a struct of narrow fields that were just written stalls the
    /// processor, and several layers do that in every poll.
    #[inline]
    fn pack(self) -> u128 {
        let Self { has_backup, was_held, in_fallback, in_repair, follows_failure, .. } = self;
        let flags = [
            has_backup,
            was_held,
            in_fallback,
            in_repair,
            follows_failure,
            self.driven,
            self.keyed,
            self.may_spill,
            self.is_hedge,
            self.in_pool,
        ];
        let flags = flags.into_iter().rfold(0, |bits, flag| bits << 1 | u32::from(flag));
        let flags_and_retries = flags | self.retries_spent.min(0xffff) << 16;
        let words = [flags_and_retries, self.backup_takes.0, self.previous, self.waited_millis];
        words.into_iter().rfold(0, |bits, word| bits << 32 | u128::from(word))
    }

    #[inline]
    fn unpack(time_limit: Option<Instant>, bits: u128) -> Self {
        let (flag, word) = (|n: u32| bits >> n & 1 == 1, |n: u32| (bits >> (32 * n)) as u32);
        Self {
            time_limit,
            has_backup: flag(0),
            was_held: flag(1),
            in_fallback: flag(2),
            in_repair: flag(3),
            follows_failure: flag(4),
            driven: flag(5),
            keyed: flag(6),
            may_spill: flag(7),
            is_hedge: flag(8),
            in_pool: flag(9),
            retries_spent: word(0) >> 16,
            backup_takes: Kinds(word(1)),
            previous: word(2),
            waited_millis: word(3),
        }
    }

    #[inline]
    pub(crate) fn enter_with<R>(self, mut key: Option<Arc<str>>, work: impl FnOnce() -> R) -> R {
        Self { keyed: key.is_some(), ..self }.enter(|| match key {
            Some(_) => ambient::lend(|it| &it.key, &mut key, work),
            None => work(),
        })
    }
}
